/* Transposes a matrix a cache line at a time. Optional: where this does not build, kernels.py uses NumPy.
 *
 * It needs only SSE2, which every x86-64 processor has. Memory is the limit, so wider vectors would buy little.
 */

#include <Python.h>
#include <emmintrin.h>
#include <stdint.h>
#include <string.h>

enum { VECTOR = 16, LINE = 64 };

/* Inlined with `size` known, every loop below unrolls and the vectors stay in registers. */
#define SPECIALISED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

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
    UNROLLED for (int i = 0; i < n; i++) _mm_store_si128((__m128i *)from(target, i, 0, size).start, rows[i]);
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

SPECIALISED void one_by_one(Rows source, Rows target, Py_ssize_t height, Py_ssize_t width, int size) {
    for (Py_ssize_t column = 0; column < width; column++)
        for (Py_ssize_t row = 0; row < height; row++)
            memcpy(from(target, column, row, size).start, from(source, row, column, size).start, size);
}

/* The processor cannot foresee so many rows at once. A prefetch past the end of the matrix does no harm. */
SPECIALISED void prefetch_tile(Rows source, int size) {
    for (int row = 0; row < LINE / size; row++) _mm_prefetch(from(source, row, 0, size).start, _MM_HINT_T1);
}

/* The last tile of a row or a column steps back to fit, and so writes some elements a second time. */
SPECIALISED void matrix(Rows source, Rows target, Py_ssize_t height, Py_ssize_t width, int size) {
    const int n = LINE / size;
    if (height < n || width < n) {
        one_by_one(source, target, height, width, size);
        return;
    }
    for (Py_ssize_t top = 0; top < height; top += n) {
        for (Py_ssize_t left = 0; left < width; left += n) {
            const Py_ssize_t row = Py_MIN(top, height - n), column = Py_MIN(left, width - n);
            prefetch_tile(from(source, row, column + 2 * n, size), size);
            tile(from(source, row, column, size), from(target, column, row, size), size);
        }
    }
    _mm_sfence(); /* the disk and other threads must see those stores */
}

static int has_rows(const Py_buffer *view) {
    return view->ndim == 2 && (view->shape[1] < 2 || view->strides[1] == view->itemsize);
}

static PyObject *transpose(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *from_object, *to_object, *result = NULL;
    Py_buffer in = {0}, out = {0};
    if (!PyArg_ParseTuple(arguments, "OO", &from_object, &to_object) ||
        PyObject_GetBuffer(from_object, &in, PyBUF_STRIDED_RO) || PyObject_GetBuffer(to_object, &out, PyBUF_STRIDED))
        goto done;
    const Py_ssize_t size = in.itemsize;
    if (!has_rows(&in) || !has_rows(&out) || in.shape[0] != out.shape[1] || in.shape[1] != out.shape[0] ||
        size != out.itemsize || (size != 1 && size != 2 && size != 4)) {
        PyErr_SetString(PyExc_ValueError, "the target is not the source's transpose, in rows of 1, 2 or 4 byte elements");
        goto done;
    }
    const Rows source = {in.buf, in.strides[0]}, target = {out.buf, out.strides[0]};
    Py_BEGIN_ALLOW_THREADS
    if (size == 1) matrix(source, target, in.shape[0], in.shape[1], 1);
    if (size == 2) matrix(source, target, in.shape[0], in.shape[1], 2);
    if (size == 4) matrix(source, target, in.shape[0], in.shape[1], 4);
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
done:
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
}

static PyMethodDef methods[] = {{"transpose", transpose, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
