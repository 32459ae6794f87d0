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

/* A close that fails must not hide the exception that is leaving the block. One that is refused
 * with Closed is a forked child's, which leaves its parent's blocks with nothing to close. */
PyObject *closing_aexit(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs != 3)
        return PyErr_Format(PyExc_TypeError, "leaving a block takes 3 arguments, not %zd", nargs);
    Op *close = (Op *)PyObject_CallMethod(self, "close", NULL);
    if (close)
        close->state.only_log_failure = args[0] != Py_None;
    if (close || !PyErr_ExceptionMatches(error_class(TOW_CLOSED)))
        return (PyObject *)close;
    PyErr_Clear();
    return awaiter_ready(Py_None);
}

PyObject *closing_exit(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    PyObject *close = closing_aexit(self, args, nargs);
    if (!close)
        return NULL;
    PyObject *result =
        Py_IS_TYPE(close, &OpType) ? op_wait((Op *)close, TOW_FOREVER) : Py_NewRef(Py_None);
    Py_DECREF(close);
    return result;
}
