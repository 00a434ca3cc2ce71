/* Keyed BLAKE3 of LANES pages at once, a page to a vector lane. hash.c includes this once for each
   path, having defined LANES, NAME(x) and TARGET.

   A page is four 1 KiB chunks under a fixed tree, so all lanes run the same 67 compressions. */

typedef uint32_t NAME(words) __attribute__((vector_size(4 * LANES)));
#define VEC NAME(words)
#define INLINE static inline __attribute__((always_inline)) TARGET

/* Shuffle patterns. The first four stay inside 128-bit blocks, where shuffles are cheapest. */
#if LANES == 4
#define BLOCKS(f) f(0)
#elif LANES == 8
#define BLOCKS(f) f(0), f(4)
#else
#define BLOCKS(f) f(0), f(4), f(8), f(12)
#endif
#define LOW32(b) b, b + LANES, b + 1, b + 1 + LANES
#define HIGH32(b) b + 2, b + 2 + LANES, b + 3, b + 3 + LANES
#define LOW64(b) b, b + 1, b + LANES, b + 1 + LANES
#define HIGH64(b) b + 2, b + 3, b + 2 + LANES, b + 3 + LANES
#define EVEN128(b) 2 * b, 2 * b + 1, 2 * b + 2, 2 * b + 3
#define ODD128(b) 2 * b + 4, 2 * b + 5, 2 * b + 6, 2 * b + 7
#ifdef __clang__
#define SHUFFLE(a, b, pattern) __builtin_shufflevector(a, b, BLOCKS(pattern))
#else
#define SHUFFLE(a, b, pattern) __builtin_shuffle(a, b, (VEC){BLOCKS(pattern)})
#endif

INLINE void NAME(transpose)(VEC *rows) {
    UNROLL for (int i = 0; i < LANES; i += 4) {
        VEC a = SHUFFLE(rows[i], rows[i + 1], LOW32), b = SHUFFLE(rows[i], rows[i + 1], HIGH32);
        VEC c = SHUFFLE(rows[i + 2], rows[i + 3], LOW32), d = SHUFFLE(rows[i + 2], rows[i + 3], HIGH32);
        rows[i] = SHUFFLE(a, c, LOW64);
        rows[i + 1] = SHUFFLE(a, c, HIGH64);
        rows[i + 2] = SHUFFLE(b, d, LOW64);
        rows[i + 3] = SHUFFLE(b, d, HIGH64);
    }
#if LANES > 4
    UNROLL for (int step = 4; step < LANES; step *= 2) {
        UNROLL for (int i = 0; i < LANES - step; i++) {
            if (i & step) continue;
            VEC a = rows[i], b = rows[i + step];
            rows[i] = SHUFFLE(a, b, EVEN128);
            rows[i + step] = SHUFFLE(a, b, ODD128);
        }
    }
#endif
}

INLINE VEC NAME(rotate)(VEC x, int bits) {
#if LANES == 8
    /* AVX2 has no rotation, but one by whole bytes is a single shuffle. */
    if (bits % 8 == 0) {
        VEC first = {BLOCKS(WORD_STARTS)};
        VEC order = first * 0x01010101 + (bits == 16 ? 0x01000302u : 0x00030201u);
        return (VEC)_mm256_shuffle_epi8((__m256i)x, (__m256i)order);
    }
#endif
    return x >> bits | x << (32 - bits);
}

INLINE void NAME(mix)(VEC *v, int a, int b, int c, int d, VEC x, VEC y) {
    v[a] += x + v[b];
    v[d] = NAME(rotate)(v[d] ^ v[a], 16);
    v[c] += v[d];
    v[b] = NAME(rotate)(v[b] ^ v[c], 12);
    v[a] += y + v[b];
    v[d] = NAME(rotate)(v[d] ^ v[a], 8);
    v[c] += v[d];
    v[b] = NAME(rotate)(v[b] ^ v[c], 7);
}

INLINE void NAME(compress)(VEC *chain, const VEC *m, uint32_t counter, uint32_t flags) {
    const VEC none = {0};
    VEC v[16];
    UNROLL for (int i = 0; i < 8; i++) v[i] = chain[i];
    UNROLL for (int i = 0; i < 4; i++) v[8 + i] = none + IV[i];
    v[12] = none + counter;
    v[13] = none;
    v[14] = none + BLOCK;
    v[15] = none + (flags | KEYED_HASH);
    UNROLL for (int round = 0; round < 7; round++) {
        const uint8_t *s = SCHEDULE[round];
        UNROLL for (int i = 0; i < 4; i++)
            NAME(mix)(v, i, 4 + i, 8 + i, 12 + i, m[s[2 * i]], m[s[2 * i + 1]]);
        UNROLL for (int i = 0; i < 4; i++)
            NAME(mix)(v, i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4, m[s[8 + 2 * i]], m[s[9 + 2 * i]]);
    }
    UNROLL for (int i = 0; i < 8; i++) chain[i] = v[i] ^ v[8 + i];
}

INLINE void NAME(start)(VEC *chain, const uint32_t *key) {
    UNROLL for (int i = 0; i < 8; i++) chain[i] = (VEC){0} + key[i];
}

static TARGET void NAME(parent)(const uint32_t *key, const VEC *children, uint32_t flags, VEC *out) {
    NAME(start)(out, key);
    NAME(compress)(out, children, 0, PARENT | flags);
}

static TARGET void NAME(hash)(const uint32_t *key, const uint8_t *const *pages, uint8_t *const *ids) {
    VEC chunks[32], halves[16], root[8];
    for (uint32_t chunk = 0; chunk < 4; chunk++) {
        VEC chain[8];
        NAME(start)(chain, key);
        for (int block = 0; block < 16; block++) {
            size_t offset = chunk * 1024 + block * BLOCK;
            VEC m[16];
            UNROLL for (int part = 0; part < 16; part += LANES) {
                UNROLL for (int lane = 0; lane < LANES; lane++)
                    memcpy(&m[part + lane], pages[lane] + offset + 4 * part, sizeof(VEC));
                NAME(transpose)(m + part);
            }
            UNROLL for (int lane = 0; lane < LANES; lane++)
                __builtin_prefetch((const void *)((uintptr_t)pages[lane] + offset + 4 * BLOCK), 0, 2);
            NAME(compress)(chain, m, chunk, (block == 0 ? CHUNK_START : 0) | (block == 15 ? CHUNK_END : 0));
        }
        memcpy(chunks + 8 * chunk, chain, sizeof chain);
    }
    NAME(parent)(key, chunks, 0, halves);
    NAME(parent)(key, chunks + 16, 0, halves + 8);
    NAME(parent)(key, halves, ROOT, root);
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t id[4] = {root[0][lane], root[1][lane], root[2][lane], root[3][lane]};
        memcpy(ids[lane], id, PS_ID);
    }
}

static TARGET int NAME(is_zero)(const uint8_t *page) {
    if (load64(page)) return 0;
    for (size_t offset = 0; offset < PS_PAGE; offset += 256) {
        uint64_t any = 0;
        for (size_t i = 0; i < 256; i += 8) any |= load64(page + offset + i);
        if (any) return 0;
    }
    return 1;
}

static TARGET void NAME(hash_pages)(const uint32_t *key, const uint8_t *pages, size_t count, uint8_t *ids) {
    const uint8_t *inputs[LANES];
    uint8_t *outputs[LANES], spare[PS_ID];
    int filled = 0;
    for (size_t i = 0; i < count; i++) {
        if (NAME(is_zero)(pages + i * PS_PAGE)) {
            memset(ids + i * PS_ID, 0, PS_ID);
            continue;
        }
        inputs[filled] = pages + i * PS_PAGE;
        outputs[filled++] = ids + i * PS_ID;
        if (filled == LANES) {
            NAME(hash)(key, inputs, outputs);
            filled = 0;
        }
    }
    if (!filled) return;
    for (; filled < LANES; filled++) {
        inputs[filled] = inputs[0];
        outputs[filled] = spare;
    }
    NAME(hash)(key, inputs, outputs);
}

#undef BLOCKS
#undef LANES
#undef NAME
#undef TARGET
