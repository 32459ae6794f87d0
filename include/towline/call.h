#ifndef TOWLINE_CALL_H
#define TOWLINE_CALL_H

#include <towline/op.h>

#endif
