#include "ext.h"

int groups_init(PyObject *module UNUSED)
{
    return 0;
}
