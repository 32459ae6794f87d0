/* A message whose bytes are here, on its way into a GPU buffer.
 *
 * The copy is short, and is waited for. The buffer's stream is not: until that has finished, a
 * landing holds the bytes, and the receive counts as claimed. */
#include "core/gpu/gpu.h"
#include "message/state.h"

typedef struct landing {
    tow_vigil vigil;
    tow_list link;
    tow_receive *receive;
    char bytes[];
} landing;

/* Ends the receive, unless it returns TOW_PENDING. */
static tow_status land(tow_receive *receive, char *bytes, const char *after_failure)
{
    const tow_span *into = &receive->load.transfer.span;
    tow_message message = receive->op.message;
    tow_status status = tow_gpu_span_ready(into);
    if (status == TOW_OK)
        status = tow_gpu_copy(into, 0, bytes, message.size, true);
    if (status == TOW_OK) {
        message.peer->roster->gpu_staged_bytes += message.size;
        tow_recv_succeed(receive, (tow_channel *)message.peer);
    } else if (status != TOW_PENDING) {
        tow_op_fail(&receive->op, status, "the message from %s (tag %llu) is %s: %s",
                    message.peer->party.name, (unsigned long long)message.tag, after_failure,
                    tow_last_error());
    }
    return status;
}

static void forget(landing *old)
{
    tow_list_remove(&old->vigil.link);
    tow_list_remove(&old->link);
    free(old);
}

static bool look(tow_vigil *vigil)
{
    landing *one = TOW_OWNER(vigil, landing, vigil);
    if (land(one->receive, one->bytes, "lost") == TOW_PENDING) {
        tow_vigil_keep(vigil, &one->receive->mailbox->roster.lookout);
        return false;
    }
    forget(one);
    return true;
}

TOW_APART bool tow_landing_begin(tow_receive *receive, const tow_span *bytes)
{
    tow_mailbox *mailbox = receive->mailbox;
    tow_channel *channel = (tow_channel *)receive->op.message.peer;
    landing *one = malloc(sizeof *one + receive->op.message.size);
    if (!one) {
        tow_op_fail(&receive->op, TOW_NO_MEMORY,
                    "there is no memory to pass the message from %s to the GPU. It is still "
                    "queued: free some memory",
                    channel->peer.party.name);
        return false;
    }
    tow_span_read(bytes, 0, one->bytes, receive->op.message.size);
    tow_status status = land(receive, one->bytes, "still queued");
    if (status != TOW_PENDING) {
        free(one);
        return status == TOW_OK;
    }
    receive->claimed = true;
    channel->received_rank = TOW_MAX(channel->received_rank, receive->message_rank);
    one->receive = receive;
    tow_list_append(&mailbox->landings, &one->link);
    tow_vigil_init(&one->vigil, look);
    tow_vigil_keep(&one->vigil, &mailbox->roster.lookout);
    return true;
}

void tow_landings_close(tow_mailbox *mailbox)
{
    TOW_LIST_EACH (entry, &mailbox->landings) {
        landing *one = TOW_OWNER(entry, landing, link);
        tow_op_fail(&one->receive->op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
        forget(one);
    }
}
