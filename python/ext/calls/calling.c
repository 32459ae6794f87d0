/* Making calls. */
#include "calls/calls.h"

static const OpClass call_kind = {.name = "call", .result = view_of_data};
static const OpClass tell_kind = {.name = "tell"};

static PyObject *start(Peer *peer, OpKind kind, PyObject *name_value, uint64_t tag,
                       PyObject *buffer, const tow_op_options *options)
{
    Parts parts = {0};
    const char *name = parse_call_name(name_value);
    Op *op = name ? op_new(peer->node, kind) : NULL;
    if (!op || (buffer && lease_take(&op->lease, buffer, false, &parts) < 0)) {
        Py_XDECREF(op);
        return NULL;
    }
    tow_status status = (kind == &tell_kind ? tow_peer_tell : tow_peer_call)(
        peer->peer, name, tag, parts.items, parts.count, options, &op->state.op);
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
    return start(self, &call_kind, values[0], 0, values[1], &options);
}

static PyObject *peer_call_in_lane(Peer *self, PyObject *const *args, Py_ssize_t nargs)
{
    uint64_t tag = 0;
    if (check_count(nargs, 4) < 0 || parse_u64(args[1], "tag", &tag) < 0)
        return NULL;
    return start(self, args[3] == Py_True ? &tell_kind : &call_kind, args[0], tag, args[2], NULL);
}

PyMethodDef calling_methods[] = {
    {"call", METHOD(peer_call), FAST_KEYWORDS,
     "call($self, /, name, buffer=b'', *, timeout=None)\n--\n\n"
     "Sends a buffer to the handler that the peer serves as `name`. The op gives the reply, as a\n"
     "writable memoryview; or raises NotFound, or RemoteError if the handler raised.\n\n"
     "Calls to one name start in the order made. A cancel or a timeout reaches an async handler,\n"
     "and a reply that comes later is dropped."},
    {"_call", METHOD(peer_call_in_lane), METH_FASTCALL,
     "_call($self, name, tag, buffer, tell, /)\n--\n\n"},
    {0},
};
