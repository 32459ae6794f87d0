/* The Region type.
 *
 * A region lasts whether or not the program keeps its Region object. So its buffer is held by a
 * RegionHold, which stays in the node's `region_holds` until the region or the node has closed. */
#include "regions.h"

#include <stddef.h>

typedef struct RegionHold {
    PyObject ob_base;
    BufferHold hold;
    PyObject *set; /* The node's `region_holds`; NULL once released. */
    bool exposing; /* Without the GIL, so another thread may close the node meanwhile. */
} RegionHold;

typedef struct Region {
    PyObject ob_base;
    tow_region *region;
    Node *node;
    RegionHold *region_hold;
    PyObject *weak_references;
} Region;

static void let_go(RegionHold *self)
{
    PyObject *set = self->set;
    self->set = NULL;
    if (set)
        PySet_Discard(set, (PyObject *)self);
    if (!self->exposing)
        hold_release(&self->hold);
    Py_XDECREF(set);
}

void region_holds_release(Node *node)
{
    while (node->region_holds && PySet_GET_SIZE(node->region_holds)) {
        PyObject *region_hold = PySet_Pop(node->region_holds);
        let_go((RegionHold *)region_hold);
        Py_DECREF(region_hold);
    }
}

PyTypeObject RegionHoldType = {
    STATIC_TYPE,
    .tp_name = "towline._core._RegionHold",
    .tp_basicsize = sizeof(RegionHold),
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

static int expose(Region *self, const char *name, PyObject *buffer, bool writable)
{
    Node *node = self->node;
    Parts parts;
    if (!node->region_holds)
        node->region_holds = PySet_New(NULL);
    self->region_hold =
        node->region_holds ? (RegionHold *)PyType_GenericAlloc(&RegionHoldType, 0) : NULL;
    if (!self->region_hold || hold_take(&self->region_hold->hold, buffer, writable, &parts) < 0)
        return -1;
    self->region_hold->set = Py_NewRef(node->region_holds);
    if (PySet_Add(node->region_holds, (PyObject *)self->region_hold) == 0) {
        /* Registering GPU memory with the cards takes time. */
        bool on_gpu = parts.count && parts.items->memory != TOW_MEMORY_HOST;
        self->region_hold->exposing = true;
        PyThreadState *thread = on_gpu ? PyEval_SaveThread() : NULL;
        tow_status status =
            tow_node_expose(node->node, name, parts.items, parts.count, writable, &self->region);
        if (thread)
            PyEval_RestoreThread(thread);
        self->region_hold->exposing = false;
        if (status != TOW_OK)
            raise_status(status);
    }
    parts_free(&parts);
    if (self->region && !self->region_hold->set)
        let_go(self->region_hold);
    if (self->region)
        return 0;
    PyObject *failure = take_exception();
    let_go(self->region_hold);
    raise_object(failure);
    return -1;
}

PyObject *node_expose(Node *node, FAST_ARGUMENTS)
{
    static const Signature signature = {"expose", 2, 2, {NAME_name, NAME_buffer, NAME_writable}};
    PyObject *values[MAX_PARAMETERS];
    const char *name;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_region_name(values[0], &name) < 0)
        return NULL;
    int writable = values[2] ? PyObject_IsTrue(values[2]) : 0;
    Region *self = writable < 0 ? NULL : (Region *)PyType_GenericAlloc(&RegionType, 0);
    if (!self)
        return NULL;
    self->node = (Node *)Py_NewRef(node);
    if (expose(self, name, values[1], writable) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void dealloc(Region *self)
{
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    tow_region_release(self->region);
    Py_XDECREF(self->region_hold);
    Py_DECREF(self->node);
    PyObject_Free(self);
}

static PyObject *after_close(Op *op)
{
    let_go((RegionHold *)op->state.subject);
    Py_RETURN_NONE;
}

static void on_closed(tow_op *op UNUSED, void *region_hold)
{
    let_go(region_hold);
    Py_DECREF(region_hold);
}

/* The program may cancel or drop its own close op, so a second op waits for the close. If that
 * cannot start, the buffer is held until the node closes. */
static void let_go_later(Region *self)
{
    tow_op *watch;
    if (tow_region_close(self->region, NULL, &watch) != TOW_OK)
        return;
    if (callbacks_add(watch, on_closed, self->region_hold) == 0)
        Py_INCREF(self->region_hold);
    PyErr_Clear();
    tow_op_release(watch);
}

static PyObject *region_close(Region *self, FAST_ARGUMENTS)
{
    static const OpClass kind = {.name = "close", .result = after_close};
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_only_timeout("close", args, nargs, kwnames, &options) < 0)
        return NULL;
    Op *op = op_new(self->node, &kind);
    if (!op)
        return NULL;
    op->state.subject = Py_NewRef(self->region_hold);
    tow_status status = tow_region_close(self->region, &options, &op->state.op);
    if (status == TOW_OK && tow_op_status(op->state.op) == TOW_OK)
        let_go(self->region_hold);
    else if (status == TOW_OK)
        let_go_later(self);
    return op_started(op, status);
}

static PyObject *get_name(Region *self, void *closure UNUSED)
{
    return text_or_none(tow_region_name(self->region));
}

static PyObject *get_size(Region *self, void *closure UNUSED)
{
    return PyLong_FromUnsignedLongLong(tow_region_size(self->region));
}

static PyObject *get_writable(Region *self, void *closure UNUSED)
{
    return PyBool_FromLong(tow_region_writable(self->region));
}

static PyObject *repr(Region *self)
{
    PyObject *name = get_name(self, NULL);
    PyObject *text = name ? PyUnicode_FromFormat("<towline.Region %R of %llu bytes%s>", name,
                                                 (unsigned long long)tow_region_size(self->region),
                                                 self->region_hold->set ? "" : ", closed")
                          : NULL;
    Py_XDECREF(name);
    return text;
}

static PyMethodDef methods[] = {
    {"close", METHOD(region_close), FAST_KEYWORDS,
     "close($self, /, *, timeout=None)\n--\n\n"
     "Frees the name. The op ends when no peer can touch the memory any more.\n\n"
     "Accesses that are under way end with NotFound. May be called again."},
    CLOSING_METHODS,
    {0},
};

static PyGetSetDef attributes[] = {
    {"name", (getter)get_name, NULL, "The name by which peers find it.", NULL},
    {"size", (getter)get_size, NULL, "Its length in bytes.", NULL},
    {"writable", (getter)get_writable, NULL, "Whether peers may write it.", NULL},
    {0},
};

PyTypeObject RegionType = {
    STATIC_TYPE,
    .tp_name = "towline.Region",
    .tp_doc = "Memory of ours that peers can reach, from Node.expose().\n\n"
              "It lasts until it or its node is closed. Holding it keeps its node alive.",
    .tp_basicsize = sizeof(Region),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Region, weak_references),
    .tp_dealloc = (destructor)dealloc,
    .tp_repr = (reprfunc)repr,
    .tp_methods = methods,
    .tp_getset = attributes,
};
