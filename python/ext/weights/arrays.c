/* The loops of array.h, for lists of arrays, so that the GIL is released once for a whole list.
 *
 * An array is a pair: an object that has the buffer protocol, and the format of its elements. */
#include "weights.h"

typedef struct Array {
    Py_buffer view;
    tow_array array;
} Array;

/* One item of a list. */
typedef struct Item {
    Array first, second;
    Py_buffer patch;
    int format;
    uint64_t result;
} Item;

static int take_array(PyObject *pair, Array *out, int flags)
{
    PyObject *object;
    int format;
    Py_buffer *view = &out->view;
    if (!PyArg_Parse(pair, "(Oi)", &object, &format) || PyObject_GetBuffer(object, view, flags) < 0)
        return 0;
    out->array = (tow_array){.data = view->buf,
                             .format = (tow_element_format)format,
                             .item_size = (size_t)view->itemsize,
                             .dims = (size_t)view->ndim,
                             .shape = view->shape,
                             .strides = view->strides};
    return 1;
}

/* These two suit "O&". */
static int readable(PyObject *pair, void *array)
{
    return take_array(pair, array, PyBUF_STRIDED_RO);
}

static int writable(PyObject *pair, void *array)
{
    return take_array(pair, array, PyBUF_STRIDED);
}

static tow_status run_all(tow_status (*run)(Item *), Item *items, Py_ssize_t count)
{
    tow_status status = TOW_OK;
    for (Py_ssize_t i = 0; i < count && status == TOW_OK; i++)
        status = run(&items[i]);
    return status;
}

/* Gives the list of the items' results. */
static PyObject *for_each(PyObject *list, int (*parse)(PyObject *, Item *),
                          tow_status (*run)(Item *))
{
    PyObject *tuple = PySequence_Tuple(list), *results = NULL;
    if (!tuple)
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(tuple), parsed = 0;
    Item *items = PyMem_Calloc((size_t)count, sizeof *items);
    if (!items) {
        Py_DECREF(tuple);
        return PyErr_NoMemory();
    }
    while (parsed < count && parse(PyTuple_GET_ITEM(tuple, parsed), &items[parsed]))
        parsed++;
    if (parsed == count) {
        tow_status status;
        WITHOUT_GIL(status = run_all(run, items, count));
        results = status == TOW_OK ? PyList_New(count) : raise_status(status);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *result = results ? PyLong_FromUnsignedLongLong(items[i].result) : NULL;
        if (result)
            PyList_SET_ITEM(results, i, result);
        else
            Py_CLEAR(results);
        PyBuffer_Release(&items[i].first.view);
        PyBuffer_Release(&items[i].second.view);
        PyBuffer_Release(&items[i].patch);
    }
    PyMem_Free(items);
    Py_DECREF(tuple);
    return results;
}

static int parse_copy(PyObject *tuple, Item *item)
{
    return PyArg_Parse(tuple, "(O&O&)", writable, &item->first, readable, &item->second);
}

static tow_status run_copy(Item *item)
{
    return tow_array_copy(&item->first.array, &item->second.array);
}

static PyObject *copy_arrays(PyObject *module UNUSED, PyObject *list)
{
    return for_each(list, parse_copy, run_copy);
}

static int parse_checksum(PyObject *tuple, Item *item)
{
    return PyArg_Parse(tuple, "(O&i)", readable, &item->first, &item->format);
}

static tow_status run_checksum(Item *item)
{
    return tow_array_checksum(&item->first.array, (tow_element_format)item->format, &item->result);
}

static PyObject *checksum_arrays(PyObject *module UNUSED, PyObject *list)
{
    return for_each(list, parse_checksum, run_checksum);
}

static int parse_diff(PyObject *tuple, Item *item)
{
    return PyArg_Parse(tuple, "(O&O&iw*)", readable, &item->first, readable, &item->second,
                       &item->format, &item->patch);
}

static tow_status run_diff(Item *item)
{
    size_t size = 0;
    tow_status status =
        tow_array_diff(&item->first.array, &item->second.array, (tow_element_format)item->format,
                       item->patch.buf, (size_t)item->patch.len, &size);
    item->result = size;
    return status == TOW_TRUNCATED ? TOW_OK : status;
}

static PyObject *diff_arrays(PyObject *module UNUSED, PyObject *list)
{
    return for_each(list, parse_diff, run_diff);
}

static int parse_patch(PyObject *tuple, Item *item)
{
    return PyArg_Parse(tuple, "(O&y*)", writable, &item->first, &item->patch);
}

/* The checksum follows at once, while the array is in the cache. */
static tow_status run_patch(Item *item)
{
    const tow_array *array = &item->first.array;
    tow_status status = tow_array_patch(array, item->patch.buf, (size_t)item->patch.len);
    return status == TOW_OK ? tow_array_checksum(array, array->format, &item->result) : status;
}

static PyObject *patch_arrays(PyObject *module UNUSED, PyObject *list)
{
    return for_each(list, parse_patch, run_patch);
}

PyMethodDef array_functions[] = {
    {"_copy_arrays", copy_arrays, METH_O,
     "_copy_arrays($module, items, /)\n--\n\nCopies each (to, source)."},
    {"_checksum_arrays", checksum_arrays, METH_O,
     "_checksum_arrays($module, items, /)\n--\n\nGives the checksum of each (array, format)."},
    {"_diff_arrays", diff_arrays, METH_O,
     "_diff_arrays($module, items, /)\n--\n\n"
     "Writes the patch of each (before, after, format, room), and gives its size. That is 0 also\n"
     "if it does not fit."},
    {"_patch_arrays", patch_arrays, METH_O,
     "_patch_arrays($module, items, /)\n--\n\n"
     "Applies each (array, patch), and gives the array's checksum."},
    {0},
};
