// The process behind a JavaScript context. Its arguments are the descriptors of its requests and events.
"use strict";
const fs = require("fs");
const inspector = require("inspector");
const Module = require("module");
const net = require("net");
const util = require("util");
const vm = require("vm");

const [requestsFd, eventsFd] = process.argv.splice(2).map(Number);
const session = new inspector.Session();
let abandon = () => {};

function emit(event) {
  const line = Buffer.from(JSON.stringify(event) + "\n");
  for (let written = 0; written < line.length; ) written += fs.writeSync(eventsFd, line, written);
}

function result(value, isMain) {
  const text = typeof value === "string" ? value : util.inspect(value, { depth: 6, maxArrayLength: null });
  const event = { type: "result", is_main_result: isMain, text };
  if (Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype)) {
    try {
      event.json = JSON.parse(JSON.stringify(value));
    } catch {
      // A cycle or a BigInt leaves only the text.
    }
  }
  return event;
}

function failure(error) {
  if (!util.types.isNativeError(error)) {
    return { type: "error", name: "Error", value: typeof error === "string" ? error : util.inspect(error), traceback: "" };
  }
  const ours = (line) => line.includes(__filename) || /^\s+at .*node:(inspector|vm|internal\/vm)/.test(line);
  const lines = String(error.stack).split("\n");
  const end = lines.findIndex(ours);
  const traceback = (end < 0 ? lines : lines.slice(0, end)).join("\n");
  return { type: "error", name: String(error.name), value: String(error.message), traceback };
}

// The inspector describes values. This fetches the value itself.
function valueOf({ objectId, value, unserializableValue }) {
  let found;
  globalThis.__receive = (received) => (found = received);
  session.post("Runtime.evaluate", { expression: "__receive", objectGroup: "cell" }, (_, receiver) =>
    session.post("Runtime.callFunctionOn", {
      objectId: receiver.result.objectId,
      functionDeclaration: "function (value) { this(value); }",
      arguments: [objectId ? { objectId } : unserializableValue ? { unserializableValue } : { value }],
    }),
  );
  delete globalThis.__receive;
  return found;
}

// Node gives `import()` no loader in code that the inspector runs. The same word in a string or a comment
// must stay, and is told apart by this: a stray character in its place is no syntax error.
function redirectImports(code) {
  return code.replace(/(?<![\w$.])import(?=\s*\()/g, (word, at) => {
    try {
      new vm.Script(`async () => {${code.slice(0, at)}@${code.slice(at)}\n}`);
      return word;
    } catch {
      return "__import";
    }
  });
}

// As in a browser's console, a cell may await at its top level, and may declare a name again.
function evaluate(code) {
  return new Promise((resolve, reject) => {
    abandon = reject;
    const request = { expression: redirectImports(code), replMode: true, awaitPromise: true, objectGroup: "cell" };
    const start = () =>
      session.post("Runtime.evaluate", request, (error, answer) => {
        if (error) reject(new Error(error.message));
        else if (answer.exceptionDetails) reject(valueOf(answer.exceptionDetails.exception));
        else resolve({ value: valueOf(answer.result) });
      });
    vm.runInNewContext("start()", { start }, { breakOnSigint: true });
  });
}

async function execute({ code, env, sandbox_env }) {
  Object.assign(process.env, sandbox_env);
  const before = Object.keys(env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, env);
  try {
    const { value } = await evaluate(code);
    if (value !== undefined) emit(result(value, true));
  } catch (error) {
    emit(failure(error));
  }
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  for (const [name, value] of before) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  emit({ type: "done" });
}

session.connect();
// Cells load modules as a file in the working directory would.
const here = new Module("cell");
here.filename = `${process.cwd()}/cell.js`;
here._compile("exports.load = (name, options) => import(name, options);", here.filename);
globalThis.__import = here.exports.load;
globalThis.require = Module.createRequire(here.filename);
globalThis.display = (...values) => values.forEach((value) => emit(result(value, false)));
// Or output could still be queued when the cell is reported done.
for (const output of [process.stdout, process.stderr]) output._handle.setBlocking(true);
process.on("SIGINT", () => abandon(new Error("the cell was interrupted")));
process.on("uncaughtException", (error) => console.error("Uncaught", error));

let pending = [];
const requests = new net.Socket({ fd: requestsFd, readable: true, writable: false });
requests.on("end", () => process.exit());
requests.on("data", (data) => {
  pending.push(data);
  if (data[data.length - 1] !== 0) return;
  const request = JSON.parse(Buffer.concat(pending).subarray(0, -1));
  pending = [];
  execute(request);
});
emit({ type: "done" });
