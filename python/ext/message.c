/* Message, and the payload that owns the bytes of a receive without a buffer. */
#include "ext.h"

#include <stddef.h>
#include <structmember.h>

typedef struct Payload {
    PyObject ob_base;
    tow_op *op;
} Payload;

PyObject *payload_new(tow_op *op)
{
    Payload *self = PyObject_New(Payload, &PayloadType);
    if (self)
        self->op = op;
    return (PyObject *)self;
}

static int payload_get_buffer(Payload *self, Py_buffer *view, int flags)
{
    static char nothing;
    Py_ssize_t size = (Py_ssize_t)tow_op_message(self->op)->size;
    void *data = size > 0 ? tow_op_data(self->op) : &nothing;
    return PyBuffer_FillInfo(view, (PyObject *)self, data, size, 0, flags);
}

static void payload_dealloc(Payload *self)
{
    tow_op_release(self->op);
    PyObject_Free(self);
}

static PyBufferProcs payload_buffer = {.bf_getbuffer = (getbufferproc)payload_get_buffer};

PyTypeObject PayloadType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Payload",
    .tp_basicsize = sizeof(Payload),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)payload_dealloc,
    .tp_as_buffer = &payload_buffer,
};

typedef struct Message {
    PyObject ob_base;
    PyObject *data; /* A payload, until it is first asked for. */
    PyObject *peer;
    unsigned long long tag;
    unsigned long long size;
    PyObject *weak_references;
} Message;

static Freelist freelist;

PyObject *message_new(Node *node, const tow_message *message, PyObject *data)
{
    PyObject *peer = peer_wrap(node, message->peer);
    Message *self = peer ? freelist_take(&freelist, &MessageType) : NULL;
    if (!self) {
        Py_XDECREF(peer);
        return NULL;
    }
    self->data = Py_NewRef(data);
    self->peer = peer;
    self->tag = message->tag;
    self->size = message->size;
    self->weak_references = NULL;
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

static PyObject *get_data(Message *self, void *closure UNUSED)
{
    if (Py_IS_TYPE(self->data, &PayloadType)) {
        PyObject *view = PyMemoryView_FromObject(self->data);
        if (!view)
            return NULL;
        Py_SETREF(self->data, view);
    }
    return Py_NewRef(self->data);
}

static PyObject *message_repr(Message *self)
{
    return PyUnicode_FromFormat("<towline.Message of %llu bytes, tag %llu, from %R>", self->size,
                                self->tag, self->peer);
}

static int message_traverse(Message *self, visitproc visit, void *arg)
{
    Py_VISIT(self->data);
    return 0;
}

static void message_dealloc(Message *self)
{
    PyObject_GC_UnTrack(self);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->data);
    Py_DECREF(self->peer);
    freelist_give(&freelist, self);
}

static PyMemberDef members[] = {
    {"size", T_ULONGLONG, offsetof(Message, size), READONLY, "Its length in bytes."},
    {"tag", T_ULONGLONG, offsetof(Message, tag), READONLY, "The tag that it was sent with."},
    {"peer", T_OBJECT_EX, offsetof(Message, peer), READONLY, "The peer that sent it."},
    {0},
};

static PyGetSetDef attributes[] = {
    {"data", (getter)get_data, NULL,
     "The receive's `into`, whose first `size` bytes are the message; without one, a new writable\n"
     "memoryview of just those bytes. None from a probe.",
     NULL},
    {0},
};

PyTypeObject MessageType = {
    STATIC_TYPE,
    .tp_name = "towline.Message",
    .tp_doc = "A message that was received or probed.",
    .tp_basicsize = sizeof(Message),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_weaklistoffset = offsetof(Message, weak_references),
    .tp_dealloc = (destructor)message_dealloc,
    .tp_traverse = (traverseproc)message_traverse,
    .tp_repr = (reprfunc)message_repr,
    .tp_members = members,
    .tp_getset = attributes,
};
