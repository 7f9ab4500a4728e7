/* Expanding quantised codes, as checkpoint/computed/arithmetic.py defines it. */

#pragma once

#include "floats.h"

/* How the codes are stored: as numbers, as fields of words that rows share, or as bytes or nibbles along a row. */
typedef enum { NUMBERS, DOWN_WORDS, BYTES, NIBBLES, NIBBLES_IN_TABLE } Packing;

/* Where the LANES columns of a vector find their scales. Only act-order scatters them. */
typedef enum { IN_ONE_BLOCK, SIDE_BY_SIDE, SCATTERED } Spacing;

typedef struct {
    const Matrix *words, *table, *scales, *zeros;
    const int32_t *row_blocks, *column_blocks;
    Packing packing;
    Spacing spacing;
    const uint8_t *order;
    int fields, bits, offset;
    int first; /* of DOWN_WORDS, the field of the first word in which the first row lies */
} Expanding;

static Spacing spacing_of(const int32_t *blocks, Py_ssize_t count) {
    int32_t off_block = 0, off_side = 0;
    for (Py_ssize_t i = 0; i + LANES <= count; i += LANES) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            off_block |= blocks[i + lane] ^ blocks[i];
            off_side |= blocks[i + lane] ^ (blocks[i] + lane);
        }
    }
    return !off_block ? IN_ONE_BLOCK : !off_side ? SIDE_BY_SIDE : SCATTERED;
}

AVX2 SPECIALISED __m256 spread(const float *values, const int32_t *blocks, Spacing spacing) {
    if (spacing == IN_ONE_BLOCK) return _mm256_set1_ps(values[*blocks]);
    if (spacing == SIDE_BY_SIDE) return _mm256_loadu_ps(&values[*blocks]);
    return _mm256_i32gather_ps(values, _mm256_loadu_si256((const __m256i *)blocks), sizeof(float));
}

/* The fields for the vector `v` of a run, each in the lowest bits of its lane, with others above. */
AVX2 SPECIALISED __v8su fields_of(const char *words, size_t v, __v8su shifts, Packing packing) {
    if (packing == BYTES) return (__v8su)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(words + v * LANES)));
    if (packing == DOWN_WORDS) return (__v8su)_mm256_loadu_si256((const __m256i *)words + v) >> shifts;
    return (__v8su)_mm256_broadcast_ss((const float *)(words + v * LANES / 2)) >> shifts;
}

AVX2 SPECIALISED __m256 look_up(const float table[16], __v8su fields) {
    const __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)fields);
    const __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + LANES), (__m256i)fields);
    return _mm256_blendv_ps(low, high, (__m256)(fields << 28));
}

AVX2 SPECIALISED void expand_as(const Expanding *job, Py_ssize_t row, Py_ssize_t column, int count, Run *run,
                                Packing packing, Spacing spacing) {
    const char *words = NULL;
    __v8su shifts = {0};
    if (packing == NUMBERS) {
        load_from(job->words, row, column, count, run);
    } else if (packing == DOWN_WORDS) {
        const Py_ssize_t field = job->first + row, line = field >> __builtin_ctz(job->fields);
        words = at(job->words, line, column);
        shifts += job->bits * job->order[field & (job->fields - 1)];
    } else {
        const Py_ssize_t word = column >> __builtin_ctz(job->fields);
        words = at(job->words, row, word);
        prefetch_below(job->words, row, word, count >> __builtin_ctz(job->fields));
        UNROLLED for (int i = 0; i < LANES; i++) shifts[i] = 4 * ((i & -job->fields) + job->order[i & (job->fields - 1)]);
    }
    const float *scales = (const float *)at(job->scales, job->row_blocks[row], 0), *table = (const float *)job->table->start;
    const float *zeros = job->zeros->start ? (const float *)at(job->zeros, job->row_blocks[row], 0) : NULL;
    const int32_t *blocks = job->column_blocks + column, mask = (1 << job->bits) - 1, offset = job->offset;
    EACH_VECTOR(v, count) {
        __m256 values = run->vectors[v];
        if (packing != NUMBERS) {
            const __v8su fields = fields_of(words, v, shifts, packing);
            values = packing == NIBBLES_IN_TABLE ? look_up(table, fields)
                                                 : _mm256_cvtepi32_ps((__m256i)(((__v8si)fields & mask) - offset));
        }
        if (zeros) values -= spread(zeros, blocks + v * LANES, spacing);
        run->vectors[v] = values * spread(scales, blocks + v * LANES, spacing);
    }
}

AVX2 SPECIALISED void expand_packed(const Expanding *job, Py_ssize_t row, Py_ssize_t column, int count, Run *run,
                                    Packing packing) {
    switch (job->spacing) {
    case IN_ONE_BLOCK: return expand_as(job, row, column, count, run, packing, IN_ONE_BLOCK);
    case SIDE_BY_SIDE: return expand_as(job, row, column, count, run, packing, SIDE_BY_SIDE);
    case SCATTERED: return expand_as(job, row, column, count, run, packing, SCATTERED);
    }
}

/* `count` is a multiple of LANES. */
AVX2 static bool make_expanded(const void *job, Py_ssize_t row, Py_ssize_t column, int count, Run *run) {
    switch (((const Expanding *)job)->packing) {
    case NUMBERS: expand_packed(job, row, column, count, run, NUMBERS); break;
    case DOWN_WORDS: expand_packed(job, row, column, count, run, DOWN_WORDS); break;
    case BYTES: expand_packed(job, row, column, count, run, BYTES); break;
    case NIBBLES: expand_packed(job, row, column, count, run, NIBBLES); break;
    case NIBBLES_IN_TABLE: expand_packed(job, row, column, count, run, NIBBLES_IN_TABLE); break;
    }
    return true;
}
