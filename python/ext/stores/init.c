#include "stores.h"

#include <pthread.h>

int stores_init(PyObject *module)
{
    if (pthread_atfork(NULL, NULL, bridge_after_fork) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    if (PyModule_AddType(module, &StoreType) < 0 || PyModule_AddType(module, &DirectoryType) < 0 ||
        PyModule_AddType(module, &ChangesType) < 0 ||
        PyModule_AddFunctions(module, store_functions) < 0 ||
        PyModule_AddFunctions(module, directory_functions) < 0)
        return -1;
    return add_methods(&NodeType, join_methods);
}
