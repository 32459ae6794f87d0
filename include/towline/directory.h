#ifndef TOWLINE_DIRECTORY_H
#define TOWLINE_DIRECTORY_H

#include <towline/op.h>

#endif
