/* A real TCP link on socket pairs, whose other side sends any records on any of its sockets, cut at
 * any byte, while transfers are expected, stopped and sent. */
#include "link/tcp/state.h"
#include "rig.h"

#include <sys/socket.h>
#include <unistd.h>

enum { SOCKETS = 3, RECORD_MAX = 3 << 17 };

/* The other side's end of a socket. */
typedef struct remote_socket {
    int fd;
    size_t size, sent; /* Of the record that it is sending. */
    char record[sizeof(tow_tcp_padded_header) + RECORD_MAX];
    uint64_t unread; /* Of the link's last record. */
    size_t header_read;
    tow_tcp_header header;
} remote_socket;

static remote_socket sockets[SOCKETS];
static size_t socket_count;
static tow_peer *peer;

/* Returns the link's end. Small buffers make its writes stop short. */
static int open_socket(input *in)
{
    int ends[2], buffer = choose(in, 2) ? 4096 : 1 << 20;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &buffer, sizeof buffer);
    remote_socket *one = &sockets[socket_count++];
    one->fd = ends[1];
    one->size = one->sent = one->unread = one->header_read = 0;
    return ends[0];
}

static void add_data_socket(input *in)
{
    int fd = open_socket(in);
    tow_engine_lock(&rig_node->engine);
    if (tow_tcp_add_data_socket(peer->link, fd) != TOW_OK)
        close(fd);
    tow_engine_unlock(&rig_node->engine);
}

static void send_up_to(remote_socket *one, size_t most)
{
    ssize_t sent =
        send(one->fd, one->record + one->sent, TOW_MIN(most, one->size - one->sent), MSG_NOSIGNAL);
    one->sent += (size_t)TOW_MAX(sent, 0);
}

/* Without a payload, the record has whatever bytes were there. */
static void begin_record(remote_socket *one, tow_tcp_header header, const tow_span *payload)
{
    memcpy(one->record, &header, sizeof header);
    if (payload)
        tow_span_read(payload, 0, one->record + tow_tcp_header_size(&header), payload->size);
    one->size = tow_tcp_header_size(&header) + TOW_MIN(header.size, RECORD_MAX);
    one->sent = 0;
}

static uint64_t seldom(input *in)
{
    return choose(in, 16) == 15 ? take_number(in) : 0;
}

/* With no transfer expected, the chunk is for one that has stopped, or for one that never was. */
static void begin_chunk(remote_socket *one, input *in)
{
    tow_transfer last = {.id = peer->link->last_transfer_id, .size = 40000};
    const tow_transfer *transfer = rig_inbound(peer->link) ? rig_inbound(peer->link) : &last;
    tow_tcp_header header = {
        (transfer->size - transfer->done) >> choose(in, 3),
        {.data = {TOW_FRAME_DATA, .transfer = transfer->id, .offset = transfer->done}}};
    uint64_t *numbers[] = {&header.size, &header.frame.data.transfer, &header.frame.data.offset};
    uint64_t error = seldom(in);
    if (error)
        *numbers[choose(in, TOW_COUNT(numbers))] += error;
    begin_record(one, header, NULL);
}

static void begin_frame(remote_socket *one, input *in)
{
    tow_span payload;
    tow_frame frame = take_frame(peer, in, &payload);
    uint64_t size = payload.size;
    if (choose(in, 16) == 15)
        size = choose(in, 2) ? TOW_TCP_PAYLOAD_MAX + choose(in, 2) : take_number(in);
    begin_record(one, (tow_tcp_header){size, frame}, &payload);
}

/* Whatever has been stopped meanwhile, what the link sends must stay in step. An empty chunk is a
 * keepalive, which only data sockets carry. */
static void check_record(remote_socket *one)
{
    const tow_tcp_header *header = &one->header;
    if (header->frame.kind == TOW_FRAME_DATA)
        REQUIRE((header->size || one != sockets) && header->size <= TOW_TCP_CHUNK_MAX);
    else
        REQUIRE(one == sockets && header->size <= TOW_TCP_PAYLOAD_MAX &&
                header->frame.kind >= TOW_PEER_FRAMES && header->frame.kind <= UINT8_MAX);
    one->unread = tow_tcp_header_size(header) - sizeof *header + header->size;
    one->header_read = 0;
}

static void drain(remote_socket *one)
{
    static char sink[RECORD_MAX];
    for (;;) {
        ssize_t got = one->unread ? recv(one->fd, sink, TOW_MIN(one->unread, sizeof sink), 0)
                                  : recv(one->fd, (char *)&one->header + one->header_read,
                                         sizeof one->header - one->header_read, 0);
        if (got <= 0)
            return;
        if (one->unread)
            one->unread -= (uint64_t)got;
        else
            one->header_read += (size_t)got;
        if (one->header_read == sizeof one->header)
            check_record(one);
    }
}

static void act_remotely(input *in)
{
    unsigned choice = choose(in, 32);
    bool is_frame = choice < 16;
    remote_socket *one = &sockets[is_frame && choice != 15 ? 0 : choose(in, socket_count)];
    if (choice == 31) {
        shutdown(one->fd, (int)choose(in, 3));
    } else if (choice >= 29 && socket_count < SOCKETS) {
        add_data_socket(in);
    } else if (choice >= 25) {
        drain(one);
    } else {
        if (one->sent == one->size)
            (is_frame ? begin_frame : begin_chunk)(one, in);
        unsigned cut = choose(in, 8);
        send_up_to(one, cut < 6 ? SIZE_MAX : cut == 6 ? choose(in, 64) : take_number(in));
    }
}

static void connect_to_peer(input *in)
{
    tow_link *link;
    socket_count = 0;
    tow_engine_lock(&rig_node->engine);
    REQUIRE(tow_tcp_prepare(&rig_node->cm.tcp, "lo", 0, &link) == TOW_OK);
    REQUIRE(link->methods->attach(link, open_socket(in), NULL, 0) == TOW_OK);
    peer = rig_add_peer(link, choose(in, 2));
    tow_engine_unlock(&rig_node->engine);
    for (size_t i = 0; i < TOW_COUNT(opening_frames); i++) {
        begin_record(sockets, (tow_tcp_header){0, opening_frames[i]}, NULL);
        send_up_to(sockets, SIZE_MAX);
    }
    rig_drive();
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    input in = {bytes, size};
    rig_start(&in);
    connect_to_peer(&in);
    while (in.left) {
        unsigned choice = choose(&in, 8);
        if (choice % 2)
            rig_act(&in, peer);
        else if (peer->link)
            act_remotely(&in);
        if (choice < 6)
            rig_drive();
    }
    rig_finish();
    for (size_t i = 0; i < socket_count; i++) {
        drain(&sockets[i]);
        close(sockets[i].fd);
    }
    return 0;
}
