/* A message whose bytes are here, on its way into a GPU buffer.
 *
 * The copy is short, and is waited for. The buffer's stream is not: until that has finished, a
 * landing holds the bytes, and the receive counts as claimed. */
#include "core/gpu/gpu.h"
#include "message/state.h"

typedef struct h2d_copy {
    tow_poll_entry poll_entry;
    tow_list link;
    tow_receive *receive;
    char bytes[];
} h2d_copy;

/* Ends the receive, unless it returns TOW_PENDING. */
static tow_status land(tow_receive *receive, char *bytes, const char *after_failure)
{
    const tow_span *into = &receive->bulk.span;
    tow_message message = receive->op.message;
    tow_status status = tow_gpu_span_ready(into);
    if (status == TOW_OK)
        status = tow_gpu_copy(into, 0, bytes, message.size, true);
    if (status == TOW_OK) {
        message.peer->cm->gpu_staged_bytes += message.size;
        tow_recv_succeed(receive, (tow_msg_peer *)message.peer);
    } else if (status != TOW_PENDING) {
        tow_op_fail(&receive->op, status, "the message from %s (tag %llu) is %s: %s",
                    message.peer->peer_info.name, (unsigned long long)message.tag, after_failure,
                    tow_last_error());
    }
    return status;
}

static void forget(h2d_copy *old)
{
    tow_list_remove(&old->poll_entry.link);
    tow_list_remove(&old->link);
    free(old);
}

static bool look(tow_poll_entry *poll_entry)
{
    h2d_copy *one = TOW_CONTAINER_OF(poll_entry, h2d_copy, poll_entry);
    if (land(one->receive, one->bytes, "lost") == TOW_PENDING) {
        tow_poll_entry_keep(poll_entry, &one->receive->mailbox->cm.backoff_poller);
        return false;
    }
    forget(one);
    return true;
}

TOW_NOINLINE bool tow_h2d_copy_begin(tow_receive *receive, const tow_span *bytes)
{
    tow_mailbox *mailbox = receive->mailbox;
    tow_msg_peer *msg_peer = (tow_msg_peer *)receive->op.message.peer;
    h2d_copy *one = malloc(sizeof *one + receive->op.message.size);
    if (!one) {
        tow_op_fail(&receive->op, TOW_NO_MEMORY,
                    "there is no memory to pass the message from %s to the GPU. It is still "
                    "queued: free some memory",
                    msg_peer->peer.peer_info.name);
        return false;
    }
    tow_span_read(bytes, 0, one->bytes, receive->op.message.size);
    tow_status status = land(receive, one->bytes, "still queued");
    if (status != TOW_PENDING) {
        free(one);
        return status == TOW_OK;
    }
    receive->state = TOW_RECEIVE_COPYING;
    one->receive = receive;
    tow_list_append(&mailbox->h2d_copies, &one->link);
    tow_poll_entry_init(&one->poll_entry, look);
    tow_poll_entry_keep(&one->poll_entry, &mailbox->cm.backoff_poller);
    return true;
}

void tow_h2d_copies_close(tow_mailbox *mailbox)
{
    TOW_LIST_EACH (entry, &mailbox->h2d_copies) {
        h2d_copy *one = TOW_CONTAINER_OF(entry, h2d_copy, link);
        tow_op_fail(&one->receive->op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
        forget(one);
    }
}
