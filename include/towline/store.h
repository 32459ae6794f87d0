#ifndef TOWLINE_STORE_H
#define TOWLINE_STORE_H

#include <towline/op.h>

#endif
