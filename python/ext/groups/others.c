/* barrier, send, recv, split and shrink. */
#include "groups/groups.h"

PyObject *group_barrier(Group *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"barrier", 0, 0, {NAME_tag, NAME_timeout}};
    static const OpClass kind = {.name = "barrier"};
    PyObject *values[MAX_PARAMETERS];
    tow_collective_options options;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_tag_and_timeout(values[0], values[1], &options) < 0)
        return NULL;
    Op *op = op_new(self->node, &kind);
    return op ? op_started(op, tow_group_barrier(self->group, &options, &op->state.op)) : NULL;
}

static PyObject *make_rank(Op *op)
{
    return PyLong_FromLong(tow_op_rank(op->state.op));
}

static PyObject *transfer(Group *self, bool receives, const Signature *signature, FAST_ARGUMENTS)
{
    static const OpClass receive = {"recv", make_rank};
    PyObject *values[MAX_PARAMETERS];
    tow_collective_options options;
    int rank = TOW_ANY_RANK;
    Parts parts;
    if (parse_arguments(signature, args, nargs, kwnames, values) < 0 ||
        parse_tag_and_timeout(values[2], values[3], &options) < 0)
        return NULL;
    bool any = receives && (!values[1] || values[1] == Py_None);
    if (!any && parse_rank(values[1], "rank", &rank) < 0)
        return NULL;
    if (!any && receives && rank == TOW_ANY_RANK)
        return PyErr_Format(PyExc_ValueError, "there is no rank -1: pass None for any");
    Op *op = op_new(self->node, receives ? &receive : OP_SEND);
    if (!op || hold_take(&op->hold, values[0], receives, &parts) < 0) {
        Py_XDECREF(op);
        return NULL;
    }
    op->state.into = receives ? Py_NewRef(values[0]) : NULL;
    tow_status status = (receives ? tow_group_recv : tow_group_send)(
        self->group, parts.items, parts.count, rank, &options, &op->state.op);
    parts_free(&parts);
    return op_started(op, status);
}

PyObject *group_send(Group *self, FAST_ARGUMENTS)
{
    static const Signature signature = {
        "send", 2, 2, {NAME_data, NAME_rank, NAME_tag, NAME_timeout}};
    return transfer(self, false, &signature, args, nargs, kwnames);
}

PyObject *group_recv(Group *self, FAST_ARGUMENTS)
{
    static const Signature signature = {
        "recv", 1, 2, {NAME_into, NAME_rank, NAME_tag, NAME_timeout}};
    return transfer(self, true, &signature, args, nargs, kwnames);
}

static PyObject *make_group(Op *op)
{
    const Group *parent = (Group *)op->state.subject;
    tow_group *child = tow_op_group(op->state.op);
    return child ? group_wrap(parent, child) : Py_NewRef(Py_None);
}

static Op *new_founding(Group *self, OpKind kind)
{
    Op *op = op_new(self->node, kind);
    self->owns_node = false;
    if (op)
        op->state.subject = Py_NewRef(self);
    return op;
}

PyObject *group_split(Group *self, FAST_ARGUMENTS)
{
    static const Signature signature = {
        "split", 1, 2, {NAME_color, NAME_key, NAME_tag, NAME_timeout}};
    static const OpClass kind = {.name = "split", .result = make_group};
    PyObject *values[MAX_PARAMETERS];
    tow_collective_options options;
    int64_t color = -1, key = 0;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        (values[0] != Py_None && parse_int(values[0], "color", INT64_MAX, &color) < 0) ||
        parse_int(values[1], "key", INT64_MAX, &key) < 0 ||
        parse_tag_and_timeout(values[2], values[3], &options) < 0)
        return NULL;
    if (color < 0 && values[0] != Py_None)
        return PyErr_Format(PyExc_ValueError, "color must be 0 or more, or None to join no group");
    Op *op = new_founding(self, &kind);
    return op ? op_started(op, tow_group_split(self->group, color, key, &options, &op->state.op))
              : NULL;
}

PyObject *group_shrink(Group *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"shrink", 0, 0, {NAME_quorum, NAME_timeout}};
    static const OpClass kind = {.name = "shrink", .result = make_group};
    PyObject *values[MAX_PARAMETERS];
    tow_collective_options options;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_tag_and_timeout(NULL, values[1], &options) < 0)
        return NULL;
    int quorum = values[0] ? PyObject_IsTrue(values[0]) : 1;
    if (quorum < 0)
        return NULL;
    options.no_quorum = !quorum;
    Op *op = new_founding(self, &kind);
    return op ? op_started(op, tow_group_shrink(self->group, &options, &op->state.op)) : NULL;
}
