/* send_object and recv_object: messages whose bytes towline._objects makes and reads. */
#include "calls/calls.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

PyObject *fail_after_all(Op *op)
{
    if (op->state.outcome)
        return NULL;
    /* No future can hold this one, nor can an `await` raise it. */
    if (PyErr_ExceptionMatches(PyExc_StopIteration))
        PyErr_SetString(PyExc_RuntimeError, "unpickling the object raised StopIteration");
    op->state.outcome = take_exception();
    op->state.status = TOW_MISMATCH;
    return raise_object(Py_XNewRef(op->state.outcome));
}

static PyObject *make_object(Op *op)
{
    PyObject *object = object_of(op);
    return object ? object : fail_after_all(op);
}

static PyObject *make_object_and_peer(Op *op)
{
    PyObject *peer = peer_wrap(op->state.node, tow_op_peer(op->state.op));
    PyObject *object = peer ? make_object(op) : NULL;
    PyObject *both = object ? PyTuple_Pack(2, object, peer) : NULL;
    Py_XDECREF(object);
    Py_XDECREF(peer);
    return both;
}

static const OpClass send_kind = {.name = "send_object"};
static const OpClass recv_kind = {.name = "recv_object", .result = make_object};
static const OpClass recv_any_kind = {.name = "recv_object", .result = make_object_and_peer};

static PyObject *peer_send_object(Peer *self, PyObject *arguments, PyObject *keywords)
{
    static char *parameters[] = {"obj", "tag", "timeout", NULL};
    PyObject *object, *tag_value = NULL, *timeout = NULL;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t tag = 0;
    Parts parts;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O|$OO:send_object", parameters, &object,
                                     &tag_value, &timeout) ||
        parse_u64(tag_value, "tag", &tag) < 0 || parse_timeout(timeout, &options) < 0)
        return NULL;
    PyObject *encoded = encode_object(NULL, object);
    Op *op = encoded ? op_new(self->node, &send_kind) : NULL;
    bool held = op && hold_take(&op->hold, encoded, false, &parts) == 0;
    Py_XDECREF(encoded);
    if (!held) {
        Py_XDECREF(op);
        return NULL;
    }
    tow_status status =
        tow_peer_send(self->peer, parts.items, parts.count, tag, &options, &op->state.op);
    parts_free(&parts);
    return op_started(op, status);
}

/* Without a peer, it receives from any that is trusted. */
static PyObject *recv_object(Node *node, tow_peer *peer, FAST_ARGUMENTS)
{
    static const Signature signature = {"recv_object", 0, 0, {NAME_tag, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    uint64_t tag, mask;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_match(values[0], NULL, &tag, &mask) < 0 || parse_timeout(values[1], &options) < 0)
        return NULL;
    Op *op = op_new(node, peer ? &recv_kind : &recv_any_kind);
    if (!op)
        return NULL;
    op->state.fallible = true;
    tow_op **started = &op->state.op;
    options.flags = TOW_GPU_TAIL;
    if (!peer) {
        options.flags |= TOW_IF_TRUSTED;
        return op_started(op, tow_node_recv(node->node, NULL, 0, tag, mask, &options, started));
    }
    if (!tow_peer_trusted(peer))
        return op_started(op, tow_peer_check_trust(peer, started));
    return op_started(op, tow_peer_recv(peer, NULL, 0, tag, mask, &options, started));
}

static PyObject *peer_recv_object(Peer *self, FAST_ARGUMENTS)
{
    return recv_object(self->node, self->peer, args, nargs, kwnames);
}

static PyObject *node_recv_object(Node *self, FAST_ARGUMENTS)
{
    return recv_object(self, NULL, args, nargs, kwnames);
}

PyMethodDef node_object_methods[] = {
    {"recv_object", METHOD(node_recv_object), FAST_KEYWORDS,
     "recv_object($self, /, *, tag=None, timeout=None)\n--\n\n"
     "Receives what any `trusted` peer sent with send_object(); the op gives (object, peer).\n\n"
     "The messages of other peers stay queued."},
    {0},
};

PyMethodDef object_methods[] = {
    {"send_object", METHOD(peer_send_object), METH_VARARGS | METH_KEYWORDS,
     "send_object($self, /, obj, *, tag=0, timeout=None)\n--\n\n"
     "Pickles `obj` and sends it as one message, for recv_object().\n\n"
     "Arrays and tensors in it are not copied, so leave them unchanged until the op has ended."},
    {"recv_object", METHOD(peer_recv_object), FAST_KEYWORDS,
     "recv_object($self, /, *, tag=None, timeout=None)\n--\n\n"
     "Receives what send_object() sent; the op gives the object, with writable arrays.\n\n"
     "Unpickling runs code, so this raises AuthError unless the peer is `trusted`."},
    {0},
};

/* Faults on fresh pages cost more than the copy, and neither torch nor Python asks for huge ones.
 */
static void fill_fresh(char *to, const void *from, size_t size)
{
    size_t lead = -(uintptr_t)to % HUGE_PAGE;
    if (size >= lead + HUGE_PAGE)
        madvise(to + lead, (size - lead) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    memcpy(to, from, size);
}

static PyObject *copy_to_fresh(PyObject *module UNUSED, PyObject *arguments)
{
    Py_buffer to, from;
    if (!PyArg_ParseTuple(arguments, "w*y*", &to, &from))
        return NULL;
    if (to.len != from.len) {
        PyErr_Format(PyExc_ValueError, "%zd bytes cannot fill %zd", from.len, to.len);
    } else if (to.len >= HUGE_PAGE) {
        WITHOUT_GIL(fill_fresh(to.buf, from.buf, (size_t)to.len));
    } else {
        memcpy(to.buf, from.buf, (size_t)to.len);
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef object_functions[] = {
    {"_copy_to_fresh", copy_to_fresh, METH_VARARGS,
     "_copy_to_fresh($module, fresh, data, /)\n--\n\nFills memory that was just allocated."},
    {0},
};
