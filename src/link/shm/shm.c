/* The shared-memory link: attaching, frames, doorbells and closing. */
#include "link/shm/shm.h"

#include "core/memfd.h"
#include "link/shm/state.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FRAMES_PER_POLL = 64 };

_Static_assert(sizeof(tow_frame) + TOW_PAYLOAD_MAX <= TOW_RING_RECORD_MAX, "a frame fits a record");

/* Two nodes of one process map a ring at two addresses, so ThreadSanitizer cannot see that a record
 * orders its writer before its reader. It is told through an address that they both work out. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
static char places[128][2][TOW_RING_SIZE / TOW_RING_LINE];
#define ORDER(path, local, half, end)                                                              \
    __tsan_##path(&places[(local)->inode % 128][(local)->half - (local)->segment->halves]          \
                         [(local)->end.position % TOW_RING_SIZE / TOW_RING_LINE])
#else
#define ORDER(path, local, half, end)
#endif

TOW_NOINLINE void tow_shm_ring_doorbell(tow_shm_link *local)
{
    if (!atomic_exchange(&local->theirs->doorbell, 0))
        return;
    local->peer_woken = true;
    /* A full socket has woken the peer already, and a closed one shows as end-of-file. */
    if (send(local->socket.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN &&
        errno != EPIPE && errno != ECONNRESET)
        tow_link_break(&local->link, "it could not be woken: %m");
}

bool tow_shm_put(tow_shm_link *local, const tow_frame *frame, const tow_span *span, size_t offset,
                 size_t size)
{
    char *record = tow_ring_reserve(&local->writer, sizeof *frame + size);
    if (!record) {
        local->refused = sizeof *frame + size;
        tow_poller_disarm(local->link.engine, &local->poller);
        return false;
    }
    memcpy(record, frame, sizeof *frame);
    tow_span_read(span, offset, record + sizeof *frame, size);
    ORDER(release, local, theirs, writer);
    tow_ring_commit(&local->writer, sizeof *frame + size);
    tow_shm_notify(local, TOW_DOORBELL_WORK);
    return true;
}

TOW_HOT static bool send_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    tow_shm_link *local = (tow_shm_link *)link;
    if (tow_shm_put(local, frame, payload, 0, payload->size)) {
        local->bulk_turn = true;
        return true;
    }
    link->wants_room = true;
    return false;
}

/* Returns false if there was no frame. */
static bool read_frame(tow_shm_link *local)
{
    const char *record;
    size_t length;
    tow_frame frame;
    tow_ring_found found = tow_ring_peek(&local->reader, &record, &length);
    if (found == TOW_RING_EMPTY)
        return false;
    if (found == TOW_RING_DAMAGED || length < sizeof frame) {
        tow_link_break(&local->link, "the memory shared with it is damaged");
        return false;
    }
    ORDER(acquire, local, ours, reader);
    memcpy(&frame, record, sizeof frame);
    if (frame.kind == TOW_FRAME_START)
        tow_shm_reader_on_start(local, &frame, record + sizeof frame, length - sizeof frame);
    else if (frame.kind == TOW_FRAME_DENIED)
        tow_shm_bulk_restart(local, frame.id);
    else
        tow_link_dispatch(&local->link, &frame, record + sizeof frame, length - sizeof frame);
    if (tow_ring_consume(&local->reader, length))
        tow_shm_notify(local, TOW_DOORBELL_ROOM);
    return true;
}

static void discard(tow_link *link)
{
    tow_shm_link *local = (tow_shm_link *)link;
    tow_link_free(link);
    munmap(local->segment, sizeof *local->segment);
    free(local);
}

static void look_again(tow_timer *timer)
{
    tow_shm_link *local = TOW_CONTAINER_OF(timer, tow_shm_link, recheck);
    tow_poller_disarm(local->link.engine, &local->poller);
}

void tow_shm_recheck_later(tow_shm_link *local)
{
    tow_timer_start(local->link.engine, &local->recheck, TOW_MS, look_again);
}

/* The end of a copy, like the timer, has the poller run again. */
static bool closing_must_wait(const tow_shm_link *local)
{
    return local->recheck.due || local->read.io.busy || local->write.io.busy ||
           local->window_copies;
}

static unsigned finish_closing(tow_shm_link *local)
{
    tow_link *link = &local->link;
    if (closing_must_wait(local))
        return TOW_IDLE;
    if (!tow_copy_quiet(&local->ours->slot, &local->local_peer)) {
        tow_shm_recheck_later(local);
        return TOW_IDLE;
    }
    link->events->closed(link->user);
    tow_poller_remove(&local->poller);
    discard(link);
    return TOW_WORKED;
}

static unsigned poll_link(tow_poller *poller)
{
    tow_shm_link *local = TOW_CONTAINER_OF(poller, tow_shm_link, poller);
    tow_link *link = &local->link;
    unsigned found = TOW_IDLE;
    for (int i = 0;
         i < FRAMES_PER_POLL && tow_link_usable(link) && !tow_engine_satisfied(link->engine); i++) {
        if (!read_frame(local)) {
            if (local->hung_up)
                tow_link_break(link, TOW_HUNG_UP_TEXT);
            break;
        }
        found = TOW_WORKED;
    }
    if (local->refused && tow_link_usable(link) &&
        tow_ring_has_room(&local->writer, local->refused)) {
        found = TOW_WORKED;
        local->refused = 0;
    }
    if (tow_shm_bulk_active(local) && tow_link_usable(link))
        found |= tow_shm_bulk_poll(local);
    if (link->wants_room && !local->refused && tow_link_usable(link)) {
        link->wants_room = false;
        link->events->room(link->user);
    }
    if (!tow_link_usable(link)) {
        tow_link_report(link);
        return finish_closing(local);
    }
    if (found & TOW_WORKED) {
        poller->used = true;
        local->peer_woken = false;
    }
    return local->peer_woken ? found | TOW_PEER_WOKEN : found;
}

static bool has_work(tow_shm_link *local)
{
    const char *record;
    size_t length;
    return local->hung_up || local->link.broken ||
           tow_ring_peek(&local->reader, &record, &length) != TOW_RING_EMPTY ||
           (local->refused && tow_ring_has_room(&local->writer, local->refused)) ||
           tow_shm_bulk_has_work(local);
}

static void disarm(tow_poller *poller)
{
    tow_shm_link *local = TOW_CONTAINER_OF(poller, tow_shm_link, poller);
    atomic_store_explicit(&local->ours->doorbell, 0, memory_order_relaxed);
}

static bool arm(tow_poller *poller)
{
    tow_shm_link *local = TOW_CONTAINER_OF(poller, tow_shm_link, poller);
    if (local->link.closing)
        return closing_must_wait(local);
    local->ours->doorbell = TOW_DOORBELL_WORK | (local->refused ? TOW_DOORBELL_ROOM : 0) |
                            (tow_shm_bulk_would_share(local) ? TOW_DOORBELL_SHARE : 0);
    if (!has_work(local))
        return true;
    disarm(poller);
    return false;
}

static void answer_doorbell(tow_source *source)
{
    tow_shm_link *local = TOW_CONTAINER_OF(source, tow_shm_link, socket);
    char rings[256];
    ssize_t count = recv(source->fd, rings, sizeof rings, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
        local->hung_up = true;
        tow_source_stop(local->link.engine, source);
    }
    tow_poller_disarm(local->link.engine, &local->poller);
}

static void close_link(tow_link *link)
{
    tow_shm_link *local = (tow_shm_link *)link;
    link->closing = true;
    local->ours->closed = 1;
    tow_copy_revoke(&local->ours->slot);
    tow_source_stop(link->engine, &local->socket);
    tow_socket_close(&local->socket.fd);
    tow_poller_disarm(link->engine, &local->poller);
}

static tow_status attach(tow_link *link, int socket, const void *link_address, size_t size)
{
    tow_shm_link *local = (tow_shm_link *)link;
    tow_identity theirs;
    struct ucred credentials;
    socklen_t length = sizeof credentials;
    if (size != sizeof theirs)
        return tow_fail(TOW_CONNECT_ERROR, "the other side's handshake is malformed");
    memcpy(&theirs, link_address, size);
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &length) != 0)
        return tow_fail_errno("learn which process is connecting");
    local->socket = (tow_source){socket, answer_doorbell};
    tow_status status = tow_source_watch(link->engine, &local->socket, EPOLLIN);
    if (status != TOW_OK)
        return status;
    link->same_process = credentials.pid == getpid();
    tow_local_peer_probe(&local->local_peer, credentials.pid, &local->identity, &theirs);
    local->shares_writes = local->local_peer.readable;
    /* The order of magnitude on a current server. */
    link->latency = 0.3e-6;
    link->bandwidth = local->local_peer.readable ? 15e9 : 8e9;
    /* Under Yama's usual setting this is the rule, and no cause for a warning. */
    if (!local->local_peer.readable && local->identity.guard_page && theirs.guard_page)
        tow_log(link->engine, tow_yama_scope() == 1 ? TOW_LOG_INFO : TOW_LOG_WARNING,
                "the system forbids reading a neighbour's memory, so its large messages are copied "
                "twice. `towline doctor` says what is in the way");
    tow_poller_disarm(link->engine, &local->poller);
    return TOW_OK;
}

static tow_status map_segment(int *fd, tow_segment **segment, ino_t *inode)
{
    struct stat facts;
    if (*fd < 0)
        *fd = tow_memfd_create("towline", sizeof **segment, F_SEAL_SEAL);
    if (*fd < 0)
        return tow_fail_errno("create shared memory");
    if (!tow_memfd_is_sealed(*fd, &facts) || facts.st_size != sizeof **segment)
        return tow_fail(TOW_CONNECT_ERROR, "the other side's shared memory is not as agreed");
    *inode = facts.st_ino;
    *segment = tow_memfd_map(*fd, sizeof **segment);
    return *segment ? TOW_OK : tow_fail_errno("map shared memory");
}

tow_status tow_shm_prepare(tow_engine *engine, const tow_config *config, int *segment,
                           tow_link **link)
{
    static const tow_link_methods methods = {.capabilities = TOW_LINK_SAME_HOST,
                                             .attach = attach,
                                             .discard = discard,
                                             .send = send_frame,
                                             .expect = tow_shm_bulk_expect,
                                             .deliver = tow_shm_bulk_deliver,
                                             .stop = tow_shm_bulk_stop,
                                             .close = close_link};
    bool accepting = *segment < 0;
    tow_shm_link *local = calloc(1, sizeof *local);
    if (!local)
        return tow_fail_memory();
    tow_status status = map_segment(segment, &local->segment, &local->inode);
    if (status != TOW_OK) {
        free(local);
        return status;
    }
    tow_link_init(&local->link, &methods, engine, &local->poller);
    local->link.payload_max = TOW_RING_RECORD_MAX - sizeof(tow_frame);
    local->link.windows = &tow_shm_windows;
    local->poller = (tow_poller){.poll = poll_link, .arm = arm, .disarm = disarm};
    local->ours = &local->segment->halves[accepting];
    local->theirs = &local->segment->halves[!accepting];
    local->link.our_count = &local->ours->count;
    local->link.their_count = &local->theirs->count;
    local->link.inbound_commits = &local->ours->commits;
    local->link.outbound_commits = &local->theirs->commits;
    local->reader.ring = &local->ours->ring;
    local->writer.ring = &local->theirs->ring;
    tow_list_init(&local->reading);
    tow_list_init(&local->published);
    local->identity = tow_identity_get(config);
    local->link.link_address = &local->identity;
    local->link.link_address_size = sizeof local->identity;
    local->link.transports[local->link.transport_count++] = (tow_transport){"shm", "memory"};
    *link = &local->link;
    return TOW_OK;
}
