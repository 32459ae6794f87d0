#include "peer/peer.h"

enum { BACKLOG_MAX = 1 << 20 };

typedef struct backlog_frame {
    tow_list link;
    tow_frame frame;
    size_t size;
    char payload[];
} backlog_frame;

void tow_backlog_init(tow_peer *peer)
{
    tow_list_init(&peer->backlog.frames);
}

void tow_backlog_clear(tow_peer *peer)
{
    for (tow_list *entry; (entry = tow_list_pop(&peer->backlog.frames));)
        free(TOW_CONTAINER_OF(entry, backlog_frame, link));
    peer->backlog.count = 0;
}

bool tow_backlog_flush(tow_peer *peer)
{
    TOW_LIST_EACH (entry, &peer->backlog.frames) {
        backlog_frame *later = TOW_CONTAINER_OF(entry, backlog_frame, link);
        tow_span payload = tow_span_of(later->payload, later->size);
        if (!peer->link->methods->send(peer->link, &later->frame, &payload))
            return false;
        tow_list_remove(entry);
        peer->backlog.count--;
        free(later);
    }
    return true;
}

TOW_NOINLINE void tow_peer_signal(tow_peer *peer, const tow_frame *frame, const void *payload,
                                  size_t size)
{
    TOW_ASSERT_LOCKED(peer->engine);
    tow_span span = tow_span_of(payload, size);
    if (tow_peer_state_of(peer) >= TOW_PEER_ENDING || tow_peer_try(peer, frame, &span))
        return;
    bool too_many = peer->backlog.count == BACKLOG_MAX;
    backlog_frame *later = too_many ? NULL : malloc(sizeof *later + size);
    if (!later) {
        tow_link_break(peer->link,
                       too_many ? "it does not read our answers" : TOW_OUT_OF_MEMORY_TEXT);
        return;
    }
    later->frame = *frame;
    later->size = size;
    tow_span_read(&span, 0, later->payload, size);
    tow_list_append(&peer->backlog.frames, &later->link);
    peer->backlog.count++;
}
