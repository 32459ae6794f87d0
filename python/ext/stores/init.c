#include "ext.h"

int stores_init(PyObject *module UNUSED)
{
    return 0;
}
