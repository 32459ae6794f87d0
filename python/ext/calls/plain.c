/* Small objects of Python's plain types, which marshal writes and reads in a third of the time that
 * a pickler takes. Most calls to actors hold nothing else. */
#include "calls/calls.h"

#include <marshal.h>

/* As in towline._objects. The version of marshal's format is one that every later Python reads. */
static const uint8_t header[] = {'t', 'o', 'w', 1, 0xff, 0xff, 0xff, 0xff};
enum { MARSHAL_VERSION = 4, MOST_OBJECTS = 256, LONGEST_TEXT = 4096 };

/* Marshal would take a subclass for its base, and any buffer for bytes. */
// NOLINTNEXTLINE(misc-no-recursion): the budget bounds the depth.
static bool is_plain(PyObject *object, int *budget)
{
    if (--*budget < 0)
        return false;
    if (PyLong_CheckExact(object) || object == Py_None || PyBool_Check(object) ||
        PyFloat_CheckExact(object))
        return true;
    if (PyUnicode_CheckExact(object))
        return PyUnicode_GET_LENGTH(object) <= LONGEST_TEXT;
    if (PyBytes_CheckExact(object))
        return PyBytes_GET_SIZE(object) <= LONGEST_TEXT;
    if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
        for (Py_ssize_t i = 0; i < Py_SIZE(object); i++)
            if (!is_plain(PySequence_Fast_GET_ITEM(object, i), budget))
                return false;
        return true;
    }
    if (!PyDict_CheckExact(object))
        return false;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value);)
        if (!is_plain(key, budget) || !is_plain(value, budget))
            return false;
    return true;
}

static PyObject *call_objects(PyObject **function, const char *name, PyObject *argument)
{
    if (!*function)
        *function = helper("towline._objects", name);
    return *function ? PyObject_CallOneArg(*function, argument) : NULL;
}

PyObject *encode_object(PyObject *module UNUSED, PyObject *object)
{
    static PyObject *pickle;
    if (!is_plain(object, &(int){MOST_OBJECTS}))
        return call_objects(&pickle, "pickled", object);
    PyObject *body = PyMarshal_WriteObjectToString(object, MARSHAL_VERSION);
    if (!body)
        return NULL;
    size_t size = (size_t)PyBytes_GET_SIZE(body);
    PyObject *whole = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(sizeof header + size));
    if (whole) {
        memcpy(PyBytes_AS_STRING(whole), header, sizeof header);
        memcpy(PyBytes_AS_STRING(whole) + sizeof header, PyBytes_AS_STRING(body), size);
    }
    Py_DECREF(body);
    return whole;
}

static bool is_marshalled(const char *data, size_t size)
{
    return size > sizeof header && memcmp(data, header, sizeof header) == 0;
}

static PyObject *unmarshal(const char *data, size_t size)
{
    return PyMarshal_ReadObjectFromString(data + sizeof header, (Py_ssize_t)(size - sizeof header));
}

PyObject *decode_object(PyObject *module UNUSED, PyObject *data)
{
    static PyObject *unpickle;
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    PyObject *object = is_marshalled(view.buf, (size_t)view.len)
                           ? unmarshal(view.buf, (size_t)view.len)
                           : call_objects(&unpickle, "unpickled", data);
    PyBuffer_Release(&view);
    return object;
}

/* The op keeps the tail until it has its outcome, since several threads may be making that. It is
 * in a list, which any of them may empty: see towline._gpu_arrays.Tail. */
static int take_tail(Op *op)
{
    tow_buffer taken = tow_op_take_gpu_tail(op->state.op);
    if (!taken.size)
        return 0;
    int collects = PyGC_Disable(); /* A finalizer could let another thread in, to find no tail. */
    op->state.gpu_tail = Py_BuildValue("[N]", bytes_adopt(taken));
    if (collects)
        PyGC_Enable();
    return op->state.gpu_tail ? 0 : -1;
}

PyObject *object_of(Op *op)
{
    const char *data = tow_op_data(op->state.op);
    size_t size = tow_op_message(op->state.op)->size;
    if (take_tail(op) < 0)
        return NULL;
    if (!op->state.gpu_tail && is_marshalled(data, size))
        return unmarshal(data, size);
    PyObject *tail = Py_XNewRef(op->state.gpu_tail), *view = view_of_data(op), *object = NULL;
    if (view)
        object = tail ? call_helper("towline._objects", "unpickled", "(OO)", view, tail)
                      : decode_object(NULL, view);
    Py_XDECREF(tail);
    Py_XDECREF(view);
    return object;
}

PyMethodDef plain_functions[] = {
    {"_encode", encode_object, METH_O,
     "_encode($module, obj, /)\n--\n\nGives bytes, or a list that borrows the memory of `obj`."},
    {"_decode", decode_object, METH_O,
     "_decode($module, data, /)\n--\n\nRuns whatever code the bytes name: check who sent them."},
    {0},
};
