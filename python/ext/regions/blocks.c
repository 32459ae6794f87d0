/* The `blocks` of a read or a write, as the library wants them. */
#include "regions.h"

#define ROW_TEXT "(local_offset, remote_offset, length)"

int parse_extent(PyObject *value, const char *name, uint64_t *number)
{
    if (!value)
        return 0;
    if (!PyLong_Check(value) && !PyIndex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be an integer, not %s", name,
                     Py_TYPE(value)->tp_name);
        return -1;
    }
    Py_ssize_t clipped = PyNumber_AsSsize_t(value, NULL);
    *number = (uint64_t)clipped;
    return clipped == -1 && PyErr_Occurred() ? -1 : 0;
}

static int parse_row(PyObject *row, Py_ssize_t number, tow_block *block)
{
    static const char *const what = "each number of a block";
    PyObject *fields = PySequence_Check(row) ? PySequence_Tuple(row) : NULL;
    int outcome = -1;
    if (fields && PyTuple_GET_SIZE(fields) == 3) {
        if (parse_extent(PyTuple_GET_ITEM(fields, 0), what, &block->local_offset) == 0 &&
            parse_extent(PyTuple_GET_ITEM(fields, 1), what, &block->remote_offset) == 0)
            outcome = parse_extent(PyTuple_GET_ITEM(fields, 2), what, &block->length);
    } else if (!PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "blocks is a list of " ROW_TEXT ", but row %zd is %.100R",
                     number, row);
    }
    Py_XDECREF(fields);
    return outcome;
}

static PyObject *pack_rows(PyObject *list)
{
    PyObject *rows = PySequence_Tuple(list);
    Py_ssize_t count = rows ? PyTuple_GET_SIZE(rows) : 0;
    PyObject *packed =
        rows ? PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(tow_block)) : NULL;
    for (Py_ssize_t i = 0; packed && i < count; i++)
        if (parse_row(PyTuple_GET_ITEM(rows, i), i, (tow_block *)PyBytes_AS_STRING(packed) + i) < 0)
            Py_CLEAR(packed);
    Py_XDECREF(rows);
    return packed;
}

static bool view_as_it_is(PyObject *array, Py_buffer *view)
{
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return false;
    }
    if (view->ndim == 2 && view->shape[1] == 3 && view->itemsize == sizeof(uint64_t) &&
        strchr("lLqQ", *view->format) && (uintptr_t)view->buf % sizeof(uint64_t) == 0)
        return true;
    PyBuffer_Release(view);
    return false;
}

int parse_blocks(PyObject *value, Py_buffer *view, tow_access_options *access)
{
    static const tow_block none;
    bool listed = PyList_Check(value) || PyTuple_Check(value);
    if (listed || !view_as_it_is(value, view)) {
        PyObject *rows =
            listed ? pack_rows(value) : call_helper("towline._blocks", "as_rows", "(O)", value);
        int outcome = rows ? PyObject_GetBuffer(rows, view, PyBUF_SIMPLE) : -1;
        Py_XDECREF(rows);
        if (outcome < 0)
            return -1;
    }
    access->block_count = (size_t)view->len / sizeof(tow_block);
    access->blocks = access->block_count ? view->buf : &none;
    return 0;
}
