/* The reader: from page numbers to checked, decoded pages, using only what is on this node.
   It never makes a request. What it lacks, it reports, and Python fetches.
   Every function may be called from any thread. cffi reads this file without its # lines. */
#pragma once
#include "../pages/pages.h"

enum { PS_SEGMENT_PAGES = 4096, PS_KEY = 32, PS_MOST_FRAME_BYTES = 66560 };

/* codec.c: checking, decrypting and decoding one frame */

/* What binds a data object's frames to it: a checksum's seed, or an AES-256-GCM key. */
typedef struct {
    uint64_t seed;
    int encrypted;
    uint8_t key[PS_KEY];
} ps_seal;

/* Check frame `index` and, unless `out` is NULL, decode it into exactly `pages` pages. Returns 0 or an error. */
typedef int (*ps_frame_opener)(const ps_seal *seal, uint32_t index, const uint8_t *stored, size_t length,
                               uint8_t *out, size_t pages);

/* Look for the host's libzstd and libxxhash, and return whether both were found. `fallback` opens the
   frames that need a library which is missing, or all frames with `always`. Call it before any read. */
int ps_codec_load(ps_frame_opener fallback, int always);
int ps_open_frame(const ps_seal *seal, uint32_t index, const uint8_t *stored, size_t length, uint8_t *out,
                  size_t pages);

/* decoded.c: the process's cache of decoded frames */

void ps_decoded_limit(size_t bytes);
/* Drop the frames that were not used since the previous call. Returns how many that was. */
size_t ps_decoded_expire(void);

/* data.c: one data object */

typedef struct ps_data ps_data;
/* Copies its arguments. `places` is as ps_table_expand gives it; `offsets` has frames + 1 rising entries.
   `path` is a file in which frames may lie at their own offsets, or NULL. Returns NULL without memory. */
ps_data *ps_data_new(const ps_seal *seal, const char *path, const uint32_t *places, size_t slots,
                     const uint8_t *frame_pages, const uint32_t *offsets, size_t frames);
void ps_data_release(ps_data *data);

/* Bytes of a data object that were just fetched. */
typedef struct {
    const uint8_t *bytes;
    uint64_t start, length;
} ps_fetched;

/* Copy each location's page to the page targets[i] of `out`, from the decoded frames, `fetched` (which may
   be NULL) or the file. With `keep`, frames stay decoded for a while, and `out` may be NULL to do only that.
   Moves the pairs that it could not serve to the front, and returns their number. */
size_t ps_data_read(ps_data *data, const ps_fetched *fetched, uint64_t *locations, uint64_t *targets,
                    size_t count, uint8_t *out, int keep);
/* Keep, in place, the frames that the file does not hold intact. Returns their number. */
size_t ps_data_absent(ps_data *data, uint64_t *frames, size_t count);

/* reader.c: the packs and maps of an open snapshot */

typedef struct ps_reader ps_reader;
ps_reader *ps_reader_new(void);
void ps_reader_free(ps_reader *reader);
/* Say which data object holds a numbered pack. The reader remembers a bounded number of them. */
void ps_reader_add(ps_reader *reader, uint32_t pack, ps_data *data);
/* Say that the page at originals[i], which are sorted, is also at copies[i]. Returns 0 or PS_NO_MEMORY. */
int ps_reader_set_copies(ps_reader *reader, const uint64_t *originals, const uint64_t *copies, size_t count);
/* Write each location's copy, or 0 if it has none. */
void ps_reader_copies(ps_reader *reader, const uint64_t *locations, size_t count, uint64_t *copies);
/* As ps_data_read, for locations in any pack, and for zero pages. */
size_t ps_reader_read(ps_reader *reader, uint64_t *locations, uint64_t *targets, size_t count, uint8_t *out,
                      int keep);

typedef struct ps_image ps_image;
/* `occupied` lists the segments that may hold more than zeros. The reader must outlive the image. */
ps_image *ps_image_new(ps_reader *reader, uint64_t pages, const uint64_t *occupied, size_t count);
void ps_image_free(ps_image *image);
/* Give it a segment of its map. It remembers a bounded number of them. */
void ps_image_add(ps_image *image, uint64_t segment, const uint64_t *locations, size_t count);
/* Write the locations of a range of pages; PS_UNKNOWN where the segment is not known. */
void ps_image_locate(ps_image *image, uint64_t first, size_t count, uint64_t *locations);
/* Read a range of pages, or only decode their frames if `out` is NULL. Returns whether all were here. */
int ps_image_read(ps_image *image, uint64_t first, size_t count, uint8_t *out);
