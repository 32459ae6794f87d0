/* The owner's side of a window to a GPU region over RDMA. */
#include "bulk/gpu/direct_window.h"
#include "gpu/gpu.h"

void tow_direct_register(tow_conn_manager *cm, tow_mr *mr)
{
    const tow_span *span = &mr->span;
    if (span->mem_attrs->mixed || span->size <= span->count * TOW_PACKED_BLOCK_MAX ||
        !tow_ucx_may_register_gpu(&cm->ucx))
        return;
    tow_card_access access = tow_gpu_card_access(span);
    if (access == TOW_CARD_NO_ACCESS)
        return;
    tow_registration *made =
        tow_ucx_register_gpu(&cm->ucx, span, access == TOW_CARD_READS_AND_WRITES);
    if (made)
        tow_list_append(&mr->registrations, &made->link);
}

/* The region itself waits until the GPU thread has let go of its span. */
bool tow_direct_key_ready(const tow_mr *mr)
{
    return tow_gpu_span_ready(&mr->span) != TOW_PENDING;
}

/* If the stream has failed, the owner meets that failure again when it serves an access. */
size_t tow_direct_key_grant(tow_link *link, tow_mr *mr, uint32_t *number, char *key)
{
    return tow_gpu_span_known_ready(&mr->span) ? link->windows->grant(link, mr, number, key) : 0;
}

bool tow_direct_key_revoke(tow_link *link, uint32_t number)
{
    return link->windows->revoke(link, number);
}
