/* The Peer type. The library's peer points back at its one Python object, while that lives.
 *
 * A peer holds only its node, which holds nothing, so neither can be part of a cycle. */
#include "ext.h"

#include <stddef.h>

PyObject *peer_wrap(Node *node, tow_peer *peer)
{
    Peer *self = tow_peer_context(peer);
    if (self)
        return Py_NewRef(self);
    self = PyObject_New(Peer, &PeerType);
    if (!self)
        return NULL;
    self->peer = tow_peer_retain(peer);
    self->node = (Node *)Py_NewRef(node);
    self->weak_references = NULL;
    tow_peer_set_context(peer, self);
    return (PyObject *)self;
}

static void peer_dealloc(Peer *self)
{
    tow_peer_set_context(self->peer, NULL);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    tow_peer_release(self->peer);
    Py_DECREF(self->node);
    PyObject_Free(self);
}

static PyObject *peer_repr(Peer *self)
{
    const tow_transport *transports;
    bool linked = tow_peer_transports(self->peer, &transports) > 0;
    return PyUnicode_FromFormat("<towline.Peer %s%s%s%s>", tow_peer_name(self->peer),
                                linked ? " over " : "", linked ? transports[0].name : "",
                                tow_peer_alive(self->peer) ? "" : ", gone");
}

static PyObject *peer_send(Peer *self, FAST_ARGUMENTS)
{
    return transfer_send(self->node, self->peer, args, nargs, kwnames);
}

static PyObject *peer_recv(Peer *self, FAST_ARGUMENTS)
{
    return transfer_recv(self->node, self->peer, args, nargs, kwnames);
}

static PyObject *peer_probe(Peer *self, FAST_ARGUMENTS)
{
    return transfer_probe(self->node, self->peer, args, nargs, kwnames);
}

static PyObject *peer_flush(Peer *self, FAST_ARGUMENTS)
{
    return transfer_flush(self->node, self->peer, args, nargs, kwnames);
}

static PyObject *peer_close(Peer *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"close", 0, 0, {NAME_abort, NAME_keep, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_flag(values[0], TOW_ABORT, &options) < 0 ||
        parse_flag(values[1], TOW_KEEP, &options) < 0 || parse_timeout(values[2], &options) < 0 ||
        log_follow_level() < 0)
        return NULL;
    Op *op = op_new(self->node, OP_CLOSE);
    return op ? op_started(op, tow_peer_close(self->peer, &options, &op->state.op)) : NULL;
}

static PyObject *peer_closed(Peer *self, FAST_ARGUMENTS)
{
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_only_timeout("closed", args, nargs, kwnames, &options) < 0)
        return NULL;
    Op *op = op_new(self->node, OP_CLOSED);
    return op ? op_started(op, tow_peer_closed(self->peer, &options, &op->state.op)) : NULL;
}

static PyObject *peer_estimate(Peer *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"estimate", 1, 1, {NAME_size}};
    PyObject *values[MAX_PARAMETERS];
    uint64_t size = 0;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_u64(values[0], "size", &size) < 0)
        return NULL;
    return PyFloat_FromDouble(tow_peer_estimate(self->peer, size));
}

static PyObject *peer_stats(Peer *self, PyObject *unused UNUSED)
{
    return nodes_check_own(self->node) < 0 ? NULL : stats_of_peer(self->peer);
}

static PyObject *get_alive(Peer *self, void *closure UNUSED)
{
    return PyBool_FromLong(tow_peer_alive(self->peer));
}

static PyObject *get_transports(Peer *self, void *closure UNUSED)
{
    const tow_transport *transports;
    size_t count = tow_peer_transports(self->peer, &transports);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *pair = Py_BuildValue("(NN)", text_or_none(transports[i].name),
                                       text_or_none(transports[i].device));
        if (pair)
            PyList_SET_ITEM(list, i, pair);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *get_local_address(Peer *self, void *closure UNUSED)
{
    return text_or_none(tow_peer_local_address(self->peer));
}

static PyObject *get_remote_address(Peer *self, void *closure UNUSED)
{
    return text_or_none(tow_peer_remote_address(self->peer));
}

static PyObject *get_listener(Peer *self, void *closure UNUSED)
{
    tow_listener *listener = tow_peer_listener(self->peer);
    return listener ? listener_wrap(self->node, listener) : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"send", METHOD(peer_send), FAST_KEYWORDS,
     "send($self, /, buffer, *, tag=0, space=0, timeout=None)\n--\n\n"
     "Sends a buffer, or a list of them, as one message. The op ends when it is free again.\n\n"
     "Messages match in the order sent. `tag` is any 64 bits. Only a receive with the same\n"
     "`space` (0 to 7) matches, so a library can share a connection without reserving tags."},
    {"recv", METHOD(peer_recv), FAST_KEYWORDS,
     "recv($self, /, into=None, *, tag=None, mask=None, space=0, discard=False, timeout=None)"
     "\n--\n\n"
     "Receives the next message whose tag equals `tag` on the bits of `mask`; the op gives a\n"
     "Message. With no tag it takes any, and without `into` towline allocates.\n\n"
     "A message too long for `into` raises Truncated and stays queued, or with `discard` is\n"
     "dropped. A receive that is cancelled or times out consumes no message."},
    {"probe", METHOD(peer_probe), FAST_KEYWORDS,
     "probe($self, /, *, tag=None, mask=None, space=0)\n--\n\n"
     "What recv() would take now, as a Message without data, or None. Does not wait."},
    {"flush", METHOD(peer_flush), FAST_KEYWORDS,
     "flush($self, /, *, keep=False, timeout=None)\n--\n\n"
     "The op ends when all that was sent before has reached the peer, or is held there for a\n"
     "receive. It raises PeerLost if the peer is lost and a message may not have arrived.\n\n"
     "With `keep`, a later close or exit waits for the large messages that are held to be\n"
     "received, and does not cancel their sends."},
    {"close", METHOD(peer_close), FAST_KEYWORDS,
     "close($self, /, *, abort=False, keep=False, timeout=None)\n--\n\n"
     "Closes the connection. The op ends when the peer has every message whose send had ended;\n"
     "with `abort`, it does not wait for that. May be called again.\n\n"
     "It waits for as long as bytes move. If a message may not have arrived, it raises PeerLost,\n"
     "or Timeout once nothing has moved for peer_timeout.\n\n"
     "Pending receives, and large sends that nothing has matched, end with Closed. The peer's\n"
     "messages that were not received are dropped; with `keep`, they can still be received."},
    {"closed", METHOD(peer_closed), FAST_KEYWORDS,
     "closed($self, /, *, timeout=None)\n--\n\n"
     "The op ends when the peer has gone, by whichever way."},
    {"estimate", METHOD(peer_estimate), FAST_KEYWORDS,
     "estimate($self, /, size)\n--\n\nRoughly how many seconds it takes to send `size` bytes."},
    {"stats", METHOD(peer_stats), METH_NOARGS,
     "stats($self, /)\n--\n\nA dict of counters and queue depths."},
    CLOSING_METHODS,
    {0},
};

static PyObject *get_trusted(Peer *self, void *closure UNUSED)
{
    return PyBool_FromLong(tow_peer_trusted(self->peer));
}

static PyObject *get_encrypted(Peer *self, void *closure UNUSED)
{
    return PyBool_FromLong(tow_peer_encrypted(self->peer));
}

static PyGetSetDef attributes[] = {
    {"alive", (getter)get_alive, NULL,
     "False once either side has begun to close, or the peer is lost.", NULL},
    {"trusted", (getter)get_trusted, NULL,
     "Whether it has proved this node's token, or is the same user on shared memory while neither\n"
     "side was given a token.",
     NULL},
    {"encrypted", (getter)get_encrypted, NULL,
     "Whether its traffic goes over TLS. A peer on shared memory needs none, and has none.", NULL},
    {"transports", (getter)get_transports, NULL, "The (transport, device) pairs in use.", NULL},
    {"local_address", (getter)get_local_address, NULL,
     "Our end as \"host:port\"; None if the connection was made by a node's address.", NULL},
    {"remote_address", (getter)get_remote_address, NULL,
     "Its end as \"host:port\"; None if the connection was made by a node's address.", NULL},
    {"listener", (getter)get_listener, NULL, "The listener of ours that it came through, or None.",
     NULL},
    {0},
};

PyTypeObject PeerType = {
    STATIC_TYPE,
    .tp_name = "towline.Peer",
    .tp_doc = "A connection to another node, from Node.connect() or Node.accept().\n\n"
              "It lasts until either side closes it or is lost. Holding it keeps its node alive.",
    .tp_basicsize = sizeof(Peer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Peer, weak_references),
    .tp_dealloc = (destructor)peer_dealloc,
    .tp_repr = (reprfunc)peer_repr,
    .tp_methods = methods,
    .tp_getset = attributes,
};
