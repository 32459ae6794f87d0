#include "calls/calls.h"

const char *parse_call_name(PyObject *value)
{
    Py_ssize_t size;
    if (!PyUnicode_Check(value)) {
        PyErr_Format(PyExc_TypeError, "a call's name is a string, not %s", Py_TYPE(value)->tp_name);
        return NULL;
    }
    const char *name = PyUnicode_AsUTF8AndSize(value, &size);
    if (!name || strlen(name) == (size_t)size)
        return name;
    PyErr_SetString(PyExc_ValueError, "a call's name must not hold a null character");
    return NULL;
}

PyObject *view_of_data(Op *op)
{
    if (!op->state.payload)
        op->state.payload = payload_new(op->state.op);
    return op->state.payload ? PyMemoryView_FromObject(op->state.payload) : NULL;
}

int check_count(Py_ssize_t given, Py_ssize_t wanted)
{
    if (given == wanted)
        return 0;
    PyErr_Format(PyExc_TypeError, "%zd arguments are needed, not %zd", wanted, given);
    return -1;
}

int calls_init(PyObject *module)
{
    if (actor_calls_init(module) < 0 || add_methods(&PeerType, calling_methods) < 0 ||
        add_methods(&PeerType, object_methods) < 0 || add_methods(&NodeType, serving_methods) < 0 ||
        add_methods(&NodeType, node_object_methods) < 0 ||
        PyModule_AddFunctions(module, plain_functions) < 0 ||
        PyModule_AddFunctions(module, object_functions) < 0)
        return -1;
    return PyModule_AddFunctions(module, serving_functions);
}
