/* `with` and `async with`. */
#include "ext.h"

PyObject *closing_enter(PyObject *self, PyObject *unused UNUSED)
{
    return Py_NewRef(self);
}

PyObject *closing_aenter(PyObject *self, PyObject *unused UNUSED)
{
    return awaiter_ready(self);
}

/* A close that fails must not hide the exception that is leaving the block. */
PyObject *closing_aexit(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs != 3)
        return PyErr_Format(PyExc_TypeError, "leaving a block takes 3 arguments, not %zd", nargs);
    Op *close = (Op *)PyObject_CallMethod(self, "close", NULL);
    if (close)
        close->state.forgiving = args[0] != Py_None;
    return (PyObject *)close;
}

PyObject *closing_exit(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    PyObject *close = closing_aexit(self, args, nargs);
    PyObject *result = close ? op_wait((Op *)close, NULL) : NULL;
    Py_XDECREF(close);
    return result;
}
