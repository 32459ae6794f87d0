/* The dicts of node.stats(), peer.stats() and group.stats(). */
#include "ext.h"

enum { MAX_COUNTERS = 128 };

/* Takes over `value`. */
static int set_item(PyObject *dict, const char *name, PyObject *value)
{
    int outcome = value ? PyDict_SetItemString(dict, name, value) : -1;
    Py_XDECREF(value);
    return outcome;
}

static PyObject *counters_to_dict(const tow_counter *counters, size_t count)
{
    PyObject *dict = PyDict_New();
    for (size_t i = 0; dict && i < count && i < MAX_COUNTERS; i++)
        if (set_item(dict, counters[i].name, PyLong_FromUnsignedLongLong(counters[i].value)) < 0)
            Py_CLEAR(dict);
    return dict;
}

static PyObject *describe(const tow_pending *op)
{
    PyObject *tag = op->mask ? PyLong_FromUnsignedLongLong(op->tag) : Py_NewRef(Py_None);
    return Py_BuildValue("{ss sN sN sK sd}", "kind", op->kind, "peer",
                         text_or_none(op->peer[0] ? op->peer : NULL), "tag", tag, "size",
                         (unsigned long long)op->size, "age", op->age);
}

/* One of `node` and `group` is NULL. */
static size_t get_pending(tow_node *node, tow_group *group, tow_pending *ops, size_t capacity)
{
    return node ? tow_node_pending(node, ops, capacity) : tow_group_pending(group, ops, capacity);
}

/* Ops that start between the two calls are left out. */
static PyObject *list_pending(tow_node *node, tow_group *group)
{
    size_t capacity = get_pending(node, group, NULL, 0);
    tow_pending *ops = PyMem_New(tow_pending, capacity);
    if (!ops)
        return PyErr_NoMemory();
    size_t count = get_pending(node, group, ops, capacity);
    count = count < capacity ? count : capacity;
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = describe(&ops[i]);
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    PyMem_Free(ops);
    return list;
}

PyObject *stats_of_node(tow_node *node)
{
    tow_counter counters[MAX_COUNTERS];
    PyObject *dict = counters_to_dict(counters, tow_node_stats(node, counters, MAX_COUNTERS));
    if (dict && set_item(dict, "pending", list_pending(node, NULL)) < 0)
        Py_CLEAR(dict);
    return dict;
}

PyObject *stats_of_group(tow_group *group)
{
    tow_counter counters[MAX_COUNTERS];
    PyObject *dict = counters_to_dict(counters, tow_group_stats(group, counters, MAX_COUNTERS));
    if (dict && set_item(dict, "pending", list_pending(NULL, group)) < 0)
        Py_CLEAR(dict);
    return dict;
}

PyObject *stats_of_peer(tow_peer *peer)
{
    tow_counter counters[MAX_COUNTERS];
    return counters_to_dict(counters, tow_peer_stats(peer, counters, MAX_COUNTERS));
}
