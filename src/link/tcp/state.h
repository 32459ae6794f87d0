/* The state of a TCP link, for the files of this folder.
 *
 * A link has a control socket, and may have data sockets. Each carries records: a tow_tcp_header,
 * which is padded if the record is long, and then `size` bytes. A DATA record is a chunk of a
 * transfer, and moves straight between the socket and the transfer's buffer, in I/O requests. Any
 * other record is a frame, and passes through a buffer.
 *
 * Frames and small transfers take the control socket. Large transfers take the data sockets, a
 * chunk each in turn, or the control socket if there are none. A chunk lasts about CHUNK_TIME at
 * the socket's rate, and the kernel is given little more than one, so a frame never waits long.
 *
 * A chunk whose transfer stops is still completed, to keep the stream in step: the sender fills it
 * with zeros, and the receiver drops what is left of it. */
#ifndef TOW_LINK_TCP_STATE_H
#define TOW_LINK_TCP_STATE_H

#include "core/io.h"
#include "link/tcp/tcp.h"

typedef struct tow_tcp_header {
    uint64_t size;
    tow_frame frame;
} tow_tcp_header;

/* The kernel often puts a record at the start of a page, and large arrays begin 16 or 64 bytes into
 * one. Behind a bare header, its copies would then be of the slow kind: see core/copy.h. */
typedef struct tow_tcp_padded_header {
    tow_tcp_header header;
    char zeros[128 - sizeof(tow_tcp_header)];
} tow_tcp_padded_header;

enum {
    TOW_TCP_UNPADDED_MAX = 4 << 10,
    TOW_TCP_PAYLOAD_MAX = 128 << 10,
    TOW_TCP_ONE_PACKET = 60 << 10, /* The kernel passes that down in one piece. */
    TOW_TCP_CHUNK_MAX = 4 << 20,
    TOW_TCP_SMALL_TRANSFER = 256 << 10,
    TOW_TCP_VECTORS = 256, /* In one system call. */
};

/* The bytes that come before a record's own. */
static inline size_t tow_tcp_header_size(const tow_tcp_header *header)
{
    return header->size > TOW_TCP_UNPADDED_MAX ? sizeof(tow_tcp_padded_header) : sizeof *header;
}

/* The bytes from `start` to `end` are in use. */
typedef struct tow_tcp_buffer {
    char *bytes;
    size_t start, end, capacity;
} tow_tcp_buffer;

/* One direction of a socket. */
typedef struct tow_tcp_flow {
    tow_io io;
    tow_tcp_buffer buffer;
    bool ready; /* The socket may take or give more. */
    /* The chunk that is under way, while `left` is not 0. It holds a request of its transfer. */
    tow_transfer *transfer; /* NULL if that has stopped. */
    uint64_t offset, left;
    /* Of the last I/O request. */
    size_t asked;
    ssize_t result;
    int error;
} tow_tcp_flow;

/* How a socket cuts its outbound transfers. It is send.c's. */
typedef struct tow_tcp_chunking {
    tow_tcp_padded_header padded; /* Of the chunk that is under way. */
    size_t header_left;
    size_t size, unsent_limit, write_max;
    uint64_t began_at;
    bool under_bbr;
} tow_tcp_chunking;

/* Which frames and transfers a link sends next, and when. It is send.c's. */
typedef struct tow_tcp_sender {
    tow_list small; /* Like the link's `outbound`, which keeps the large transfers. */
    bool small_went_last;
    bool corked;    /* The link is being polled: frames wait for the end, and leave together. */
    bool bursting;  /* The frames between the last two polls that had any were a burst. */
    unsigned burst; /* Frames that were sent in quick succession since the last poll. */
    uint64_t sent_at, corked_at;
} tow_tcp_sender;

/* It is liveness.c's. */
typedef struct tow_tcp_health {
    bool hurried;     /* The kernel's retransmissions are at most a second apart. */
    bool verified;    /* TLS has given bytes since the last beat. */
    bool in_outage;   /* Of the control socket: packets were lost, and nothing has come since. */
    uint64_t silence; /* Of a data socket, while the control socket was heard. */
} tow_tcp_health;

typedef struct tow_tcp_socket {
    struct tow_tcp_link *link;
    tow_source source;
    uint32_t events; /* Those that the engine watches for. */
    tow_tcp_flow in, out;
    tow_tcp_chunking chunking;
    tow_tcp_health health;
    bool send_failed; /* What the peer had sent is still to be read. */
    bool ended;       /* A data socket that is no longer polled. */
    /* See encrypt.c. */
    tow_tls *tls; /* NULL if the link is not encrypted. */
    bool securing;
} tow_tcp_socket;

typedef struct tow_tcp_link {
    tow_link link;
    tow_tcp *tcp;
    tow_poller poller;
    tow_list polling;
    bool scanned;           /* The sockets' `ready` flags are newer than its last poll. */
    bool data_sockets_busy; /* At the last poll, one was in a chunk or full. */
    tow_tcp_sender sender;
    tow_timer trim_timer, demand_timer;
    void (*on_demand)(void *user); /* NULL once it has been called. */
    tow_tls_key key;
    bool tls_client;
    size_t socket_count;
    tow_tcp_socket *sockets[1 + TOW_TCP_DATA_SOCKETS_MAX];
    tow_tcp_socket control;
} tow_tcp_link;

static inline size_t tow_tcp_buffered(const tow_tcp_buffer *buffer)
{
    return buffer->end - buffer->start;
}

/* Whether TLS has taken bytes that the socket has not. */
static inline bool tow_tcp_has_records(const tow_tcp_socket *socket)
{
    return socket->tls && tow_tls_has_output(socket->tls);
}

/* encrypt.c. The second takes the place of a poll for input, while the socket is `securing`. */
tow_status tow_tcp_start_tls(tow_tcp_socket *socket);
unsigned tow_tcp_secure_poll(tow_tcp_socket *socket);

/* buffer.c. Makes room for `size` bytes from `start`. False if that has broken the link. */
bool tow_tcp_reserve(tow_tcp_link *link, tow_tcp_buffer *buffer, size_t size);
void tow_tcp_consume(tow_tcp_buffer *buffer, size_t size);

/* Follows a read or write of `size` bytes through TLS, whose buffers may have grown. */
void tow_tcp_note_tls_traffic(tow_tcp_link *link, size_t size);

/* socket.c. These two take no lock, and return as send() and recv() do. */
ssize_t tow_tcp_write(tow_tcp_socket *socket, const struct iovec *vectors, size_t count);
ssize_t tow_tcp_read(tow_tcp_socket *socket, const struct iovec *vectors, size_t count);
void tow_tcp_configure(int socket, const char *interface);
bool tow_tcp_uses_bbr(const tow_tcp_socket *socket);
void tow_tcp_limit_unsent(const tow_tcp_socket *socket, size_t size);

/* Updates the `ready` flags of every link that is being polled, in one system call. */
void tow_tcp_scan(tow_tcp *tcp);

/* Breaks the link for that errno of the socket's, or for its end-of-file if that is 0. */
void tow_tcp_fail(tow_tcp_socket *socket, int error);

/* Ends the flow's hold on its transfer. Returns that transfer, or NULL. */
static inline tow_transfer *tow_tcp_leave_transfer(tow_tcp_flow *flow)
{
    tow_transfer *transfer = flow->transfer;
    if (transfer)
        transfer->requests--;
    flow->transfer = NULL;
    return transfer;
}

/* liveness.c */
uint64_t tow_tcp_on_beat(tow_link *link, uint64_t beat, uint64_t timeout);
void tow_tcp_note_verified(tow_tcp_socket *socket); /* TLS has given bytes. */
void tow_tcp_end_data_socket(tow_tcp_socket *socket);

/* send.c */
void tow_tcp_sender_init(tow_tcp_sender *sender);
bool tow_tcp_send(tow_link *link, const tow_frame *frame, const tow_span *payload);
void tow_tcp_deliver(tow_link *link, tow_transfer *transfer);
void tow_tcp_flush(tow_tcp_socket *socket);
unsigned tow_tcp_send_poll(tow_tcp_socket *socket);
bool tow_tcp_has_output(const tow_tcp_socket *socket);
bool tow_tcp_has_room(const tow_tcp_link *link);

/* A poll corks the link while it calls up. That also ends a burst. */
void tow_tcp_cork(tow_tcp_sender *sender, bool corked);

/* receive.c */
unsigned tow_tcp_receive_poll(tow_tcp_socket *socket);
bool tow_tcp_has_input(const tow_tcp_socket *socket); /* In its buffer, and ready to be taken. */

#endif
