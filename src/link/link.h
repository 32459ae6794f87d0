/* A link joins two nodes. It carries frames, whole and in order, and it moves bulk data between two
 * buffers in host memory. What the frames mean is the business of the layers above.
 *
 * A link calls up only from its poller, never from inside one of its methods, so its user may call
 * any method from any of those calls. A method that meets a failure notes it, and the next poll
 * reports it.
 *
 * A transfer: the receiver calls `expect`, and sends the ticket that it gets to the sender, which
 * calls `deliver`. The receiver's link reports `moved`. The receiver tells the sender, which calls
 * `drop`. Until `moved`, a successful `drop` or `closed`, the buffer is the link's. No two
 * transfers in one direction have the same id, so layers above messages make theirs with
 * TOW_TRANSFER_ID. */
#ifndef TOW_LINK_LINK_H
#define TOW_LINK_LINK_H

#include "core/config.h"
#include "core/op.h"
#include "core/span.h"

#include <towline/peer.h>

#define TOW_HUNG_UP_TEXT "its process ended, or it dropped the connection"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8,
               "wire formats are the memory layout of a little-endian, 64-bit machine");

/* The header of every frame. Each layer has its own range of kinds. */
typedef struct tow_frame {
    uint32_t kind;
    uint32_t arg; /* Below TOW_SPACES: user messages, in that tag space. */
    uint64_t id, tag, size;
} tow_frame;

enum {
    TOW_LINK_FRAMES = 0x00,
    TOW_PEER_FRAMES = 0x10,
    TOW_MESSAGE_FRAMES = 0x20,
    TOW_REGION_FRAMES = 0x40,
    TOW_RPC_FRAMES = 0x60,
    TOW_GROUP_FRAMES = 0x80,
    TOW_GPU_FRAMES = 0xa0,
};

enum {
    TOW_FRAME_DATA = TOW_LINK_FRAMES + 1, /* Bytes of transfer `id`, from offset `tag`. */
    TOW_FRAME_START,                      /* Local: copy transfer `id` from these iovecs. */
    TOW_FRAME_DENIED, /* Local: that copy is forbidden; send the bytes in frames. */
};

enum {
    TOW_PAYLOAD_MAX = 32 << 10,
    TOW_DESCRIPTOR_PIECES = 1024,
    TOW_LINK_ADDRESS_MAX = 16 << 10,
    TOW_TRANSPORTS_MAX = 8,
};

/* The receiver's buffer, piece by piece. An empty ticket asks for the bytes in frames. */
typedef struct tow_buffer_descriptor {
    size_t count;
    struct iovec pieces[TOW_DESCRIPTOR_PIECES];
} tow_buffer_descriptor;

#define TOW_TRANSFER_ID(layer, number) ((uint64_t)(layer) << 56 | ((number) & (UINT64_MAX >> 8)))

typedef struct tow_transfer {
    uint64_t id, size;
    tow_span span;    /* At least `size` bytes. */
    uint32_t layer;   /* The first frame kind of the layer that it belongs to. */
    bool on_gpu_path; /* The ferry has it, in the link's place. */
    uint8_t path;     /* The ferry's. */
    /* The rest is the link's. */
    tow_list link;
    tow_span remote;
    uint64_t done;
    uint32_t serial, requests;
    bool started, dropped;
    bool divertible; /* Set by a sender after `deliver`, if it may want to `divert`. */
    bool diverted;
} tow_transfer;

typedef struct tow_link tow_link;

typedef struct tow_link_events {
    /* `payload` is valid during the call, and the peer may be able to change it meanwhile. */
    void (*frame)(void *user, const tow_frame *frame, const void *payload, size_t size);
    void (*room)(void *user); /* After `send` was refused. */
    void (*moved)(void *user, tow_transfer *transfer);
    /* Once, after the frames that arrived. The user then calls `close`. */
    void (*broken)(void *user, const char *why);
    /* The last call. No buffer is touched any more, and the link frees itself. */
    void (*closed)(void *user);
} tow_link_events;

typedef struct tow_link_methods {
    /* Joins the link to the other side's card, and takes over `socket`, whose end-of-file is the
     * peer's death. After a failure the caller still has the socket, and calls `discard`. */
    tow_status (*attach)(tow_link *link, int socket, const void *link_address, size_t size);
    void (*discard)(tow_link *link); /* Frees a link that is not attached. */
    /* Copies a frame out, or returns false for lack of room. */
    bool (*send)(tow_link *link, const tow_frame *frame, const tow_span *payload);
    void (*expect)(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor);
    void (*deliver)(tow_link *link); /* There is a new transfer in `outbound`. */
    /* Takes a transfer back. False if its buffer is still in use: `moved` then follows. */
    bool (*drop)(tow_link *link, tow_transfer *transfer);
    void (*close)(tow_link *link);
    /* The user has put another span of the same size in the transfer, whose bytes no longer matter.
     * False while the first may still be touched: ask again, or wait for the transfer's end. */
    bool (*divert)(tow_link *link, tow_transfer *transfer);
    void (*attend)(
        tow_link *link); /* It has broken. Needed if its poller serves other links too. */
} tow_link_methods;

/* GPUDirect: a network card moves bytes out of GPU memory, and into it. */
typedef struct tow_direct_methods {
    /* Registers GPU memory that is never freed, once, and gives the key to it. False, with this
     * thread's last error, if the card cannot reach it. */
    bool (*reach)(tow_link *link, struct iovec place, struct iovec *key);
    /* Fills a contiguous transfer from the place of the other side's key, and reports it `moved`.
     * It is in host memory, or at the start of a place that was reached. */
    void (*fetch)(tow_link *link, tow_transfer *transfer, const void *key, size_t size);
} tow_direct_methods;

struct tow_link {
    const tow_link_methods *methods;
    const tow_direct_methods *direct;         /* NULL if it has none. */
    const struct tow_window_methods *windows; /* Likewise. */
    const tow_link_events *events;
    void *user;
    tow_engine *engine;
    tow_poller *poller;
    bool same_process;
    bool wants_room; /* `send` was refused, and `room` is owed. */
    bool closing;
    bool heard; /* Bulk data has come. The user clears it. */
    /* Words of shared memory, one for each side's user to write, or NULL: see peer/ack.c. */
    _Atomic uint64_t *our_count;
    const _Atomic uint64_t *their_count;
    bool broken, reported;
    char why[160];
    tow_list inbound, outbound; /* Transfers, oldest first. */
    uint64_t single_copy_bytes;
    double latency, bandwidth; /* Estimates: seconds, and bytes a second. */
    const void *link_address;  /* What the other side needs in order to attach. */
    size_t link_address_size;
    size_t transport_count;
    tow_transport transports[TOW_TRANSPORTS_MAX];
};

/* For users: reads the receiver's ticket into `transfer`, and delivers it. */
void tow_link_deliver(tow_link *link, tow_transfer *transfer, const void *descriptor, size_t size);

/* The rest is for links. */
void tow_link_init(tow_link *link, const tow_link_methods *methods, tow_engine *engine,
                   tow_poller *poller);

/* Notes the first failure, and has the poller run. */
void tow_link_break(tow_link *link, const char *format, ...) TOW_PRINTF(2);
void tow_link_report(tow_link *link);

void tow_link_enlist(tow_list *list, tow_transfer *transfer);
void tow_link_unlist(tow_transfer *transfer);
void tow_link_unlist_all(tow_link *link);

/* Lists the first `size` bytes of `span`; none if they are in too many or too small pieces. */
void tow_buffer_descriptor_fill(tow_buffer_descriptor *descriptor, const tow_span *span,
                                size_t size);

/* The inbound transfer that has room for `size` bytes at `offset`; else breaks the link. */
tow_transfer *tow_link_destination(tow_link *link, uint64_t id, uint64_t offset, uint64_t size);

/* Counts bytes into an inbound transfer, and reports it once it is whole. */
void tow_link_arrived(tow_link *link, tow_transfer *transfer, uint64_t size);

/* Takes the data frames, and passes the others up. */
void tow_link_dispatch(tow_link *link, const tow_frame *frame, const void *payload, size_t size);

#endif
