/* Keeping a buffer, or a list of them, in place while the library borrows it. */
#include "ext.h"

static tow_buffer part_of(const Py_buffer *view)
{
    return tow_host_buffer(view->buf, (size_t)view->len);
}

static const Py_buffer *view_at(const Lease *lease, size_t i)
{
    return lease->several ? &lease->several[i] : &lease->one;
}

static int take_pieces(Lease *lease, PyObject *pieces, bool writable, Parts *parts)
{
    parts->count = (size_t)PyTuple_GET_SIZE(pieces);
    if (parts->count > TOW_MAX_PARTS) {
        PyErr_Format(PyExc_ValueError, "a list has at most %zu buffers, not %zu: join some of them",
                     TOW_MAX_PARTS, parts->count);
        return -1;
    }
    lease->several = PyMem_New(Py_buffer, parts->count);
    parts->items = PyMem_New(tow_buffer, parts->count);
    if (!lease->several || !parts->items) {
        PyErr_NoMemory();
        return -1;
    }
    bool on_gpu = false;
    for (size_t i = 0; i < parts->count; i++) {
        int outcome = view_take(&lease->several[i], PyTuple_GET_ITEM(pieces, i), writable);
        if (outcome < 0)
            return -1;
        on_gpu |= outcome == ON_GPU;
        parts->items[i] = part_of(&lease->several[i]);
        lease->count++;
    }
    return on_gpu ? gpu_describe(lease->several, parts->items, parts->count) : 0;
}

/* A capsule's destructor need not expect an exception to be set. */
static void release_after_failure(Lease *lease)
{
    PyObject *failure = take_exception();
    lease_release(lease);
    raise_object(failure);
}

/* Works on a copy, since taking a view can run code that changes the list. */
static int take_list(Lease *lease, PyObject *list, bool writable, Parts *parts)
{
    PyObject *pieces = PySequence_Tuple(list);
    if (!pieces)
        return -1;
    int outcome = take_pieces(lease, pieces, writable, parts);
    if (outcome < 0) {
        parts_free(parts);
        release_after_failure(lease);
    }
    Py_DECREF(pieces);
    return outcome;
}

int lease_take(Lease *lease, PyObject *buffer, bool writable, Parts *parts)
{
    lease->count = 0;
    lease->several = NULL;
    parts->items = &parts->one;
    if (PyList_Check(buffer) || PyTuple_Check(buffer))
        return take_list(lease, buffer, writable, parts);
    int outcome = view_take(&lease->one, buffer, writable);
    if (outcome < 0)
        return -1;
    parts->one = part_of(&lease->one);
    parts->count = lease->count = 1;
    if (outcome == 0 || gpu_describe(&lease->one, &parts->one, 1) == 0)
        return 0;
    release_after_failure(lease);
    return -1;
}

/* Letting go can run any code, so the lease is emptied first. */
void lease_release(Lease *lease)
{
    size_t count = lease->count;
    Py_buffer *several = lease->several;
    lease->count = 0;
    lease->several = NULL;
    for (size_t i = 0; i < count; i++)
        PyBuffer_Release(several ? &several[i] : &lease->one);
    if (several)
        PyMem_Free(several);
}

int lease_traverse(const Lease *lease, visitproc visit, void *arg)
{
    for (size_t i = 0; i < lease->count; i++)
        Py_VISIT(view_at(lease, i)->obj);
    return 0;
}

uint64_t lease_fingerprint(const Lease *lease)
{
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t sum = lease->count;
    for (size_t i = 0; i < lease->count; i++) {
        const Py_buffer *view = view_at(lease, i);
        sum = ((sum * odd) + (uintptr_t)view->buf) * odd + (uint64_t)view->len;
    }
    return sum;
}
