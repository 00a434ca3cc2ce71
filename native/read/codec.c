/* The host's libzstd, libxxhash and libcrypto are found at run time, so that building needs no header. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "data.h"

enum { SPARE_WORKSPACES = 16, CHECKSUM_BYTES = 8, TAG_BYTES = 16, NONCE_BYTES = 12, SET_TAG = 0x11 };
#define FRAME_MAGIC "\x28\xB5\x2F\xFD"
#define FIND(library, function, name) (*(void **)&(function) = dlsym(library, name))

static struct {
    void *(*create)(void);
    size_t (*destroy)(void *);
    size_t (*frame_length)(const void *, size_t);
    size_t (*decompress)(void *, void *, size_t, const void *, size_t);
} zstd;

static uint64_t (*xxh3)(const void *, size_t, uint64_t);

static struct {
    void *(*create)(void);
    void (*destroy)(void *);
    const void *(*aes_256_gcm)(void);
    int (*begin)(void *, const void *, void *, const uint8_t *, const uint8_t *);
    int (*update)(void *, uint8_t *, int *, const uint8_t *, int);
    int (*control)(void *, int, int, void *);
    int (*end)(void *, uint8_t *, int *);
} crypto;

static bool has_zstd, has_xxhash, has_crypto, always_fall_back;
static ps_frame_opener fall_back;

/* Making a decoder asks the processor for its features, which traps in a virtual machine. */
static workspace *_Atomic spares[SPARE_WORKSPACES];

int ps_codec_load(ps_frame_opener fallback, int always) {
    void *library = dlopen("libzstd.so.1", RTLD_NOW);
    has_zstd = library && FIND(library, zstd.create, "ZSTD_createDCtx") && FIND(library, zstd.destroy, "ZSTD_freeDCtx") &&
               FIND(library, zstd.frame_length, "ZSTD_findFrameCompressedSize") &&
               FIND(library, zstd.decompress, "ZSTD_decompressDCtx");
    library = dlopen("libxxhash.so.0", RTLD_NOW);
    /* XXH3's results changed until release 0.8. */
    unsigned (*version)(void);
    has_xxhash = library && FIND(library, version, "XXH_versionNumber") && version() >= 800 &&
                 (FIND(library, xxh3, "XXH3_64bits_withSeed_dispatch") || FIND(library, xxh3, "XXH3_64bits_withSeed"));
    fall_back = fallback;
    always_fall_back = always;
    return has_zstd && has_xxhash;
}

/* Only an encrypted store pays for loading it. */
static void load_crypto(void) {
    void *library = dlopen("libcrypto.so.3", RTLD_NOW);
    has_crypto = library && FIND(library, crypto.create, "EVP_CIPHER_CTX_new") &&
                 FIND(library, crypto.destroy, "EVP_CIPHER_CTX_free") && FIND(library, crypto.aes_256_gcm, "EVP_aes_256_gcm") &&
                 FIND(library, crypto.begin, "EVP_DecryptInit_ex") && FIND(library, crypto.update, "EVP_DecryptUpdate") &&
                 FIND(library, crypto.control, "EVP_CIPHER_CTX_ctrl") && FIND(library, crypto.end, "EVP_DecryptFinal_ex");
}

workspace *workspace_borrow(void) {
    workspace *space = NULL;
    for (int i = 0; i < SPARE_WORKSPACES && !space; i++) space = atomic_exchange(&spares[i], NULL);
    if (!space && (space = malloc(sizeof *space))) space->decoder = space->cipher = NULL;
    return space;
}

void workspace_return(workspace *space) {
    for (int i = 0; i < SPARE_WORKSPACES && space; i++) space = atomic_exchange(&spares[i], space);
    if (space && space->decoder) zstd.destroy(space->decoder);
    if (space && space->cipher) crypto.destroy(space->cipher);
    free(space);
}

static int decrypt(workspace *space, const ps_seal *seal, uint32_t index, const uint8_t *stored, size_t length) {
    if (!space->cipher && !(space->cipher = crypto.create())) return PS_NO_MEMORY;
    uint8_t nonce[NONCE_BYTES] = {0}, tag[TAG_BYTES];
    memcpy(nonce, &index, sizeof index);
    memcpy(tag, stored + length, TAG_BYTES);
    int written;
    bool intact = crypto.begin(space->cipher, crypto.aes_256_gcm(), NULL, seal->key, nonce) == 1 &&
                  crypto.update(space->cipher, space->plain, &written, stored, (int)length) == 1 &&
                  crypto.control(space->cipher, SET_TAG, TAG_BYTES, tag) == 1 &&
                  crypto.end(space->cipher, space->plain + written, &written) == 1;
    return intact ? 0 : PS_MALFORMED;
}

static int decode(workspace *space, const uint8_t *in, size_t length, uint8_t *out, size_t pages) {
    /* Exactly one frame of today's format: the library would also take several, and older formats. */
    if (length < 4 || memcmp(in, FRAME_MAGIC, 4) || zstd.frame_length(in, length) != length) return PS_MALFORMED;
    if (!space->decoder && !(space->decoder = zstd.create())) return PS_NO_MEMORY;
    return zstd.decompress(space->decoder, out, pages * PS_PAGE, in, length) == pages * PS_PAGE ? 0 : PS_MALFORMED;
}

int open_frame(workspace *space, const ps_seal *seal, uint32_t index, const uint8_t *stored, size_t length,
               uint8_t *out, size_t pages) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t trailer = seal->encrypted ? TAG_BYTES : CHECKSUM_BYTES;
    if (length <= trailer || length > PS_MOST_FRAME_BYTES) return PS_MALFORMED;
    if (seal->encrypted) pthread_once(&once, load_crypto);
    if (always_fall_back || !has_zstd || !(seal->encrypted ? has_crypto : has_xxhash))
        return fall_back(seal, index, stored, length, out, pages);
    length -= trailer;
    int error = 0;
    if (seal->encrypted) error = decrypt(space, seal, index, stored, length);
    else if (xxh3(stored, length, seal->seed ^ index) != __builtin_bswap64(load64(stored + length))) error = PS_MALFORMED;
    return error || !out ? error : decode(space, seal->encrypted ? space->plain : stored, length, out, pages);
}

int ps_open_frame(const ps_seal *seal, uint32_t index, const uint8_t *stored, size_t length, uint8_t *out,
                  size_t pages) {
    workspace *space = workspace_borrow();
    int error = space ? open_frame(space, seal, index, stored, length, out, pages) : PS_NO_MEMORY;
    workspace_return(space);
    return error;
}
