/* Ops whose work is done in Python. */
#include "weights.h"

static const OpClass kinds[] = {
    {.name = "publish"}, {.name = "pull"}, {.name = "manifest"}, {.name = "close"}, {0}};

static PyObject *start_op(PyObject *module UNUSED, PyObject *args)
{
    static const OpClass stop_kind = {.name = "stop request"};
    Node *node;
    const char *name;
    if (!PyArg_ParseTuple(args, "O!s", &NodeType, &node, &name))
        return NULL;
    OpKind kind = kinds;
    while (kind->name && strcmp(kind->name, name) != 0)
        kind++;
    if (!kind->name)
        return PyErr_Format(PyExc_ValueError, "there is no op named %s", name);
    Op *op = op_new(node, kind), *stopping = op ? op_new(node, &stop_kind) : NULL;
    PyObject *pair = stopping ? PyTuple_Pack(2, op, stopping) : NULL;
    tow_status status =
        pair ? tow_node_custom_op(node->node, name, NULL, &op->state.op, &stopping->state.op)
             : TOW_OK;
    if (status != TOW_OK) {
        raise_status(status);
        Py_CLEAR(pair);
    } else if (pair) {
        op_started(op, TOW_OK);
        op_started(stopping, TOW_OK);
    }
    Py_XDECREF(stopping);
    Py_XDECREF(op);
    return pair;
}

static tow_status status_of(PyObject *exception)
{
#define MATCH(code, value, name, meaning)                                                          \
    if ((PyObject *)Py_TYPE(exception) == error_class(code))                                       \
        return code;
    TOW_STATUS_TABLE(MATCH)
#undef MATCH
    return TOW_SYSTEM;
}

static PyObject *complete_op(PyObject *module UNUSED, PyObject *args)
{
    Op *op;
    PyObject *outcome;
    const char *error;
    if (!PyArg_ParseTuple(args, "O!Oz", &OpType, &op, &outcome, &error))
        return NULL;
    tow_status result = !error ? TOW_OK : outcome == Py_None ? TOW_CANCELLED : status_of(outcome);
    tow_status status = tow_op_complete(op->state.op, result, error);
    if (status != TOW_OK)
        return raise_status(status);
    /* No thread can ask for the outcome before this one lets go of the GIL. */
    if (result != TOW_CANCELLED)
        op->state.outcome = Py_NewRef(outcome);
    Py_RETURN_NONE;
}

PyMethodDef custom_op_functions[] = {
    {"_start_op", start_op, METH_VARARGS,
     "_start_op($module, node, name, /)\n--\n\n"
     "Gives an op for _complete_op(), and one that ends when that is cancelled or has ended."},
    {"_complete_op", complete_op, METH_VARARGS,
     "_complete_op($module, op, outcome, error, /)\n--\n\n"
     "With the text of an error, `outcome` is the exception, or None after a cancel."},
    {0},
};
