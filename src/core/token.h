/* The user's token file, whose token a node has when it was given none. */
#ifndef TOW_CORE_TOKEN_H
#define TOW_CORE_TOKEN_H

#include <limits.h>
#include <towline/node.h>

/* Finds where the file belongs. The path is empty if the user has no home. */
void tow_token_path(char path[PATH_MAX]);

/* Reads the file. If there is none, it makes one when `make` is set, and otherwise fails with
 * TOW_NOT_FOUND. A file that cannot be had, or is not safe to use, is TOW_AUTH_ERROR; that text has
 * the cause and no cure. A process that is out of memory or descriptors gets the usual status. */
tow_status tow_token_read(const char *path, bool make, char token[TOW_TOKEN_MAX + 1]);

#endif
