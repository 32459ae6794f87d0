/* send, recv, probe and flush, for peers and for nodes.
 *
 * These keep the GIL: they only start an op, and the library's threads never ask for it. */
#include "ext.h"

static int parse_space(PyObject *value, uint64_t *space)
{
    if (parse_u64(value, "space", space) < 0)
        return -1;
    if (*space < TOW_SPACES)
        return 0;
    PyErr_Format(PyExc_ValueError, "space must be from 0 to %d, not %R", TOW_SPACES - 1, value);
    return -1;
}

PyObject *transfer_send(Node *node, tow_peer *peer, FAST_ARGUMENTS)
{
    static const Signature signature = {
        "send", 1, 1, {NAME_buffer, NAME_tag, NAME_timeout, NAME_space}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t tag = 0;
    Parts parts;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_u64(values[1], "tag", &tag) < 0 || parse_timeout(values[2], &options) < 0 ||
        parse_space(values[3], &options.space) < 0)
        return NULL;
    Op *op = op_new(node, OP_SEND);
    if (!op || hold_take(&op->hold, values[0], false, &parts) < 0) {
        Py_XDECREF(op);
        return NULL;
    }
    tow_status status = tow_peer_send(peer, parts.items, parts.count, tag, &options, &op->state.op);
    parts_free(&parts);
    return op_started(op, status);
}

PyObject *transfer_recv(Node *node, tow_peer *peer, FAST_ARGUMENTS)
{
    static const Signature signature = {
        "recv", 0, 1, {NAME_into, NAME_tag, NAME_mask, NAME_timeout, NAME_discard, NAME_space}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t tag, mask;
    Parts parts;
    parts.items = NULL;
    parts.count = 0;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_match(values[1], values[2], &tag, &mask) < 0 ||
        parse_timeout(values[3], &options) < 0 ||
        parse_flag(values[4], TOW_DISCARD, &options) < 0 ||
        parse_space(values[5], &options.space) < 0)
        return NULL;
    PyObject *into = values[0] == Py_None ? NULL : values[0];
    Op *op = op_new(node, OP_RECV);
    if (!op || (into && hold_take(&op->hold, into, true, &parts) < 0)) {
        Py_XDECREF(op);
        return NULL;
    }
    op->state.into = Py_XNewRef(into);
    tow_op **started = &op->state.op;
    tow_status status =
        peer ? tow_peer_recv(peer, parts.items, parts.count, tag, mask, &options, started)
             : tow_node_recv(node->node, parts.items, parts.count, tag, mask, &options, started);
    parts_free(&parts);
    return op_started(op, status);
}

PyObject *transfer_probe(Node *node, tow_peer *peer, FAST_ARGUMENTS)
{
    static const Signature signature = {"probe", 0, 0, {NAME_tag, NAME_mask, NAME_space}};
    PyObject *values[MAX_PARAMETERS];
    uint64_t tag, mask, space = 0;
    tow_message found;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_match(values[0], values[1], &tag, &mask) < 0 || parse_space(values[2], &space) < 0 ||
        nodes_check_own(node) < 0)
        return NULL;
    if (peer ? !tow_peer_probe(peer, tag, mask, space, &found)
             : !tow_node_probe(node->node, tag, mask, space, &found))
        Py_RETURN_NONE;
    PyObject *message = message_new(node, &found, Py_None);
    tow_peer_release(found.peer);
    return message;
}

PyObject *transfer_flush(Node *node, tow_peer *peer, FAST_ARGUMENTS)
{
    static const Signature signature = {"flush", 0, 0, {NAME_keep, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_flag(values[0], TOW_KEEP, &options) < 0 || parse_timeout(values[1], &options) < 0)
        return NULL;
    Op *op = op_new(node, OP_FLUSH);
    if (!op)
        return NULL;
    return op_started(op, peer ? tow_peer_flush(peer, &options, &op->state.op)
                               : tow_node_flush(node->node, &options, &op->state.op));
}
