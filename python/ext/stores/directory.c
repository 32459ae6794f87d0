/* The library's directories, behind towline._stores.directory, which checks the arguments' types.
 */
#include "stores.h"

typedef struct Directory {
    PyObject ob_base;
    tow_directory *directory;
    Node *node;
} Directory;

typedef struct Changes {
    PyObject ob_base;
    tow_changes *changes;
    Node *node;
} Changes;

static PyObject *make_change(Op *op)
{
    const tow_change *change = tow_op_data(op->state.op);
    const char *what = change->joined ? "joined" : change->updated ? "updated" : "left";
    return Py_BuildValue("(sN)", what, text_or_none(change->name));
}

static PyObject *changes_next(Changes *self, PyObject *timeout)
{
    static const OpClass kind = {.name = "change", .result = make_change};
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    Op *op = parse_timeout(timeout, &options) < 0 ? NULL : op_new(self->node, &kind);
    return op ? op_started(op, tow_changes_next(self->changes, &options, &op->state.op)) : NULL;
}

static void changes_dealloc(Changes *self)
{
    tow_changes_destroy(self->changes);
    Py_DECREF(self->node);
    PyObject_Free(self);
}

static PyObject *directory_changes(Directory *self, PyObject *updates)
{
    tow_changes *changes;
    StoreCall call;
    store_call_begin(&call);
    tow_status status = updates == Py_True
                            ? tow_directory_changes_with_updates(self->directory, &changes)
                            : tow_directory_changes(self->directory, &changes);
    if (store_call_end(&call, status) < 0)
        return NULL;
    Changes *made = PyObject_New(Changes, &ChangesType);
    if (!made) {
        tow_changes_destroy(changes);
        return NULL;
    }
    made->changes = changes;
    made->node = (Node *)Py_NewRef(self->node);
    return (PyObject *)made;
}

static PyObject *rows_of(tow_member **members)
{
    PyObject *rows = PyList_New(0);
    for (tow_member **each = members; rows && *each; each++) {
        const tow_member *member = *each;
        PyObject *row =
            Py_BuildValue("(NNy#N)", text_or_none(member->scope), text_or_none(member->name),
                          member->metadata.data, (Py_ssize_t)member->metadata.size,
                          text_or_none(member->topology));
        if (!row || PyList_Append(rows, row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    tow_members_free(members);
    return rows;
}

static PyObject *directory_members(Directory *self, PyObject *unused UNUSED)
{
    tow_member **members;
    StoreCall call;
    store_call_begin(&call);
    tow_status status = tow_directory_members(self->directory, &members);
    return store_call_end(&call, status) < 0 ? NULL : rows_of(members);
}

static PyObject *directory_update(Directory *self, PyObject *argument)
{
    char *data;
    Py_ssize_t size;
    StoreCall call;
    if (PyBytes_AsStringAndSize(argument, &data, &size) < 0)
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_directory_update(self->directory, (tow_bytes){data, (size_t)size});
    return store_call_end(&call, status) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *directory_connect(Directory *self, PyObject *args)
{
    const char *name;
    PyObject *timeout;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    if (!PyArg_ParseTuple(args, "sO", &name, &timeout) || parse_timeout(timeout, &options) < 0 ||
        log_follow_level() < 0)
        return NULL;
    Op *op = op_new(self->node, OP_CONNECT);
    if (!op)
        return NULL;
    return op_started(op, tow_directory_connect(self->directory, name, &options, &op->state.op));
}

static PyObject *directory_close(Directory *self, PyObject *timeout)
{
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    Op *op = parse_timeout(timeout, &options) < 0 ? NULL : op_new(self->node, OP_CLOSE);
    if (!op)
        return NULL;
    return op_started(op, tow_directory_close(self->directory, &options, &op->state.op));
}

static PyObject *directory_name(Directory *self, PyObject *unused UNUSED)
{
    return text_or_none(tow_directory_name(self->directory));
}

static PyObject *directory_node(Directory *self, PyObject *unused UNUSED)
{
    return Py_NewRef(self->node);
}

static PyObject *directory_store(Directory *self, PyObject *unused UNUSED)
{
    tow_store *store;
    tow_status status = tow_directory_store(self->directory, &store);
    return status == TOW_OK ? store_wrap(store) : raise_status(status);
}

static void directory_dealloc(Directory *self)
{
    tow_directory_release(self->directory);
    Py_DECREF(self->node);
    PyObject_Free(self);
}

/* The store is an object, or the bytes of a URL. */
static PyObject *join(PyObject *module UNUSED, PyObject *args)
{
    tow_join_options options = TOW_JOIN_OPTIONS_INIT;
    Node *node;
    PyObject *where;
    char *metadata;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O!Oszy#d", &NodeType, &node, &where, &options.scope, &options.name,
                          &metadata, &size, &options.lease))
        return NULL;
    options.metadata = (tow_bytes){metadata, (size_t)size};
    options.url = PyBytes_Check(where) ? PyBytes_AS_STRING(where) : NULL;
    if (log_follow_level() < 0)
        return NULL;
    tow_store *store = options.url ? NULL : store_from_object(where);
    if (!store && !options.url)
        return NULL;
    tow_directory *directory;
    StoreCall call;
    store_call_begin(&call);
    tow_status status = tow_node_join(node->node, store, &options, &directory);
    tow_store_release(store);
    if (store_call_end(&call, status) < 0)
        return NULL;
    Directory *made = PyObject_New(Directory, &DirectoryType);
    if (!made) {
        tow_directory_release(directory);
        return NULL;
    }
    made->directory = directory;
    made->node = (Node *)Py_NewRef(node);
    return (PyObject *)made;
}

static PyObject *members_in_store(PyObject *module UNUSED, PyObject *args)
{
    PyObject *object;
    const char *scope;
    tow_member **members;
    StoreCall call;
    tow_store *store =
        PyArg_ParseTuple(args, "Oz", &object, &scope) ? store_from_object(object) : NULL;
    if (!store)
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_members(store, scope, &members);
    tow_store_release(store);
    return store_call_end(&call, status) < 0 ? NULL : rows_of(members);
}

static PyObject *node_join(PyObject *self, PyObject *args, PyObject *kwargs)
{
    PyObject *function = helper("towline._stores.directory", "join");
    PyObject *method = function ? PyMethod_New(function, self) : NULL;
    PyObject *directory = method ? PyObject_Call(method, args, kwargs) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(function);
    return directory;
}

PyMethodDef join_methods[] = {
    {"join", METHOD(node_join), METH_VARARGS | METH_KEYWORDS,
     "join($self, /, store_or_url, *, scope='default', name=None, metadata=None, "
     "lease=10.0)\n--\n\n"
     "Lists this node under `name` in a store, and gives the Directory of its `scope`. Blocks.\n\n"
     "A URL is opened with this node's token and peer_timeout. `metadata` is anything that JSON\n"
     "can hold. If this process dies, it stays listed for up to `lease` seconds. A name that a\n"
     "live member holds raises AccessDenied; without one, a unique name is made."},
    {0},
};

PyMethodDef directory_functions[] = {
    {"_join", join, METH_VARARGS,
     "_join($module, node, store, scope, name, metadata, lease, /)\n--\n\n"},
    {"_members", members_in_store, METH_VARARGS, "_members($module, store, scope, /)\n--\n\n"},
    {0},
};

static PyMethodDef directory_methods[] = {
    {"name", METHOD(directory_name), METH_NOARGS, "name($self, /)\n--\n\n"},
    {"node", METHOD(directory_node), METH_NOARGS, "node($self, /)\n--\n\n"},
    {"store", METHOD(directory_store), METH_NOARGS, "store($self, /)\n--\n\n"},
    {"members", METHOD(directory_members), METH_NOARGS, "members($self, /)\n--\n\n"},
    {"update", METHOD(directory_update), METH_O, "update($self, metadata, /)\n--\n\n"},
    {"connect", METHOD(directory_connect), METH_VARARGS,
     "connect($self, name, timeout, /)\n--\n\n"},
    {"changes", METHOD(directory_changes), METH_O, "changes($self, updates, /)\n--\n\n"},
    {"close", METHOD(directory_close), METH_O, "close($self, timeout, /)\n--\n\n"},
    {0},
};

static PyMethodDef changes_methods[] = {
    {"next", METHOD(changes_next), METH_O, "next($self, timeout, /)\n--\n\n"},
    {0},
};

PyTypeObject DirectoryType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Directory",
    .tp_doc = "A reference to a tow_directory, and to its node.",
    .tp_basicsize = sizeof(Directory),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)directory_dealloc,
    .tp_methods = directory_methods,
};

PyTypeObject ChangesType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Changes",
    .tp_doc = "A tow_changes, and its node.",
    .tp_basicsize = sizeof(Changes),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)changes_dealloc,
    .tp_methods = changes_methods,
};
