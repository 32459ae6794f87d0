/* Adds regions to the module, to nodes and to peers. */
#include "regions.h"

int parse_region_name(PyObject *value, const char **name)
{
    if (PyUnicode_Check(value))
        return PyArg_Parse(value, "s", name) ? 0 : -1;
    PyErr_Format(PyExc_TypeError, "a region's name must be a str, not %s", Py_TYPE(value)->tp_name);
    return -1;
}

static PyMethodDef node_methods[] = {
    {"expose", METHOD(node_expose), FAST_KEYWORDS,
     "expose($self, /, name, buffer, *, writable=False)\n--\n\n"
     "Lets peers read a buffer, or a list of them, by name; with `writable`, also write it.\n\n"
     "They do so while this program is busy. Gives a Region, which lasts until it or the node is\n"
     "closed."},
    {"allocate", METHOD(node_allocate), FAST_KEYWORDS,
     "allocate($self, /, size)\n--\n\n"
     "Gives a memoryview of zeroed memory that peers on this host read fastest, once exposed.\n\n"
     "`size` is bytes, or text such as \"64MiB\". Wrap it with numpy.frombuffer() or\n"
     "torch.frombuffer(). It is freed when nothing uses it any more."},
    {0},
};

static PyMethodDef peer_methods[] = {
    {"region", METHOD(peer_region), FAST_KEYWORDS,
     "region($self, /, name, *, wait=False, timeout=None)\n--\n\n"
     "Looks up a region that the peer exposes; the op gives a RemoteRegion.\n\n"
     "Raises NotFound, unless `wait` has it wait for the name."},
    {0},
};

int regions_init(PyObject *module)
{
    if (PyType_Ready(&RegionHoldType) < 0 || PyType_Ready(&AllocationType) < 0 ||
        PyModule_AddType(module, &RegionType) < 0 || PyModule_AddType(module, &RemoteType) < 0 ||
        add_methods(&NodeType, node_methods) < 0)
        return -1;
    return add_methods(&PeerType, peer_methods);
}
