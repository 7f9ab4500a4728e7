/* The Python side of the kernels, which _kernels.pyi describes. Every bound is checked here, before any work. */

#define PY_SSIZE_T_CLEAN
#include "converting.h"
#include "expanding.h"
#include "low_rank.h"
#include "multiplying.h"
#include "rowwise.h"

#include <stdlib.h>

static bool has_avx2;

/* Returns whether the work was done, which it is without the GIL. The disk must see stores that went past the cache. */
#define RETURN_DONE(work)                                                                                              \
    do {                                                                                                               \
        bool done;                                                                                                     \
        Py_BEGIN_ALLOW_THREADS done = (work);                                                                          \
        _mm_sfence();                                                                                                  \
        Py_END_ALLOW_THREADS return PyBool_FromLong(done);                                                             \
    } while (0)

static PyObject *misfit(void) { return PyErr_Format(PyExc_ValueError, "the arguments do not fit one another"); }

static bool holds(const Matrix *matrix, Type type) { return matrix->type == type && has_rows(matrix); }

static bool transposed_copy(const Matrix *source, const Matrix *target) {
    if (source->size > 4 || source->size == 3 || !has_rows(source) || !has_columns(target)) return false;
    const Rows rows = {source->start, source->down}, columns = {target->start, target->across};
    transpose(rows, columns, source->height, source->width, source->size);
    return true;
}

static PyObject *py_transpose(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD source = {0};
    HELD target = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", readable, &source, writable, &target)) return NULL;
    if (!is_shaped(&target, source.height, source.width) || source.size != target.size) return misfit();
    RETURN_DONE(transposed_copy(&source, &target));
}

SPECIALISED __m128i copy_floats(const Matrix *source, const Matrix *target, int size) {
    if (!has_rows(target)) {
        const Rows rows = {source->start, source->down}, columns = {target->start, target->across};
        return tiles(rows, columns, source->height, source->width, size);
    }
    __m128i largest = _mm_setzero_si128();
    for (Py_ssize_t row = 0; row < source->height; row++)
        largest = scan(at(source, row, 0), at(target, row, 0), source->width * size, size, largest);
    return largest;
}

static bool finite_copy(const Matrix *source, const Matrix *target) {
    const Type type = source->type;
    if (type < F32 || type > BF16 || !has_rows(source) || !(has_rows(target) || has_columns(target))) return false;
    const __m128i largest = type == F32 ? copy_floats(source, target, 4) : copy_floats(source, target, 2);
    const __m128i infinity = _mm_set1_epi16(type == F16 ? 0x7C00 : 0x7F80);
    return _mm_movemask_epi8(_mm_cmplt_epi16(largest, infinity)) == 0xFFFF;
}

static PyObject *py_copy_finite(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD source = {0};
    HELD target = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", readable, &source, writable, &target)) return NULL;
    if (!is_shaped(&target, source.height, source.width) || source.type != target.type) return misfit();
    RETURN_DONE(finite_copy(&source, &target));
}

static PyObject *py_cast(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD source = {0};
    HELD target = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", readable, &source, writable, &target)) return NULL;
    if (!is_shaped(&target, source.height, source.width)) return misfit();
    RETURN_DONE(has_avx2 && can_load(&source) && can_store(&target) && fill(&target, make_cast, &source));
}

static PyObject *py_quantize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD source = {0};
    HELD factors = {0};
    HELD target = {0};
    int multiply;
    const char *rounded_to;
    if (!PyArg_ParseTuple(arguments, "O&O&pzO&", readable, &source, readable, &factors, &multiply, &rounded_to,
                          writable, &target))
        return NULL;
    const Type first = !rounded_to ? OTHER : !strcmp(rounded_to, "F16") ? F16 : !strcmp(rounded_to, "BF16") ? BF16 : F32;
    if (!is_shaped(&target, source.height, source.width) || !is_shaped(&factors, source.height, source.width) ||
        factors.type != F32 || first == F32)
        return misfit();
    const Quantizing job = {&source, &factors, multiply, first};
    const bool suits = can_load(&source) && can_store(&target) && (!factors.across || has_rows(&factors));
    RETURN_DONE(has_avx2 && suits && fill(&target, make_quantized, &job));
}

static PyObject *py_largest(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD source = {0};
    HELD target = {0};
    int axis;
    if (!PyArg_ParseTuple(arguments, "O&pO&", readable, &source, &axis, writable, &target)) return NULL;
    if (!holds(&target, F32) || !is_shaped(&target, 1, axis ? source.width : source.height)) return misfit();
    RETURN_DONE(has_avx2 && can_load(&source) && find_largest(&source, axis, (int32_t *)target.start));
}

static bool are_blocks(const Matrix *indexes, Py_ssize_t length, Py_ssize_t count) {
    if (!holds(indexes, I32) || !is_shaped(indexes, 1, length)) return false;
    const uint32_t *blocks = (const uint32_t *)indexes->start, limit = (uint32_t)Py_MIN(count, INT32_MAX);
    uint32_t outside = 0;
    for (Py_ssize_t i = 0; i < length; i++) outside |= blocks[i] >= limit;
    return !outside;
}

/* Whether the words hold every code of the target, and any table has a value for each. */
static bool codes_cover(const Expanding *job, int axis, const Matrix *target) {
    const Matrix *words = job->words, *table = job->table;
    if (table->start && !(axis && job->bits == 4 && holds(table, F32) && is_shaped(table, 1, 16))) return false;
    if (!job->fields) return is_shaped(words, target->height, target->width);
    for (int i = 0; i < job->fields; i++)
        if (job->order[i] >= job->fields) return false;
    if (job->bits * job->fields != 8 * words->size) return false;
    if (axis) return words->height == target->height && words->width * job->fields == target->width;
    return words->width == target->width && job->first >= 0 && job->first + target->height <= words->height * job->fields;
}

static bool choose_packing(Expanding *job, int axis) {
    const int size = job->words->size;
    job->packing = !job->fields ? NUMBERS : !axis ? DOWN_WORDS : job->bits == 8 ? BYTES : NIBBLES;
    if (job->table->start) job->packing = NIBBLES_IN_TABLE;
    switch (job->packing) {
    case NUMBERS: return can_load(job->words);
    case DOWN_WORDS: return size == 4 && job->bits <= 8;
    case BYTES: return size == 4 && !memcmp(job->order, "\0\1\2\3", 4);
    default: return (size == 1 || size == 4) && job->bits == 4;
    }
}

static PyObject *py_expand(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD words = {0};
    HELD table = {0};
    HELD scales = {0};
    HELD zeros = {0};
    HELD rows = {0};
    HELD columns = {0};
    HELD target = {0};
    Expanding job = {.words = &words, .table = &table, .scales = &scales, .zeros = &zeros};
    Py_ssize_t fields;
    int axis;
    if (!PyArg_ParseTuple(arguments, "(O&y#pii)O&O&O&(O&O&)O&", readable, &words, &job.order, &fields, &axis,
                          &job.first, &job.offset, optional, &table, readable, &scales, optional, &zeros, readable,
                          &rows, readable, &columns, writable, &target))
        return NULL;
    if (fields > 8 * words.size) return misfit();
    job.fields = (int)fields;
    job.bits = fields ? 8 * words.size / job.fields : 0;
    if (!codes_cover(&job, axis, &target) || !holds(&scales, F32) ||
        (zeros.start && !(holds(&zeros, F32) && is_shaped(&zeros, scales.height, scales.width))) ||
        !are_blocks(&rows, target.height, scales.height) || !are_blocks(&columns, target.width, scales.width))
        return misfit();
    job.row_blocks = (const int32_t *)rows.start;
    job.column_blocks = (const int32_t *)columns.start;
    job.spacing = spacing_of(job.column_blocks, target.width);
    const bool suits = choose_packing(&job, axis) && has_rows(&words) && can_store(&target) && target.width % LANES == 0;
    RETURN_DONE(has_avx2 && suits && fill(&target, make_expanded, &job));
}

static void free_panel(__m256d **panel) { free(*panel); }

static PyObject *py_add_low_rank(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD base = {0};
    HELD left = {0};
    HELD right = {0};
    HELD target = {0};
    int bits;
    if (!PyArg_ParseTuple(arguments, "O&O&O&iO&", readable, &base, readable, &left, readable, &right, &bits, writable,
                          &target))
        return NULL;
    if (!is_shaped(&target, base.height, base.width) || !is_shaped(&left, base.height, right.height) ||
        right.width != base.width || bits < 1 || bits > 26)
        return misfit();
    __attribute__((cleanup(free_panel))) __m256d *panel = aligned_alloc(LINE, right.height * PANEL * sizeof(double));
    const bool suits = can_load(&base) && holds(&left, F64) && can_load(&right) && can_store(&target) && has_rows(&target);
    RETURN_DONE(has_avx2 && suits && panel && add_low_rank(&base, &left, &right, bits, panel, &target));
}

static PyObject *py_add_product(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD inputs = {0};
    HELD weights = {0};
    HELD target = {0};
    int inputs_first;
    if (!PyArg_ParseTuple(arguments, "O&O&pO&", readable, &inputs, readable, &weights, &inputs_first, writable, &target))
        return NULL;
    const bool fits = inputs_first ? is_shaped(&weights, inputs.width, target.width)
                                   : is_shaped(&weights, target.width, inputs.width);
    if (!fits || inputs.height != target.height) return misfit();
    const bool suits = holds(&inputs, F32) && holds(&target, F32);
    RETURN_DONE(has_avx2 && suits && add_product(&inputs, &weights, inputs_first, &target));
}

static PyObject *py_softmax(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD mask = {0};
    HELD target = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", readable, &mask, writable, &target)) return NULL;
    if (mask.width != target.width || !mask.height || target.height % mask.height) return misfit();
    RETURN_DONE(has_avx2 && holds(&mask, F32) && holds(&target, F32) && softmax(&mask, &target));
}

static PyObject *py_rms_norm(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD source = {0};
    HELD weight = {0};
    HELD target = {0};
    float epsilon;
    if (!PyArg_ParseTuple(arguments, "O&O&fO&", readable, &source, readable, &weight, &epsilon, writable, &target))
        return NULL;
    if (!is_shaped(&target, source.height, source.width) || !is_shaped(&weight, 1, source.width)) return misfit();
    const bool suits = holds(&source, F32) && holds(&weight, F32) && holds(&target, F32);
    RETURN_DONE(has_avx2 && suits && rms_norm(&source, row_of(&weight, 0), epsilon, &target));
}

static PyObject *py_rotate_halves(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD cos = {0};
    HELD sin = {0};
    HELD target = {0};
    Py_ssize_t head_dim;
    if (!PyArg_ParseTuple(arguments, "O&O&nO&", readable, &cos, readable, &sin, &head_dim, writable, &target))
        return NULL;
    if (!is_shaped(&sin, cos.height, cos.width) || cos.height != target.height || head_dim < Py_MAX(1, 2 * cos.width) ||
        target.width % head_dim)
        return misfit();
    const bool suits = holds(&cos, F32) && holds(&sin, F32) && holds(&target, F32);
    RETURN_DONE(has_avx2 && suits && rotate_halves(&cos, &sin, head_dim, &target));
}

static PyObject *py_silu_times(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HELD factors = {0};
    HELD target = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", readable, &factors, writable, &target)) return NULL;
    if (!is_shaped(&target, factors.height, factors.width)) return misfit();
    RETURN_DONE(has_avx2 && holds(&factors, F32) && holds(&target, F32) && silu_times(&factors, &target));
}

static int choose_instructions(PyObject *module) {
    has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* every such processor has F16C */
    return PyModule_AddObjectRef(module, "HAS_AVX2", has_avx2 ? Py_True : Py_False);
}

static PyMethodDef methods[] = {
    {"transpose", py_transpose, METH_VARARGS, NULL},
    {"copy_finite", py_copy_finite, METH_VARARGS, NULL},
    {"cast", py_cast, METH_VARARGS, NULL},
    {"quantize", py_quantize, METH_VARARGS, NULL},
    {"largest", py_largest, METH_VARARGS, NULL},
    {"expand", py_expand, METH_VARARGS, NULL},
    {"add_low_rank", py_add_low_rank, METH_VARARGS, NULL},
    {"add_product", py_add_product, METH_VARARGS, NULL},
    {"softmax", py_softmax, METH_VARARGS, NULL},
    {"rms_norm", py_rms_norm, METH_VARARGS, NULL},
    {"rotate_halves", py_rotate_halves, METH_VARARGS, NULL},
    {"silu_times", py_silu_times, METH_VARARGS, NULL},
    {0},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, choose_instructions}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
