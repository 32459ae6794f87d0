/* The state of UCX links, for the files of this folder.
 *
 * A context serves one set of RDMA ports, so a node has a second one only if a port has gone up or
 * down. A worker serves the links of one context, but never two to the same node: UCX pairs up the
 * endpoints of two workers in the order in which each made them, and closing one of a crossed pair
 * would break another link. A worker is destroyed with its last link.
 *
 * Data arrives only inside the worker's poll. A request can also end, or an endpoint fail, inside a
 * send or a close. Nothing is destroyed inside a callback. */
#ifndef TOW_LINK_UCX_STATE_H
#define TOW_LINK_UCX_STATE_H

#include "core/index.h"
#include "link/ucx/library.h"
#include "link/ucx/ucx.h"
#include "link/window.h"

enum { TOW_UCX_AM_FRAME = 1, TOW_UCX_AM_CHUNK = 2 };

typedef struct tow_ucx_context {
    tow_list link, workers;
    tow_list gpu_buffers; /* Those that direct.c has registered. */
    void *gpu_memory;     /* A tree of slices: see gpu_memory.c. */
    size_t references;    /* The node's, its workers' and its registrations'. */
    ucp_context_h handle;
    char devices[];
} tow_ucx_context;

/* The steps before a worker may sleep: see arm() in worker.c. */
typedef enum tow_ucx_arming {
    TOW_UCX_UNARMED,
    TOW_UCX_ARMED,
    TOW_UCX_ARMED_AND_EMPTY
} tow_ucx_arming;

typedef struct tow_ucx_worker {
    tow_poller poller;
    tow_source events;
    tow_engine *engine;
    tow_ucx_context *context;
    tow_list link;
    ucp_worker_h handle;
    ucp_address_t *address;
    size_t address_size;
    tow_index links;     /* By key. */
    tow_list active;     /* Links that have something to do outside UCX's calls. */
    uint64_t *instances; /* Of the nodes that it has had a link to. */
    size_t instance_count;
    struct tow_ucx_packet *spare;
    size_t chunks; /* Pending UCX requests that move bulk data. */
    tow_ucx_arming arming;
    bool polling;
    bool lacks_events; /* A link may raise none, so `poll_timer` ends each sleep, after `pause`. */
    tow_timer poll_timer;
    uint64_t pause;
} tow_ucx_worker;

/* The header of a frame or of a chunk. */
typedef struct tow_ucx_label {
    uint64_t key; /* Of the receiving link. It is random, and is sent in the handshake. */
    uint64_t sequence;
    tow_frame frame;
} tow_ucx_label;

/* The transfer that was last registered, and up to which offset. */
typedef struct tow_ucx_pinned {
    uint64_t id, end;
} tow_ucx_pinned;

typedef struct tow_ucx_link {
    tow_link link;
    tow_ucx_worker *worker;
    tow_keyed keyed;
    tow_list active;
    tow_list stopped; /* Outbound transfers that the next tow_ucx_pump() releases. */
    ucp_ep_h endpoint;
    void *close_request;
    uint64_t their_key, sent, received;
    unsigned packets, chunks, receives, accesses; /* Pending UCX requests of each kind. */
    bool bulk_first;
    char read_back;   /* Where the get that follows puts to a GPU lands. */
    bool failed;      /* UCX takes no more sends. */
    uint64_t timeout; /* Once the peer has gone: how long to wait for its last frames. */
    char ending_why[128];
    uint64_t heard, heard_at_timer; /* The frames and chunks that have arrived. */
    tow_ucx_pinned pinned_in, pinned_out;
    tow_source socket; /* The handshake's. Its end-of-file reports the peer's death. */
    tow_timer timer;
    char link_address[];
} tow_ucx_link;

extern const tow_window_methods tow_ucx_windows;
extern const tow_direct_methods tow_ucx_direct;

void tow_ucx_forget_gpu_buffers(tow_ucx_context *context);

/* Before 1.16, UCX's get and put treat all memory as host memory. */
static inline bool tow_ucx_knows_gpus(void)
{
    return tow_ucx_api.minor >= 16;
}

ucs_status_t tow_ucx_map(ucp_context_h context, struct iovec place, ucs_memory_type_t type,
                         ucp_mem_h *handle);

/* The most bytes that a chunk at this offset of a transfer may have. */
size_t tow_ucx_until_gap(uint64_t offset);

/* Whether UCX can move a contiguous part of a transfer without copying it. */
bool tow_ucx_pin(const tow_ucx_link *link, tow_ucx_pinned *last, const tow_transfer *transfer,
                 uint64_t offset, size_t size);

/* Finds or makes the context for the ports that are active now, and loads UCX if need be. */
tow_status tow_ucx_context_get(tow_ucx *ucx, tow_ucx_context **context);
void tow_ucx_context_release(tow_ucx_context *context);

/* Finds or makes a worker for a link to the node of that instance. */
tow_status tow_ucx_worker_get(tow_ucx *ucx, uint64_t instance, tow_ucx_worker **worker);
/* Destroys the worker if it has no link. */
void tow_ucx_worker_release(tow_ucx_worker *worker);

/* Has the worker's poll call tow_ucx_link_progress(), which returns what a poll does. */
void tow_ucx_link_activate(tow_ucx_link *link);
unsigned tow_ucx_link_progress(tow_ucx_link *link);
void tow_ucx_link_fail(tow_ucx_link *link, ucs_status_t status);

ucs_status_t tow_ucx_on_frame(void *worker, const void *header, size_t header_size, void *data,
                              size_t size, const ucp_am_recv_param_t *info);
ucs_status_t tow_ucx_on_chunk(void *worker, const void *header, size_t header_size, void *data,
                              size_t size, const ucp_am_recv_param_t *info);
bool tow_ucx_send(tow_link *link, const tow_frame *frame, const tow_span *payload);
void tow_ucx_expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor);
void tow_ucx_deliver(tow_link *link, tow_transfer *transfer);

/* Sends what is waiting, as far as there is room. */
unsigned tow_ucx_pump(tow_ucx_link *link);

#endif
