/* towline.gather() and towline.first(): one op that holds many. */
#include "ext.h"

/* Settling and freeing recurse through gathers of gathers. */
enum { MAX_DEPTH = 100 };

static Py_ssize_t count_of(const Op *gather)
{
    return PyTuple_GET_SIZE(gather->state.members);
}

static Op *member(const Op *gather, Py_ssize_t i)
{
    return (Op *)PyTuple_GET_ITEM(gather->state.members, i);
}

static int list_members(Op *gather, tow_op **ops)
{
    for (Py_ssize_t i = 0; i < count_of(gather); i++) {
        const Op *op = member(gather, i);
        if (!Py_IS_TYPE(op, &OpType)) {
            PyErr_Format(PyExc_TypeError,
                         "%s() takes towline's ops, but item %zd is of type %s: for other "
                         "awaitables, use asyncio.%s()",
                         gather->state.kind->name, i, Py_TYPE(op)->tp_name,
                         gather->state.kind == OP_GATHER ? "gather" : "wait");
            return -1;
        }
        if (op->state.depth == MAX_DEPTH) {
            PyErr_Format(PyExc_ValueError, "gathers nest at most %d deep: gather one flat list",
                         MAX_DEPTH);
            return -1;
        }
        if (op->state.depth >= gather->state.depth)
            gather->state.depth = op->state.depth + 1;
        ops[i] = op->state.op;
    }
    return 0;
}

typedef tow_status (*Combine)(tow_op *const *, size_t, const tow_op_options *, tow_op **);

static PyObject *start(OpKind kind, Combine combine, FAST_ARGUMENTS)
{
    const Signature signature = {kind->name, 1, 1, {NAME_ops, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (nargs > 1 || (nargs == 1 && Py_IS_TYPE(args[0], &OpType)))
        return PyErr_Format(PyExc_TypeError, "%s() takes one list of ops: %s([a, b])", kind->name,
                            kind->name);
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_timeout(values[1], &options) < 0)
        return NULL;
    PyObject *members = PySequence_Tuple(values[0]);
    Op *op = members ? op_new(NULL, kind) : NULL;
    if (!op) {
        Py_XDECREF(members);
        return NULL;
    }
    op->state.members = members;
    size_t count = (size_t)count_of(op);
    tow_op **ops = PyMem_New(tow_op *, count);
    PyObject *started = NULL;
    if (!ops)
        PyErr_NoMemory();
    if (ops && list_members(op, ops) == 0)
        started = op_started(op, combine(ops, count, &options, &op->state.op));
    else
        Py_DECREF(op);
    PyMem_Free((void *)ops);
    return started;
}

PyObject *gather_start(PyObject *module UNUSED, FAST_ARGUMENTS)
{
    Op *gather = (Op *)start(OP_GATHER, tow_op_gather, args, nargs, kwnames);
    for (Py_ssize_t i = 0; gather && i < count_of(gather); i++) {
        member(gather, i)->state.reported = true;
        gather->state.fallible |= member(gather, i)->state.fallible;
    }
    return (PyObject *)gather;
}

PyObject *first_start(PyObject *module UNUSED, FAST_ARGUMENTS)
{
    return start(OP_FIRST, tow_op_first, args, nargs, kwnames);
}

PyObject *first_result(Op *first)
{
    return Py_NewRef(member(first, (Py_ssize_t)tow_op_first_index(first->state.op)));
}

/* From last to first, since each message goes back to the front of its queue. */
bool gather_undo(Op *gather)
{
    bool undone = false;
    for (Py_ssize_t i = count_of(gather) - 1; i >= 0; i--) {
        Op *op = member(gather, i);
        if (op_abandon(op) && op->state.status == TOW_CANCELLED)
            undone = true;
    }
    if (undone && gather->state.status == TOW_OK && !gather->state.delivered)
        gather->state.status = TOW_CANCELLED;
    return undone;
}

void gather_settle(Op *gather)
{
    if (gather->state.abandoned)
        gather_undo(gather);
    for (Py_ssize_t i = 0; i < count_of(gather); i++) {
        Op *op = member(gather, i);
        op_settle(op);
        /* The library does not know that a member was undone by a waiter of its own. */
        if (op->state.status != TOW_OK && gather->state.status == TOW_OK)
            gather->state.status = op->state.status;
    }
}

PyObject *gather_results(Op *gather)
{
    PyObject *results = PyList_New(count_of(gather));
    for (Py_ssize_t i = 0; results && i < count_of(gather); i++) {
        op_settle(member(gather, i));
        PyObject *result = op_result(member(gather, i));
        if (result)
            PyList_SET_ITEM(results, i, result);
        else
            Py_CLEAR(results);
    }
    return results;
}

/* Several members may have failed; the gather's error quotes that of the first. */
Op *gather_failed_member(Op *gather)
{
    const char *text = tow_op_error(gather->state.op);
    for (Py_ssize_t i = 0; gather->state.status != TOW_CANCELLED && i < count_of(gather); i++) {
        Op *op = member(gather, i);
        if (op->state.status == gather->state.status && strstr(text, tow_op_error(op->state.op)))
            return op;
    }
    return NULL;
}
