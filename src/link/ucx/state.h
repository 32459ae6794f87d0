/* The state of UCX links, for the files of this folder.
 *
 * A context serves one set of devices, so that ports open only where peers are. A worker serves the
 * links of one context, but never two to the same node: UCX pairs up the endpoints of two workers
 * in the order in which each made them, and closing one of a crossed pair would break another link.
 * A worker goes with its last link.
 *
 * Data arrives only inside the worker's poll. A request can also end, or an endpoint fail, inside a
 * send or a close. Nothing is destroyed inside a callback. */
#ifndef TOW_LINK_UCX_STATE_H
#define TOW_LINK_UCX_STATE_H

#include "core/index.h"
#include "link/ucx/library.h"
#include "link/ucx/ucx.h"
#include "link/window.h"

#include <net/if.h>

enum { TOW_UCX_AM_FRAME = 1, TOW_UCX_AM_CHUNK = 2, TOW_UCX_DEVICES_MAX = 1024 };

typedef struct tow_ucx_context {
    tow_list link, workers;
    tow_list gpu_places; /* That direct.c has registered. */
    size_t references;   /* The node's, and its workers'. */
    ucp_context_h handle;
    unsigned transports;
    bool ipv6, short_of_lock;
    bool one_sided; /* It has UCX's put and get. */
    char devices[TOW_UCX_DEVICES_MAX];
} tow_ucx_context;

typedef struct tow_ucx_worker {
    tow_poller poller;
    tow_source events;
    tow_engine *engine;
    tow_ucx_context *context;
    tow_list link;
    ucp_worker_h handle;
    ucp_address_t *address;
    size_t address_size;
    tow_index links;    /* By key. */
    tow_list active;    /* Links that have something to do outside UCX's calls. */
    tow_list lingering; /* Links that have closed, all but their endpoints. */
    uint64_t *met;      /* The nodes that it has had a link to. */
    size_t met_count;
    struct tow_ucx_packet *spare;
    size_t connecting; /* Links that have an endpoint, and have had no frame yet. */
    size_t chunks;     /* Of bulk data, in UCX's hands. */
    bool polling;
} tow_ucx_worker;

/* What precedes a frame, and is the header of a chunk. */
typedef struct tow_ucx_label {
    uint64_t key; /* Of the receiving link. It is random, and told only in the handshake. */
    uint64_t sequence;
    tow_frame frame;
} tow_ucx_label;

/* The transfer that was last registered, and up to which offset. */
typedef struct tow_ucx_pinned {
    uint64_t id, end;
} tow_ucx_pinned;

typedef enum tow_ucx_flush { TOW_FLUSH_DUE, TOW_FLUSH_PENDING, TOW_FLUSH_ENDED } tow_ucx_flush;

typedef struct tow_ucx_link {
    tow_link link;
    tow_ucx_worker *worker;
    tow_keyed keyed;
    tow_list active, lingering;
    tow_list stopped; /* Outbound transfers that the next tow_ucx_pump() releases. */
    ucp_ep_h endpoint;
    void *close_request;
    uint64_t their_key, sent, received;
    unsigned packets, chunks, receives, accesses; /* Requests in UCX's hands. */
    bool bulk_first, emulates_rma, has_verbs;
    bool connecting;
    tow_ucx_flush first_flush;
    bool failed;      /* UCX takes no more sends. */
    uint64_t timeout; /* Once the peer has gone: for its last frames. */
    char ending_why[128];
    uint64_t heard, heard_by_then; /* Counts frames and chunks. */
    tow_ucx_pinned pinned_in, pinned_out;
    tow_source socket; /* The handshake's. Its end-of-file reports a death on any transport. */
    tow_timer timer;
    unsigned beats; /* That it has lingered for. */
    char link_address[];
} tow_ucx_link;

/* A region of more pieces gets no window. Large ones are cut further, into slices. */
enum { TOW_UCX_PIECES_MAX = 768, TOW_UCX_SLICES_MAX = 128 };

/* A key is this, and then for each piece a tow_ucx_key_piece and UCX's packed key. */
typedef struct tow_ucx_key_head {
    uint64_t count;
} tow_ucx_key_head;

typedef struct tow_ucx_key_piece {
    uint64_t address, size, packed_size;
} tow_ucx_key_piece;

extern const tow_window_methods tow_ucx_windows;
extern const tow_direct_methods tow_ucx_direct;

void tow_ucx_forget_gpu_places(tow_ucx_context *context);

bool tow_ucx_prepare_key(tow_link *link, tow_mr *mr);
size_t tow_ucx_grant_key(tow_link *link, tow_mr *mr, uint32_t *number, char *key);

ucs_status_t tow_ucx_map(ucp_context_h context, struct iovec place, ucs_memory_type_t type,
                         ucp_mem_h *handle);

/* The most bytes that a chunk at this offset of a transfer may have. */
size_t tow_ucx_until_seam(uint64_t offset);

/* Whether UCX can move a contiguous part of a transfer without copying it. */
bool tow_ucx_pin(const tow_ucx_link *link, tow_ucx_pinned *last, const tow_transfer *transfer,
                 uint64_t offset, size_t size);

tow_status tow_ucx_context_get(tow_ucx *ucx, const tow_route *route, tow_ucx_context **context);
void tow_ucx_context_release(tow_ucx_context *context);

/* Fails if a new worker would find no free port, and so never return. */
tow_status tow_ucx_check_port_range(const tow_config *config, const tow_ucx_context *context);

/* Finds or makes a worker for a link to `route`. tow_ucx_worker_release() frees it if it has none.
 */
tow_status tow_ucx_worker_get(tow_ucx *ucx, const tow_route *route, tow_ucx_worker **worker);
void tow_ucx_worker_release(tow_ucx_worker *worker);

/* Has the worker's poll call tow_ucx_link_tend(), which returns what it found. */
void tow_ucx_link_activate(tow_ucx_link *link);
unsigned tow_ucx_link_tend(tow_ucx_link *link);
void tow_ucx_link_fail(tow_ucx_link *link, ucs_status_t status);
void tow_ucx_link_set_connecting(tow_ucx_link *link, bool connecting);

/* By force. Returns UCX's request, if it made one. */
void *tow_ucx_link_close_endpoint(tow_ucx_link *link);

/* tow_ucx_linger() takes a link that has reported `closed`, and frees it later. */
bool tow_ucx_must_linger(const tow_ucx_link *link);
void tow_ucx_linger(tow_ucx_link *link);
void tow_ucx_end_lingering(tow_ucx_worker *worker);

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
