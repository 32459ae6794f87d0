/* The Node type. */
#include "ext.h"

#include <stddef.h>

/* `values` is what towline._options.node_options() gives. */
static int start(Node *self, PyObject *values)
{
    tow_node_options options = TOW_NODE_OPTIONS_INIT;
    unsigned long long limit;
    Py_ssize_t size;
    tow_status status;
    if (!PyArg_ParseTuple(values, "z#zzdKzz#iizz", &options.token, &size, &options.interfaces,
                          &options.transports, &options.peer_timeout, &limit, &options.ucx,
                          &options.ucx_fallback, &size, &options.allow_anyone, &options.encrypt,
                          &options.port, &options.advertise))
        return -1;
    options.unexpected_limit = limit;
    if (log_follow_level() < 0)
        return -1;
    WITHOUT_GIL(status = tow_node_create(&options, &self->node));
    if (status != TOW_OK) {
        raise_status(status);
        return -1;
    }
    nodes_add(self);
    return 0;
}

static PyObject *node_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    PyObject *convert = helper("towline._options", "node_options");
    PyObject *values = convert ? PyObject_Call(convert, args, kwargs) : NULL;
    PyObject *self = values ? type->tp_alloc(type, 0) : NULL;
    if (self && start((Node *)self, values) < 0)
        Py_CLEAR(self);
    Py_XDECREF(values);
    Py_XDECREF(convert);
    return self;
}

static void node_dealloc(Node *self)
{
    nodes_remove(self);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    WITHOUT_GIL(tow_node_destroy(self->node));
    region_holds_release(self);
    Py_XDECREF(self->region_holds);
    PyObject_Free(self);
}

static PyObject *node_repr(Node *self)
{
    if (self->closed || !self->link)
        return PyUnicode_FromFormat("<towline.Node at %p, %s>", self,
                                    self->closed ? "closed" : "inherited through fork");
    size_t count = tow_node_peers(self->node, NULL, 0);
    return PyUnicode_FromFormat("<towline.Node at %p, %zu peer%s>", self, count,
                                count == 1 ? "" : "s");
}

/* Gives the object that owns `*text`. */
static PyObject *endpoint_text(PyObject *endpoint, const char **text)
{
    PyObject *owner = call_helper("towline._options", "endpoint", "(O)", endpoint);
    if (owner && !PyArg_Parse(owner, "s", text))
        Py_CLEAR(owner);
    return owner;
}

static PyObject *node_listen(Node *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"listen", 0, 1, {NAME_address}};
    PyObject *values[MAX_PARAMETERS], *owner = NULL;
    const char *address = NULL;
    tow_listener *listener;
    tow_status status;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 || log_follow_level() < 0)
        return NULL;
    if (values[0] && values[0] != Py_None) {
        owner = endpoint_text(values[0], &address);
        if (!owner)
            return NULL;
    }
    errno = 0;
    WITHOUT_GIL(status = tow_node_listen(self->node, address, &listener));
    bool in_use = status == TOW_CONNECT_ERROR && errno == EADDRINUSE;
    Py_XDECREF(owner);
    if (status != TOW_OK)
        return in_use ? raise_with_errno(status, EADDRINUSE) : raise_status(status);
    PyObject *wrapped = listener_wrap(self, listener);
    tow_listener_release(listener);
    return wrapped;
}

/* `target` is the bytes of a node's address, or else text. */
static PyObject *connect_to(Node *self, const char *target, Py_ssize_t size, bool by_address,
                            const tow_op_options *options)
{
    Op *op = op_new(self, OP_CONNECT);
    if (!op)
        return NULL;
    tow_op **started = &op->state.op;
    tow_status status;
    if (by_address)
        WITHOUT_GIL(
            status = tow_node_connect_address(self->node, target, (size_t)size, options, started));
    else
        WITHOUT_GIL(status = tow_node_connect(self->node, target, options, started));
    return op_started(op, status);
}

static PyObject *node_connect(Node *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"connect", 1, 1, {NAME_target, NAME_retry, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    const char *text = NULL;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_flag(values[1], TOW_RETRY, &options) < 0 || parse_timeout(values[2], &options) < 0 ||
        log_follow_level() < 0)
        return NULL;
    bool by_address = !PyUnicode_Check(values[0]) && PyObject_CheckBuffer(values[0]);
    PyObject *owner = by_address ? PyBytes_FromObject(values[0]) : endpoint_text(values[0], &text);
    if (!owner)
        return NULL;
    PyObject *op = by_address ? connect_to(self, PyBytes_AS_STRING(owner), PyBytes_GET_SIZE(owner),
                                           true, &options)
                              : connect_to(self, text, 0, false, &options);
    Py_DECREF(owner);
    return op;
}

static PyObject *node_accept(Node *self, FAST_ARGUMENTS)
{
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_only_timeout("accept", args, nargs, kwnames, &options) < 0 || log_follow_level() < 0)
        return NULL;
    Op *op = op_new(self, OP_ACCEPT);
    return op ? op_started(op, tow_node_accept(self->node, &options, &op->state.op)) : NULL;
}

static PyObject *after_close(Op *op)
{
    region_holds_release(op->state.node);
    Py_RETURN_NONE;
}

static PyObject *node_close(Node *self, FAST_ARGUMENTS)
{
    static const OpClass kind = {.name = "close", .result = after_close};
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_close(args, nargs, kwnames, &options) < 0 || log_follow_level() < 0)
        return NULL;
    Op *op = op_new(self, &kind);
    if (!op)
        return NULL;
    tow_status status;
    WITHOUT_GIL(status = tow_node_close(self->node, &options, &op->state.op));
    if (status == TOW_OK)
        self->closed = true;
    return op_started(op, status);
}

static PyObject *node_recv(Node *self, FAST_ARGUMENTS)
{
    return transfer_recv(self, NULL, args, nargs, kwnames);
}

static PyObject *node_probe(Node *self, FAST_ARGUMENTS)
{
    return transfer_probe(self, NULL, args, nargs, kwnames);
}

static PyObject *node_flush(Node *self, FAST_ARGUMENTS)
{
    return transfer_flush(self, NULL, args, nargs, kwnames);
}

static PyObject *node_stats(Node *self, PyObject *unused UNUSED)
{
    return nodes_check_own(self) < 0 ? NULL : stats_of_node(self->node);
}

static PyObject *get_peer_timeout(Node *self, void *closure UNUSED)
{
    return PyFloat_FromDouble(tow_node_peer_timeout(self->node));
}

static PyObject *get_address(Node *self, void *closure UNUSED)
{
    const void *address;
    size_t size;
    tow_status status;
    WITHOUT_GIL(status = tow_node_address(self->node, &address, &size));
    if (status != TOW_OK)
        return raise_status(status);
    return PyBytes_FromStringAndSize(address, (Py_ssize_t)size);
}

/* Peers that come between the two calls are left out. */
static PyObject *get_peers(Node *self, void *closure UNUSED)
{
    if (nodes_check_own(self) < 0)
        return NULL;
    size_t capacity = tow_node_peers(self->node, NULL, 0);
    tow_peer **peers = PyMem_New(tow_peer *, capacity);
    if (!peers)
        return PyErr_NoMemory();
    size_t count = tow_node_peers(self->node, peers, capacity);
    count = count < capacity ? count : capacity;
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; i < count; i++) {
        PyObject *peer = list ? peer_wrap(self, peers[i]) : NULL;
        if (peer)
            PyList_SET_ITEM(list, i, peer);
        else
            Py_CLEAR(list);
        tow_peer_release(peers[i]);
    }
    PyMem_Free((void *)peers);
    return list;
}

static PyMethodDef methods[] = {
    {"listen", METHOD(node_listen), FAST_KEYWORDS,
     "listen($self, /, address='127.0.0.1:0')\n--\n\n"
     "Listens on \"host:port\", \"[v6]:port\", \":port\" (every interface) or (host, port).\n\n"
     "Port 0 picks a free one. The listener lasts until it or the node is closed."},
    {"connect", METHOD(node_connect), FAST_KEYWORDS,
     "connect($self, /, target, *, retry=False, timeout=30.0)\n--\n\n"
     "Connects to \"host:port\", (host, port) or a node's address. The op gives a new Peer.\n\n"
     "A refused port or an unknown host fails at once with ConnectError; with `retry`, it is "
     "tried until `timeout`."},
    {"accept", METHOD(node_accept), FAST_KEYWORDS,
     "accept($self, /, *, timeout=None)\n--\n\n"
     "The op gives the oldest peer that connected to this node and was not accepted yet."},
    {"recv", METHOD(node_recv), FAST_KEYWORDS,
     "recv($self, /, into=None, *, tag=None, mask=None, space=0, discard=False, timeout=None)"
     "\n--\n\n"
     "Like Peer.recv(), from any peer, departed ones included.\n\n"
     "Losing a peer fails it only if it was moving that peer's message."},
    {"probe", METHOD(node_probe), FAST_KEYWORDS,
     "probe($self, /, *, tag=None, mask=None, space=0)\n--\n\nLike Peer.probe(), from any peer."},
    {"flush", METHOD(node_flush), FAST_KEYWORDS,
     "flush($self, /, *, keep=False, timeout=None)\n--\n\nLike Peer.flush(), for every peer.\n\n"
     "It raises once for each loss that no op of the lost peer has told the program of."},
    {"stats", METHOD(node_stats), METH_NOARGS,
     "stats($self, /)\n--\n\n"
     "A dict of counters and queue depths.\n\n"
     "Its \"pending\" lists the ops that have not ended, oldest first, as dicts with kind, peer,\n"
     "tag, size and age in seconds."},
    {"close", METHOD(node_close), FAST_KEYWORDS,
     "close($self, /, *, abort=False, timeout=None)\n--\n\n"
     "Closes every listener, and every peer as Peer.close() does. May be called again.\n\n"
     "It reports losses as flush() does."},
    CLOSING_METHODS,
    {0},
};

static PyGetSetDef attributes[] = {
    {"address", (getter)get_address, NULL,
     "Bytes that are enough to connect to this node, with no listener.\n\n"
     "Asking makes the node reachable on its interfaces. They hold a secret that stands in for\n"
     "the token between nodes that were given none.",
     NULL},
    {"peer_timeout", (getter)get_peer_timeout, NULL,
     "The seconds of silence after which a peer is lost.", NULL},
    {"peers", (getter)get_peers, NULL, "A list of the live peers, accepted or not, oldest first.",
     NULL},
    {0},
};

PyTypeObject NodeType = {
    STATIC_TYPE,
    .tp_name = "towline.Node",
    .tp_doc = "Node(*, token=None, interfaces=None, transports=None, peer_timeout=None, "
              "unexpected_limit=None, ucx=None, allow_anyone=None, encrypt=None, port=None, "
              "advertise=None)\n--\n\n"
              "One end of any number of connections.\n\n"
              "An option that is left out is read from the variable TOWLINE_<NAME>.\n\n"
              "token: what peers must prove; by default the one in ~/.config/towline/token.\n"
              "interfaces: the network interfaces or RDMA devices to use; by default all.\n"
              "transports: some of shm, tcp, rdma and cuda; by default all that work.\n"
              "peer_timeout: seconds of silence after which a peer is lost; by default 10.\n"
              "unexpected_limit: bytes held for messages that await a receive; by default "
              "\"256MiB\".\n"
              "ucx: a dict of raw UCX settings.\n"
              "allow_anyone: True accepts peers that prove nothing, and never trusts them.\n"
              "encrypt: True sends all that leaves the host over TLS.\n"
              "port: the port, or a range such as \"7000-7015\", that `address` listens on.\n"
              "advertise: the \"host\" or \"host:port\" by which others reach this node.\n\n"
              "When it is collected or the interpreter exits, it closes, and reports on standard "
              "error what it could not deliver.",
    .tp_basicsize = sizeof(Node),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Node, weak_references),
    .tp_new = node_new,
    .tp_dealloc = (destructor)node_dealloc,
    .tp_repr = (reprfunc)node_repr,
    .tp_methods = methods,
    .tp_getset = attributes,
};
