/* Moves a run of values between their stored type and float32, with AVX2. All arithmetic is done on such runs. */

#pragma once

#include "transpose.h"

#define AVX2 __attribute__((target("avx2,f16c,fma")))
#define EACH_VECTOR(v, count) _Pragma("GCC unroll 4") for (size_t v = 0; v < ((size_t)(count) + LANES - 1) / LANES; v++)

/* A run's floats stay in the first cache, and are stored a GROUP at a time, which fills a vector even with bytes.
 * STRIP rows of any type transpose into whole cache lines. */
enum { LANES = 8, GROUP = 4 * LANES, RUN = 256, STRIP = 64, ROWS_AHEAD = 8 };

typedef union {
    float floats[RUN];
    int32_t bits[RUN];
    __m256 vectors[RUN / LANES];
} Run;

static bool can_load(const Matrix *matrix) { return F32 <= matrix->type && matrix->type <= I8 && has_rows(matrix); }

static bool can_store(const Matrix *matrix) {
    const Type type = matrix->type;
    return F32 <= type && type <= I8 && type != F8_E5M2 && (has_rows(matrix) || has_columns(matrix));
}

AVX2 SPECIALISED __m256i magnitude_bits(__m256 values) {
    return _mm256_castps_si256(values) & _mm256_set1_epi32(0x7FFFFFFF);
}

AVX2 SPECIALISED __m256 load_vector(const char *from, Type type) {
    if (type == F32) return _mm256_loadu_ps((const float *)from);
    if (type == F16) return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
    if (type == BF16) return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)), 16);
    const __m128i bytes = _mm_loadl_epi64((const __m128i *)from);
    if (type == I8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
    const __m128i high = _mm_unpacklo_epi8(_mm_setzero_si128(), bytes);
    if (type == F8_E5M2) return _mm256_cvtph_ps(high); /* which is the top half of an f16 */
    /* With one more bit of exponent, an e4m3 is an f16 that is 256 times too small. */
    const __m128i halves = _mm_srai_epi16(high, 1) & _mm_set1_epi16(~0x4000);
    const __m128i is_nan = _mm_cmpeq_epi16(high & _mm_set1_epi16(0x7F00), _mm_set1_epi16(0x7F00));
    return _mm256_cvtph_ps(halves | is_nan) * 256.0f;
}

AVX2 SPECIALISED __m256i bf16_of(__m256 values) {
    const __v8su bits = (__v8su)values;
    return (__m256i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* Without its sign. Floats near `large` are as far apart as e4m3's are near the value, so an addition rounds it and
 * leaves its number of steps in the lowest bits. BIAS there cancels the exponent of the subnormals' `large`. */
AVX2 SPECIALISED __m256i e4m3_of(__m256 values) {
    enum { SHIFT = 23 - 3, BIAS = -(127 - 6 + SHIFT) * 8 & 0xFF };
    const __m256 power = _mm256_max_ps(_mm256_and_ps(values, _mm256_set1_ps(INFINITY)), _mm256_set1_ps(0x1p-6f));
    const __v8su large = (__v8su)power + ((SHIFT << 23) + BIAS);
    const __v8su steps = (__v8su)((__m256)magnitude_bits(values) + (__m256)large);
    return (__m256i)((steps + (large >> SHIFT)) & 0x7F);
}

/* Packing saturates, and keeps to each half of a vector, so the result is put back in order. */
AVX2 SPECIALISED __m256i bytes_of(const __m256i words[4]) {
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

AVX2 SPECIALISED void store_group(const __m256 values[4], char *to, Type type) {
    __m256i words[4];
    UNROLLED for (int v = 0; v < 4; v++) {
        if (type == F32) _mm256_storeu_ps((float *)to + v * LANES, values[v]);
        if (type == F16) _mm_storeu_si128((__m128i *)to + v, _mm256_cvtps_ph(values[v], _MM_FROUND_TO_NEAREST_INT));
        words[v] = type == BF16 ? bf16_of(values[v]) : type == I8 ? _mm256_cvtps_epi32(values[v]) : e4m3_of(values[v]);
    }
    UNROLLED for (int v = 0; type == BF16 && v < 2; v++) {
        const __m256i halves = _mm256_packus_epi32(words[2 * v], words[2 * v + 1]);
        _mm256_storeu_si256((__m256i *)to + v, _mm256_permute4x64_epi64(halves, _MM_SHUFFLE(3, 1, 2, 0)));
    }
    if (type == I8) _mm256_storeu_si256((__m256i *)to, bytes_of(words));
    if (type == F8_E4M3) {
        const __m256i signs = bytes_of((const __m256i *)values) & _mm256_set1_epi8(-128);
        _mm256_storeu_si256((__m256i *)to, bytes_of(words) | signs);
    }
}

SPECIALISED int size_of(Type type) { return type == F32 ? 4 : type == F16 || type == BF16 ? 2 : 1; }

/* The least magnitude that may round to something that the type cannot hold. */
SPECIALISED float limit_of(Type type) {
    return type == F16 ? 65520.0f : type == BF16 ? 0x1.FFp127f : type == I8 ? 127.5f : type == F8_E4M3 ? 464.0f : INFINITY;
}

AVX2 SPECIALISED void load_as(const char *from, Type type, size_t count, Run *run) {
    const size_t size = size_of(type), whole = count - count % LANES;
    EACH_VECTOR(v, whole) run->vectors[v] = load_vector(from + v * LANES * size, type);
    if (whole < count) {
        char rest[sizeof(__m256)] = {0};
        memcpy(rest, from + whole * size, (count - whole) * size);
        run->vectors[whole / LANES] = load_vector(rest, type);
    }
}

AVX2 SPECIALISED bool store_as(Run *run, Type type, size_t count, char *to) {
    const size_t size = size_of(type), spare = -count % GROUP;
    char padded[sizeof(Run)], *start = spare ? padded : to;
    if (spare) memset(&run->floats[count], 0, spare * sizeof(float));
    __m256i largest = _mm256_setzero_si256(); /* without their signs, floats sort as integers do, with NaN on top */
    for (size_t i = 0; i < count; i += GROUP) {
        __m256 values[4];
        UNROLLED for (int v = 0; v < 4; v++) {
            values[v] = run->vectors[i / LANES + v];
            largest = _mm256_max_epi32(largest, magnitude_bits(values[v]));
        }
        store_group(values, start + i * size, type);
    }
    if (spare) memcpy(to, padded, count * size);
    return _mm256_movemask_ps((__m256)((__m256)largest < limit_of(type))) == 0xFF;
}

/* The last vector is filled up with zeros. */
AVX2 static void load(const char *from, Type type, int count, Run *run) {
    switch (type) {
    case F32: return load_as(from, F32, count, run);
    case F16: return load_as(from, F16, count, run);
    case BF16: return load_as(from, BF16, count, run);
    case F8_E4M3: return load_as(from, F8_E4M3, count, run);
    case F8_E5M2: return load_as(from, F8_E5M2, count, run);
    default: return load_as(from, I8, count, run);
    }
}

/* Rounds to the nearest, ties to even. False if a value is not finite or does not fit: what was stored is then void. */
AVX2 static bool store(Run *run, Type type, int count, char *to) {
    switch (type) {
    case F32: return store_as(run, F32, count, to);
    case F16: return store_as(run, F16, count, to);
    case BF16: return store_as(run, BF16, count, to);
    case F8_E4M3: return store_as(run, F8_E4M3, count, to);
    default: return store_as(run, I8, count, to);
    }
}

/* Runs are too short for the processor to foresee the next. A prefetch past the end of a matrix does no harm. */
SPECIALISED void prefetch_below(const Matrix *matrix, Py_ssize_t row, Py_ssize_t column, int count) {
    const char *start = at(matrix, row + ROWS_AHEAD, column);
    const char *end = start + count * matrix->size;
    for (start -= (uintptr_t)start % LINE; start < end; start += LINE) _mm_prefetch(start, _MM_HINT_T1);
}

AVX2 static void load_from(const Matrix *matrix, Py_ssize_t row, Py_ssize_t column, int count, Run *run) {
    prefetch_below(matrix, row, column, count);
    load(at(matrix, row, column), matrix->type, count, run);
}

/* Makes the values of a target's row from `column` on, which is a multiple of LANES. False gives up. */
typedef bool Maker(const void *job, Py_ssize_t row, Py_ssize_t column, int count, Run *run);

/* A transposed target is filled by way of a tile that never leaves the cache. */
AVX2 static bool fill(const Matrix *target, Maker *make, const void *job) {
    Run run, tile[STRIP];
    const Rows rows = {(char *)tile, RUN * target->size + (target->size < 4) * LINE};
    const bool direct = has_rows(target);
    const int strip = direct ? 1 : (int)Py_MIN(STRIP, target->height);
    for (Py_ssize_t next = 0; next < target->height; next += strip) {
        const Py_ssize_t top = Py_MIN(next, target->height - strip); /* the last strip steps back to fit */
        for (Py_ssize_t left = 0; left < target->width; left += RUN) {
            const int count = (int)Py_MIN(RUN, target->width - left);
            for (int row = 0; row < strip; row++) {
                char *to = direct ? at(target, top, left) : rows.start + row * rows.stride;
                if (!make(job, top + row, left, count, &run) || !store(&run, target->type, count, to)) return false;
            }
            if (!direct) transpose(rows, (Rows){at(target, top, left), target->across}, strip, count, target->size);
        }
    }
    return true;
}
