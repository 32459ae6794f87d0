/* The RemoteRegion type. */
#include "regions.h"

#include <stddef.h>

typedef struct Remote {
    PyObject ob_base;
    tow_remote *remote;
    Node *node;
    PyObject *weak_references;
} Remote;

/* Takes over the reference to `remote`. */
static PyObject *wrap(Node *node, tow_remote *remote)
{
    Remote *self = (Remote *)PyType_GenericAlloc(&RemoteType, 0);
    if (!self) {
        tow_remote_release(remote);
        return NULL;
    }
    self->remote = remote;
    self->node = (Node *)Py_NewRef(node);
    return (PyObject *)self;
}

static PyObject *make_remote(Op *op)
{
    return wrap(op->state.node, tow_remote_retain(tow_op_remote(op->state.op)));
}

static PyObject *concat_tuple(PyObject *regions, tow_remote **remotes)
{
    Py_ssize_t count = PyTuple_GET_SIZE(regions);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *one = PyTuple_GET_ITEM(regions, i);
        if (!Py_IS_TYPE(one, &RemoteType))
            return PyErr_Format(PyExc_TypeError,
                                "item %zd is %s, not a RemoteRegion: pass what the ops of "
                                "peer.region() give",
                                i, Py_TYPE(one)->tp_name);
        remotes[i] = ((Remote *)one)->remote;
    }
    tow_remote *made;
    tow_status status = tow_remote_concat(remotes, (size_t)count, &made);
    if (status != TOW_OK)
        return raise_status(status);
    return wrap(((Remote *)PyTuple_GET_ITEM(regions, 0))->node, made);
}

static PyObject *concat(PyObject *unused UNUSED, PyObject *iterable)
{
    PyObject *regions = PySequence_Tuple(iterable);
    if (!regions)
        return NULL;
    tow_remote **remotes = PyMem_New(tow_remote *, PyTuple_GET_SIZE(regions));
    PyObject *made = remotes ? concat_tuple(regions, remotes) : PyErr_NoMemory();
    PyMem_Free((void *)remotes);
    Py_DECREF(regions);
    return made;
}

PyObject *peer_region(Peer *peer, FAST_ARGUMENTS)
{
    static const OpClass kind = {.name = "region", .result = make_remote};
    static const Signature signature = {"region", 1, 1, {NAME_name, NAME_wait, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    const char *name;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_region_name(values[0], &name) < 0 || parse_flag(values[1], TOW_WAIT, &options) < 0 ||
        parse_timeout(values[2], &options) < 0)
        return NULL;
    Op *op = op_new(peer->node, &kind);
    return op ? op_started(op, tow_peer_region(peer->peer, name, &options, &op->state.op)) : NULL;
}

static void dealloc(Remote *self)
{
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    tow_remote_release(self->remote);
    Py_DECREF(self->node);
    PyObject_Free(self);
}

static bool given(const PyObject *value)
{
    return value && value != Py_None;
}

/* Makes it a view of a copy in host memory. */
static int fetch_view(Py_buffer *view)
{
    tow_buffer part = tow_host_buffer(view->buf, (size_t)view->len);
    PyObject *copy = gpu_describe(view, &part, 1) == 0 ? bytes_from_gpu(part) : NULL;
    PyObject *failure = copy ? NULL : take_exception();
    PyBuffer_Release(view);
    if (!copy) {
        raise_object(failure);
        return -1;
    }
    int outcome = PyObject_GetBuffer(copy, view, PyBUF_SIMPLE);
    Py_DECREF(copy);
    return outcome;
}

/* The library refuses a notification that is too long, without reading it. */
static int parse_notify(PyObject *value, Py_buffer *view, tow_access_options *access)
{
    int outcome = view_take(view, value, false);
    if (outcome == ON_GPU && view->len <= TOW_NOTIFY_MAX)
        outcome = fetch_view(view);
    if (outcome < 0)
        return -1;
    access->notify = view->len ? view->buf : "";
    access->notify_size = (size_t)view->len;
    return 0;
}

static PyObject *start(Remote *self, bool reads, PyObject *buffer, const tow_access_options *access,
                       const tow_op_options *options)
{
    static const OpClass kinds[] = {{.name = "write"}, {.name = "read"}};
    Parts parts;
    Op *op = op_new(self->node, &kinds[reads]);
    if (!op || hold_take(&op->hold, buffer, reads, &parts) < 0) {
        Py_XDECREF(op);
        return NULL;
    }
    tow_status status = (reads ? tow_remote_read : tow_remote_write)(
        self->remote, parts.items, parts.count, access, options, &op->state.op);
    parts_free(&parts);
    return op_started(op, status);
}

static PyObject *transfer(Remote *self, bool reads, FAST_ARGUMENTS)
{
#define REST NAME_offset, NAME_blocks, NAME_notify, NAME_tag, NAME_space, NAME_timeout
    static const Signature signatures[] = {{"write", 1, 1, {NAME_buffer, REST}},
                                           {"read", 1, 1, {NAME_into, REST}}};
#undef REST
    PyObject *values[MAX_PARAMETERS], *op = NULL;
    tow_access_options access = TOW_ACCESS_OPTIONS_INIT;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    Py_buffer blocks, notify;
    if (parse_arguments(&signatures[reads], args, nargs, kwnames, values) < 0 ||
        parse_extent(values[1], "offset", &access.offset) < 0 ||
        parse_u64(values[4], "tag", &access.tag) < 0 ||
        parse_u64(values[5], "space", &options.space) < 0 || parse_timeout(values[6], &options) < 0)
        return NULL;
    if ((!given(values[2]) || parse_blocks(values[2], &blocks, &access) == 0) &&
        (!given(values[3]) || parse_notify(values[3], &notify, &access) == 0))
        op = start(self, reads, values[0], &access, &options);
    if (access.notify)
        PyBuffer_Release(&notify);
    if (access.blocks)
        PyBuffer_Release(&blocks);
    return op;
}

static PyObject *remote_read(Remote *self, FAST_ARGUMENTS)
{
    return transfer(self, true, args, nargs, kwnames);
}

static PyObject *remote_write(Remote *self, FAST_ARGUMENTS)
{
    return transfer(self, false, args, nargs, kwnames);
}

static int parse_word(PyObject *value, const char *name, uint64_t *word)
{
    if (parse_extent(value, name, word) < 0)
        return -1;
    if ((int64_t)*word == INT64_MAX)
        return parse_u64(value, name, word);
    if ((int64_t)*word > INT64_MIN || PyNumber_AsSsize_t(value, PyExc_ValueError) != -1)
        return 0;
    PyErr_Format(PyExc_ValueError, "%s must be from -2**63 to 2**64 - 1, not %R", name, value);
    return -1;
}

static PyObject *old_value(Op *op)
{
    return PyLong_FromUnsignedLongLong(tow_op_old_value(op->state.op));
}

static PyObject *fetch_add(Remote *self, FAST_ARGUMENTS)
{
    static const OpClass kind = {.name = "fetch_add", .result = old_value};
    static const Signature signature = {"fetch_add", 2, 2, {NAME_offset, NAME_value, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t offset = 0, value = 0;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_extent(values[0], "offset", &offset) < 0 ||
        parse_word(values[1], "value", &value) < 0 || parse_timeout(values[2], &options) < 0)
        return NULL;
    Op *op = op_new(self->node, &kind);
    if (!op)
        return NULL;
    return op_started(op,
                      tow_remote_fetch_add(self->remote, offset, value, &options, &op->state.op));
}

static PyObject *compare_swap(Remote *self, FAST_ARGUMENTS)
{
    static const OpClass kind = {.name = "compare_swap", .result = old_value};
    static const Signature signature = {
        "compare_swap", 3, 3, {NAME_offset, NAME_expected, NAME_value, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t offset = 0, expected = 0, value = 0;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_extent(values[0], "offset", &offset) < 0 ||
        parse_word(values[1], "expected", &expected) < 0 ||
        parse_word(values[2], "value", &value) < 0 || parse_timeout(values[3], &options) < 0)
        return NULL;
    Op *op = op_new(self->node, &kind);
    if (!op)
        return NULL;
    return op_started(op, tow_remote_compare_swap(self->remote, offset, expected, value, &options,
                                                  &op->state.op));
}

static PyObject *get_name(Remote *self, void *closure UNUSED)
{
    return text_or_none(tow_remote_name(self->remote));
}

static PyObject *get_size(Remote *self, void *closure UNUSED)
{
    return PyLong_FromUnsignedLongLong(tow_remote_size(self->remote));
}

static PyObject *get_writable(Remote *self, void *closure UNUSED)
{
    return PyBool_FromLong(tow_remote_writable(self->remote));
}

static PyObject *get_device(Remote *self, void *closure UNUSED)
{
    return PyUnicode_FromString(tow_remote_memory(self->remote) == TOW_MEMORY_HOST ? "cpu"
                                                                                   : "cuda");
}

static PyObject *repr(Remote *self)
{
    PyObject *name = get_name(self, NULL);
    PyObject *text = name ? PyUnicode_FromFormat("<towline.RemoteRegion %R of %llu bytes>", name,
                                                 (unsigned long long)tow_remote_size(self->remote))
                          : NULL;
    Py_XDECREF(name);
    return text;
}

static PyMethodDef methods[] = {
    {"concat", concat, METH_O | METH_STATIC,
     "concat(regions, /)\n--\n\n"
     "Gives one RemoteRegion for several of one peer, laid end to end in the order given.\n\n"
     "One access, with one notification, can then span them. It concerns only the regions that\n"
     "its blocks lie in."},
    {"read", METHOD(remote_read), FAST_KEYWORDS,
     "read($self, /, into, *, offset=0, blocks=None, notify=None, tag=0, space=0, timeout=None)"
     "\n--\n\n"
     "Fills `into` with the region's bytes from `offset` on.\n\n"
     "With `blocks`, rows of (local_offset, remote_offset, length) in a list or an integer array,\n"
     "it moves only those; `offset` is added to each remote offset. One bad row refuses them all.\n"
     "`notify` is a small message, with `tag`, that the owner gets after a complete transfer."},
    {"write", METHOD(remote_write), FAST_KEYWORDS,
     "write($self, /, buffer, *, offset=0, blocks=None, notify=None, tag=0, space=0, timeout=None)"
     "\n--\n\n"
     "Like read(), the other way. The op ends when the bytes are in the owner's memory.\n\n"
     "A write that fails may be partial, but none of it lands after it has ended."},
    {"fetch_add", METHOD(fetch_add), FAST_KEYWORDS,
     "fetch_add($self, /, offset, value, *, timeout=None)\n--\n\n"
     "Atomically adds to the 64 bits at `offset`. The op gives the old value, unsigned."},
    {"compare_swap", METHOD(compare_swap), FAST_KEYWORDS,
     "compare_swap($self, /, offset, expected, value, *, timeout=None)\n--\n\n"
     "Atomically stores `value` in the 64 bits at `offset`, if they hold `expected`.\n\n"
     "The op gives the old value, unsigned."},
    {0},
};

static PyGetSetDef attributes[] = {
    {"name", (getter)get_name, NULL, "The name that it was found by.", NULL},
    {"size", (getter)get_size, NULL, "Its length in bytes.", NULL},
    {"writable", (getter)get_writable, NULL, "Whether it may be written.", NULL},
    {"device", (getter)get_device, NULL, "Where its memory is: \"cpu\" or \"cuda\".", NULL},
    {0},
};

PyTypeObject RemoteType = {
    STATIC_TYPE,
    .tp_name = "towline.RemoteRegion",
    .tp_doc = "A peer's region, from Peer.region().\n\n"
              "Once its owner has closed it, every access raises NotFound, also if the name has\n"
              "been exposed again.",
    .tp_basicsize = sizeof(Remote),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Remote, weak_references),
    .tp_dealloc = (destructor)dealloc,
    .tp_repr = (reprfunc)repr,
    .tp_methods = methods,
    .tp_getset = attributes,
};
