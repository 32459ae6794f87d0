/* What the files of this folder share. */
#ifndef TOWLINE_EXT_REGIONS_H
#define TOWLINE_EXT_REGIONS_H

#include "ext.h"

/* init.c: a region's name, borrowed from `value`. */
int parse_region_name(PyObject *value, const char **name);

/* region.c */

extern PyTypeObject RegionType, RegionHoldType;

PyObject *node_expose(Node *node, FAST_ARGUMENTS);

/* memory.c */

extern PyTypeObject AllocationType;

PyObject *node_allocate(Node *node, FAST_ARGUMENTS);

/* remote.c */

extern PyTypeObject RemoteType;

PyObject *peer_region(Peer *peer, FAST_ARGUMENTS);

/* blocks.c */

/* Parses an offset or a length. A value that fits no buffer stays too large, so that the library
 * refuses it. */
int parse_extent(PyObject *value, const char *name, uint64_t *number);

/* Points `access` at the blocks, which `view` then holds until PyBuffer_Release(). */
int parse_blocks(PyObject *value, Py_buffer *view, tow_access_options *access);

#endif
