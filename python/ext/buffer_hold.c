/* Keeping a buffer, or a list of them, in place while the library borrows it. */
#include "ext.h"

static tow_buffer part_of(const Py_buffer *view)
{
    return tow_host_buffer(view->buf, (size_t)view->len);
}

static const Py_buffer *view_at(const BufferHold *hold, size_t i)
{
    return hold->several ? &hold->several[i] : &hold->one;
}

static int take_pieces(BufferHold *hold, PyObject *pieces, bool writable, Parts *parts)
{
    parts->count = (size_t)PyTuple_GET_SIZE(pieces);
    if (parts->count > TOW_MAX_PARTS) {
        PyErr_Format(PyExc_ValueError, "a list has at most %zu buffers, not %zu: join some of them",
                     TOW_MAX_PARTS, parts->count);
        return -1;
    }
    hold->several = PyMem_New(Py_buffer, parts->count);
    parts->items = PyMem_New(tow_buffer, parts->count);
    if (!hold->several || !parts->items) {
        PyErr_NoMemory();
        return -1;
    }
    bool on_gpu = false;
    for (size_t i = 0; i < parts->count; i++) {
        int outcome = view_take(&hold->several[i], PyTuple_GET_ITEM(pieces, i), writable);
        if (outcome < 0)
            return -1;
        on_gpu |= outcome == ON_GPU;
        parts->items[i] = part_of(&hold->several[i]);
        hold->count++;
    }
    return on_gpu ? gpu_describe(hold->several, parts->items, parts->count) : 0;
}

/* A capsule's destructor need not expect an exception to be set. */
static void release_after_failure(BufferHold *hold)
{
    PyObject *failure = take_exception();
    hold_release(hold);
    raise_object(failure);
}

/* Works on a copy, since taking a view can run code that changes the list. */
static int take_list(BufferHold *hold, PyObject *list, bool writable, Parts *parts)
{
    PyObject *pieces = PySequence_Tuple(list);
    if (!pieces)
        return -1;
    int outcome = take_pieces(hold, pieces, writable, parts);
    if (outcome < 0) {
        parts_free(parts);
        release_after_failure(hold);
    }
    Py_DECREF(pieces);
    return outcome;
}

int hold_take(BufferHold *hold, PyObject *buffer, bool writable, Parts *parts)
{
    hold->count = 0;
    hold->several = NULL;
    parts->items = &parts->one;
    if (PyList_Check(buffer) || PyTuple_Check(buffer))
        return take_list(hold, buffer, writable, parts);
    int outcome = view_take(&hold->one, buffer, writable);
    if (outcome < 0)
        return -1;
    parts->one = part_of(&hold->one);
    parts->count = hold->count = 1;
    if (outcome == 0 || gpu_describe(&hold->one, &parts->one, 1) == 0)
        return 0;
    release_after_failure(hold);
    return -1;
}

/* Releasing a view can run any code, so `hold` is emptied first. */
void hold_release(BufferHold *hold)
{
    size_t count = hold->count;
    Py_buffer *several = hold->several;
    hold->count = 0;
    hold->several = NULL;
    for (size_t i = 0; i < count; i++)
        PyBuffer_Release(several ? &several[i] : &hold->one);
    if (several)
        PyMem_Free(several);
}

int hold_traverse(const BufferHold *hold, visitproc visit, void *arg)
{
    for (size_t i = 0; i < hold->count; i++)
        Py_VISIT(view_at(hold, i)->obj);
    return 0;
}

uint64_t hold_fingerprint(const BufferHold *hold)
{
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t sum = hold->count;
    for (size_t i = 0; i < hold->count; i++) {
        const Py_buffer *view = view_at(hold, i);
        sum = ((sum * odd) + (uintptr_t)view->buf) * odd + (uint64_t)view->len;
    }
    return sum;
}
