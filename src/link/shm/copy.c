/* Copies between two processes: the receiver reads from the front of a transfer while the sender
 * writes from its back. The part that one side takes at a time is a share, and the two claim their
 * shares in a tow_slot. This is where corruption would come from, so these are the rules.
 *
 * A reader checks after copying that the source is still valid: the last bytes of each read are the
 * random `key` in the other process's guard page, and the link then checks that the other side has
 * not closed. So a sender can leave without waiting.
 *
 * A writer can be revoked even while it is frozen. Its destination iovecs are in shared memory. The
 * kernel reads them when the system call begins, and a thread stops only between system calls.
 * 1. Before each call the writer publishes its thread id, fills the iovecs, and only then sets
 *    BUSY, provided that the slot is still OPEN.
 * 2. The first iovec is one byte of the receiver's guard page, which is at a random address. The
 *    call therefore fails in another process that has since been given the receiver's process id.
 * 3. To revoke, the receiver clears OPEN and then zeroes the sizes from last to first, so that the
 *    kernel never sees a later piece without an earlier one and shifts bytes into it.
 * 4. It then waits until BUSY clears, or /proc shows that very thread stopped or dead. End-of-file
 *    and timeouts prove nothing. A frozen cgroup never shows as stopped: that waits for a thaw.
 * 5. A slot is opened again only after BUSY has cleared, and with another serial.
 * Where /proc cannot tell, the sender is not given the destination, and the receiver copies all. */
#include "link/shm/copy.h"

#include "core/copy.h"
#include "core/list.h"
#include "core/process.h"
#include "core/status.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* A slot's state: OPEN, BUSY, the transfer's serial, and the units [front, back) that are left. */
#define OPEN (UINT64_C(1) << 63)
#define BUSY (UINT64_C(1) << 62)
#define SERIAL(state) ((uint32_t)(((state) & ~(OPEN | BUSY)) >> 32))
#define FRONT(state) ((size_t)((state) >> 16 & 0xffff))
#define BACK(state) ((size_t)((state) & 0xffff))

enum { UNIT_MIN = 16 << 10, SHARE_MAX = 2 << 20, UNITS_MAX = 0xffff };

/* Where tow_copy_aliases(), the bytes pass through a bounce buffer, which is still three times as
 * fast. It stays in the cache, and is small enough for malloc() not to map it afresh. */
enum { BOUNCE_SIZE = 7 * UNIT_MIN };

enum { STAT_PARENT = 4, STAT_START_TIME = 22 }; /* Fields of /proc/PID/stat. */

_Static_assert(sizeof(((tow_slot *)0)->vectors[0]) == sizeof(struct iovec),
               "the kernel reads them");

typedef struct guard_page {
    uint64_t key;
    char scratch;
} guard_page;

static _Atomic(guard_page *) our_guard_page;
static _Thread_local pid_t our_thread;

static void forget_in_child(void)
{
    our_guard_page = NULL;
    our_thread = 0;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

static guard_page *open_guard_page(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    uint64_t random[2];
    guard_page *existing = our_guard_page;
    if (existing || tow_random(random, sizeof random) != TOW_OK)
        return existing;
    void *hint = (void *)(uintptr_t)((random[0] >> 18 | UINT64_C(1) << 32) & ~UINT64_C(0xffff));
#ifdef TOW_SANITIZED
    hint = NULL; /* Sanitizers own most of the address space. */
#endif
    guard_page *made =
        mmap(hint, sizeof *made, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED)
        return NULL;
    made->key = random[1];
    if (madvise(made, sizeof *made, MADV_DONTFORK) != 0 ||
        !atomic_compare_exchange_strong(&our_guard_page, &existing, made))
        munmap(made, sizeof *made);
    return our_guard_page;
}

/* Reads a thread's state letter, and the number in a later field. Fails with errno set. */
static bool read_stat(pid_t pid, pid_t thread, int wanted, char *state, uint64_t *value)
{
    char path[64], text[1024];
    tow_format(path, sizeof path, "/proc/%d/task/%d/stat", pid, thread);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, sizeof text - 1);
    int error = length < 0 ? errno : EIO;
    close(fd);
    errno = error;
    text[TOW_MAX(length, 0)] = '\0';
    /* The name, in brackets, may hold anything. The state is field 3. */
    const char *field = strrchr(text, ')');
    if (!field || !field[1])
        return false;
    *state = field[2];
    for (int number = 2; field && number < wanted; number++)
        field = strchr(field + 1, ' ');
    if (field)
        *value = strtoull(field, NULL, 10);
    return field;
}

static bool read_thread(pid_t pid, pid_t thread, char *state, uint64_t *started)
{
    return read_stat(pid, thread, STAT_START_TIME, state, started);
}

static bool proc_shows_our_namespace(void)
{
    char self[16] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

int tow_yama_scope(void)
{
    FILE *file = fopen("/proc/sys/kernel/yama/ptrace_scope", "re");
    if (!file)
        return 0;
    int digit = fgetc(file);
    fclose(file);
    return digit >= '0' && digit <= '9' ? digit - '0' : 0;
}

static bool is_ancestor(pid_t pid)
{
    char state;
    uint64_t next = (uint64_t)getppid();
    while (next && next != (uint64_t)pid)
        if (!proc_shows_our_namespace() ||
            !read_stat((pid_t)next, (pid_t)next, STAT_PARENT, &state, &next))
            return false;
    return next != 0;
}

/* Yama allows copies only from ancestors, and from one named process and its descendants. Without
 * Yama the call just fails. A launcher's id is inherited, so it may since have gone to a stranger.
 */
static void admit_tracers(const tow_config *config)
{
    if (config->single_copy == TOW_SINGLE_COPY_ON)
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    else if (config->single_copy == TOW_SINGLE_COPY_AUTO && config->launcher > 0 &&
             is_ancestor(config->launcher))
        prctl(PR_SET_PTRACER, (unsigned long)config->launcher, 0, 0, 0);
}

tow_identity tow_identity_get(const tow_config *config)
{
    struct stat namespace = {0};
    (void)stat("/proc/self/ns/pid", &namespace);
    tow_identity identity = {.pid = (uint64_t)getpid(), .pid_namespace = namespace.st_ino};
    guard_page *page = config->single_copy == TOW_SINGLE_COPY_OFF ? NULL : open_guard_page();
    if (!page)
        return identity;
    admit_tracers(config);
    identity.guard_page = (uintptr_t)page;
    identity.key = page->key;
    return identity;
}

static struct iovec in_guard_page(const tow_local_peer *local_peer, size_t offset, size_t size)
{
    return (struct iovec){(void *)(uintptr_t)(local_peer->guard_page + offset), size};
}

void tow_local_peer_probe(tow_local_peer *local_peer, pid_t pid, const tow_identity *ours,
                          const tow_identity *theirs)
{
    *local_peer =
        (tow_local_peer){.pid = pid, .guard_page = theirs->guard_page, .key = theirs->key};
    if (pid <= 0 || !ours->guard_page || !theirs->guard_page)
        return;
    uint64_t key = 0;
    struct iovec local = {&key, sizeof key}, remote = in_guard_page(local_peer, 0, sizeof key);
    local_peer->readable =
        process_vm_readv(pid, &local, 1, &remote, 1, 0) == sizeof key && key == theirs->key;
    char state;
    local_peer->watchable = local_peer->readable && ours->pid_namespace &&
                            ours->pid_namespace == theirs->pid_namespace &&
                            proc_shows_our_namespace() &&
                            read_thread(pid, pid, &state, &local_peer->started);
}

/* Whether that process has mapped a DMA-BUF or a memfd_secret() file. The kernel cannot pin such
 * pages, so a read of them fails with EFAULT although their owner can copy them. */
static bool has_unpinnable_memory(const tow_local_peer *local_peer)
{
    char line[256];
    tow_format(line, sizeof line, "/proc/%d/maps", local_peer->pid);
    FILE *maps = fopen(line, "re");
    if (!maps)
        return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, maps))
        found = strstr(line, " /dmabuf:") || strstr(line, " /secretmem ");
    (void)fclose(maps);
    return found;
}

bool tow_local_peer_denies(const tow_local_peer *local_peer, int error)
{
    return error == EPERM || error == ENOSYS ||
           (error == EFAULT && has_unpinnable_memory(local_peer));
}

static size_t unit_of(const tow_copy *copy)
{
    return (copy->size / UNITS_MAX / UNIT_MIN + 1) * UNIT_MIN;
}

static size_t units_in(const tow_copy *copy)
{
    return (copy->size + unit_of(copy) - 1) / unit_of(copy);
}

/* How many of the units that are left one side takes at a time. Few calls are cheaper, and small
 * ones near the end let both sides finish together. */
static size_t share_of(const tow_copy *copy, size_t left)
{
    size_t most = TOW_MAX(SHARE_MAX / unit_of(copy), 1);
    size_t half = (units_in(copy) + 1) / 2;
    if (half > most)
        half = TOW_MAX(left / 3, most / 8 + 1);
    return TOW_MIN(left, TOW_MIN(most, half));
}

void tow_copy_open(const tow_copy *copy, size_t offset)
{
    copy->slot->state =
        OPEN | (uint64_t)copy->serial << 32 | offset / unit_of(copy) << 16 | units_in(copy);
}

static bool read_with_key(const tow_local_peer *local_peer, struct iovec *local, size_t locals,
                          struct iovec *remote, size_t remotes, size_t size)
{
    uint64_t key = 0;
    local[locals++] = (struct iovec){&key, sizeof key};
    remote[remotes++] = in_guard_page(local_peer, offsetof(guard_page, key), sizeof key);
    ssize_t got = process_vm_readv(local_peer->pid, local, locals, remote, remotes, 0);
    local[locals - 1].iov_base = NULL;
    if (got == (ssize_t)(size + sizeof key) && key == local_peer->key)
        return true;
    errno = got < 0 ? errno : EFAULT;
    return false;
}

/* NULL if the copy needs none, or memory has run out. */
static char *take_bounce(const void *to, const void *from, size_t size)
{
    return size >= UNIT_MIN && tow_copy_aliases(to, from) ? malloc(BOUNCE_SIZE + TOW_ALIAS_PERIOD)
                                                          : NULL;
}

/* The place in `bounce` that is as far into its page as `address`. */
static char *in_step_with(char *bounce, const void *address)
{
    return bounce + ((uintptr_t)address - (uintptr_t)bounce) % TOW_ALIAS_PERIOD;
}

static bool read_through(char *bounce, const tow_local_peer *local_peer, char *to, char *from,
                         size_t size)
{
    for (size_t at = 0; at < size; at += BOUNCE_SIZE) {
        size_t step = TOW_MIN(size - at, BOUNCE_SIZE);
        struct iovec local[2] = {{bounce, step}}, remote[2] = {{from + at, step}};
        if (!read_with_key(local_peer, local, 1, remote, 1, step))
            return false;
        tow_copy_long(to + at, bounce, step);
    }
    return true;
}

bool tow_local_peer_read(const tow_local_peer *local_peer, struct iovec *local, size_t locals,
                         struct iovec *remote, size_t remotes, size_t size)
{
    bool plain = locals == 1 && remotes == 1;
    char *bounce = plain ? take_bounce(local->iov_base, remote->iov_base, size) : NULL;
    if (!bounce)
        return read_with_key(local_peer, local, locals, remote, remotes, size);
    bool whole = read_through(in_step_with(bounce, remote->iov_base), local_peer, local->iov_base,
                              remote->iov_base, size);
    free(bounce); /* It leaves errno alone. */
    return whole;
}

/* The mapping keeps the memory there, and is the sender's whatever becomes of its process id. */
static void read_mapped(const tow_copy *copy, size_t offset, size_t end)
{
    for (struct iovec to; offset < end; offset += to.iov_len) {
        tow_span_slice(copy->local, offset, &(size_t){end - offset}, &to, 1);
        tow_copy_large(to.iov_base, copy->mapped + offset, to.iov_len);
    }
    tow_copy_fence();
}

static bool read_range(const tow_copy *copy, size_t offset, size_t end)
{
    if (copy->mapped) {
        read_mapped(copy, offset, end);
        return true;
    }
    while (offset < end) {
        struct iovec local[TOW_SLOT_VECTORS + 1], remote[TOW_SLOT_VECTORS + 1];
        size_t size = end - offset;
        tow_span_slice(copy->local, offset, &size, local, TOW_SLOT_VECTORS);
        size_t remotes = tow_span_slice(copy->remote, offset, &size, remote, TOW_SLOT_VECTORS);
        size_t locals = tow_span_slice(copy->local, offset, &size, local, TOW_SLOT_VECTORS);
        if (!tow_local_peer_read(copy->local_peer, local, locals, remote, remotes, size))
            return false;
        offset += size;
    }
    return true;
}

tow_copy_result tow_copy_read_alone(const tow_copy *copy, size_t offset, bool briefly,
                                    uint64_t *copied)
{
    size_t units = TOW_MAX((briefly ? SHARE_MAX / 8 : SHARE_MAX) / unit_of(copy), 1);
    size_t end = TOW_MIN(offset + units * unit_of(copy), copy->size);
    if (!read_range(copy, offset, end))
        return TOW_COPY_FAILED;
    *copied += end - offset;
    return end == copy->size ? TOW_COPY_WHOLE : TOW_COPY_SOME;
}

bool tow_copy_has_writer(const tow_slot *slot)
{
    return slot->state & BUSY;
}

bool tow_copy_waits_for_writer(const tow_slot *slot)
{
    uint64_t state = slot->state;
    return (state & BUSY) && (FRONT(state) >= BACK(state) || !(state & OPEN));
}

tow_copy_result tow_copy_read(const tow_copy *copy, uint64_t *copied)
{
    uint64_t state = copy->slot->state;
    size_t units;
    do {
        errno = EPROTO;
        if (BACK(state) > units_in(copy))
            return TOW_COPY_FAILED;
        if (FRONT(state) >= BACK(state))
            return state & BUSY ? TOW_COPY_NOTHING : TOW_COPY_WHOLE;
        units = share_of(copy, BACK(state) - FRONT(state));
    } while (!atomic_compare_exchange_weak(&copy->slot->state, &state, state + (units << 16)));
    size_t offset = FRONT(state) * unit_of(copy);
    size_t end = TOW_MIN(offset + units * unit_of(copy), copy->size);
    if (!read_range(copy, offset, end))
        return TOW_COPY_FAILED;
    *copied += end - offset;
    state = copy->slot->state;
    return FRONT(state) >= BACK(state) && !(state & BUSY) ? TOW_COPY_WHOLE : TOW_COPY_SOME;
}

static bool has_share(uint64_t state)
{
    return (state & (OPEN | BUSY)) == OPEN && FRONT(state) < BACK(state);
}

bool tow_copy_wanted(const tow_slot *slot, uint32_t *serial)
{
    uint64_t state = slot->state;
    *serial = SERIAL(state);
    return has_share(state);
}

/* One call's worth of writing. Entry 0 of both arrays is the byte of the guard page. */
typedef struct share {
    char *bounce; /* Or NULL. */
    size_t units, size, locals, remotes;
    struct iovec local[TOW_SLOT_VECTORS], remote[TOW_SLOT_VECTORS];
} share;

/* Describes the last units that are left: as many as fit the arrays, which may be none. */
static void plan_share(const tow_copy *copy, uint64_t state, share *plan)
{
    size_t end = TOW_MIN(BACK(state) * unit_of(copy), copy->size);
    plan->units = share_of(copy, BACK(state) - FRONT(state));
    if (plan->bounce)
        plan->units = TOW_MIN(plan->units, BOUNCE_SIZE / unit_of(copy));
    for (; plan->units; plan->units /= 2) {
        size_t offset = (BACK(state) - plan->units) * unit_of(copy);
        plan->size = end - offset;
        plan->locals = 1 + tow_span_slice(copy->local, offset, &plan->size, plan->local + 1,
                                          TOW_SLOT_VECTORS - 1);
        plan->remotes = 1 + tow_span_slice(copy->remote, offset, &plan->size, plan->remote + 1,
                                           TOW_SLOT_VECTORS - 1);
        if (plan->size == end - offset)
            break;
    }
    plan->local[0] = (struct iovec){(void *)"", 1};
    plan->remote[0] = in_guard_page(copy->local_peer, offsetof(guard_page, scratch), 1);
}

static bool take_share(const tow_copy *copy, share *plan)
{
    tow_slot *slot = copy->slot;
    if (!our_thread)
        our_thread = gettid();
    for (uint64_t state = slot->state;;) {
        if (!has_share(state) || SERIAL(state) != copy->serial || BACK(state) > units_in(copy))
            return false;
        plan_share(copy, state, plan);
        if (!plan->units)
            return false;
        atomic_store_explicit(&slot->writer, our_thread, memory_order_relaxed);
        for (size_t i = 0; i < plan->remotes; i++) {
            atomic_store_explicit(&slot->vectors[i].address, (uintptr_t)plan->remote[i].iov_base,
                                  memory_order_relaxed);
            atomic_store_explicit(&slot->vectors[i].size, plan->remote[i].iov_len,
                                  memory_order_relaxed);
        }
        if (atomic_compare_exchange_strong(&slot->state, &state, (state | BUSY) - plan->units))
            return true;
    }
}

static tow_copy_result write_share(const tow_copy *copy, char *bounce, uint64_t *copied)
{
    share plan;
    plan.bounce = bounce;
    if (!take_share(copy, &plan))
        return TOW_COPY_NOTHING;
    if (bounce) {
        char *place = in_step_with(bounce, plan.remote[1].iov_base);
        tow_copy_long(place, plan.local[1].iov_base, plan.size);
        plan.local[1].iov_base = place;
    }
    ssize_t written = process_vm_writev(copy->local_peer->pid, plan.local, plan.locals,
                                        (const struct iovec *)copy->slot->vectors, plan.remotes, 0);
    bool whole = written == (ssize_t)plan.size + 1;
    /* A share that was not written goes back to the reader. */
    uint64_t state = atomic_fetch_sub(&copy->slot->state, BUSY - (whole ? 0 : plan.units));
    *copied += whole ? plan.size : 0;
    return whole || !(state & OPEN) ? TOW_COPY_SOME : TOW_COPY_FAILED;
}

tow_copy_result tow_copy_write(const tow_copy *copy, uint64_t *copied)
{
    bool plain = !copy->local->pieces && !copy->remote->pieces && unit_of(copy) <= BOUNCE_SIZE;
    char *bounce = plain ? take_bounce(copy->remote->data, copy->local->data, copy->size) : NULL;
    tow_copy_result result = write_share(copy, bounce, copied);
    free(bounce);
    return result;
}

void tow_copy_revoke(tow_slot *slot)
{
    atomic_fetch_and(&slot->state, ~OPEN);
    for (size_t i = TOW_SLOT_VECTORS; i--;)
        slot->vectors[i].size = 0;
}

bool tow_copy_quiet(const tow_slot *slot, const tow_local_peer *local_peer)
{
    if (!(slot->state & BUSY) || !local_peer->watchable)
        return true;
    char state;
    uint64_t started;
    if (!read_thread(local_peer->pid, local_peer->pid, &state, &started))
        return errno == ENOENT || errno == ESRCH;
    if (started != local_peer->started)
        return true;
    if (!read_thread(local_peer->pid, slot->writer, &state, &started))
        return errno == ENOENT || errno == ESRCH;
    return strchr("TtZXx", state);
}
