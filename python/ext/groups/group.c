/* The Group type. */
#include "groups/groups.h"
#include "stores/stores.h"

#include <stddef.h>

static PyTypeObject GroupType;

static Group *allocate(Node *node, bool owns_node)
{
    Group *self = (Group *)GroupType.tp_alloc(&GroupType, 0);
    if (self) {
        self->node = (Node *)Py_NewRef(node);
        self->owns_node = owns_node;
    }
    return self;
}

PyObject *group_wrap(const Group *parent, tow_group *group)
{
    Group *self = allocate(parent->node, false);
    if (self)
        self->group = tow_group_retain(group);
    return (PyObject *)self;
}

static int form(Group *self, bool from_env, PyObject *store_object, int rank, int size,
                const tow_group_options *options)
{
    StoreCall call;
    tow_node *node = self->node->node;
    if (log_follow_level() < 0)
        return -1;
    bool finds_store = from_env && store_object == Py_None;
    tow_store *store = finds_store ? NULL : store_from_object(store_object);
    if (!store && !finds_store)
        return -1;
    store_call_begin(&call);
    tow_status status = from_env ? tow_group_from_env(node, store, options, &self->group)
                                 : tow_group_create(node, store, rank, size, options, &self->group);
    int outcome = store_call_end(&call, status);
    PyObject *failure = outcome < 0 ? take_exception() : NULL;
    WITHOUT_GIL(tow_store_release(store));
    if (failure)
        raise_object(failure);
    return outcome;
}

static PyObject *make(bool from_env, PyObject *args, PyObject *kwargs)
{
    PyObject *store, *rank_value, *size_value, *node;
    int rank = 0, size = 0, owns_node;
    tow_group_options options = TOW_GROUP_OPTIONS_INIT;
    Group *self = NULL;
    PyObject *convert = from_env ? helper("towline._launch.bootstrap", "options_from_env")
                                 : helper("towline._groups", "group_options");
    PyObject *values = convert ? PyObject_Call(convert, args, kwargs) : NULL;
    if (values &&
        PyArg_ParseTuple(values, "OOOO!psd", &store, &rank_value, &size_value, &NodeType, &node,
                         &owns_node, &options.name, &options.timeout) &&
        parse_rank(rank_value, "rank", &rank) == 0 && parse_rank(size_value, "size", &size) == 0)
        self = allocate((Node *)node, owns_node);
    if (self && form(self, from_env, store, rank, size, &options) < 0)
        Py_CLEAR(self);
    Py_XDECREF(values);
    Py_XDECREF(convert);
    return (PyObject *)self;
}

static PyObject *group_new(PyTypeObject *type UNUSED, PyObject *args, PyObject *kwargs)
{
    return make(false, args, kwargs);
}

static void group_dealloc(Group *self)
{
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    tow_group_release(self->group);
    Py_DECREF(self->node);
    PyObject_Free(self);
}

static PyObject *group_repr(Group *self)
{
    return PyUnicode_FromFormat("<towline.Group rank %d of %d>", tow_group_rank(self->group),
                                tow_group_size(self->group));
}

static PyObject *group_from_env(PyObject *type UNUSED, PyObject *args, PyObject *kwargs)
{
    if (PyTuple_GET_SIZE(args))
        return PyErr_Format(PyExc_TypeError, "from_env() takes only keywords, such as timeout=");
    return make(true, args, kwargs);
}

static PyObject *group_close(Group *self, FAST_ARGUMENTS)
{
    if (self->owns_node) {
        PyObject *close = PyObject_GetAttrString((PyObject *)self->node, "close");
        PyObject *op = close ? PyObject_Vectorcall(close, args, (size_t)nargs, kwnames) : NULL;
        Py_XDECREF(close);
        return op;
    }
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (parse_close(args, nargs, kwnames, &options) < 0)
        return NULL;
    Op *op = op_new(self->node, OP_CLOSE);
    return op ? op_started(op, tow_group_close(self->group, &options, &op->state.op)) : NULL;
}

static PyObject *group_stats(Group *self, PyObject *unused UNUSED)
{
    return nodes_check_own(self->node) < 0 ? NULL : stats_of_group(self->group);
}

static PyObject *get_node(Group *self, void *closure UNUSED)
{
    return Py_NewRef(self->node);
}

static PyObject *get_rank(Group *self, void *closure UNUSED)
{
    return PyLong_FromLong(tow_group_rank(self->group));
}

static PyObject *get_size(Group *self, void *closure UNUSED)
{
    return PyLong_FromLong(tow_group_size(self->group));
}

/* The default timeout is the group's. */
#define COLLECTIVE(name, parameters, text)                                                         \
    {#name, METHOD(group_##name), FAST_KEYWORDS,                                                   \
     #name "($self, /, " parameters "tag=0, timeout=...)\n--\n\n" text}

static PyMethodDef methods[] = {
    {"from_env", METHOD(group_from_env), METH_VARARGS | METH_KEYWORDS | METH_CLASS,
     "from_env($type, /, **options)\n--\n\n"
     "Forms the group of the ranks that towline run, torchrun, mpirun or srun has started.\n\n"
     "The options are those of Group()."},
    COLLECTIVE(allreduce, "data, out=None, *, op='sum', algorithm=None, label=None, ",
               "Combines every rank's `data` into every rank's `out`, or in place.\n\n"
               "op: sum, product, min, max, avg, band, bor or bxor.\n"
               "algorithm: ring, doubling or halving; by default, whichever is fastest."),
    COLLECTIVE(
        reduce, "data, out=None, *, root=0, op='sum', label=None, ",
        "Like allreduce(), but only `root` gets the result. No other rank's buffer changes."),
    COLLECTIVE(reduce_scatter, "data, out, *, op='sum', counts=None, label=None, ",
               "Combines every rank's `data`, and gives each rank its share in `out`.\n\n"
               "counts: the elements in each rank's share; by default they are equal."),
    COLLECTIVE(broadcast, "data, *, root=0, label=None, ",
               "Copies the `data` of `root` over every other rank's."),
    COLLECTIVE(allgather, "data, out, *, counts=None, label=None, ",
               "Puts every rank's `data` end to end in every rank's `out`.\n\n"
               "counts: the elements in each rank's `data`; by default they are equal."),
    COLLECTIVE(gather, "data, out=None, *, root=0, counts=None, label=None, ",
               "Like allgather(), but only `root` gets the result, and needs `out` and `counts`."),
    COLLECTIVE(scatter, "data, out, *, root=0, counts=None, label=None, ",
               "Gives each rank, in `out`, its share of the `data` of `root`.\n\n"
               "The other ranks need no `counts`, and may pass None for `data`."),
    COLLECTIVE(all_to_all, "data, out, *, send_counts=None, recv_counts=None, label=None, ",
               "Share j of rank i's `data` becomes share i of rank j's `out`.\n\n"
               "The counts are the elements in each share; by default they are equal."),
    COLLECTIVE(barrier, "*, ", "The op ends once every rank has called it."),
    COLLECTIVE(send, "data, rank, *, ",
               "Sends a message to another rank. The op ends when `data` is free again."),
    COLLECTIVE(recv, "into, rank=None, *, ",
               "Receives a message with that tag, from `rank` or from any. The op gives the "
               "sender's rank.\n\n"
               "A message too long for `into` raises Truncated, and stays queued."),
    COLLECTIVE(split, "color, key=0, *, ",
               "The op gives a group of the ranks with the same `color`, ordered by `key` and then "
               "by rank.\n\n"
               "Every rank calls it. One whose color is None gets None."),
    {"shrink", METHOD(group_shrink), FAST_KEYWORDS,
     "shrink($self, /, *, quorum=True, timeout=...)\n--\n\n"
     "The op gives a group of the ranks that have not died or left, in their order.\n\n"
     "Each of those calls it, once, usually after a failure. This group is of no use "
     "afterwards.\n\n"
     "quorum: of the ranks that are not known to have exited or closed, the survivors must be more "
     "than half,\nor half with the lowest rank; otherwise PeerLost. Without it, a partition can "
     "leave two groups."},
    {"stats", METHOD(group_stats), METH_NOARGS,
     "stats($self, /)\n--\n\n"
     "A dict of this rank's counters. \"pending\" lists its pending collectives, each with the "
     "rank "
     "that it waits for."},
    {"close", METHOD(group_close), FAST_KEYWORDS,
     "close($self, /, *, abort=False, timeout=None)\n--\n\n"
     "Leaves the group. Pending ops end with Closed. May be called again.\n\n"
     "Other ranks still finish the collectives that have ended here."},
    CLOSING_METHODS,
    {0},
};

static PyGetSetDef attributes[] = {
    {"node", (getter)get_node, NULL, "The node that was given, or that the group has made.", NULL},
    {"rank", (getter)get_rank, NULL, "This process's number in the group, from 0.", NULL},
    {"size", (getter)get_size, NULL, "The number of ranks.", NULL},
    {0},
};

static PyTypeObject GroupType = {
    STATIC_TYPE,
    .tp_name = "towline.Group",
    .tp_doc =
        "Group(store, rank, size, *, node=None, name='default', timeout=300.0)\n--\n\n"
        "Ranks that run collectives together. It returns when all have arrived.\n\n"
        "store: where they meet; a towline store, or any with set, get and add.\n"
        "node: the node to use; by default it makes its own.\n"
        "name: tells groups on one store apart.\n"
        "timeout: seconds for forming, and the default of every call; None for no limit.\n\n"
        "Every rank starts the same collectives in the same order, tag by tag. One that fails "
        "or is\ncancelled breaks the group on every rank; shrink() then makes a new one.\n"
        "Ranks that disagree on a call, on the type of its elements or on its `label`, which is "
        "any\nstring, get Mismatch.",
    .tp_basicsize = sizeof(Group),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Group, weak_references),
    .tp_new = group_new,
    .tp_dealloc = (destructor)group_dealloc,
    .tp_repr = (reprfunc)group_repr,
    .tp_methods = methods,
    .tp_getset = attributes,
};

static PyObject *launch(PyObject *module UNUSED, PyObject *unused UNUSED)
{
    tow_launch found;
    tow_status status = tow_launch_read(&found);
    if (status != TOW_OK)
        return raise_status(status);
    return Py_BuildValue("(iiN)", found.rank, found.size, PyBool_FromLong(found.one_host));
}

int groups_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"_launch", launch, METH_NOARGS,
         "_launch($module, /)\n--\n\nGives (rank, size, one_host)."},
        {0},
    };
    if (PyModule_AddFunctions(module, functions) < 0)
        return -1;
    return PyModule_AddType(module, &GroupType);
}
