#ifndef TOWLINE_GROUP_H
#define TOWLINE_GROUP_H

#include <towline/op.h>

#endif
