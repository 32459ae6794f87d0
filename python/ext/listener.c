/* The Listener type. Like a peer, it has at most one Python object at a time. */
#include "ext.h"

#include <stddef.h>

typedef struct Listener {
    PyObject ob_base;
    tow_listener *listener;
    Node *node;
    PyObject *weak_references;
} Listener;

PyObject *listener_wrap(Node *node, tow_listener *listener)
{
    Listener *self = tow_listener_context(listener);
    if (self)
        return Py_NewRef(self);
    self = PyObject_New(Listener, &ListenerType);
    if (!self)
        return NULL;
    self->listener = tow_listener_retain(listener);
    self->node = (Node *)Py_NewRef(node);
    self->weak_references = NULL;
    tow_listener_set_context(listener, self);
    return (PyObject *)self;
}

static void listener_dealloc(Listener *self)
{
    tow_listener_set_context(self->listener, NULL);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    tow_listener_release(self->listener);
    Py_DECREF(self->node);
    PyObject_Free(self);
}

static PyObject *listener_repr(Listener *self)
{
    return PyUnicode_FromFormat("<towline.Listener %s>", tow_listener_address(self->listener));
}

static PyObject *listener_close(Listener *self, FAST_ARGUMENTS)
{
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_only_timeout("close", args, nargs, kwnames, &options) < 0)
        return NULL;
    Op *op = op_new(self->node, OP_CLOSE);
    return op ? op_started(op, tow_listener_close(self->listener, &options, &op->state.op)) : NULL;
}

static PyObject *get_address(Listener *self, void *closure UNUSED)
{
    return text_or_none(tow_listener_address(self->listener));
}

static PyObject *get_local_address(Listener *self, void *closure UNUSED)
{
    return text_or_none(tow_listener_local_address(self->listener));
}

static PyObject *get_host(Listener *self, void *closure UNUSED)
{
    return text_or_none(tow_listener_host(self->listener));
}

static PyObject *get_port(Listener *self, void *closure UNUSED)
{
    return PyLong_FromLong(tow_listener_port(self->listener));
}

static PyMethodDef methods[] = {
    {"close", METHOD(listener_close), FAST_KEYWORDS,
     "close($self, /, *, timeout=None)\n--\n\n"
     "Frees the port. Peers that came through it stay. May be called again."},
    CLOSING_METHODS,
    {0},
};

static PyGetSetDef attributes[] = {
    {"address", (getter)get_address, NULL,
     "\"host:port\" to connect to. On a wildcard, it names an interface that others can reach.",
     NULL},
    {"local_address", (getter)get_local_address, NULL,
     "What it is bound to, such as \"0.0.0.0:7000\", whatever it advertises.", NULL},
    {"host", (getter)get_host, NULL, "The host of `address`, without brackets.", NULL},
    {"port", (getter)get_port, NULL, "The port of `address`.", NULL},
    {0},
};

PyTypeObject ListenerType = {
    STATIC_TYPE,
    .tp_name = "towline.Listener",
    .tp_doc = "A port through which peers connect, from Node.listen().\n\n"
              "It lasts until it or its node is closed. Holding it keeps its node alive.",
    .tp_basicsize = sizeof(Listener),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Listener, weak_references),
    .tp_dealloc = (destructor)listener_dealloc,
    .tp_repr = (reprfunc)listener_repr,
    .tp_methods = methods,
    .tp_getset = attributes,
};
