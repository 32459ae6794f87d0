#ifndef TOWLINE_REGION_H
#define TOWLINE_REGION_H

#include <towline/op.h>

#endif
