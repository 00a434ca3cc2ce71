/* Page ids, by the widest path that the processor runs. */
#include "location.h"

enum { BLOCK = 64, CHUNK_START = 1, CHUNK_END = 2, PARENT = 4, ROOT = 8, KEYED_HASH = 16 };

static const uint32_t IV[4] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A};

/* BLAKE3's message permutation, applied once more in each round. */
static const uint8_t SCHEDULE[7][16] = {
    {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
    {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8},
    {3, 4, 10, 12, 13, 2, 7, 14, 6, 5, 9, 0, 11, 15, 8, 1},
    {10, 7, 12, 9, 14, 3, 13, 15, 4, 0, 11, 2, 5, 8, 1, 6},
    {12, 13, 9, 11, 15, 10, 14, 8, 7, 2, 5, 3, 0, 1, 6, 4},
    {9, 14, 11, 5, 8, 12, 15, 1, 13, 3, 0, 10, 2, 6, 4, 7},
    {11, 15, 5, 0, 1, 9, 8, 6, 14, 10, 2, 12, 3, 4, 7, 13},
};

#define UNROLL _Pragma("GCC unroll 16")
#define WORD_STARTS(block) 0, 4, 8, 12

#define LANES 4
#define NAME(x) portable_##x
#define TARGET
#include "lanes.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define NAME(x) avx2_##x
#define TARGET __attribute__((target("avx2")))
#include "lanes.h"

#define LANES 16
#define NAME(x) avx512_##x
#define TARGET __attribute__((target("avx512f")))
#include "lanes.h"
#endif

int ps_path_runs(int path) {
#ifdef __x86_64__
    if (path == PS_AVX512) return __builtin_cpu_supports("avx512f") != 0;
    if (path == PS_AVX2) return __builtin_cpu_supports("avx2") != 0;
#endif
    return path == PS_PORTABLE;
}

void ps_hash_pages(int path, const uint8_t *key, const uint8_t *pages, size_t count, uint8_t *ids) {
    uint32_t words[8];
    memcpy(words, key, sizeof words);
    switch (path) {
#ifdef __x86_64__
    case PS_AVX512: avx512_hash_pages(words, pages, count, ids); break;
    case PS_AVX2: avx2_hash_pages(words, pages, count, ids); break;
#endif
    default: portable_hash_pages(words, pages, count, ids);
    }
}
