/* Every kind of frame, and its fields.
 *
 * A frame is a tow_frame of 32 bytes, and a payload. The comment on each kind names the member of
 * tow_frame that has its fields, and then its payload. The order in which frames pass is described
 * in the layer that owns them, as in bulk/bulk.h, region/state.h and collective/agree.h. A receiver
 * trusts no field. */
#ifndef TOW_LINK_FRAME_H
#define TOW_LINK_FRAME_H

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8,
               "wire formats are the memory layout of a little-endian, 64-bit machine");

/* Each layer has a range of kinds. Those from TOW_MESSAGE_FRAMES on select a tow_protocol. */
enum {
    TOW_LINK_FRAMES = 0x00,
    TOW_PEER_FRAMES = 0x10,
    TOW_MESSAGE_FRAMES = 0x20,
    TOW_BULK_FRAMES = 0x40,
    TOW_REGION_FRAMES = 0x60,
    TOW_RPC_FRAMES = 0x80,
    TOW_GROUP_FRAMES = 0xa0,
    TOW_GPU_FRAMES = 0xc0,
};

// NOLINTNEXTLINE(cert-int09-c): each layer's kinds count up from the start of its range.
enum {
    /* link/ */
    TOW_FRAME_DATA = TOW_LINK_FRAMES + 1, /* `data`; bytes of a transfer */
    /* `copy`; the iovecs from which the receiver is to copy, or if `backed`, a tow_backed_piece */
    TOW_FRAME_START,
    TOW_FRAME_DENIED, /* `copy`. That copy is forbidden, so send the bytes in DATA frames. */
    TOW_FRAME_PROBE,  /* Zeros, as the first frame each way over RDMA: see rdma/setup.c. */

    /* peer/ */
    TOW_FRAME_OPEN = TOW_PEER_FRAMES, /* `open` */
    TOW_FRAME_HEARTBEAT,              /* `heartbeat` */
    TOW_FRAME_BYE,                    /* The sender starts nothing more. */
    TOW_FRAME_FIN,                    /* Nothing that the sender had started is still under way. */
    TOW_FRAME_ACK,                    /* `ack` */
    /* These open data sockets: see peer/data_sockets.h. */
    TOW_FRAME_PATHS_QUERY, /* `paths_query`; the address that the caller has reached */
    TOW_FRAME_PATHS,       /* No fields; the paths */
    TOW_FRAME_DATA_SOCKET, /* `data_socket` */

    /* message/ */
    TOW_FRAME_TERMS = TOW_MESSAGE_FRAMES, /* `credit`. It is the first grant. */
    TOW_FRAME_CREDIT,                     /* `credit` */
    TOW_FRAME_EAGER,                      /* `eager`; the message */
    TOW_FRAME_RTS,                        /* `rts` */
    TOW_FRAME_FLUSH,                      /* `flush` */
    TOW_FRAME_FLUSHED,                    /* `flush` */

    /* bulk/, from the receiver */
    TOW_FRAME_CTS = TOW_BULK_FRAMES, /* `cts`; a buffer descriptor */
    TOW_FRAME_BULK_FIN,              /* `fin` */
    TOW_FRAME_WITHDRAWN,             /* `bulk`. The receiver agrees to a WITHDRAW. */
    /* bulk/, from the sender */
    TOW_FRAME_WITHDRAW,    /* `withdraw`. It asks the receiver to give the bulk up. */
    TOW_FRAME_ABORT,       /* `abort` */
    TOW_FRAME_FIRST_CHUNK, /* `bulk`; the first bytes of the buffer */

    /* region/ */
    TOW_FRAME_LOOKUP = TOW_REGION_FRAMES, /* `lookup`; the name */
    TOW_FRAME_FORGET,                     /* `lookup`. It has been cancelled. */
    TOW_FRAME_FOUND,    /* `found`; the name, a zero byte, and any key to a window */
    TOW_FRAME_MISSING,  /* `lookup` */
    TOW_FRAME_REVOKE,   /* `revoke`. The owner closes the region. */
    TOW_FRAME_RELEASED, /* `revoke`. The holder has closed its window. */
    TOW_FRAME_READ,     /* `access`; the rows */
    TOW_FRAME_WRITE,    /* `access`; the rows, and then the bytes if they fit */
    TOW_FRAME_ATOMIC,   /* `atomic`; the two operands */
    TOW_FRAME_ANSWER,   /* `answer`; the bytes of a small read */

    /* rpc/, to the callee */
    TOW_FRAME_REQUEST = TOW_RPC_FRAMES, /* `request`; its bytes */
    TOW_FRAME_REQUEST_RTS,              /* `request`; its size, as a uint64_t */
    TOW_FRAME_CANCEL,                   /* `call` */
    /* rpc/, to the caller */
    TOW_FRAME_REPLY,     /* `call`; the reply */
    TOW_FRAME_REPLY_RTS, /* `reply_rts` */
    TOW_FRAME_REFUSAL,   /* `refusal`; a text */

    /* collective/ */
    TOW_FRAME_STALL_QUERY = TOW_GROUP_FRAMES, /* `stall_query`; a signature and a label */
    TOW_FRAME_STALL_STATUS,                   /* `stall_status` */
    TOW_FRAME_GROUP_REVOKE,                   /* `group_revoke`; a tow_revoke_info */
    TOW_FRAME_LOST,                           /* `lost`; the cause */
    TOW_FRAME_JOIN,                           /* `agreement` */
    TOW_FRAME_DECISION,                       /* `agreement`; the decision */
    TOW_FRAME_ABSTAIN,                        /* `agreement` */
    TOW_FRAME_GOES_ON,      /* The sender closes the group, but may be in its child. */
    TOW_FRAME_MEMBER_STATE, /* `member_state`. It answers a probe. */

    /* bulk/gpu/, from the receiver */
    TOW_FRAME_REFUSE = TOW_GPU_FRAMES, /* `refuse` */
    TOW_FRAME_READY,                   /* `gpu`, with `transfer` */
    TOW_FRAME_TAKEN,                   /* `gpu`, with `chunk` */
    TOW_FRAME_WANT_FD,                 /* A tow_gpu_allocation. */
    /* bulk/gpu/, from the sender */
    TOW_FRAME_BEGIN,   /* `begin`; an IPC handle or export, if the path needs one */
    TOW_FRAME_END,     /* `gpu`, with `transfer` */
    TOW_FRAME_FD_SENT, /* It answers WANT_FD. */
    /* The chunk's tow_gpu_path is added to this kind, so it is the last. */
    TOW_FRAME_CHUNK, /* `chunk`; a key for TOW_DIRECT, iovecs for TOW_IPC, or a source's id */
};

/* Every member of tow_frame covers all 32 bytes, so an initializer leaves none of them unset. A
 * field named like `_1` is unused. Members may be read through each other where they have the same
 * field in the same place: all those of bulk/ as `bulk`, say. */
#define TOW_FIELDS(word, first, second, third)                                                     \
    struct {                                                                                       \
        uint32_t kind, word;                                                                       \
        uint64_t first, second, third;                                                             \
    }

/* Write one as `{.flush = {TOW_FRAME_FLUSH, .id = 7}}`, or as `{.kind = TOW_FRAME_BYE}`. */
typedef union tow_frame {
    struct {
        uint32_t kind, word;
        uint64_t words[3];
    };

    TOW_FIELDS(_0, transfer, offset, _3) data;
    TOW_FIELDS(serial, transfer, backed, _3) copy;

    TOW_FIELDS(_0, detail, key, hidden) open; /* The caller's tow_conn_private_data. */
    /* `progressed`: anything else has come from the receiver since the last heartbeat. */
    TOW_FIELDS(_0, _1, progressed, _3) heartbeat;
    TOW_FIELDS(_0, count, _2, _3) ack; /* See peer/ack.c. */
    TOW_FIELDS(several_interfaces, _1, _2, _3) paths_query;
    TOW_FIELDS(_0, index, _2, _3) data_socket;

    TOW_FIELDS(_0, medium_max, eager_max, amount) credit;
    TOW_FIELDS(space, ack_count, tag, _3) eager;
    TOW_FIELDS(space, id, tag, size) rts;
    TOW_FIELDS(_0, id, _2, _3) flush;

    TOW_FIELDS(_0, id, _2, _3) bulk;
    TOW_FIELDS(takes_first_chunk, id, transfer, _3) cts;
    TOW_FIELDS(result, id, _2, _3) fin; /* `result` is a tow_fin. */
    TOW_FIELDS(even_if_moving, id, _2, _3) withdraw;
    TOW_FIELDS(counted, id, _2, _3) abort; /* See bulk/commit.h. */

    TOW_FIELDS(_0, id, _2, waits) lookup;
    TOW_FIELDS(traits, lookup, region, size) found;
    TOW_FIELDS(_0, _1, region, _3) revoke;
    /* `rows` counts the tow_row entries of the payload, and may have TOW_FRAGMENT_ON_GPU added. */
    TOW_FIELDS(rows, fragment, region, size) access;
    TOW_FIELDS(opcode, fragment, region, offset) atomic;
    TOW_FIELDS(_0, fragment, status, old_value) answer;

    TOW_FIELDS(_0, id, _2, _3) call; /* The caller chooses the id. */
    TOW_FIELDS(one_way, id, tag, name_key) request;
    TOW_FIELDS(_0, id, _2, size) reply_rts;
    TOW_FIELDS(_0, id, status, _3) refusal;

    /* `number` and `tag` name a collective. */
    TOW_FIELDS(_0, number, tag, ranks_gone) stall_query;
    TOW_FIELDS(culprit, number, tag, status) stall_status;
    TOW_FIELDS(_0, _1, _2, status) group_revoke;
    TOW_FIELDS(_0, rank, _2, silent) lost;
    TOW_FIELDS(subject, number, tag, _3) agreement; /* A tow_agreement_id. */
    TOW_FIELDS(_0, generation, _2, present) member_state;

    TOW_FIELDS(chunk, transfer, _2, _3) gpu;
    /* `gpu` is 0, or one more than the sender's device if the bytes after `head` could stay on a
     * GPU. With `has_tail`, the receiver has made room for that: see bulk/gpu/tail.h. */
    TOW_FIELDS(_0, transfer, better_path, has_tail) refuse;
    struct {
        uint32_t kind, _0;
        uint64_t transfer;
        uint32_t path, gpu;
        uint64_t head;
    } begin;
    TOW_FIELDS(number, transfer, offset, size) chunk;
} tow_frame;

#undef TOW_FIELDS

_Static_assert(sizeof(tow_frame) == 32, "a frame has no padding");

#endif
