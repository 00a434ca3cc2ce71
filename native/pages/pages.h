/* Per-page loops over buffers that the caller owns. cffi reads this file without its # lines. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    PS_PAGE = 4096,
    PS_ID = 16,           /* bytes in a page id, and in a pack id */
    PS_PACK_SLOTS = 8192, /* the most pages in a pack */
    PS_FRAME_PAGES = 16,  /* the most pages in a frame */
    PS_HIT = 20           /* an index value: a pack id and a 32-bit slot */
};

/* A location is (pack number << 32 | slot). Pack numbers start at 1 and belong to one ps_packs.
   Locations in pack 0 are the special values below. */
enum { PS_ZERO = 0, PS_UNCHANGED = 1, PS_UNKNOWN = 2 };

enum { PS_MALFORMED = -1, PS_NO_MEMORY = -2 };

/* hash.c */

enum { PS_PORTABLE, PS_AVX2, PS_AVX512 };
int ps_path_runs(int path);
/* Write each page's id: 16 bytes of keyed BLAKE3, or 16 zeros for a page of zeros. */
void ps_hash_pages(int path, const uint8_t *key, const uint8_t *pages, size_t count, uint8_t *ids);

/* ids.c: hash tables keyed by ids */

typedef struct ps_ids ps_ids;
ps_ids *ps_ids_new(void);
void ps_ids_free(ps_ids *table);
size_t ps_ids_count(const ps_ids *table);
/* Map ids[i] to first + i, skipping zero ids. Returns 0 or PS_NO_MEMORY. */
int ps_ids_add(ps_ids *table, const uint8_t *ids, size_t count, uint64_t first);
/* Resolve the unknown locations whose id is zero or in the table. Returns how many stay unknown. */
size_t ps_ids_find(const ps_ids *table, const uint8_t *ids, size_t count, uint64_t *locations);
/* Give unknown pages the locations next, next + 1, ..., copying at most `room` of them and their
   ids out. Repeats share a location. Returns the number copied or PS_NO_MEMORY. */
int64_t ps_ids_assign(ps_ids *table, const uint8_t *ids, const uint8_t *pages, size_t count,
                      uint64_t *locations, uint64_t next, size_t room, uint8_t *new_ids,
                      uint8_t *new_pages);

typedef struct ps_packs ps_packs;
ps_packs *ps_packs_new(void);
void ps_packs_free(ps_packs *packs);
/* The pack's number, given on first sight; 0 when memory runs out. */
uint32_t ps_packs_number(ps_packs *packs, const uint8_t *id);
uint32_t ps_packs_count(const ps_packs *packs);
const uint8_t *ps_packs_id(const ps_packs *packs, uint32_t number);

/* dedup.c */

/* Write the 8-byte index key of each unknown page. Returns their number. */
size_t ps_unknown_keys(const uint8_t *ids, const uint64_t *locations, size_t count, uint8_t *keys);
/* Turn the index's answers to those keys into a candidate for each page; a miss is all zeros. */
int ps_candidates(ps_packs *packs, const uint8_t *hits, const uint64_t *locations, size_t count,
                  uint64_t *candidates);
/* Accept each unknown page's candidate if that slot holds its id. tables[n] is pack n's ids, or
   NULL. Returns how many stay unknown. */
size_t ps_confirm(const uint8_t *ids, const uint64_t *candidates, size_t count,
                  const uint8_t **tables, const uint32_t *slots, size_t packs, uint64_t *locations);
/* Append a pack's (key as a number, location) pairs, skipping dead slots. Returns their number. */
size_t ps_index_pairs(const uint8_t *ids, size_t slots, uint32_t pack, uint64_t *keys,
                      uint64_t *locations);
/* Write those pairs as the index stores them: 8 bytes of key, then PS_HIT bytes. */
void ps_index_entries(const ps_packs *packs, const uint64_t *keys, const uint64_t *locations,
                      size_t count, uint8_t *entries);

/* index.c: sorted runs of those entries. Where several runs have a key, the first counts. */

/* Write PS_HIT bytes for each 8-byte key: its value, or zeros. */
void ps_index_find(const uint8_t **runs, const uint64_t *counts, size_t run_count, const uint8_t *keys,
                   size_t count, uint8_t *hits);
/* Write the runs to a file as one. Uses up both arrays. Returns 0 or an errno. */
int ps_index_merge(const uint8_t **runs, uint64_t *counts, size_t run_count, int fd);

/* runs.c: the stored form of maps */

size_t ps_runs_bound(size_t count);
/* Returns the bytes written, or PS_NO_MEMORY. */
int64_t ps_runs_encode(const ps_packs *packs, const uint64_t *locations, size_t count, uint8_t *out);
/* Fill exactly `count` locations from untrusted bytes. Returns 0 or a negative error. */
int ps_runs_decode(ps_packs *packs, const uint8_t *in, size_t length, int allow_unchanged,
                   uint64_t *locations, size_t count);

/* locations.c: arrays of page numbers and locations */

void ps_count_up(uint64_t *out, size_t count, uint64_t first);
/* Stable sort by key. Returns 0 or PS_NO_MEMORY. */
int ps_sort(uint64_t *keys, uint64_t *values, size_t count);
/* Drop, in place, the pairs whose key is below `least`. Returns the number left. */
size_t ps_keep_from(uint64_t *keys, uint64_t *values, size_t count, uint64_t least);
/* Write values[i] >> shift, leaving out consecutive repeats. Returns the number written. */
size_t ps_groups(const uint64_t *values, size_t count, unsigned shift, uint64_t *out);
/* out[i] = values[indexes[i] - base] */
void ps_take(const uint64_t *values, const uint64_t *indexes, size_t count, uint64_t base, uint64_t *out);
/* values[indexes[i] - base] = in[i]. Returns the change in the number of stored pages. */
int64_t ps_put(uint64_t *values, const uint64_t *indexes, size_t count, uint64_t base, const uint64_t *in);
/* Replace each PS_UNCHANGED in `over` by what lies under it. */
void ps_fill_unchanged(uint64_t *over, const uint64_t *under, size_t count);
/* Write first + i wherever a[i] != b[i]. Returns the number written. */
size_t ps_differing(const uint64_t *a, const uint64_t *b, size_t count, uint64_t first, uint64_t *out);
/* Keep, in place, the numbers whose two ids differ. Returns the number left. */
size_t ps_keep_differing_ids(const uint8_t *a, const uint8_t *b, size_t count, uint64_t *numbers);
/* Write (first, count) for each stretch of consecutive numbers. Returns the number of stretches. */
size_t ps_stretches(const uint64_t *numbers, size_t count, uint64_t *out);
/* The reverse, from untrusted 32-bit pairs. Returns PS_MALFORMED unless they rise and stay below `limit`. */
int ps_from_stretches(const uint32_t *pairs, size_t count, uint64_t limit, uint64_t *out);
/* Keep, in place, the values whose flag is 0. Returns the number left. */
size_t ps_keep_unflagged(uint64_t *values, const uint64_t *flags, size_t count);
/* Add 1 to counts[n] for each location in pack n. */
void ps_count_packs(const uint64_t *locations, size_t count, uint64_t *counts);
/* Write first + i for each location whose pack's entry in `chosen` is not 0. Returns the number written. */
size_t ps_in_packs(const uint64_t *locations, size_t count, const uint8_t *chosen, uint64_t first, uint64_t *out);
/* Set each stored location's bit; pack n's bits start at byte n * PS_PACK_SLOTS / 8. */
void ps_mark(const uint64_t *locations, size_t count, uint8_t *bits);

/* slots.c: a pack's table */

/* Give each live slot its place, (frame * PS_FRAME_PAGES + index), and each dead one UINT32_MAX.
   Spread the live slots' ids over all slots, unless `ids` is NULL. Returns 0 or PS_MALFORMED. */
int ps_table_expand(const uint8_t *live, size_t slots, const uint8_t *frame_pages, size_t frames,
                    const uint8_t *live_ids, size_t live_count, uint32_t *places, uint8_t *ids);
/* Write first + i for each set bit i. Returns the number written. */
size_t ps_set_bits(const uint8_t *bits, size_t count, uint64_t first, uint64_t *out);
/* Copy the id in each location's slot to the place targets[i] of `out`. */
void ps_slot_ids(const uint8_t *ids, const uint64_t *locations, size_t count, const uint64_t *targets,
                 uint8_t *out);
/* For sorted locations in one pack, write each frame needed and the index just past its last
   location. Returns the number of frames, or PS_MALFORMED if a slot is dead or past the table. */
int64_t ps_plan_frames(const uint32_t *places, size_t slots, const uint64_t *locations, size_t count,
                       uint64_t *frames, uint64_t *ends);

/* files.c */

/* Read the numbered pages of a file of `size` bytes, padding the last with zeros.
   Returns 0, an errno, or PS_MALFORMED if the file ends early. */
int ps_read_pages(int fd, uint64_t size, const uint64_t *numbers, size_t count, uint8_t *out);
/* `pages` holds one page for each distinct value of the sorted `locations`. Write that of locations[i] to
   file (targets[i] >> 40) at page number (targets[i] mod 2^40), never past that file's size.
   Returns 0 or an errno. */
int ps_write_pages(const int *fds, const uint64_t *sizes, const uint64_t *locations, const uint64_t *targets,
                   size_t count, const uint8_t *pages);
/* Ask for the file's dirty pages to be written, without waiting. */
void ps_start_writeback(int fd);
