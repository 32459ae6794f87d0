/* send_object and recv_object: messages whose bytes towline._objects makes and reads. */
#include "calls/calls.h"

PyObject *fail_after_all(Op *op)
{
    if (op->state.outcome)
        return NULL;
    /* No future can hold this one, nor can an `await` raise it. */
    if (PyErr_ExceptionMatches(PyExc_StopIteration))
        PyErr_SetString(PyExc_RuntimeError, "unpickling the object raised StopIteration");
    op->state.outcome = take_exception();
    op->state.status = TOW_MISMATCH;
    return raise_object(Py_XNewRef(op->state.outcome));
}

static PyObject *make_object(Op *op)
{
    PyObject *object = object_of(op);
    return object ? object : fail_after_all(op);
}

static const OpClass send_kind = {.name = "send_object"};
static const OpClass recv_kind = {.name = "recv_object", .result = make_object};

static PyObject *peer_send_object(Peer *self, PyObject *arguments, PyObject *keywords)
{
    static char *parameters[] = {"obj", "tag", "timeout", NULL};
    PyObject *object, *tag_value = NULL, *timeout = NULL;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t tag = 0;
    Parts parts;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O|$OO:send_object", parameters, &object,
                                     &tag_value, &timeout) ||
        parse_u64(tag_value, "tag", &tag) < 0 || parse_timeout(timeout, &options) < 0)
        return NULL;
    PyObject *encoded = encode_object(NULL, object);
    Op *op = encoded ? op_new(self->node, &send_kind) : NULL;
    bool leased = op && lease_take(&op->lease, encoded, false, &parts) == 0;
    Py_XDECREF(encoded);
    if (!leased) {
        Py_XDECREF(op);
        return NULL;
    }
    tow_status status =
        tow_peer_send(self->peer, parts.items, parts.count, tag, &options, &op->state.op);
    parts_free(&parts);
    return op_started(op, status);
}

static PyObject *peer_recv_object(Peer *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"recv_object", 0, 0, {NAME_tag, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t tag, mask;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_match(values[0], NULL, &tag, &mask) < 0 || parse_timeout(values[1], &options) < 0)
        return NULL;
    Op *op = op_new(self->node, &recv_kind);
    if (!op)
        return NULL;
    op->state.fallible = true;
    if (!tow_peer_trusted(self->peer))
        return op_started(op, tow_peer_check_trust(self->peer, &op->state.op));
    return op_started(op, tow_peer_recv(self->peer, NULL, 0, tag, mask, &options, &op->state.op));
}

PyMethodDef object_methods[] = {
    {"send_object", METHOD(peer_send_object), METH_VARARGS | METH_KEYWORDS,
     "send_object($self, /, obj, *, tag=0, timeout=None)\n--\n\n"
     "Pickles `obj` and sends it as one message, for recv_object().\n\n"
     "Arrays and tensors in it are not copied, so leave them unchanged until the op has ended."},
    {"recv_object", METHOD(peer_recv_object), FAST_KEYWORDS,
     "recv_object($self, /, *, tag=None, timeout=None)\n--\n\n"
     "Receives what send_object() sent; the op gives the object, with writable arrays.\n\n"
     "Unpickling runs code, so this raises AuthError unless the peer is `trusted`."},
    {0},
};
