/* The shared-memory link: attaching, frames, doorbells and closing. */
#include "link/shm/shm.h"

#include "core/memfd.h"
#include "link/shm/mapping.h"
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
#define ORDER(path, shm, half, end)                                                                \
    __tsan_##path(&places[(shm)->inode % 128][(shm)->half - (shm)->segment->halves]                \
                         [(shm)->end.position % TOW_RING_SIZE / TOW_RING_LINE])
#else
#define ORDER(path, shm, half, end)
#endif

TOW_NOINLINE void tow_shm_ring_doorbell(tow_shm_link *shm)
{
    if (!atomic_exchange(&shm->theirs->doorbell, 0))
        return;
    shm->peer_woken = true;
    /* A full socket has woken the peer already, and a closed one shows as end-of-file. */
    if (send(shm->socket.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN &&
        errno != EPIPE && errno != ECONNRESET)
        tow_link_break(&shm->link, "it could not be woken: %m");
}

bool tow_shm_put(tow_shm_link *shm, const tow_frame *frame, const tow_span *span, size_t offset,
                 size_t size)
{
    char *record = tow_ring_reserve(&shm->ring_out, sizeof *frame + size);
    if (!record) {
        shm->refused = sizeof *frame + size;
        tow_poller_disarm(shm->link.engine, &shm->poller);
        return false;
    }
    memcpy(record, frame, sizeof *frame);
    if (size >= TOW_RING_COPY_MIN && !span->pieces)
        tow_ring_copy_in(&shm->store_choice, record + sizeof *frame, span->data + offset, size);
    else
        tow_span_read(span, offset, record + sizeof *frame, size);
    ORDER(release, shm, theirs, ring_out);
    tow_ring_commit(&shm->ring_out, sizeof *frame + size);
    if (tow_ring_suits_prefetch(sizeof *frame + size))
        tow_ring_prefetch_next(&shm->ring_out, sizeof *frame + size);
    tow_shm_notify(shm, TOW_DOORBELL_WORK);
    return true;
}

TOW_HOT static bool send_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    if (tow_shm_put(shm, frame, payload, 0, payload->size)) {
        tow_shm_sender_on_frame_sent(&shm->sender);
        return true;
    }
    link->wants_room = true;
    return false;
}

/* Returns false if there was no frame. */
static bool read_frame(tow_shm_link *shm)
{
    const char *record;
    size_t length;
    tow_frame frame;
    tow_ring_found found = tow_ring_peek(&shm->ring_in, &record, &length);
    if (found == TOW_RING_EMPTY)
        return false;
    if (found == TOW_RING_DAMAGED || length < sizeof frame) {
        tow_link_break(&shm->link, "the memory shared with it is damaged");
        return false;
    }
    ORDER(acquire, shm, ours, ring_in);
    memcpy(&frame, record, sizeof frame);
    if (tow_ring_suits_prefetch(length))
        tow_ring_prefetch(record, length);
    if (frame.kind == TOW_FRAME_START)
        tow_shm_reader_on_start(shm, &frame, record + sizeof frame, length - sizeof frame);
    else if (frame.kind == TOW_FRAME_DENIED)
        tow_shm_sender_on_denied(shm, frame.copy.transfer);
    else
        tow_link_dispatch(&shm->link, &frame, record + sizeof frame, length - sizeof frame);
    if (tow_ring_consume(&shm->ring_in, length))
        tow_shm_notify(shm, TOW_DOORBELL_ROOM);
    return true;
}

static void discard(tow_link *link)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    tow_shm_reader_free(&shm->reader);
    tow_link_free(link);
    munmap(shm->segment, sizeof *shm->segment);
    free(shm);
}

static bool map_allocation(tow_link *link, const tow_backing *backing, tow_mapping *mapping)
{
    return tow_mapping_open(mapping, ((tow_shm_link *)link)->local_peer.pid, backing);
}

static void look_again(tow_timer *timer)
{
    tow_shm_link *shm = TOW_CONTAINER_OF(timer, tow_shm_link, recheck);
    tow_poller_disarm(shm->link.engine, &shm->poller);
}

void tow_shm_recheck_later(tow_shm_link *shm)
{
    tow_timer_start(shm->link.engine, &shm->recheck, TOW_MS, look_again);
}

/* The end of a copy, like the timer, has the poller run again. */
static bool closing_must_wait(const tow_shm_link *shm)
{
    return shm->recheck.due || shm->link.holds || tow_shm_reader_busy(&shm->reader) ||
           tow_shm_sender_busy(&shm->sender) || tow_shm_windows_busy(shm);
}

static unsigned finish_closing(tow_shm_link *shm)
{
    tow_link *link = &shm->link;
    if (closing_must_wait(shm))
        return TOW_IDLE;
    if (!tow_copy_quiet(&shm->ours->slot, &shm->local_peer)) {
        tow_shm_recheck_later(shm);
        return TOW_IDLE;
    }
    link->events->closed(link->user);
    tow_poller_remove(&shm->poller);
    discard(link);
    return TOW_WORKED;
}

static bool has_transfers(const tow_shm_link *shm)
{
    return shm->link.inbound.keys || !tow_list_empty(&shm->link.outbound) ||
           tow_shm_sender_has_published(&shm->sender) ||
           tow_shm_reader_has_slot_owner(&shm->reader);
}

/* The other side needs this one's reads more than it needs this one's help. */
TOW_NOINLINE static unsigned poll_transfers(tow_shm_link *shm)
{
    unsigned found = tow_shm_sender_push(shm);
    if (!tow_engine_satisfied(shm->link.engine))
        found |= tow_shm_reader_poll(shm);
    return (found ? found : tow_shm_sender_share(shm)) | TOW_EXPECTING;
}

static bool stop_transfer(tow_link *link, tow_transfer *transfer)
{
    tow_shm_reader_stop((tow_shm_link *)link, transfer);
    bool free_now = tow_link_stop(link, transfer);
    tow_shm_reader_unmap_unused((tow_shm_link *)link);
    return free_now;
}

static unsigned poll_link(tow_poller *poller)
{
    tow_shm_link *shm = TOW_CONTAINER_OF(poller, tow_shm_link, poller);
    tow_link *link = &shm->link;
    unsigned found = TOW_IDLE;
    for (int i = 0;
         i < FRAMES_PER_POLL && tow_link_usable(link) && !tow_engine_satisfied(link->engine); i++) {
        if (!read_frame(shm)) {
            if (shm->hung_up)
                tow_link_break(link, TOW_HUNG_UP_TEXT);
            break;
        }
        found = TOW_WORKED;
    }
    if (shm->refused && tow_link_usable(link) && tow_ring_has_room(&shm->ring_out, shm->refused)) {
        found = TOW_WORKED;
        shm->refused = 0;
    }
    if (has_transfers(shm) && tow_link_usable(link))
        found |= poll_transfers(shm);
    if (link->wants_room && !shm->refused && tow_link_usable(link)) {
        link->wants_room = false;
        link->events->room(link->user);
    }
    if (!tow_link_usable(link)) {
        tow_link_report(link);
        return finish_closing(shm);
    }
    if (found & TOW_WORKED) {
        poller->used = true;
        shm->peer_woken = false;
    }
    return shm->peer_woken ? found | TOW_PEER_WOKEN : found;
}

static bool has_work(tow_shm_link *shm)
{
    const char *record;
    size_t length;
    return shm->hung_up || shm->link.broken ||
           tow_ring_peek(&shm->ring_in, &record, &length) != TOW_RING_EMPTY ||
           (shm->refused && tow_ring_has_room(&shm->ring_out, shm->refused)) ||
           tow_shm_sender_has_work(shm) || tow_shm_reader_has_work(shm);
}

static void disarm(tow_poller *poller)
{
    tow_shm_link *shm = TOW_CONTAINER_OF(poller, tow_shm_link, poller);
    atomic_store_explicit(&shm->ours->doorbell, 0, memory_order_relaxed);
}

static bool arm(tow_poller *poller)
{
    tow_shm_link *shm = TOW_CONTAINER_OF(poller, tow_shm_link, poller);
    if (shm->link.closing)
        return closing_must_wait(shm);
    shm->ours->doorbell = TOW_DOORBELL_WORK | (shm->refused ? TOW_DOORBELL_ROOM : 0) |
                          (tow_shm_sender_would_share(shm) ? TOW_DOORBELL_SHARE : 0);
    if (!has_work(shm))
        return true;
    disarm(poller);
    return false;
}

static void answer_doorbell(tow_source *source)
{
    tow_shm_link *shm = TOW_CONTAINER_OF(source, tow_shm_link, socket);
    char rings[256];
    ssize_t count = shm->expects_fd ? tow_shm_recv_with_fd(shm, rings, sizeof rings)
                                    : recv(source->fd, rings, sizeof rings, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
        shm->hung_up = true;
        tow_source_stop(shm->link.engine, source);
    }
    tow_poller_disarm(shm->link.engine, &shm->poller);
}

static void close_link(tow_link *link)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    link->closing = true;
    shm->ours->closed = 1;
    tow_copy_revoke(&shm->ours->slot);
    tow_source_stop(link->engine, &shm->socket);
    tow_socket_close(&shm->socket.fd);
    if (shm->received_fd >= 0)
        close(shm->received_fd);
    shm->received_fd = -1;
    tow_poller_disarm(link->engine, &shm->poller);
}

static tow_status attach(tow_link *link, int socket, const void *link_address, size_t size)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    tow_identity theirs;
    struct ucred credentials;
    socklen_t length = sizeof credentials;
    if (size != sizeof theirs)
        return tow_fail(TOW_CONNECT_ERROR, "the other side's handshake is malformed");
    memcpy(&theirs, link_address, size);
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &length) != 0)
        return tow_fail_errno("learn which process is connecting");
    shm->socket = (tow_source){socket, answer_doorbell};
    tow_status status = tow_source_watch(link->engine, &shm->socket, EPOLLIN);
    if (status != TOW_OK)
        return status;
    link->same_process = credentials.pid == getpid();
    tow_local_peer_probe(&shm->local_peer, credentials.pid, &shm->identity, &theirs);
    /* The order of magnitude on a current server. */
    link->latency = 0.3e-6;
    link->bandwidth = shm->local_peer.readable ? 15e9 : 8e9;
    /* Under Yama's usual setting this is the rule, and no cause for a warning. */
    if (!shm->local_peer.readable && shm->identity.guard_page && theirs.guard_page)
        tow_log(link->engine, tow_yama_scope() == 1 ? TOW_LOG_INFO : TOW_LOG_WARNING,
                "the system forbids reading a neighbour's memory, so its large messages are copied "
                "twice. `towline doctor` says what is in the way");
    tow_poller_disarm(link->engine, &shm->poller);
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
                                             .expect = tow_shm_reader_expect,
                                             .deliver = tow_shm_sender_deliver,
                                             .stop = stop_transfer,
                                             .close = close_link,
                                             .map = map_allocation};
    bool accepting = *segment < 0;
    tow_shm_link *shm = calloc(1, sizeof *shm);
    if (!shm)
        return tow_fail_memory();
    tow_status status = map_segment(segment, &shm->segment, &shm->inode);
    if (status != TOW_OK) {
        free(shm);
        return status;
    }
    tow_link_init(&shm->link, &methods, engine, &shm->poller);
    shm->link.payload_max = TOW_RING_RECORD_MAX - sizeof(tow_frame);
    shm->link.windows = &tow_shm_windows;
    shm->link.epochs = &tow_shm_epochs;
    shm->link.fd_passing = &tow_shm_fd_passing;
    shm->received_fd = -1;
    shm->poller = (tow_poller){.poll = poll_link, .arm = arm, .disarm = disarm};
    shm->ours = &shm->segment->halves[accepting];
    shm->theirs = &shm->segment->halves[!accepting];
    shm->link.our_count = &shm->ours->count;
    shm->link.their_count = &shm->theirs->count;
    shm->link.inbound_commits = &shm->ours->commits;
    shm->link.outbound_commits = &shm->theirs->commits;
    shm->ring_in.ring = &shm->ours->ring;
    shm->ring_out.ring = &shm->theirs->ring;
    tow_shm_reader_init(&shm->reader);
    tow_shm_sender_init(&shm->sender);
    shm->identity = tow_identity_get(config);
    shm->link.link_address = &shm->identity;
    shm->link.link_address_size = sizeof shm->identity;
    shm->link.transports[shm->link.transport_count++] = (tow_transport){"shm", "memory"};
    *link = &shm->link;
    return TOW_OK;
}
