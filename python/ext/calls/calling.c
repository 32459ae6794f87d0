/* Making calls. */
#include "calls/calls.h"

static const OpClass call_kind = {.name = "call", .result = view_of_data};

PyObject *start_call(Op *op, Peer *peer, PyObject *name, uint64_t tag, PyObject *buffer, bool tell,
                     const tow_op_options *options)
{
    Parts parts = {0};
    const char *text = parse_call_name(name);
    if (!text || (buffer && hold_take(&op->hold, buffer, false, &parts) < 0)) {
        Py_DECREF(op);
        return NULL;
    }
    tow_status status = (tell ? tow_peer_tell : tow_peer_call)(peer->peer, text, tag, parts.items,
                                                               parts.count, options, &op->state.op);
    parts_free(&parts);
    return op_started(op, status);
}

static PyObject *peer_call(Peer *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"call", 1, 2, {NAME_name, NAME_buffer, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_timeout(values[2], &options) < 0)
        return NULL;
    Op *op = op_new(self->node, &call_kind);
    return op ? start_call(op, self, values[0], 0, values[1], false, &options) : NULL;
}

PyMethodDef calling_methods[] = {
    {"call", METHOD(peer_call), FAST_KEYWORDS,
     "call($self, /, name, buffer=b'', *, timeout=None)\n--\n\n"
     "Sends a buffer to the handler that the peer serves as `name`. The op gives the reply, as a\n"
     "writable memoryview; or raises NotFound, or RemoteError if the handler raised.\n\n"
     "Calls to one name start in the order made. A cancel or a timeout reaches an async handler,\n"
     "and a reply that comes later is dropped."},
    {0},
};
