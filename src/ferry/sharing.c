/* The shares that a peer and we have of each other. */
#include "ferry/state.h"

enum { MAPPINGS_MAX = 2 * TOW_GPUS_MAX };

static void *give_up(tow_ferry *ferry)
{
    ferry->unshared = true;
    tow_way_warn(ferry);
    return NULL;
}

const tow_gpu_share *tow_sharing_offer(tow_ferry *ferry, int device)
{
    TOW_LIST_EACH (entry, &ferry->shares)
        if (TOW_OWNER(entry, tow_gpu_share, link)->device == device)
            return TOW_OWNER(entry, tow_gpu_share, link);
    tow_gpu_share *share;
    if (ferry->unshared)
        return NULL;
    if (tow_gpu_share_take(device, &share) != TOW_OK)
        return give_up(ferry);
    tow_list_append(&ferry->shares, &share->link);
    return share;
}

char *tow_sharing_map(tow_ferry *ferry, int device, const void *handle)
{
    tow_gpu_share wanted = {.device = device};
    size_t count = 0;
    memcpy(&wanted.handle, handle, sizeof wanted.handle);
    TOW_LIST_EACH (entry, &ferry->mappings) {
        const tow_gpu_share *one = TOW_OWNER(entry, tow_gpu_share, link);
        if (one->device == device && !memcmp(&one->handle, &wanted.handle, sizeof wanted.handle))
            return one->data;
        count++;
    }
    tow_gpu_share *made = count < MAPPINGS_MAX && !ferry->unshared ? malloc(sizeof *made) : NULL;
    if (!made)
        return NULL;
    *made = wanted;
    if (tow_gpu_share_map(made) != TOW_OK) {
        free(made);
        return give_up(ferry);
    }
    tow_list_append(&ferry->mappings, &made->link);
    return made->data;
}

void tow_sharing_end(tow_ferry *ferry)
{
    for (tow_list *entry; (entry = tow_list_pop(&ferry->shares));)
        tow_gpu_share_give(TOW_OWNER(entry, tow_gpu_share, link));
    for (tow_list *entry; (entry = tow_list_pop(&ferry->mappings));)
        tow_gpu_share_unmap(TOW_OWNER(entry, tow_gpu_share, link));
}
