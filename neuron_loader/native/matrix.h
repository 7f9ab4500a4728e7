/* A NumPy array as the kernels see it, by way of the buffer protocol. */

#pragma once

#include <Python.h>
#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Inlined with their sizes and types known, loops unroll and vectors stay in registers. */
#define SPECIALISED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef enum { OTHER, F32, F16, BF16, F8_E4M3, F8_E5M2, I8, I32, F64 } Type;

typedef struct {
    Py_buffer view;
    char *start; /* NULL for None */
    Py_ssize_t height, width, down, across; /* the last two are strides, in bytes */
    int size;
    Type type;
} Matrix;

/* bf16 and fp8 arrive as one-field structures, which dtypes.carrier names. */
static Type type_of(const char *format) {
    static const char *const formats[] = {
        [F32] = "f", [F16] = "e", [BF16] = "T{2x:BF16:}", [F8_E4M3] = "T{1x:F8_E4M3:}", [F8_E5M2] = "T{1x:F8_E5M2:}",
        [I8] = "b",  [I32] = "i", [F64] = "d",
    };
    for (Type type = F32; type <= F64; type++)
        if (!strcmp(format + (format[0] == '='), formats[type])) return type;
    return OTHER;
}

/* A vector is taken as one row. */
static int take(PyObject *object, Matrix *matrix, int flags) {
    Py_buffer *view = &matrix->view;
    if (PyObject_GetBuffer(object, view, flags)) return 0;
    if (view->ndim != 1 && view->ndim != 2) {
        PyErr_SetString(PyExc_ValueError, "a vector or a matrix is needed");
        return 0;
    }
    const int last = view->ndim - 1;
    matrix->start = view->buf;
    matrix->height = last ? view->shape[0] : 1;
    matrix->width = view->shape[last];
    matrix->down = view->strides[0];
    matrix->across = view->strides[last];
    matrix->size = (int)view->itemsize;
    matrix->type = type_of(view->format);
    return 1;
}

/* Converters for PyArg_ParseTuple's "O&". A HELD matrix gives its buffer back when it goes out of scope. */
static int readable(PyObject *object, void *matrix) { return take(object, matrix, PyBUF_RECORDS_RO); }
static int writable(PyObject *object, void *matrix) { return take(object, matrix, PyBUF_RECORDS); }
static int optional(PyObject *object, void *matrix) { return object == Py_None || readable(object, matrix); }
static void release(Matrix *matrix) { PyBuffer_Release(&matrix->view); }
#define HELD __attribute__((cleanup(release))) Matrix

SPECIALISED char *at(const Matrix *matrix, Py_ssize_t row, Py_ssize_t column) {
    return matrix->start + row * matrix->down + column * matrix->across;
}

static bool has_rows(const Matrix *matrix) { return matrix->across == matrix->size || matrix->width < 2; }
static bool has_columns(const Matrix *matrix) { return matrix->down == matrix->size || matrix->height < 2; }

static bool is_shaped(const Matrix *matrix, Py_ssize_t height, Py_ssize_t width) {
    return matrix->height == height && matrix->width == width;
}
