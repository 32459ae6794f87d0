/* A local link's life, its frames and its sleep. */
#include "link/local/local.h"

#include "link/local/state.h"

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
#define ORDER(way, local, half, end)                                                               \
    __tsan_##way(&places[(local)->inode % 128][(local)->half - (local)->segment->halves]           \
                        [(local)->end.position % TOW_RING_SIZE / TOW_RING_LINE])
#else
#define ORDER(way, local, half, end)
#endif

TOW_APART void tow_local_ring_bell(tow_local *local)
{
    if (!atomic_exchange(&local->theirs->bell, 0))
        return;
    local->rousing = true;
    /* A full socket has woken the peer already, and a closed one shows as end-of-file. */
    if (send(local->socket.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN &&
        errno != EPIPE && errno != ECONNRESET)
        tow_link_break(&local->link, "it could not be woken: %m");
}

bool tow_local_put(tow_local *local, const tow_frame *frame, const tow_span *span, size_t offset,
                   size_t size)
{
    char *record = tow_ring_reserve(&local->writer, sizeof *frame + size);
    if (!record) {
        local->refused = sizeof *frame + size;
        tow_poller_warm(local->link.engine, &local->poller);
        return false;
    }
    memcpy(record, frame, sizeof *frame);
    tow_span_read(span, offset, record + sizeof *frame, size);
    ORDER(release, local, theirs, writer);
    tow_ring_commit(&local->writer, sizeof *frame + size);
    tow_local_notify(local, TOW_BELL_WORK);
    return true;
}

TOW_HOT static bool send_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    tow_local *local = (tow_local *)link;
    if (tow_local_put(local, frame, payload, 0, payload->size)) {
        local->movers_turn = true;
        return true;
    }
    link->wants_room = true;
    return false;
}

/* Returns false if there was no frame. */
static bool read_frame(tow_local *local)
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
        tow_mover_start(local, &frame, record + sizeof frame, length - sizeof frame);
    else if (frame.kind == TOW_FRAME_DENIED)
        tow_mover_restart(local, frame.id);
    else
        tow_link_dispatch(&local->link, &frame, record + sizeof frame, length - sizeof frame);
    if (tow_ring_consume(&local->reader, length))
        tow_local_notify(local, TOW_BELL_ROOM);
    return true;
}

static void discard(tow_link *link)
{
    tow_local *local = (tow_local *)link;
    munmap(local->segment, sizeof *local->segment);
    free(local);
}

static void look_again(tow_timer *timer)
{
    tow_local *local = TOW_OWNER(timer, tow_local, recheck);
    tow_poller_warm(local->link.engine, &local->poller);
}

static unsigned finish_closing(tow_local *local)
{
    tow_link *link = &local->link;
    if (local->recheck.due)
        return TOW_IDLE;
    if (!tow_copy_quiet(&local->ours->slot, &local->neighbour)) {
        tow_timer_start(link->engine, &local->recheck, TOW_MS, look_again);
        return TOW_IDLE;
    }
    tow_mover_clear(local);
    link->events->closed(link->user);
    tow_poller_remove(&local->poller);
    discard(link);
    return TOW_WORKED;
}

static bool usable(const tow_link *link)
{
    return !link->broken && !link->closing;
}

static unsigned poll_link(tow_poller *poller)
{
    tow_local *local = TOW_OWNER(poller, tow_local, poller);
    tow_link *link = &local->link;
    unsigned found = TOW_IDLE;
    for (int i = 0; i < FRAMES_PER_POLL && usable(link) && !tow_engine_satisfied(link->engine);
         i++) {
        if (!read_frame(local)) {
            if (local->hung_up)
                tow_link_break(link, TOW_HUNG_UP_TEXT);
            break;
        }
        found = TOW_WORKED;
    }
    if (local->refused && usable(link) && tow_ring_has_room(&local->writer, local->refused)) {
        found = TOW_WORKED;
        local->refused = 0;
    }
    if (tow_mover_active(local) && usable(link))
        found |= tow_mover_poll(local);
    if (link->wants_room && !local->refused && usable(link)) {
        link->wants_room = false;
        link->events->room(link->user);
    }
    if (!usable(link)) {
        tow_link_report(link);
        return finish_closing(local);
    }
    if (found & TOW_WORKED) {
        poller->used = true;
        local->rousing = false;
    }
    return local->rousing ? found | TOW_ROUSING : found;
}

static bool has_work(tow_local *local)
{
    const char *record;
    size_t length;
    return local->hung_up || local->link.broken ||
           tow_ring_peek(&local->reader, &record, &length) != TOW_RING_EMPTY ||
           (local->refused && tow_ring_has_room(&local->writer, local->refused)) ||
           tow_mover_has_work(local);
}

static void warm(tow_poller *poller)
{
    tow_local *local = TOW_OWNER(poller, tow_local, poller);
    atomic_store_explicit(&local->ours->bell, 0, memory_order_relaxed);
}

static bool cool(tow_poller *poller)
{
    tow_local *local = TOW_OWNER(poller, tow_local, poller);
    if (local->link.closing)
        return local->recheck.due;
    local->ours->bell = TOW_BELL_WORK | (local->refused ? TOW_BELL_ROOM : 0) |
                        (tow_mover_would_share(local) ? TOW_BELL_SHARE : 0);
    if (!has_work(local))
        return true;
    warm(poller);
    return false;
}

static void answer_bell(tow_source *source)
{
    tow_local *local = TOW_OWNER(source, tow_local, socket);
    char rings[256];
    ssize_t count = recv(source->fd, rings, sizeof rings, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
        local->hung_up = true;
        tow_source_stop(local->link.engine, source);
    }
    tow_poller_warm(local->link.engine, &local->poller);
}

static void close_link(tow_link *link)
{
    tow_local *local = (tow_local *)link;
    link->closing = true;
    local->ours->closed = 1;
    tow_copy_revoke(&local->ours->slot);
    tow_source_stop(link->engine, &local->socket);
    tow_socket_close(&local->socket.fd);
    tow_poller_warm(link->engine, &local->poller);
}

static tow_status attach(tow_link *link, int socket, const void *card, size_t size)
{
    tow_local *local = (tow_local *)link;
    tow_identity theirs;
    struct ucred credentials;
    socklen_t length = sizeof credentials;
    if (size != sizeof theirs)
        return tow_fail(TOW_CONNECT_ERROR, "the other side's handshake is malformed");
    memcpy(&theirs, card, size);
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &length) != 0)
        return tow_fail_errno("learn which process is connecting");
    local->socket = (tow_source){socket, answer_bell};
    tow_status status = tow_source_watch(link->engine, &local->socket, EPOLLIN);
    if (status != TOW_OK)
        return status;
    link->same_process = credentials.pid == getpid();
    tow_neighbour_probe(&local->neighbour, credentials.pid, &local->identity, &theirs);
    local->shares_writes = local->neighbour.readable;
    /* The order of magnitude on a current server. */
    link->latency = 0.3e-6;
    link->bandwidth = local->neighbour.readable ? 15e9 : 8e9;
    /* Under Yama's usual setting this is the rule, and no cause for a warning. */
    if (!local->neighbour.readable && local->identity.gate && theirs.gate)
        tow_log(link->engine, tow_yama_scope() == 1 ? TOW_LOG_INFO : TOW_LOG_WARNING,
                "the system forbids reading a neighbour's memory, so its large messages are copied "
                "twice. `towline doctor` says what is in the way");
    tow_poller_warm(link->engine, &local->poller);
    return TOW_OK;
}

/* Sealed, so that neither side can shrink it and make the other fault. */
static tow_status map_segment(int *fd, tow_segment **segment, ino_t *inode)
{
    struct stat facts;
    if (*fd < 0) {
        *fd = memfd_create("towline", MFD_CLOEXEC | MFD_ALLOW_SEALING);
        if (*fd < 0 || ftruncate(*fd, sizeof **segment) != 0 ||
            fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
            return tow_fail_errno("create shared memory");
    }
    int seals = fcntl(*fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(*fd, &facts) != 0 ||
        facts.st_size != sizeof **segment)
        return tow_fail(TOW_CONNECT_ERROR, "the other side's shared memory is not as agreed");
    *inode = facts.st_ino;
    *segment = mmap(NULL, sizeof **segment, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (*segment == MAP_FAILED)
        return tow_fail_errno("map shared memory");
    madvise(*segment, sizeof **segment, MADV_DONTFORK);
    return TOW_OK;
}

tow_status tow_local_prepare(tow_engine *engine, const tow_config *config, int *segment,
                             tow_link **link)
{
    static const tow_link_methods methods = {attach,           discard,           send_frame,
                                             tow_mover_expect, tow_mover_deliver, tow_mover_drop,
                                             close_link,       tow_mover_divert,  NULL};
    bool accepting = *segment < 0;
    tow_local *local = calloc(1, sizeof *local);
    if (!local)
        return tow_fail_memory();
    tow_status status = map_segment(segment, &local->segment, &local->inode);
    if (status != TOW_OK) {
        free(local);
        return status;
    }
    tow_link_init(&local->link, &methods, engine, &local->poller);
    local->link.windows = &tow_local_windows;
    local->poller = (tow_poller){.poll = poll_link, .cool = cool, .warm = warm};
    local->ours = &local->segment->halves[accepting];
    local->theirs = &local->segment->halves[!accepting];
    local->link.our_count = &local->ours->count;
    local->link.their_count = &local->theirs->count;
    local->reader.ring = &local->ours->ring;
    local->writer.ring = &local->theirs->ring;
    tow_list_init(&local->reading);
    tow_list_init(&local->lent);
    local->identity = tow_identity_get(config);
    local->link.card = &local->identity;
    local->link.card_size = sizeof local->identity;
    local->link.transports[local->link.transport_count++] = (tow_transport){"shm", "memory"};
    *link = &local->link;
    return TOW_OK;
}
