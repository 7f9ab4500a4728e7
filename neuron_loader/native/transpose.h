/* Transposes a matrix a cache line at a time.
 *
 * It needs only SSE2, which every x86-64 processor has. Memory is the limit, so wider vectors would buy little.
 */

#pragma once

#include "matrix.h"

enum { VECTOR = 16, LINE = 64 };

typedef struct {
    char *start;
    Py_ssize_t stride;
} Rows;

SPECIALISED Rows from(Rows matrix, Py_ssize_t row, Py_ssize_t column, int size) {
    return (Rows){matrix.start + row * matrix.stride + column * size, matrix.stride};
}

SPECIALISED void interleave(__m128i a, __m128i b, __m128i *pair, int size) {
    pair[0] = size == 1 ? _mm_unpacklo_epi8(a, b) : size == 2 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
    pair[1] = size == 1 ? _mm_unpackhi_epi8(a, b) : size == 2 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
}

/* A square one vector wide. Riffling its two halves together log2(n) times transposes it. */
SPECIALISED void square(Rows source, Rows target, int size) {
    const int n = VECTOR / size;
    __m128i rows[VECTOR], riffled[VECTOR];
    UNROLLED for (int i = 0; i < n; i++) rows[i] = _mm_loadu_si128((__m128i *)from(source, i, 0, size).start);
    UNROLLED for (int round = 0; round < __builtin_ctz(n); round++) {
        UNROLLED for (int i = 0; i < n / 2; i++) interleave(rows[i], rows[i + n / 2], &riffled[2 * i], size);
        UNROLLED for (int i = 0; i < n; i++) rows[i] = riffled[i];
    }
    UNROLLED for (int i = 0; i < n; i++) _mm_storeu_si128((__m128i *)from(target, i, 0, size).start, rows[i]);
}

/* A square one cache line wide. A whole, aligned line is stored past the cache, which saves reading it first. */
SPECIALISED void tile(Rows source, Rows target, int size) {
    const int n = LINE / size;
    __m128i lines[LINE * LINE / VECTOR];
    Rows scratch = {(char *)lines, LINE};
    for (int row = 0; row < n; row += VECTOR / size)
        for (int column = 0; column < n; column += VECTOR / size)
            square(from(source, row, column, size), from(scratch, column, row, size), size);
    for (int row = 0; row < n; row++) {
        char *line = from(target, row, 0, size).start;
        __m128i *made = &lines[row * LINE / VECTOR];
        if ((uintptr_t)line % LINE) {
            memcpy(line, made, LINE);
        } else {
            UNROLLED for (int i = 0; i < LINE / VECTOR; i++) _mm_stream_si128((__m128i *)line + i, made[i]);
        }
    }
}

/* For a matrix too thin for a tile, such as a rank's share of an expert. */
SPECIALISED void thin(Rows source, Rows target, Py_ssize_t height, Py_ssize_t width, int size) {
    const int n = Py_MIN(height, width) < VECTOR / size ? 1 : VECTOR / size;
    for (Py_ssize_t left = 0; left < width; left += n) {
        for (Py_ssize_t top = 0; top < height; top += n) {
            const Py_ssize_t row = Py_MIN(top, height - n), column = Py_MIN(left, width - n);
            const Rows in = from(source, row, column, size), out = from(target, column, row, size);
            n == 1 ? (void)memcpy(out.start, in.start, size) : square(in, out, size);
        }
    }
}

/* The processor cannot foresee so many rows at once. A prefetch past the end of the matrix does no harm. */
SPECIALISED void prefetch_tile(Rows source, int size) {
    for (int row = 0; row < LINE / size; row++) _mm_prefetch(from(source, row, 0, size).start, _MM_HINT_T1);
}

/* The last tile of a row or a column steps back to fit, and so writes some elements a second time. */
SPECIALISED void tiles(Rows source, Rows target, Py_ssize_t height, Py_ssize_t width, int size) {
    const int n = LINE / size;
    if (height < n || width < n) {
        thin(source, target, height, width, size);
        return;
    }
    for (Py_ssize_t top = 0; top < height; top += n) {
        for (Py_ssize_t left = 0; left < width; left += n) {
            const Py_ssize_t row = Py_MIN(top, height - n), column = Py_MIN(left, width - n);
            prefetch_tile(from(source, row, column + 2 * n, size), size);
            tile(from(source, row, column, size), from(target, column, row, size), size);
        }
    }
}

/* `height` rows of `width` elements become `width` rows. */
static void transpose(Rows source, Rows target, Py_ssize_t height, Py_ssize_t width, int size) {
    if (size == 1) tiles(source, target, height, width, 1);
    if (size == 2) tiles(source, target, height, width, 2);
    if (size == 4) tiles(source, target, height, width, 4);
}
