/* Regions: named memory that peers read and write while its owner's program does something else.
 *
 * Accesses that are in flight together may take effect in any order, and a read may see a part of
 * a write. Order them by waiting, or with a notification. Closing a peer lets this side's accesses
 * finish; a flush does not wait for them. */
#ifndef TOWLINE_REGION_H
#define TOWLINE_REGION_H

#include <towline/op.h>

typedef struct tow_region tow_region; /* Ours. */
typedef struct tow_remote tow_remote; /* A peer's. */

enum {
    TOW_REGION_NAME_MAX = 1024, /* Bytes. */
    TOW_REGIONS_MAX = 1 << 20,  /* Of one node. */
    TOW_LOOKUPS_MAX = 4096,     /* Pending, on one peer. */
    TOW_BLOCKS_MAX = 1 << 24,   /* In one batch. */
    TOW_NOTIFY_MAX = 32 << 10,  /* Bytes. */
};

/* Gives zeroed memory that peers on this host read fastest, once it is exposed. It takes one
 * descriptor, and a forked child shares it rather than get a copy.
 * Fails with TOW_NO_MEMORY, TOW_LIMIT_EXCEEDED or TOW_SYSTEM. */
TOW_API tow_status tow_allocate(size_t size, void **data);

/* Frees such memory. No region and no op may be using it. Accepts NULL. */
TOW_API void tow_deallocate(void *data);

/* Lets every peer read the buffer, and write it if `writable`. It is borrowed until the region or
 * the node has been closed, whether or not `*region` is released. Exposing does not touch it.
 * On a host with RDMA ports, the call registers GPU memory with the cards, which takes time.
 * Fails with TOW_INVALID (also for a name that is in use), TOW_LIMIT_EXCEEDED or TOW_CLOSED. */
TOW_API tow_status tow_node_expose(tow_node *node, const char *name, const tow_buffer *parts,
                                   size_t count, bool writable, tow_region **region);

/* Frees the name at once. The op ends when no peer can change the memory any more, or finish a read
 * of it. Accesses that are under way end with TOW_NOT_FOUND. May be called again. */
TOW_API tow_status tow_region_close(tow_region *region, const tow_op_options *options, tow_op **op);

TOW_API const char *tow_region_name(const tow_region *region);
TOW_API uint64_t tow_region_size(const tow_region *region);
TOW_API bool tow_region_writable(const tow_region *region);
TOW_API void tow_region_release(tow_region *region);

/* Looks a name up. The op ends with TOW_NOT_FOUND, unless the flag TOW_WAIT has it wait until the
 * name is exposed; it may also end like a send, or with TOW_LIMIT_EXCEEDED. */
TOW_API tow_status tow_peer_region(tow_peer *peer, const char *name, const tow_op_options *options,
                                   tow_op **op);

/* What a lookup found; otherwise NULL. Borrowed from the op: keep it with tow_remote_retain().
 * It stands for that one region, never for a later one of the same name. */
TOW_API tow_remote *tow_op_remote(const tow_op *op);

/* Makes one handle for several regions of one peer, laid end to end in the order given, so that one
 * access with one notification can span them. An access concerns only the regions that its blocks
 * lie in. The handle has the first region's name; it is writable if all are, and in GPU memory if
 * any is. `remotes` may themselves be such handles, and the caller keeps its references to them.
 * Any thread; nothing is sent. Fails with TOW_INVALID, TOW_NO_MEMORY, or TOW_LIMIT_EXCEEDED past
 * TOW_REGIONS_MAX regions. */
TOW_API tow_status tow_remote_concat(tow_remote *const *remotes, size_t count, tow_remote **remote);

TOW_API tow_remote *tow_remote_retain(tow_remote *remote);
TOW_API void tow_remote_release(tow_remote *remote);
TOW_API const char *tow_remote_name(const tow_remote *remote);
TOW_API uint64_t tow_remote_size(const tow_remote *remote);
TOW_API bool tow_remote_writable(const tow_remote *remote);
TOW_API tow_memory tow_remote_memory(const tow_remote *remote);

typedef struct tow_block {
    uint64_t local_offset, remote_offset, length;
} tow_block;

/* Which bytes a read or a write moves. All of it is read during the call. Blocks move in any
 * order. */
typedef struct tow_access_options {
    size_t size;
    uint64_t offset;         /* Added to every remote offset. */
    const tow_block *blocks; /* NULL for the whole local buffer, as one block. */
    size_t block_count;
    /* Unless NULL, a message in host memory that goes to the owner after a complete transfer, once
     * every earlier access to that peer has ended. The op then ends as its send does; or with
     * TOW_CANCELLED and no message, if a write fails that was in flight when this access began. */
    const void *notify;
    size_t notify_size;
    uint64_t tag;
} tow_access_options;

#define TOW_ACCESS_OPTIONS_INIT {sizeof(tow_access_options), 0, NULL, 0, NULL, 0, 0}

/* Copies from the region into a buffer. The op may end like a send, or with TOW_NOT_FOUND (the
 * region was closed), TOW_LIMIT_EXCEEDED, or TOW_OUT_OF_BOUNDS, in which case nothing has moved.
 * After another failure, a cancel included, the bytes of the blocks are undefined. */
TOW_API tow_status tow_remote_read(tow_remote *remote, const tow_buffer *parts, size_t count,
                                   const tow_access_options *access, const tow_op_options *options,
                                   tow_op **op);

/* Copies a buffer into the region. The op ends when the bytes are there; or like a read; or with
 * TOW_ACCESS_DENIED. Nothing lands after it has ended, so a cancel waits for the owner's answer.
 * If the connection is lost or aborted, that holds only once the owner too has seen it end. */
TOW_API tow_status tow_remote_write(tow_remote *remote, const tow_buffer *parts, size_t count,
                                    const tow_access_options *access, const tow_op_options *options,
                                    tow_op **op);

/* Atomics on 64 bits, whose address must be a multiple of 8. They end like a write. On GPU memory
 * they exclude each other, but not the owner's kernels. */
TOW_API tow_status tow_remote_fetch_add(tow_remote *remote, uint64_t offset, uint64_t value,
                                        const tow_op_options *options, tow_op **op);
TOW_API tow_status tow_remote_compare_swap(tow_remote *remote, uint64_t offset, uint64_t expected,
                                           uint64_t value, const tow_op_options *options,
                                           tow_op **op);

/* What the memory held before an atomic that ended with TOW_OK; otherwise 0. */
TOW_API uint64_t tow_op_old_value(const tow_op *op);

#endif
