/* A link joins two nodes. It carries frames, whole and in order, and it moves transfers between two
 * buffers in host memory. The layers above give the frames their meaning: see frame.h.
 *
 * A link calls up only from its poller or from the end of an I/O request, never from inside one of
 * its methods, so its user may call any method from any of those calls. A method that meets a
 * failure notes it, and the next poll reports it.
 *
 * For a transfer, the receiver calls `expect` and sends the descriptor that it gets to the sender,
 * which calls `deliver`. bulk/ does that, and is the only user of these methods. A link has the
 * buffer until it reports `released` or `closed`, or until `stop` returns true. Transfers take
 * turns by chunk. Data for a transfer that the receiver has stopped is dropped. */
#ifndef TOW_LINK_LINK_H
#define TOW_LINK_LINK_H

#include "core/config.h"
#include "core/index.h"
#include "core/op.h"
#include "core/span.h"
#include "link/frame.h"

#include <towline/peer.h>

#define TOW_HUNG_UP_TEXT "its process ended, or it dropped the connection"
#define TOW_OUT_OF_MEMORY_TEXT "memory ran out on this side"

enum {
    TOW_PAYLOAD_MAX = 32 << 10, /* Every link takes a payload of this size: see `payload_max`. */
    TOW_DESCRIPTOR_PIECES = 1024,
    TOW_LINK_ADDRESS_MAX = 16 << 10,
    TOW_TRANSPORTS_MAX = 8,
};

/* The receiver's buffer, piece by piece. An empty descriptor asks for the bytes in frames. */
typedef struct tow_buffer_descriptor {
    size_t count;
    struct iovec pieces[TOW_DESCRIPTOR_PIECES];
} tow_buffer_descriptor;

/* Its user fills in the first group of fields, and leaves the rest as zeros. */
typedef struct tow_transfer {
    uint64_t id; /* From the receiver's tow_link_next_transfer_id(). */
    uint64_t size;
    tow_span span;                                   /* At least `size` bytes. */
    void (*released)(struct tow_transfer *transfer); /* Called through the link's event. */
    bool revocable; /* A `stop` must not wait for the receiver, which may then get zeros. */
    bool host_only; /* Neither end may be in GPU memory. */
    struct tow_gpu_tail **gpu_tail; /* NULL, or where a receiver keeps one: bulk/gpu/tail.h. */

    tow_list link;
    tow_keyed by_id;
    tow_span remote; /* The user frees it. */
    /* The bytes that have arrived. In the sender, those that can no longer be held back: while this
     * is less than `size`, a `stop` keeps the receiver from completing the transfer. */
    uint64_t done;
    uint32_t serial;
    uint32_t requests; /* Chunks in flight, each of which may touch the buffer. */
    int fault;         /* The errno with which the sender's memory could not be read, or 0. */
    uint8_t path;      /* A tow_gpu_path. */
    bool on_gpu_path;  /* bulk/gpu/ has it, in the link's place. */
    bool indexed, started, stopped;
} tow_transfer;

typedef struct tow_link tow_link;
struct tow_backing;
struct tow_mapping;

typedef struct tow_link_events {
    /* `payload` is valid during the call, and the peer may be able to change it meanwhile. */
    void (*frame)(void *user, const tow_frame *frame, const void *payload, size_t size);
    void (*room)(void *user); /* After `send` was refused. */
    /* An inbound transfer is complete, or has a `fault`; or a stopped transfer is free at last. */
    void (*released)(void *user, tow_transfer *transfer);
    /* Once, after the frames that arrived. The user then calls `close`. */
    void (*broken)(void *user, const char *why);
    /* The last call. No buffer is touched any more, and the link frees itself. */
    void (*closed)(void *user);
    /* In place of `closed`, before any frame has passed: the user goes on with `link`, which is
     * attached and has room. `why` is NULL, or says why that is not an RDMA link. */
    void (*replaced)(void *user, tow_link *link, const char *why);
} tow_link_events;

/* What the layers above may assume of a kind of link. They never go by a transport's name. */
enum {
    /* The peer is a process of this host. So it can map our GPU memory, and no network can be the
     * cause of a failure. */
    TOW_LINK_SAME_HOST = 1 << 0,
};

/* Each kind of link has one such table. Its other capabilities are the members of tow_link that may
 * be NULL: `direct`, `windows`, `epochs`, `fd_passing` and the shared words. */
typedef struct tow_link_methods {
    unsigned capabilities;
    /* Joins the link to the other side's address, and takes over `socket`, whose end-of-file is the
     * peer's death. After a failure the caller still has the socket, and calls `discard`. */
    tow_status (*attach)(tow_link *link, int socket, const void *link_address, size_t size);
    void (*discard)(tow_link *link); /* Frees a link that is not attached. */
    /* Copies a frame out, or returns false for lack of room. */
    bool (*send)(tow_link *link, const tow_frame *frame, const tow_span *payload);
    void (*expect)(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor);
    void (*deliver)(tow_link *link, tow_transfer *transfer); /* It has just joined `outbound`. */
    /* Starts no further chunk. False if the buffer is still in use: `released` then follows. */
    bool (*stop)(tow_link *link, tow_transfer *transfer);
    void (*close)(tow_link *link);
    /* The link has broken. Only a link whose poller serves other links too needs this. */
    void (*attend)(tow_link *link);
    /* Optional. The user calls it at each heartbeat, `beat` apart. Returns for how much longer a
     * silence may be due to a network outage that was shorter than `timeout`. */
    uint64_t (*on_beat)(tow_link *link, uint64_t beat, uint64_t timeout);
    /* Optional. tow_mapping_open() for the other side's process. */
    bool (*map)(tow_link *link, const struct tow_backing *backing, struct tow_mapping *mapping);
} tow_link_methods;

/* GPUDirect: a network card moves bytes out of GPU memory, and into it. */
typedef struct tow_direct_methods {
    /* Registers GPU memory that is never freed, once, and gives the key to it. False, with this
     * thread's last error, if the card cannot reach it. */
    bool (*reach)(tow_link *link, struct iovec place, struct iovec *key);
    /* Fills a contiguous transfer from the memory of the other side's key, and reports it
     * `released`. It is in host memory, or at the start of memory that `reach` has registered. */
    void (*fetch)(tow_link *link, tow_transfer *transfer, const void *key, size_t size);
} tow_direct_methods;

/* Passes file descriptors to a process of this host, one at a time. The receiver calls `expect`
 * before it asks for one, and `take` within the frame that the sender sends after it. */
typedef struct tow_fd_passing_methods {
    void (*expect)(tow_link *link);
    void (*send)(tow_link *link, int fd); /* The caller keeps `fd`. After a failure, none comes. */
    int (*take)(tow_link *link);          /* -1 if none has come. */
} tow_fd_passing_methods;

struct tow_link {
    const tow_link_methods *methods;
    const tow_direct_methods *direct;         /* NULL if it has none. */
    const struct tow_window_methods *windows; /* Likewise. */
    const struct tow_epoch_methods *epochs;   /* Likewise. */
    const tow_fd_passing_methods *fd_passing; /* Likewise. */
    const tow_link_events *events;
    void *user;
    tow_engine *engine;
    tow_poller *poller;
    size_t payload_max; /* The longest payload of a frame: TOW_PAYLOAD_MAX or more. */
    /* The size of a FIRST_CHUNK (bulk/bulk.h), or 0. A link that has one lets its user move those
     * bytes: it sends a transfer from `done` on, and the receiver calls tow_link_arrived(). */
    size_t first_chunk;
    bool same_process;
    bool encrypted;
    bool wants_room; /* `send` was refused, and `room` is owed. */
    bool closing;
    unsigned holds; /* While there are any, it does not report `closed`: see tow_link_hold(). */
    bool heard;     /* Bulk data, or a part of a long frame, has come. The user clears it. */
    /* Words of shared memory, one for each side's user to write, or NULL: see peer/ack.c. */
    _Atomic uint64_t *our_count;
    const _Atomic uint64_t *their_count;
    /* The same, for transfers in each direction, but both sides write them: see bulk/commit.h. */
    _Atomic uint64_t *inbound_commits, *outbound_commits;
    bool broken, reported;
    char why[160];
    tow_list outbound; /* Transfers with bytes yet to send. It is the first one's turn. */
    tow_index inbound; /* By id. */
    uint64_t last_transfer_id;
    uint64_t single_copy_bytes;
    double latency, bandwidth; /* Estimates: seconds, and bytes a second. */
    const void *link_address;  /* What the other side needs in order to attach. */
    size_t link_address_size;
    size_t transport_count;
    tow_transport transports[TOW_TRANSPORTS_MAX];
};

static inline bool tow_link_has(const tow_link *link, unsigned capability)
{
    return link->methods->capabilities & capability;
}

static inline uint64_t tow_link_next_transfer_id(tow_link *link)
{
    return ++link->last_transfer_id;
}

/* For users: reads the receiver's descriptor into `transfer`, and delivers it. */
void tow_link_deliver(tow_link *link, tow_transfer *transfer, const void *descriptor, size_t size);

/* For users whose buffers something other than the link may still touch, such as a GPU. */
static inline void tow_link_hold(tow_link *link)
{
    link->holds++;
}

static inline void tow_link_unhold(tow_link *link)
{
    if (!--link->holds && link->closing)
        tow_poller_disarm(link->engine, link->poller);
}

/* The rest is for links. */
void tow_link_init(tow_link *link, const tow_link_methods *methods, tow_engine *engine,
                   tow_poller *poller);
void tow_link_free(tow_link *link); /* Frees what it holds, but not the link itself. */

/* Notes the first failure, and has the poller run. */
void tow_link_break(tow_link *link, const char *format, ...) TOW_PRINTF(2);
void tow_link_report(tow_link *link);

static inline bool tow_link_usable(const tow_link *link)
{
    return !link->broken && !link->closing;
}

static inline tow_transfer *tow_transfer_first(const tow_list *list)
{
    return tow_list_empty(list) ? NULL : TOW_CONTAINER_OF(list->next, tow_transfer, link);
}

/* Lists the first `size` bytes of `span`; none if they are in too many or too small pieces. */
void tow_buffer_descriptor_fill(tow_buffer_descriptor *descriptor, const tow_span *span,
                                size_t size);

void tow_link_add_inbound(tow_link *link, tow_transfer *transfer);

/* The inbound transfer of that id, if it has room for `size` bytes at `offset`. NULL if it has been
 * stopped. Also NULL if it was never expected or has no such room, which breaks the link. */
tow_transfer *tow_link_destination(tow_link *link, uint64_t id, uint64_t offset, uint64_t size);

/* Counts bytes into an inbound transfer, and releases it once it is whole or stopped. */
void tow_link_arrived(tow_link *link, tow_transfer *transfer, uint64_t size);

/* Counts bytes out of the first transfer in `queue`, which gives way once it has had its turn. */
void tow_link_sent(tow_list *queue, tow_transfer *transfer, uint64_t size);

/* The `stop` of a link that needs to do no more than wait for the transfer's `requests`. */
bool tow_link_stop(tow_link *link, tow_transfer *transfer);

/* Follows the end of a request: releases a stopped transfer that has no other. */
void tow_link_release_if_stopped(tow_link *link, tow_transfer *transfer);

/* Takes the data frames, and passes the others up. */
void tow_link_dispatch(tow_link *link, const tow_frame *frame, const void *payload, size_t size);

#endif
