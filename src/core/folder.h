/* Folders that the library writes into. */
#ifndef TOW_CORE_FOLDER_H
#define TOW_CORE_FOLDER_H

#include <stdbool.h>

/* Makes a folder that only this user can enter, and its parents, unless it exists. A failure sets
 * errno. */
bool tow_make_private_folder(const char *path);

#endif
