/* Reading a local peer's region without its help: out of a mapping of our own where the region is
 * allocated memory, and otherwise through the kernel.
 *
 * The owner keeps the region's id in one of the link's `region_epochs`, and clears it to revoke. A
 * reader checks that word after each copy, so the owner never waits for it.
 *
 * No write comes this way, since a memcpy that was frozen would go on after the region had closed.
 * Writes are transfers, whose writer can be revoked (copy.c). */
#include "core/copy.h"
#include "link/shm/mapping.h"
#include "link/shm/state.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#define PROOF_LASTS (50 * TOW_US)

enum { STEP_BYTES = 1 << 20, VECTORS = IOV_MAX - 1 };

/* The kernel pins pages block by block. For many small blocks, the owner packs them faster. */
enum { FEW_BLOCKS = 64, BLOCK_MIN = 4096 };

/* A large batch is written past the cache, which it would not stay in anyway, unless its blocks are
 * mostly small. */
enum { LARGE_BATCH = 8 << 20, LARGE_BLOCK = 8 << 10 };

enum { SORTED_AT_ONCE = 4096, SMALL_READ = 16 << 10 };

/* A key is an index into `region_epochs`, and then a tow_backed_piece for each of the region's. */
enum { PIECES_MAX = (TOW_WINDOW_KEY_MAX - sizeof(uint64_t)) / sizeof(tow_backed_piece) };

typedef struct shm_window {
    tow_window base;
    const _Atomic uint64_t *region_epoch;
    uint64_t id;
    tow_span span; /* In our address space if there are mappings, and otherwise in theirs. */
    size_t mapping_count;
    tow_mapping mappings[];
} shm_window;

static void set_epoch(tow_link *link, uint32_t number, uint64_t value)
{
    ((tow_shm_link *)link)->ours->region_epochs[number] = value;
    atomic_thread_fence(memory_order_seq_cst);
}

static bool take_epoch(tow_link *link, uint64_t value, uint32_t *number)
{
    for (*number = 0; *number < TOW_REGION_EPOCHS; ++*number) {
        if (!((tow_shm_link *)link)->ours->region_epochs[*number]) {
            set_epoch(link, *number, value);
            return true;
        }
    }
    return false;
}

static uint64_t read_epoch(const tow_link *link, uint32_t number)
{
    const tow_half *theirs = ((const tow_shm_link *)link)->theirs;
    atomic_thread_fence(memory_order_seq_cst);
    return theirs->closed ? TOW_EPOCH_LEFT : theirs->region_epochs[number];
}

const tow_epoch_methods tow_shm_epochs = {take_epoch, set_epoch, read_epoch};

static size_t grant(tow_link *link, tow_mr *mr, uint32_t *number, char *key)
{
    const tow_span *span = &mr->span;
    if (!((tow_shm_link *)link)->identity.guard_page || !span->size || span->count > PIECES_MAX ||
        !take_epoch(link, mr->id, number))
        return 0;
    uint64_t region_epoch = *number;
    memcpy(key, &region_epoch, sizeof region_epoch);
    size_t size = sizeof region_epoch;
    tow_backed_piece piece;
    for (size_t at = 0; at < span->size; at += piece.place.iov_len, size += sizeof piece) {
        tow_span_slice(span, at, &(size_t){span->size - at}, &piece.place, 1);
        piece.backing = tow_backing_of(piece.place.iov_base, piece.place.iov_len);
        memcpy(key + size, &piece, sizeof piece);
    }
    return size;
}

static bool revoke_region_epoch(tow_link *link, uint32_t number)
{
    set_epoch(link, number, 0);
    return true;
}

static void unmap_all(shm_window *window)
{
    while (window->mapping_count)
        tow_mapping_close(&window->mappings[--window->mapping_count]);
}

static bool map_piece(shm_window *window, pid_t owner, const tow_backed_piece *piece,
                      struct iovec *here)
{
    tow_mapping *file = window->mappings, *end = file + window->mapping_count;
    while (file < end && file->inode != piece->backing.inode)
        file++;
    if (file == end && !tow_mapping_open(file, owner, &piece->backing))
        return false;
    window->mapping_count += file == end;
    size_t size = piece->place.iov_len;
    *here = (struct iovec){tow_mapping_at(file, piece->backing.offset, size), size};
    return here->iov_base != NULL;
}

static void close_window(tow_window *base)
{
    shm_window *window = (shm_window *)base;
    unmap_all(window);
    tow_span_free(&window->span);
    free(window);
}

static tow_window *open_window(tow_link *link, uint64_t id, uint64_t size, const char *key,
                               size_t key_size)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    uint64_t region_epoch = TOW_REGION_EPOCHS;
    if (key_size >= sizeof region_epoch)
        memcpy(&region_epoch, key, sizeof region_epoch);
    size_t count = (key_size - sizeof region_epoch) / sizeof(tow_backed_piece);
    if (region_epoch >= TOW_REGION_EPOCHS || count > PIECES_MAX || !shm->identity.guard_page)
        return NULL;
    shm_window *window = malloc(sizeof *window + count * sizeof *window->mappings);
    if (!window)
        return NULL;
    *window = (shm_window){{.link = link}, &shm->theirs->region_epochs[region_epoch], .id = id};
    struct iovec there[PIECES_MAX], here[PIECES_MAX];
    bool mapped = true;
    for (size_t i = 0; i < count; i++) {
        tow_backed_piece piece;
        memcpy(&piece, key + sizeof region_epoch + i * sizeof piece, sizeof piece);
        there[i] = piece.place;
        mapped = mapped && map_piece(window, shm->local_peer.pid, &piece, &here[i]);
    }
    if (!mapped)
        unmap_all(window);
    if (tow_span_from_wire(&window->span, mapped ? here : there, count * sizeof *here, size) ==
        TOW_OK)
        return &window->base;
    window->span = tow_span_of(NULL, 0);
    close_window(&window->base);
    return NULL;
}

static bool suits(const tow_window *base, const tow_batch *batch)
{
    const tow_shm_link *shm = (const tow_shm_link *)base->link;
    if (batch->opcode != TOW_READ || tow_span_on_gpu(&batch->local))
        return false;
    return ((const shm_window *)base)->mapping_count ||
           (shm->local_peer.readable && !shm->denied &&
            (batch->count + batch->elsewhere <= FEW_BLOCKS ||
             batch->size / batch->count >= BLOCK_MIN));
}

/* Whole blocks, between buffers of one piece each. */
TOW_WIDE static size_t copy_plainly(char *to, const char *from, tow_batch *batch, bool past_cache)
{
    const tow_block *block = batch->blocks + batch->at, *last = batch->blocks + batch->count - 1;
    size_t done = 0;
    for (; block < last && done + block->length <= STEP_BYTES; block++) {
        uintptr_t next_from = (uintptr_t)from + block[1].remote_offset;
        if (past_cache)
            tow_copy_past_cache_ahead(to + block->local_offset, from + block->remote_offset,
                                      block->length, next_from);
        else
            tow_copy_ahead(to + block->local_offset, from + block->remote_offset, block->length,
                           (uintptr_t)to + block[1].local_offset, next_from);
        done += block->length;
    }
    batch->at = (size_t)(block - batch->blocks);
    return done;
}

static size_t copy_mapped(const shm_window *window, tow_batch *batch)
{
    bool plain = !window->span.pieces && !batch->local.pieces;
    bool large = batch->size >= LARGE_BATCH && batch->size / batch->count >= LARGE_BLOCK;
    size_t done = plain ? copy_plainly(batch->local.data, window->span.data, batch, large) : 0;
    while (batch->at < batch->count && done < STEP_BYTES) {
        const tow_block *block = &batch->blocks[batch->at];
        size_t length = TOW_MIN(block->length, STEP_BYTES);
        struct iovec from, to;
        tow_span_slice(&window->span, block->remote_offset, &length, &from, 1);
        tow_span_slice(&batch->local, block->local_offset, &length, &to, 1);
        if (large)
            tow_copy_large(to.iov_base, from.iov_base, length);
        else
            tow_copy_bytes(to.iov_base, from.iov_base, length);
        tow_batch_advance(batch, length);
        done += length;
    }
    if (large)
        tow_copy_fence();
    return done;
}

static bool still_there(const tow_shm_link *shm)
{
    struct iovec room[2];
    return tow_local_peer_read(&shm->local_peer, room, 0, room + 1, 0, 0);
}

/* Reading the owner's key too costs a small read a third of its time. So one proof that the process
 * id is still the owner's serves for a moment, in which no other program can have taken its place.
 */
static bool read_owner(tow_shm_link *shm, struct iovec *here, size_t count, struct iovec *there,
                       size_t runs, size_t size)
{
    uint64_t began = tow_now();
    if (size < SMALL_READ && began - shm->windows.proved_at < PROOF_LASTS) {
        ssize_t got = process_vm_readv(shm->local_peer.pid, here, count, there, runs, 0);
        errno = got < 0 ? errno : EFAULT;
        return got == (ssize_t)size &&
               (tow_now() - shm->windows.proved_at < 2 * PROOF_LASTS || still_there(shm));
    }
    if (!tow_local_peer_read(&shm->local_peer, here, count, there, runs, size))
        return false;
    shm->windows.proved_at = began;
    return true;
}

static void sort_by_digit(const tow_block *from, tow_block *to, size_t count, unsigned shift)
{
    uint16_t places[UINT8_MAX + 2] = {0};
    _Static_assert(SORTED_AT_ONCE <= UINT16_MAX, "a place fits");
    for (size_t i = 0; i < count; i++)
        places[(uint8_t)(from[i].remote_offset >> shift) + 1]++;
    for (size_t digit = 1; digit <= UINT8_MAX; digit++)
        places[digit] += places[digit - 1];
    for (size_t i = 0; i < count; i++)
        to[places[(uint8_t)(from[i].remote_offset >> shift)]++] = from[i];
}

/* A radix sort over the bits in which the offsets differ. qsort() would add a twentieth to the time
 * of the copy. Without memory, the order stays as it is. */
static void sort_by_remote_offset(tow_block *blocks, size_t count)
{
    uint64_t differing = 0;
    for (size_t i = 1; i < count; i++)
        differing |= blocks[i].remote_offset ^ blocks->remote_offset;
    tow_block *spare = malloc(count * sizeof *spare);
    while (spare && differing) {
        unsigned shift = (unsigned)__builtin_ctzll(differing);
        sort_by_digit(blocks, spare, count, shift);
        memcpy(blocks, spare, count * sizeof *spare);
        differing &= ~((uint64_t)UINT8_MAX << shift);
    }
    free(spare);
}

/* In the owner's order, blocks that adjoin there are pinned as one run, and read as one stream. */
static void sort_ahead(tow_batch *batch)
{
    size_t count = TOW_MIN(batch->count - batch->at, SORTED_AT_ONCE);
    if (batch->at < batch->sorted || count <= FEW_BLOCKS)
        return;
    sort_by_remote_offset(batch->blocks + batch->at, count);
    batch->sorted = batch->at + count;
}

/* Returns 0 after a failure, with errno set and nothing cut from the batch. */
static size_t copy_through_kernel(const shm_window *window, tow_batch *batch)
{
    struct iovec local[VECTORS + 1], remote[VECTORS + 1];
    sort_ahead(batch);
    tow_block block = batch->blocks[batch->at];
    size_t at = batch->at, count = 0, runs = 0, done = 0;
    const char *run_end = NULL;
    for (; at < batch->count && count < VECTORS && done < STEP_BYTES; count++) {
        size_t length = TOW_MIN(block.length, STEP_BYTES);
        tow_span_slice(&window->span, block.remote_offset, &length, &remote[runs], 1);
        tow_span_slice(&batch->local, block.local_offset, &length, &local[count], 1);
        const char *start = remote[runs].iov_base;
        if (runs && start == run_end)
            remote[runs - 1].iov_len += length;
        else
            remote[runs++].iov_len = length;
        run_end = start + length;
        done += length;
        block = (tow_block){block.local_offset + length, block.remote_offset + length,
                            block.length - length};
        if (!block.length && ++at < batch->count)
            block = batch->blocks[at];
    }
    if (!read_owner((tow_shm_link *)window->base.link, local, count, remote, runs, done))
        return 0;
    batch->at = at;
    if (at < batch->count)
        batch->blocks[at] = block;
    return done;
}

/* An owner that has left is reported by the link, after the frames that it sent before. */
static tow_batch_result explain(tow_shm_link *shm, int error)
{
    if (error == ENOMEM)
        return TOW_BATCH_REFUSED;
    if (tow_local_peer_denies(&shm->local_peer, error)) {
        shm->denied = true;
        return TOW_BATCH_REFUSED;
    }
    return still_there(shm) ? TOW_BATCH_FAULT : TOW_BATCH_WAIT;
}

/* One step of a batch. */
typedef struct window_copy {
    tow_io io;
    shm_window *window;
    tow_batch *batch;
    size_t done;
    int error;
} window_copy;

static void run_copy(tow_io *io)
{
    window_copy *copy = (window_copy *)io;
    const shm_window *window = copy->window;
    if (*window->region_epoch == window->id && !((tow_shm_link *)window->base.link)->theirs->closed)
        copy->done = window->mapping_count ? copy_mapped(window, copy->batch)
                                           : copy_through_kernel(window, copy->batch);
    copy->error = errno;
    atomic_thread_fence(memory_order_seq_cst);
}

static tow_batch_result judge(const window_copy *copy)
{
    const shm_window *window = copy->window;
    tow_shm_link *shm = (tow_shm_link *)window->base.link;
    if (shm->theirs->closed)
        return TOW_BATCH_WAIT;
    if (*window->region_epoch != window->id)
        return TOW_BATCH_REVOKED;
    if (!copy->done)
        return explain(shm, copy->error);
    shm->link.single_copy_bytes += copy->done;
    return copy->batch->at < copy->batch->count ? TOW_BATCH_AGAIN : TOW_BATCH_DONE;
}

static void on_copied(tow_io *io)
{
    window_copy *copy = (window_copy *)io;
    tow_batch *batch = copy->batch;
    tow_shm_link *shm = (tow_shm_link *)copy->window->base.link;
    batch->result = judge(copy);
    batch->requests--;
    free(copy);
    shm->windows.copies--;
    if (shm->link.closing)
        tow_poller_disarm(shm->link.engine, &shm->poller);
    batch->resume(batch);
}

/* A large batch is copied outside the lock, and the next step reports how that went. */
static tow_batch_result step(tow_window *base, tow_batch *batch, bool halt)
{
    if (batch->requests)
        return TOW_BATCH_WAIT;
    if (halt && batch->result != TOW_BATCH_DONE)
        return TOW_BATCH_HALTED;
    if (batch->result != TOW_BATCH_AGAIN)
        return batch->result;
    window_copy now = {.io = {.run = run_copy, .done = on_copied}, (shm_window *)base, batch};
    window_copy *later = batch->size > TOW_IO_INLINE_MAX ? malloc(sizeof *later) : NULL;
    if (!later) {
        run_copy(&now.io);
        return judge(&now);
    }
    *later = now;
    batch->requests++;
    ((tow_shm_link *)base->link)->windows.copies++;
    tow_io_submit(base->link->engine, &later->io);
    return TOW_BATCH_WAIT;
}

bool tow_shm_windows_busy(const tow_shm_link *shm)
{
    return shm->windows.copies != 0;
}

static tow_window_view view(const tow_window *base)
{
    const shm_window *window = (const shm_window *)base;
    const tow_half *theirs = ((const tow_shm_link *)base->link)->theirs;
    return (tow_window_view){window->mapping_count ? &window->span : NULL, window->id,
                             (uint32_t)(window->region_epoch - theirs->region_epochs)};
}

static tow_host_mapping mapping_at(const tow_window *base, const char *address)
{
    const shm_window *window = (const shm_window *)base;
    for (size_t i = 0; i < window->mapping_count; i++) {
        tow_host_mapping one = {window->mappings[i].data, window->mappings[i].size, true};
        if (tow_host_mapping_has(&one, address))
            return one;
    }
    return (tow_host_mapping){0};
}

const tow_window_methods tow_shm_windows = {.grant = grant,
                                            .revoke = revoke_region_epoch,
                                            .open = open_window,
                                            .suits = suits,
                                            .step = step,
                                            .close = close_window,
                                            .view = view,
                                            .mapping_at = mapping_at};
