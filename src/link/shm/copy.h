/* Copies between two processes. The rules that make them safe open copy.c. */
#ifndef TOW_LINK_SHM_COPY_H
#define TOW_LINK_SHM_COPY_H

#include "core/config.h"
#include "core/span.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <sys/types.h>

enum { TOW_SLOT_VECTORS = 128 };

/* Where two processes share out the one transfer that is moving in one direction. It is in their
 * shared memory, and belongs to the side whose buffer is written. */
typedef struct tow_slot {
    alignas(128) _Atomic uint64_t state;
    _Atomic int32_t writer; /* A thread id. */
    struct {
        _Atomic uint64_t address, size;
    } vectors[TOW_SLOT_VECTORS];
} tow_slot;

/* How a process introduces itself. This travels in the handshake. */
typedef struct tow_identity {
    uint64_t pid, pid_namespace;
    uint64_t guard_page, key; /* `guard_page` is 0 if it takes no part in copies. */
} tow_identity;

/* The process on the other side, and what we may do with it. */
typedef struct tow_local_peer {
    pid_t pid;
    uint64_t guard_page, key;
    uint64_t started; /* Tells it from a later process with its id. */
    bool readable;
    bool watchable; /* We can see whether its threads run, so it may write to us. */
} tow_local_peer;

/* The kernel's ptrace_scope, or 0 without Yama. */
int tow_yama_scope(void);

/* Also lets other processes copy from and to this one, as far as `single_copy` allows. */
tow_identity tow_identity_get(const tow_config *config);

/* `pid` comes from the socket's SO_PEERCRED. */
void tow_local_peer_probe(tow_local_peer *local_peer, pid_t pid, const tow_identity *ours,
                          const tow_identity *theirs);

/* Reads `size` bytes, and checks that they came from that process. Each array needs room for one
 * more entry. Fails with errno set. */
bool tow_local_peer_read(const tow_local_peer *local_peer, struct iovec *local, size_t locals,
                         struct iovec *remote, size_t remotes, size_t size);

/* Whether a read that failed with `error` was denied, so that the owner must send the bytes. */
bool tow_local_peer_denies(const tow_local_peer *local_peer, int error);

/* One transfer as one side sees it. */
typedef struct tow_copy {
    const tow_local_peer *local_peer;
    tow_slot *slot;
    uint32_t serial;
    const tow_span *local, *remote;
    size_t size;
    const char *mapped; /* Where a receiver has the sender's buffer mapped, or NULL. */
} tow_copy;

typedef enum tow_copy_result {
    TOW_COPY_NOTHING, /* Not now. */
    TOW_COPY_SOME,
    TOW_COPY_WHOLE,  /* The transfer is complete. */
    TOW_COPY_FAILED, /* errno says why. */
} tow_copy_result;

/* The receiver's side. `*copied` grows. */
void tow_copy_open(const tow_copy *copy, size_t offset); /* Of the first byte that is left. */
tow_copy_result tow_copy_read(const tow_copy *copy, uint64_t *copied);
bool tow_copy_waits_for_writer(const tow_slot *slot);
bool tow_copy_has_writer(const tow_slot *slot); /* While so, the slot must not be opened again. */

/* Reads one share from `offset`, without the slot. The slot can be opened where that ends.
 * `briefly` makes it a small one, since a sender that has emptied the slot waits for us. */
tow_copy_result tow_copy_read_alone(const tow_copy *copy, size_t offset, bool briefly,
                                    uint64_t *copied);

/* The sender's side. `tow_copy_wanted` gives the serial of a transfer that has a share left. */
bool tow_copy_wanted(const tow_slot *slot, uint32_t *serial);
tow_copy_result tow_copy_write(const tow_copy *copy, uint64_t *copied);

static inline uint32_t tow_copy_next_serial(uint32_t serial)
{
    return (serial + 1) & ((UINT32_C(1) << 30) - 1);
}

/* Shuts the slot. Our memory is safe once tow_copy_quiet() has returned true after it. */
void tow_copy_revoke(tow_slot *slot);
bool tow_copy_quiet(const tow_slot *slot, const tow_local_peer *local_peer);

#endif
