import { h } from "../core/dom.js";

/** @param {number} x @param {number} y @param {number} r */
const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

/** Strokes on a grid of 16. */
const PATHS = {
  box: "M8 1.5l5.75 3v7L8 14.5l-5.75-3v-7zM2.25 4.5L8 7.5l5.75-3M8 7.5v7",
  shield: "M8 1.5l5.5 2v4c0 3.5-2.5 6-5.5 7-3-1-5.5-3.5-5.5-7v-4zM5.75 8l1.5 1.5 3-3.25",
  layers: "M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3",
  lock: "M3 7h10v7H3zM5 7V5a3 3 0 0 1 6 0v2M8 9.75v1.5",
  key: `${ring(5, 11, 3)}M7.25 8.75L13.5 2.5M11.5 4.5l2 2`,
  servers: "M2 2.5h12V7H2zM2 9h12v4.5H2zM4.5 4.75h.5M4.5 11.25h.5",
  plus: "M8 3v10M3 8h10",
  pause: "M5.5 3v10M10.5 3v10",
  play: "M4.5 2.75L13 8l-8.5 5.25z",
  cross: "M4 4l8 8M12 4l-8 8",
  tick: "M3 8.5l3.25 3.25L13 4.5",
  commit: `${ring(8, 8, 2.75)}M8 1.5v3.75M8 10.75v3.75`,
  fork: `${ring(4.5, 3.25, 1.5)}${ring(11.5, 4.25, 1.5)}M4.5 4.75v9.5M11.5 5.75c0 4-7 2.25-7 6.5`,
  adopt: `${ring(11.5, 12, 1.5)}M4.5 14V2M2 4.5L4.5 2 7 4.5M11.5 10.5c0-3.5-7-1.5-7-5`,
  back: "M2.5 6h7a4 4 0 0 1 0 8H6M5.5 3l-3 3 3 3",
  tag: "M2 2h5.5L14 8.5 8.5 14 2 7.5zM5 5h.25",
  compare: "M2.5 5h10M10 2.5L12.5 5 10 7.5M13.5 11h-10M6 8.5L3.5 11 6 13.5",
  folder: "M1.75 3h4.5l1.5 2h6.5v8H1.75z",
  file: "M3.5 1.75H9l3.5 3.5v9h-9zM9 1.75v3.5h3.5",
  download: "M8 2v8.5M4.5 7L8 10.5 11.5 7M2.5 13.5h11",
  copy: "M5.5 5.5H14V14H5.5zM10.5 3V2H2v8.5h1",
  search: `${ring(7, 7, 4.5)}M10.5 10.5L14 14`,
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  info: `${ring(8, 8, 6.25)}M8 7.5V11M8 5v.1`,
  pulse: "M1.5 8h3l2-5 3 10 2-5h3",
  globe: `${ring(8, 8, 6.25)}M1.75 8h12.5M8 1.75c-3.5 3.5-3.5 9 0 12.5 3.5-3.5 3.5-9 0-12.5`,
  theme: `${ring(8, 8, 6)}M8 2v12M8 5h4.75M8 8h6M8 11h4.75`,
  leave: "M6.5 2.5h-4v11h4M6.5 8H14M11 5l3 3-3 3",
  chevron: "M6 3.5L10.5 8 6 12.5",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
}
