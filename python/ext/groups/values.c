/* The arguments of collectives that are not buffers. */
#include "groups/groups.h"

#include <strings.h>

int parse_int(PyObject *value, const char *name, int64_t most, int64_t *number)
{
    if (!value)
        return 0;
    if (!PyIndex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be an integer, not %s", name,
                     Py_TYPE(value)->tp_name);
        return -1;
    }
    int overflow;
    *number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (*number == -1 && PyErr_Occurred())
        return -1;
    if (!overflow && *number <= most && *number >= -most)
        return 0;
    PyErr_Format(PyExc_ValueError, "%s is out of range: %R", name, value);
    return -1;
}

int parse_rank(PyObject *value, const char *name, int *rank)
{
    int64_t number = *rank;
    if (parse_int(value, name, INT_MAX, &number) < 0)
        return -1;
    *rank = (int)number;
    return 0;
}

/* Gives the place of `value` among `words`, whatever its case, or -1. */
static int parse_word(PyObject *value, const char *name, const char *const *words,
                      const char *choices)
{
    const char *text = PyUnicode_Check(value) ? PyUnicode_AsUTF8(value) : NULL;
    PyErr_Clear();
    for (int i = 0; text && words[i]; i++) {
        const char *word = text + strspn(text, " ");
        size_t length = strlen(words[i]);
        if (!strncasecmp(word, words[i], length) && !word[length + strspn(word + length, " ")])
            return i;
    }
    PyErr_Format(PyUnicode_Check(value) ? PyExc_ValueError : PyExc_TypeError,
                 "%s must be %s, not %R", name, choices, value);
    return -1;
}

int parse_operator(PyObject *value, tow_operator *how)
{
    static const char *const words[] = {"sum",  "product", "min",  "max", "avg",
                                        "band", "bor",     "bxor", NULL};
    if (!value)
        return 0;
    int found = parse_word(value, "op", words,
                           "'sum', 'product', 'min', 'max', 'avg', 'band', 'bor' or 'bxor'");
    if (found >= 0)
        *how = (tow_operator)found;
    return found < 0 ? -1 : 0;
}

int parse_algorithm(PyObject *value, tow_algorithm *algorithm)
{
    static const char *const words[] = {"ring", "doubling", "halving", NULL};
    if (!value || value == Py_None)
        return 0;
    int found = parse_word(value, "algorithm", words, "None, 'ring', 'doubling' or 'halving'");
    if (found >= 0)
        *algorithm = (tow_algorithm)(TOW_RING + found);
    return found < 0 ? -1 : 0;
}

int parse_tag_and_timeout(PyObject *tag, PyObject *timeout, tow_collective_options *options)
{
    tow_op_options timed = TOW_OP_OPTIONS_INIT;
    *options = (tow_collective_options)TOW_COLLECTIVE_OPTIONS_INIT;
    if (parse_u64(tag, "tag", &options->tag) < 0 || parse_timeout(timeout, &timed) < 0)
        return -1;
    options->timeout = timed.timeout;
    return 0;
}

static int read_counts(PyObject *items, const char *name, int size, size_t scale, size_t **counts)
{
    if (PyTuple_GET_SIZE(items) != size) {
        PyErr_Format(PyExc_ValueError, "%s has %zd entries: give one for each of the %d ranks",
                     name, PyTuple_GET_SIZE(items), size);
        return -1;
    }
    *counts = PyMem_New(size_t, size);
    if (!*counts) {
        PyErr_NoMemory();
        return -1;
    }
    for (int rank = 0; rank < size; rank++) {
        uint64_t count = 0;
        if (parse_u64(PyTuple_GET_ITEM(items, rank), "a count", &count) < 0)
            return -1;
        if (__builtin_mul_overflow(count, scale, &(*counts)[rank]))
            (*counts)[rank] = SIZE_MAX;
    }
    return 0;
}

int parse_counts(PyObject *value, const char *name, int size, size_t scale, size_t **counts)
{
    if (!value || value == Py_None)
        return 0;
    if (!Py_TYPE(value)->tp_iter && !PySequence_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be a list with a count for each rank, not %s", name,
                     Py_TYPE(value)->tp_name);
        return -1;
    }
    PyObject *items = PySequence_Tuple(value);
    int outcome = items ? read_counts(items, name, size, scale, counts) : -1;
    Py_XDECREF(items);
    return outcome;
}
