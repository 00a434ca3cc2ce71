/* Decoding frames with the host's libzstd, which is found at run time so that building needs no header. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "location.h"

enum { SPARE_DECODERS = 16 };
#define FRAME_MAGIC "\x28\xB5\x2F\xFD"

static void *(*create)(void);
static size_t (*destroy)(void *);
static size_t (*frame_length)(const void *, size_t);
static size_t (*decompress)(void *, void *, size_t, const void *, size_t);

/* Making a decoder asks the processor for its features, which traps in a virtual machine. */
static void *_Atomic spares[SPARE_DECODERS];

int ps_zstd_load(void) {
    void *library = dlopen("libzstd.so.1", RTLD_NOW);
    return library && (create = dlsym(library, "ZSTD_createDCtx")) && (destroy = dlsym(library, "ZSTD_freeDCtx")) &&
           (frame_length = dlsym(library, "ZSTD_findFrameCompressedSize")) &&
           (decompress = dlsym(library, "ZSTD_decompressDCtx"));
}

static void *borrow(void) {
    void *decoder = NULL;
    for (int i = 0; i < SPARE_DECODERS && !decoder; i++) decoder = atomic_exchange(&spares[i], NULL);
    return decoder ? decoder : create();
}

static void give_back(void *decoder) {
    for (int i = 0; i < SPARE_DECODERS && decoder; i++) decoder = atomic_exchange(&spares[i], decoder);
    if (decoder) destroy(decoder);
}

int ps_decode_frame(const uint8_t *in, size_t length, uint8_t *out, size_t pages) {
    /* Exactly one frame of today's format: the library would also take several, and older formats. */
    if (length < 4 || memcmp(in, FRAME_MAGIC, 4) || frame_length(in, length) != length) return PS_MALFORMED;
    void *decoder = borrow();
    if (!decoder) return PS_NO_MEMORY;
    size_t decoded = decompress(decoder, out, pages * PS_PAGE, in, length);
    give_back(decoder);
    return decoded == pages * PS_PAGE ? 0 : PS_MALFORMED;
}

int ps_unpack(const uint8_t **in, const uint64_t *lengths, const uint64_t *ends, size_t frames,
              const uint8_t *frame_pages, const uint32_t *places, const uint64_t *locations,
              const uint64_t *targets, uint8_t *out) {
    uint8_t *decoded = malloc(PS_FRAME_PAGES * PS_PAGE);
    int error = decoded ? 0 : PS_NO_MEMORY;
    for (size_t i = 0, start = 0; i < frames && !error; start = ends[i++]) {
        size_t pages = frame_pages[places[slot_of(locations[start])] / PS_FRAME_PAGES];
        error = ps_decode_frame(in[i], lengths[i], decoded, pages);
        if (!error) ps_pick(decoded, places, locations + start, ends[i] - start, targets + start, out);
    }
    free(decoded);
    return error;
}
