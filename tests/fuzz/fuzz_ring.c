/* A real local link, whose other side writes anything anywhere in their shared memory. */
#include "link/shm/shm.h"
#include "link/shm/state.h"
#include "rig.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct neighbour {
    int socket;
    tow_segment *segment; /* A mapping of its own, which outlasts the link's. */
    tow_ring_end writer, reader;
    tow_peer *peer;
} neighbour;

/* The half of the link under test, which accepts, and the other. */
enum { THEIRS, OURS };

static void put(neighbour *other, const tow_frame *frame, const tow_span *payload)
{
    size_t length = sizeof *frame + payload->size;
    if (!tow_ring_has_room(&other->writer, length))
        return;
    char *record = tow_ring_reserve(&other->writer, length);
    memcpy(record, frame, sizeof *frame);
    tow_span_read(payload, 0, record + sizeof *frame, payload->size);
    tow_ring_commit(&other->writer, length);
}

static void stamp(neighbour *other, uint64_t position, uint32_t length)
{
    *tow_ring_stamp_at(&other->writer, position) = (uint64_t)tow_ring_mark(position) << 32 | length;
}

/* Starts both rings near their ends, where a long conversation would have taken them. */
static void wind_forward(tow_shm_link *local, neighbour *other, uint64_t position)
{
    tow_ring_end *ends[] = {&local->ring_in, &local->ring_out, &other->reader, &other->writer};
    for (size_t i = 0; i < TOW_COUNT(ends); i++)
        ends[i]->ring->consumed = ends[i]->position = ends[i]->consumed = position;
}

static void connect_to(neighbour *other, input *in)
{
    tow_engine *engine = &rig_node->engine;
    tow_link *link;
    int sockets[2], segment = -1;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);
    tow_engine_lock(engine);
    rig_node->config.single_copy = TOW_SINGLE_COPY_STRICT;
    REQUIRE(tow_shm_prepare(engine, &rig_node->config, &segment, &link) == TOW_OK);
    tow_segment *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, segment, 0);
    REQUIRE(shared != MAP_FAILED);
    close(segment);
    *other = (neighbour){sockets[1],
                         shared,
                         {.ring = &shared->halves[OURS].ring},
                         {.ring = &shared->halves[THEIRS].ring},
                         NULL};
    wind_forward((tow_shm_link *)link, other,
                 TOW_RING_SIZE - TOW_RING_LINE * (1 + choose(in, 256)));
    tow_identity identity = ((tow_shm_link *)link)->identity;
    identity.key = choose(in, 4) == 3; /* Unreadable. */
    identity.pid_namespace += choose(in, 2);
    REQUIRE(link->methods->attach(link, sockets[0], &identity, sizeof identity) == TOW_OK);
    other->peer = rig_add_peer(link, choose(in, 2));
    tow_engine_unlock(engine);
    for (size_t i = 0; i < TOW_COUNT(opening_frames); i++)
        put(other, &opening_frames[i], &(tow_span){0});
    rig_drive();
}

static void drain(neighbour *other)
{
    const char *record;
    for (size_t length; tow_ring_peek(&other->reader, &record, &length) == TOW_RING_RECORD;)
        tow_ring_consume(&other->reader, length);
}

/* A slot's state is two flags, a serial and a range; small values in each get furthest. */
static void set_slot(tow_slot *slot, input *in)
{
    uint64_t state = (uint64_t)choose(in, 4) << 62;
    for (int shift = 32; shift >= 0; shift -= 16)
        state ^= take_number(in) << shift;
    slot->state = state;
}

/* As a receiver does when the first or second buffer has been published to it. */
static void ask_for_share(neighbour *other, input *in)
{
    tow_copy copy = {.slot = &other->segment->halves[THEIRS].slot, .serial = 1 + choose(in, 2)};
    copy.size = take_number(in) % (1 << 20);
    tow_copy_open(&copy, 0);
}

static void scribble(neighbour *other, input *in)
{
    tow_half *half = &other->segment->halves[choose(in, 2)];
    uint64_t position = other->writer.position;
    switch (choose(in, 7)) {
    case 0:
        set_slot(&half->slot, in);
        break;
    case 1:
        half->ring.consumed += take_number(in);
        break;
    case 2:
        half->doorbell = choose(in, 8);
        half->closed = choose(in, 2);
        break;
    case 3:
        stamp(other, position, (uint32_t)take_number(in));
        break;
    case 4:
        take_bytes(in, half->ring.bytes + (position + take_number(in)) % (TOW_RING_SIZE - 40), 40);
        break;
    case 5:
        half->commits += choose(in, 2) ? UINT64_C(1) << 32 : 1;
        break;
    default:
        take_bytes(in, (char *)half + take_number(in) % (sizeof *half - 8), 8);
    }
}

static void act_remotely(neighbour *other, input *in)
{
    static const int errors[] = {0, ESRCH, EFAULT, EPERM};
    unsigned choice = choose(in, 16);
    tow_span payload;
    if (choice == 15) {
        shutdown(other->socket, SHUT_RDWR);
    } else if (choice == 14) {
        neighbour_error = errors[choose(in, TOW_COUNT(errors))];
    } else if (choice == 13) {
        drain(other);
    } else if (choice == 12) {
        ask_for_share(other, in);
    } else if (choice >= 9) {
        scribble(other, in);
    } else {
        uint64_t position = other->writer.position;
        tow_frame frame = take_frame(other->peer, in, &payload);
        put(other, &frame, &payload);
        /* The record ends inside its frame. */
        if (choice == 8)
            stamp(other, position, choose(in, sizeof frame));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    input in = {bytes, size};
    neighbour other;
    neighbour_error = 0;
    rig_start(&in);
    connect_to(&other, &in);
    while (in.left) {
        unsigned choice = choose(&in, 8);
        if (choice % 2)
            rig_act(&in, other.peer);
        else
            act_remotely(&other, &in);
        if (choice >= 6)
            continue;
        /* A sender shares in a copy only while its program waits. */
        rig_node->engine.watchers = choice < 4;
        send(other.socket, "", 1, MSG_NOSIGNAL);
        rig_drive();
    }
    /* A close rightly waits for a neighbour that says that it is writing. */
    other.segment->halves[OURS].slot.state = 0;
    rig_finish();
    munmap(other.segment, sizeof *other.segment);
    close(other.socket);
    return 0;
}
