/* What towline.weights needs beside the public Python API. */
#ifndef TOWLINE_EXT_WEIGHTS_H
#define TOWLINE_EXT_WEIGHTS_H

#include "ext.h"

extern PyMethodDef array_functions[], custom_op_functions[];

#endif
