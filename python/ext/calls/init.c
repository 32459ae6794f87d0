#include "ext.h"

int calls_init(PyObject *module UNUSED)
{
    return 0;
}
