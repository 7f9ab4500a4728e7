/* Casting, quantising and finding magnitudes, as stream/kernels.py defines them. */

#pragma once

#include "floats.h"

AVX2 static bool make_cast(const void *source, Py_ssize_t row, Py_ssize_t column, int count, Run *run) {
    load_from(source, row, column, count, run);
    return true;
}

typedef struct {
    const Matrix *source, *factors; /* a row of factors is either whole, or one value repeated */
    bool multiply;
    Type rounded_to;
} Quantizing;

AVX2 static bool make_quantized(const void *argument, Py_ssize_t row, Py_ssize_t column, int count, Run *run) {
    const Quantizing *job = argument;
    const bool multiply = job->multiply;
    Run other;
    load_from(job->source, row, column, count, run);
    if (job->rounded_to != OTHER) {
        if (!store(run, job->rounded_to, count, (char *)&other)) return false;
        load((char *)&other, job->rounded_to, count, run);
    }
    const char *factors = at(job->factors, row, column);
    __m256 *values = run->vectors;
    if (job->factors->across) {
        load(factors, F32, count, &other);
        EACH_VECTOR(v, count) values[v] = multiply ? values[v] * other.vectors[v] : values[v] / other.vectors[v];
    } else {
        float factor;
        memcpy(&factor, factors, sizeof(factor));
        EACH_VECTOR(v, count) values[v] = multiply ? values[v] * factor : values[v] / factor;
    }
    return true;
}

/* Raises one of `largest` to all of a run's magnitudes, or with `axis` 1 one to each. A NaN counts as the highest. */
AVX2 static void raise_to(int32_t *largest, const Run *run, int count, int axis) {
    if (axis) {
        const int32_t *bits = run->bits;
        for (int i = 0; i < count; i++) largest[i] = Py_MAX(largest[i], bits[i] & INT32_MAX);
        return;
    }
    __m256i lanes = _mm256_set1_epi32(*largest);
    EACH_VECTOR(v, count) lanes = _mm256_max_epi32(lanes, magnitude_bits(run->vectors[v]));
    for (int step = 4; step; step /= 2)
        lanes = _mm256_max_epi32(lanes, _mm256_permutevar8x32_epi32(lanes, (__m256i)((__v8si){0, 1, 2, 3} + step)));
    *largest = _mm256_cvtsi256_si32(lanes);
}

/* One magnitude for each row, or with `axis` 1 for each column. */
AVX2 static bool find_largest(const Matrix *source, int axis, int32_t *largest) {
    Run run;
    for (Py_ssize_t row = 0; row < source->height; row++) {
        for (Py_ssize_t left = 0; left < source->width; left += RUN) {
            const int count = (int)Py_MIN(RUN, source->width - left);
            load_from(source, row, left, count, &run);
            raise_to(&largest[axis ? left : row], &run, count, axis);
        }
    }
    return true;
}
