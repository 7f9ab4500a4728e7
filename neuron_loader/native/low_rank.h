/* Adding a low-rank product, as checkpoint/computed/arithmetic.py defines it. */

#pragma once

#include "floats.h"

/* TOGETHER rows of LANES sums keep both multipliers busy. At rank 16, PANEL columns of a factor fit the first cache. */
enum { TOGETHER = 4, PANEL = 128, HALF = LANES / 2 };

/* Some columns of the right factor on their grids, as `on_grid` puts them: all ranks for one vector, then the next. */
AVX2 static void pack_on_grid(const Matrix *right, Py_ssize_t column, int count, int bits, __m256d *panel) {
    const Py_ssize_t rank = right->height;
    Run run;
    __m256i largest[PANEL / LANES] = {0};
    for (Py_ssize_t k = 0; k < rank; k++) {
        load(at(right, k, column), right->type, count, &run);
        EACH_VECTOR(v, count) {
            const __m256 values = run.vectors[v];
            largest[v] = _mm256_max_epi32(largest[v], magnitude_bits(values));
            panel[(v * rank + k) * 2] = _mm256_cvtps_pd(_mm256_castps256_ps128(values));
            panel[(v * rank + k) * 2 + 1] = _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
        }
    }
    for (int half = 0; half * HALF < count; half++) {
        const __m256d magnitudes = _mm256_cvtps_pd(_mm_loadu_ps((const float *)largest + half * HALF));
        const __m256d power = _mm256_and_pd(magnitudes, _mm256_set1_pd(INFINITY)); /* the exponent alone */
        /* Doubles as large as this are one step apart, so adding it does the rounding. */
        const __m256d large = power * (1.5 * (double)(1LL << (53 - bits)));
        __m256d *values = panel + half / 2 * rank * 2 + half % 2;
        for (Py_ssize_t k = 0; k < rank; k++) values[2 * k] = (values[2 * k] + large) - large;
    }
}

/* Every product and sum is exact, so fusing them changes nothing. */
AVX2 SPECIALISED void add_products(const double *left[TOGETHER], const __m256d *panel, Py_ssize_t rank, Run *runs, int v) {
    __m256d low[TOGETHER] = {0}, high[TOGETHER] = {0};
    _Pragma("GCC unroll 4") for (Py_ssize_t k = 0; k < rank; k++) {
        UNROLLED for (int row = 0; row < TOGETHER; row++) {
            const __m256d factor = _mm256_broadcast_sd(&left[row][k]);
            low[row] = _mm256_fmadd_pd(factor, panel[2 * k], low[row]);
            high[row] = _mm256_fmadd_pd(factor, panel[2 * k + 1], high[row]);
        }
    }
    UNROLLED for (int row = 0; row < TOGETHER; row++)
        runs[row].vectors[v] += _mm256_set_m128(_mm256_cvtpd_ps(high[row]), _mm256_cvtpd_ps(low[row]));
}

/* `left` is on its grid already. `panel` has room for PANEL columns of `right`. */
AVX2 static bool add_low_rank(const Matrix *base, const Matrix *left, const Matrix *right, int bits, __m256d *panel,
                              const Matrix *target) {
    const Py_ssize_t rank = right->height;
    Run runs[TOGETHER];
    for (Py_ssize_t column = 0; column < target->width; column += PANEL) {
        const int count = (int)Py_MIN(PANEL, target->width - column);
        pack_on_grid(right, column, count, bits, panel);
        for (Py_ssize_t top = 0; top < target->height; top += TOGETHER) {
            Py_ssize_t rows[TOGETHER]; /* past the end, the last row is made again */
            const double *factors[TOGETHER];
            for (int row = 0; row < TOGETHER; row++) {
                rows[row] = Py_MIN(top + row, target->height - 1);
                factors[row] = (const double *)at(left, rows[row], 0);
                load_from(base, rows[row], column, count, &runs[row]);
            }
            for (int v = 0; v * LANES < count; v++) add_products(factors, panel + v * rank * 2, rank, runs, v);
            for (int row = 0; row < TOGETHER; row++)
                if (!store(&runs[row], target->type, count, at(target, rows[row], column))) return false;
        }
    }
    return true;
}
