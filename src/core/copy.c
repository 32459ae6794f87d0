#include "core/copy.h"

/* The clones stay private, since GCC would export them. */
TOW_WIDE static void copy_wide(char *to, const char *from, size_t size)
{
    tow_copy_ahead(to, from, size, (uintptr_t)from + 512);
}

void tow_copy_long(char *to, const char *from, size_t size)
{
    copy_wide(to, from, size);
}
