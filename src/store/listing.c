/* Lists of keys: end to end, each with its null byte. */
#include "core/status.h"
#include "store/request.h"

#include <stdlib.h>
#include <string.h>

static tow_status discard(tow_bytes *listing, tow_status status)
{
    free(listing->data);
    *listing = (tow_bytes){0};
    return status;
}

static tow_status too_long(void)
{
    return tow_fail(TOW_LIMIT_EXCEEDED, "the keys make up more than %zu MiB: give a longer prefix",
                    TOW_LISTING_MAX >> 20);
}

tow_status tow_listing_add(tow_bytes *listing, size_t *capacity, const char *key)
{
    size_t size = strlen(key) + 1, needed = listing->size + size;
    if (needed > TOW_LISTING_MAX)
        return discard(listing, too_long());
    if (!listing->data || needed > *capacity) {
        void *larger = reallocarray(listing->data, 2, needed);
        if (!larger)
            return discard(listing, tow_fail_memory());
        listing->data = larger;
        *capacity = 2 * needed;
    }
    memcpy((char *)listing->data + listing->size, key, size);
    listing->size = needed;
    return TOW_OK;
}

const char *tow_listing_next(tow_bytes listing, const char *key)
{
    const char *start = listing.data;
    size_t offset = key ? (size_t)(key - start) + strlen(key) + 1 : 0;
    return offset < listing.size ? start + offset : NULL;
}

static int compare(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static bool count_keys(tow_bytes listing, const char *prefix, size_t *count)
{
    size_t length = strlen(prefix);
    if (listing.size && ((char *)listing.data)[listing.size - 1])
        return false;
    for (const char *key = NULL; (key = tow_listing_next(listing, key));) {
        if (strncmp(key, prefix, length) != 0)
            return false;
        ++*count;
    }
    return true;
}

tow_status tow_listing_sort(tow_bytes *listing, const char *prefix)
{
    size_t count = 0, listed = 0;
    if (listing->size > TOW_LISTING_MAX)
        return discard(listing, too_long());
    if (!count_keys(*listing, prefix, &count))
        return discard(listing, tow_fail(TOW_MISMATCH, "the store listed something other than the "
                                                       "keys with that prefix"));
    char **keys = (char **)calloc(count + 1, sizeof *keys);
    char *sorted = keys ? malloc(listing->size + 1) : NULL, *end = sorted;
    if (!sorted) {
        free((void *)keys);
        return discard(listing, tow_fail_memory());
    }
    for (char *key = listing->data; listed < count; key += strlen(key) + 1)
        keys[listed++] = key;
    qsort((void *)keys, count, sizeof *keys, compare);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || strcmp(keys[i], keys[i - 1]) != 0)
            end = stpcpy(end, keys[i]) + 1;
    free((void *)keys);
    free(listing->data);
    *listing = (tow_bytes){sorted, (size_t)(end - sorted)};
    return TOW_OK;
}
