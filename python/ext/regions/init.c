#include "ext.h"

int regions_init(PyObject *module UNUSED)
{
    return 0;
}
