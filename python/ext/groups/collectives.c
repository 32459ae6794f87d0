/* The collectives that have buffers. These keep the GIL: they only start an op. */
#include "groups/groups.h"

typedef struct Call {
    Op *op;
    tow_group *group;
    const char *function;
    tow_buffer data, out;
    Element element;
    tow_operator how;
    int root;
    tow_collective_options options;
    size_t *counts, *more_counts;
    PyObject *label; /* What `options.label` points into, or NULL. */
} Call;

static bool given(const PyObject *value)
{
    return value && value != Py_None;
}

/* Takes the reference over. It may be NULL after a failure. */
static int set_label(Call *call, PyObject *label)
{
    Py_ssize_t size;
    Py_XSETREF(call->label, label);
    call->options.label = label ? PyUnicode_AsUTF8AndSize(label, &size) : NULL;
    if (!call->options.label)
        return -1;
    if (strlen(call->options.label) == (size_t)size)
        return 0;
    PyErr_SetString(PyExc_ValueError, "label must not hold a null character");
    return -1;
}

static int take_label(Call *call, PyObject *label)
{
    if (PyUnicode_Check(label))
        return set_label(call, Py_NewRef(label));
    PyErr_Format(PyExc_TypeError, "label must be a string, not %s", Py_TYPE(label)->tp_name);
    return -1;
}

/* The last three parameters are `label`, `tag` and `timeout`. */
static int begin(Call *call, Group *self, const Signature *signature, OpKind kind, FAST_ARGUMENTS,
                 PyObject *values[MAX_PARAMETERS])
{
    int count = 0;
    while (count < MAX_PARAMETERS && signature->parameters[count])
        count++;
    call->op = NULL;
    call->group = self->group;
    call->function = signature->function;
    call->data = call->out = tow_host_buffer(NULL, 0);
    call->how = TOW_SUM;
    call->root = 0;
    call->counts = call->more_counts = NULL;
    call->label = call->element.name = NULL;
    if (parse_arguments(signature, args, nargs, kwnames, values) < 0 ||
        parse_tag_and_timeout(values[count - 2], values[count - 1], &call->options) < 0 ||
        (given(values[count - 3]) && take_label(call, values[count - 3]) < 0))
        return -1;
    call->op = op_new(self->node, kind);
    return call->op ? 0 : -1;
}

/* If `status` is NULL, an exception must be set. */
static PyObject *end(Call *call, const tow_status *status)
{
    if (call->counts || call->more_counts) {
        PyMem_Free(call->counts);
        PyMem_Free(call->more_counts);
    }
    Py_XDECREF(call->label);
    Py_XDECREF(call->element.name);
    if (status)
        return op_started(call->op, *status);
    Py_XDECREF(call->op);
    return NULL;
}

static int hold(const Call *call, BufferHold *hold, PyObject *buffer, bool writable,
                tow_buffer *piece)
{
    Parts parts;
    if (PyList_Check(buffer) || PyTuple_Check(buffer)) {
        PyErr_Format(PyExc_TypeError,
                     "%s() takes one array, not a %s: join the parts, and pass counts if they "
                     "differ in length",
                     call->function, Py_TYPE(buffer)->tp_name);
        return -1;
    }
    if (hold_take(hold, buffer, writable, &parts) < 0)
        return -1;
    *piece = parts.one;
    return 0;
}

/* For a rank that has no use for a second buffer. */
static int take_one(Call *call, PyObject *buffer, bool writable)
{
    if (element_of(buffer, &call->element) < 0 ||
        hold(call, &call->op->hold, buffer, writable, writable ? &call->out : &call->data) < 0)
        return -1;
    PyObject *name = call->element.name;
    if (!name)
        return 0;
    bool labelled = call->label && *call->options.label;
    return set_label(call, labelled ? PyUnicode_FromFormat("%U, %U", name, call->label)
                                    : Py_NewRef(name));
}

static bool alike(const Element *one, const Element *other)
{
    if (one->name && other->name)
        return PyUnicode_Compare(one->name, other->name) == 0;
    return one->type == other->type && one->name == other->name;
}

static int take(Call *call, PyObject *data, PyObject *out)
{
    Element other;
    if (take_one(call, out, true) < 0)
        return -1;
    if (data == out) {
        call->data = call->out;
        return 0;
    }
    if (element_of(data, &other) < 0)
        return -1;
    bool same = alike(&other, &call->element);
    Py_XDECREF(other.name);
    if (hold(call, &call->op->second, data, false, &call->data) < 0)
        return -1;
    return same ? 0 : refuse_mixed(call->function, data, out);
}

/* Call this after the buffers have been taken. */
static int take_operator(Call *call, PyObject *data, PyObject *how)
{
    if (parse_operator(how, &call->how) < 0)
        return -1;
    return call->element.name ? refuse_untyped(call->function, data) : 0;
}

static int take_counts(const Call *call, PyObject *value, const char *name, size_t **counts)
{
    return parse_counts(value, name, tow_group_size(call->group), call->element.scale, counts);
}

static bool at_root(const Call *call)
{
    return call->root == tow_group_rank(call->group);
}

static int require_at_root(const Call *call, const PyObject *value, const char *name)
{
    if (given(value) || !at_root(call))
        return 0;
    PyErr_Format(PyExc_TypeError, "%s() needs the argument '%s' on the root", call->function, name);
    return -1;
}

/* Defines `values` and `call`, or returns from the method. */
#define BEGIN(name, required, positional, ...)                                                     \
    static const Signature signature = {                                                           \
        #name, required, positional, {__VA_ARGS__, NAME_label, NAME_tag, NAME_timeout}};           \
    static const OpClass kind = {#name, NULL};                                                     \
    PyObject *values[MAX_PARAMETERS];                                                              \
    Call call;                                                                                     \
    if (begin(&call, self, &signature, &kind, args, nargs, kwnames, values) < 0)                   \
    return end(&call, NULL)

#define START(function, ...)                                                                       \
    end(&call, &(tow_status){function(call.group, __VA_ARGS__, &call.options, &call.op->state.op)})

PyObject *group_allreduce(Group *self, FAST_ARGUMENTS)
{
    BEGIN(allreduce, 1, 2, NAME_data, NAME_out, NAME_op, NAME_algorithm);
    if (parse_algorithm(values[3], &call.options.algorithm) < 0 ||
        take(&call, values[0], values[given(values[1])]) < 0 ||
        take_operator(&call, values[0], values[2]) < 0)
        return end(&call, NULL);
    return START(tow_group_allreduce, call.data, call.out, call.element.type, call.how);
}

PyObject *group_reduce(Group *self, FAST_ARGUMENTS)
{
    BEGIN(reduce, 1, 2, NAME_data, NAME_out, NAME_root, NAME_op);
    if (parse_rank(values[2], "root", &call.root) < 0 ||
        (at_root(&call) ? take(&call, values[0], values[given(values[1])])
                        : take_one(&call, values[0], false)) < 0 ||
        take_operator(&call, values[0], values[3]) < 0)
        return end(&call, NULL);
    return START(tow_group_reduce, call.data, call.out, call.element.type, call.how, call.root);
}

PyObject *group_reduce_scatter(Group *self, FAST_ARGUMENTS)
{
    BEGIN(reduce_scatter, 2, 2, NAME_data, NAME_out, NAME_op, NAME_counts);
    if (take(&call, values[0], values[1]) < 0 || take_operator(&call, values[0], values[2]) < 0 ||
        take_counts(&call, values[3], "counts", &call.counts) < 0)
        return end(&call, NULL);
    return START(tow_group_reduce_scatter, call.data, call.out, call.element.type, call.how,
                 call.counts);
}

PyObject *group_broadcast(Group *self, FAST_ARGUMENTS)
{
    BEGIN(broadcast, 1, 1, NAME_data, NAME_root);
    if (parse_rank(values[1], "root", &call.root) < 0 ||
        (at_root(&call) ? take_one(&call, values[0], false) : take(&call, values[0], values[0])) <
            0)
        return end(&call, NULL);
    return START(tow_group_broadcast, call.data, call.element.type, call.root);
}

PyObject *group_allgather(Group *self, FAST_ARGUMENTS)
{
    BEGIN(allgather, 2, 2, NAME_data, NAME_out, NAME_counts);
    if (take(&call, values[0], values[1]) < 0 ||
        take_counts(&call, values[2], "counts", &call.counts) < 0)
        return end(&call, NULL);
    return START(tow_group_allgather, call.data, call.out, call.element.type, call.counts);
}

PyObject *group_gather(Group *self, FAST_ARGUMENTS)
{
    BEGIN(gather, 1, 2, NAME_data, NAME_out, NAME_root, NAME_counts);
    if (parse_rank(values[2], "root", &call.root) < 0 ||
        require_at_root(&call, values[1], "out") < 0 ||
        (at_root(&call) ? take(&call, values[0], values[1]) : take_one(&call, values[0], false)) <
            0 ||
        take_counts(&call, values[3], "counts", &call.counts) < 0)
        return end(&call, NULL);
    return START(tow_group_gather, call.data, call.out, call.element.type, call.root, call.counts);
}

PyObject *group_scatter(Group *self, FAST_ARGUMENTS)
{
    BEGIN(scatter, 2, 2, NAME_data, NAME_out, NAME_root, NAME_counts);
    if (parse_rank(values[2], "root", &call.root) < 0 ||
        require_at_root(&call, values[0], "data") < 0 ||
        (at_root(&call) ? take(&call, values[0], values[1]) : take_one(&call, values[1], true)) <
            0 ||
        take_counts(&call, values[3], "counts", &call.counts) < 0)
        return end(&call, NULL);
    return START(tow_group_scatter, call.data, call.out, call.element.type, call.root, call.counts);
}

PyObject *group_all_to_all(Group *self, FAST_ARGUMENTS)
{
    BEGIN(all_to_all, 2, 2, NAME_data, NAME_out, NAME_send_counts, NAME_recv_counts);
    if (take(&call, values[0], values[1]) < 0 ||
        take_counts(&call, values[2], "send_counts", &call.counts) < 0 ||
        take_counts(&call, values[3], "recv_counts", &call.more_counts) < 0)
        return end(&call, NULL);
    return START(tow_group_all_to_all, call.data, call.out, call.element.type, call.counts,
                 call.more_counts);
}
