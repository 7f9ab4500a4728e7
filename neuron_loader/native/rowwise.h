/* The CPU model's steps between its products. Each passes once over a row of float32, where NumPy needs several. */

#pragma once

#include "multiplying.h"

#define EACH_LANES(i, count) for (Py_ssize_t i = 0; i < (count); i += LANES)

SPECIALISED float *row_of(const Matrix *matrix, Py_ssize_t row) { return (float *)at(matrix, row, 0); }

/* The lanes that lie within a row of which `left` values remain. */
AVX2 SPECIALISED __m256i within(Py_ssize_t left) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)Py_MIN(left, LANES)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

AVX2 SPECIALISED __m256 get(const float *from, Py_ssize_t left, float past_the_end) {
    if (left >= LANES) return _mm256_loadu_ps(from);
    return _mm256_blendv_ps(_mm256_set1_ps(past_the_end), _mm256_maskload_ps(from, within(left)), (__m256)within(left));
}

AVX2 SPECIALISED void put(float *to, Py_ssize_t left, __m256 values) {
    if (left >= LANES) _mm256_storeu_ps(to, values);
    else _mm256_maskstore_ps(to, within(left), values);
}

/* e**x for x <= 0, as 2**n times a Taylor series, which is within float32's rounding. A NaN stays one. Results below
 * e**-60 are zero: they change no sum, and their products would be subnormal, which is slow. */
AVX2 SPECIALISED __m256 exp_of_negative(__m256 x) {
    static const float series[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    const __m256 negligible = (__m256)(x < -60.0f);
    x = _mm256_andnot_ps(negligible, x);
    const __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 rest = _mm256_fnmadd_ps(n, _mm256_set1_ps(0x1.62E43p-1f), x); /* ln 2, in two parts */
    rest = _mm256_fnmadd_ps(n, _mm256_set1_ps(-0x1.05C61p-29f), rest);
    __m256 sum = _mm256_set1_ps(1 / 5040.0f);
    UNROLLED for (int i = 0; i < 7; i++) sum = _mm256_fmadd_ps(sum, rest, _mm256_set1_ps(series[i]));
    const __m256 power = (__m256)(((__v8su)_mm256_cvtps_epi32(n) + 127) << 23);
    return _mm256_andnot_ps(negligible, sum * power);
}

AVX2 static bool softmax(const Matrix *mask, const Matrix *target) {
    const Py_ssize_t width = target->width;
    for (Py_ssize_t row = 0; row < target->height; row++) {
        float *x = row_of(target, row), largest = -INFINITY;
        const float *added = row_of(mask, row % mask->height);
        __m256 tops = _mm256_set1_ps(-INFINITY), sums = _mm256_setzero_ps();
        EACH_LANES(i, width) {
            const __m256 scores = get(x + i, width - i, -INFINITY) + get(added + i, width - i, 0);
            put(x + i, width - i, scores);
            tops = _mm256_max_ps(scores, tops);
        }
        UNROLLED for (int lane = 0; lane < LANES; lane++) largest = Py_MAX(largest, tops[lane]);
        EACH_LANES(i, width) {
            const __m256 powers = exp_of_negative(get(x + i, width - i, -INFINITY) - largest);
            put(x + i, width - i, powers);
            sums += powers;
        }
        const float share = 1 / sum_of_lanes(sums);
        EACH_LANES(i, width) put(x + i, width - i, get(x + i, width - i, 0) * share);
    }
    return true;
}

AVX2 static bool rms_norm(const Matrix *source, const float *weight, float epsilon, const Matrix *target) {
    const Py_ssize_t width = target->width;
    for (Py_ssize_t row = 0; row < target->height; row++) {
        const float *x = row_of(source, row);
        float *y = row_of(target, row);
        __m256 squares = _mm256_setzero_ps();
        EACH_LANES(i, width) squares += get(x + i, width - i, 0) * get(x + i, width - i, 0);
        const float factor = 1 / _mm_sqrt_ss(_mm_set_ss(sum_of_lanes(squares) / (float)width + epsilon))[0];
        EACH_LANES(i, width) put(y + i, width - i, get(x + i, width - i, 0) * factor * get(weight + i, width - i, 0));
    }
    return true;
}

AVX2 static bool rotate_halves(const Matrix *cos, const Matrix *sin, Py_ssize_t head_dim, const Matrix *target) {
    const Py_ssize_t count = cos->width;
    for (Py_ssize_t row = 0; row < target->height; row++) {
        for (Py_ssize_t head = 0; head < target->width; head += head_dim) {
            float *reals = row_of(target, row) + head, *imaginaries = reals + count;
            EACH_LANES(i, count) {
                const __m256 c = get(row_of(cos, row) + i, count - i, 0), s = get(row_of(sin, row) + i, count - i, 0);
                const __m256 real = get(reals + i, count - i, 0), imaginary = get(imaginaries + i, count - i, 0);
                put(reals + i, count - i, real * c - imaginary * s);
                put(imaginaries + i, count - i, imaginary * c + real * s);
            }
        }
    }
    return true;
}

/* The sigmoid of x is 1 / (1 + e**-x), and also e**x / (1 + e**x). One of the two cannot overflow. */
AVX2 static bool silu_times(const Matrix *factors, const Matrix *target) {
    const Py_ssize_t width = target->width;
    for (Py_ssize_t row = 0; row < target->height; row++) {
        float *gates = row_of(target, row);
        const float *ups = row_of(factors, row);
        EACH_LANES(i, width) {
            const __m256 x = get(gates + i, width - i, 0), power = exp_of_negative(-(__m256)magnitude_bits(x));
            const __m256 sigmoid = _mm256_blendv_ps(_mm256_set1_ps(1), power, x) / (1 + power);
            put(gates + i, width - i, x * sigmoid * get(ups + i, width - i, 0));
        }
    }
    return true;
}
