/* Keeping the memory of a torch tensor in place.
 *
 * A reference does not do that: resize_() frees the memory of a storage that others share. But a
 * slice of a storage cannot be resized, and two storages can swap what they have. So while a
 * storage is held, it has swapped with a slice of all of itself. Its address and size are the same,
 * it refuses to be resized, and the memory belongs to an object that only this file knows. The last
 * hold to go swaps back.
 *
 * towline._dlpack decides which storages are held. */
#include "ext.h"

/* The holds on one storage share this. */
typedef struct Swap {
    size_t holds;
    PyObject *owner; /* The storage that has the memory meanwhile. */
} Swap;

typedef struct Hold {
    PyObject ob_base;
    PyObject *storage;
    PyObject *tensor;   /* As the program gave it. */
    PyObject *original; /* A view with the shape that it had then. */
    Swap *swap;
} Hold;

/* From each storage that is held to the address of its swap. torch has one object for a storage. */
static PyObject *swaps;
static PyObject *everything, *name_swap, *name_address, *name_resizable, *name_nbytes;

static Swap *find_swap(PyObject *storage)
{
    PyObject *address = PyDict_GetItem(swaps, storage);
    return address ? PyLong_AsVoidPtr(address) : NULL;
}

/* During the swap, the storage whose method is called briefly has size 0, which a thread that
 * computes without the GIL could see. So the method is never called on the program's storage. */
static int exchange(PyObject *storage, PyObject *ours)
{
    PyObject *result = PyObject_CallMethodOneArg(ours, name_swap, storage);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Nothing in here lets another thread run. */
static int swap_out(Hold *self, PyObject *slice)
{
    Swap *swap = PyMem_Malloc(sizeof *swap);
    PyObject *address = swap ? PyLong_FromVoidPtr(swap) : PyErr_NoMemory();
    int outcome = address ? PyDict_SetItem(swaps, self->storage, address) : -1;
    Py_XDECREF(address);
    if (outcome == 0 && exchange(self->storage, slice) == 0) {
        *swap = (Swap){0, Py_NewRef(slice)};
        self->swap = swap;
        return 0;
    }
    if (outcome == 0)
        PyDict_DelItem(swaps, self->storage);
    PyMem_Free(swap);
    return -1;
}

/* Leaves `swap` NULL for a storage that can never be resized. */
static int acquire(Hold *self, PyObject *get_item)
{
    self->swap = find_swap(self->storage);
    if (self->swap) {
        self->swap->holds++;
        return 0;
    }
    PyObject *resizable = PyObject_CallMethodNoArgs(self->storage, name_resizable);
    Py_XDECREF(resizable);
    if (resizable != Py_True)
        return resizable ? 0 : -1;
    PyObject *slice = PyObject_CallFunctionObjArgs(get_item, self->storage, everything, NULL);
    if (!slice)
        return -1;
    self->swap = find_swap(self->storage); /* Another thread may have run. */
    int outcome = self->swap ? 0 : swap_out(self, slice);
    if (outcome == 0)
        self->swap->holds++;
    Py_DECREF(slice);
    return outcome;
}

/* Compares what `get` gives for the two objects. */
static int differ(PyObject *(*get)(PyObject *, PyObject *), PyObject *name, PyObject *a,
                  PyObject *b)
{
    PyObject *first = get(a, name), *second = first ? get(b, name) : NULL;
    int different = second ? PyObject_RichCompareBool(first, second, Py_NE) : -1;
    Py_XDECREF(first);
    Py_XDECREF(second);
    return different;
}

/* share_memory_() gives a storage other memory, which it then keeps. */
static int release(Hold *self)
{
    Swap *swap = self->swap;
    self->swap = NULL;
    if (--swap->holds > 0)
        return 0;
    PyObject *owner = swap->owner;
    PyDict_DelItem(swaps, self->storage);
    PyMem_Free(swap);
    int moved = differ(PyObject_CallMethodNoArgs, name_address, self->storage, owner);
    int outcome = moved == 0 ? exchange(self->storage, owner) : moved;
    Py_DECREF(owner);
    return outcome < 0 ? -1 : 0;
}

/* torch changes a tensor's shape before it finds that it cannot resize the storage. */
static int restore_shape(Hold *self)
{
    int changed = differ(PyObject_GetAttr, name_nbytes, self->tensor, self->original);
    if (changed <= 0)
        return changed;
    PyObject *result =
        call_helper("towline._dlpack", "restore_shape", "(OO)", self->tensor, self->original);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void finalize(Hold *self)
{
    PyObject *kind, *exception, *traceback;
    if (!self->swap)
        return;
    PyErr_Fetch(&kind, &exception, &traceback);
    if (release(self) < 0 || restore_shape(self) < 0)
        PyErr_WriteUnraisable((PyObject *)Py_TYPE(self));
    PyErr_Restore(kind, exception, traceback);
}

static int traverse(Hold *self, visitproc visit, void *arg)
{
    Py_VISIT(self->tensor);
    Py_VISIT(self->original);
    return 0;
}

static void dealloc(Hold *self)
{
    PyObject_GC_UnTrack(self);
    finalize(self);
    Py_DECREF(self->storage);
    Py_DECREF(self->tensor);
    Py_DECREF(self->original);
    PyObject_GC_Del(self);
}

static PyTypeObject HoldType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Hold",
    .tp_basicsize = sizeof(Hold),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)traverse,
    .tp_finalize = (destructor)finalize,
    .tp_dealloc = (destructor)dealloc,
};

static PyObject *hold(PyObject *module UNUSED, PyObject *arguments)
{
    PyObject *storage, *tensor, *original, *get_item;
    if (!PyArg_UnpackTuple(arguments, "_hold", 4, 4, &storage, &tensor, &original, &get_item))
        return NULL;
    Hold *self = (Hold *)PyType_GenericAlloc(&HoldType, 0);
    if (!self)
        return NULL;
    self->storage = Py_NewRef(storage);
    self->tensor = Py_NewRef(tensor);
    self->original = Py_NewRef(original);
    if (acquire(self, get_item) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

int storage_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"_hold", hold, METH_VARARGS,
         "_hold($module, storage, tensor, original, get_item, /)\n--\n\n"
         "The storage cannot be resized while the result lives. `get_item` slices it."},
        {0},
    };
    swaps = PyDict_New();
    everything = PySlice_New(NULL, NULL, NULL);
    name_swap = PyUnicode_InternFromString("_swap_data_ptr_");
    name_address = PyUnicode_InternFromString("data_ptr");
    name_resizable = PyUnicode_InternFromString("resizable");
    name_nbytes = PyUnicode_InternFromString("nbytes");
    if (PyErr_Occurred() || PyType_Ready(&HoldType) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
