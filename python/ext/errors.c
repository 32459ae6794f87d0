/* The exceptions, made from the library's table of statuses. */
#include "ext.h"

static const struct {
    const char *name;
    const char *qualified_name;
    const char *meaning;
} statuses[] = {
#define STATUS_ROW(code, value, name, meaning) [code] = {name, "towline." name, meaning},
    TOW_STATUS_TABLE(STATUS_ROW)
#undef STATUS_ROW
};

enum { STATUS_COUNT = sizeof statuses / sizeof *statuses };

static PyObject *classes[STATUS_COUNT];

static PyObject *bases_of(tow_status status)
{
    PyObject *error = classes[TOW_SYSTEM];
    switch (status) {
    case TOW_SYSTEM:
        return PyTuple_Pack(1, PyExc_Exception);
    case TOW_PEER_LOST:
    case TOW_CONNECT_ERROR:
        return PyTuple_Pack(2, error, PyExc_ConnectionError);
    case TOW_PEER_CLOSED:
        return PyTuple_Pack(1, classes[TOW_PEER_LOST]);
    case TOW_TIMEOUT:
        return PyTuple_Pack(2, error, PyExc_TimeoutError);
    default:
        return PyTuple_Pack(1, error);
    }
}

static int add_class(PyObject *module, tow_status status)
{
    const char *doc = status == TOW_SYSTEM
                          ? "The base of towline's errors. Raised as itself when the operating "
                            "system or UCX reports a failure."
                          : statuses[status].meaning;
    PyObject *bases = bases_of(status);
    if (!bases)
        return -1;
    classes[status] = PyErr_NewExceptionWithDoc(statuses[status].qualified_name, doc, bases, NULL);
    Py_DECREF(bases);
    return PyModule_AddObjectRef(module, statuses[status].name, classes[status]);
}

int errors_init(PyObject *module)
{
    classes[TOW_INVALID] = PyExc_ValueError;
    classes[TOW_NO_MEMORY] = PyExc_MemoryError;
    for (int status = TOW_SYSTEM; status < STATUS_COUNT; status++)
        if (add_class(module, (tow_status)status) < 0)
            return -1;
    return 0;
}

PyObject *error_class(tow_status status)
{
    return classes[status];
}

PyObject *raise_status(tow_status status)
{
    return PyErr_Format(classes[status], "%s", tow_last_error());
}

PyObject *raise_with_errno(tow_status status, int number)
{
    raise_status(status);
    PyObject *error = take_exception(), *value = PyLong_FromLong(number);
    if (!value || PyObject_SetAttrString(error, "errno", value) < 0)
        Py_CLEAR(error);
    Py_XDECREF(value);
    return raise_object(error);
}

PyObject *raise_object(PyObject *exception)
{
    if (exception) {
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
        Py_DECREF(exception);
    }
    return NULL;
}

PyObject *take_exception(void)
{
    PyObject *kind, *exception, *traceback;
    PyErr_Fetch(&kind, &exception, &traceback);
    PyErr_NormalizeException(&kind, &exception, &traceback);
    if (traceback)
        PyException_SetTraceback(exception, traceback);
    Py_XDECREF(kind);
    Py_XDECREF(traceback);
    return exception;
}
