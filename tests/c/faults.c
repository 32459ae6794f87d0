#include "faults.h"

#include "check.h"

#include <dirent.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

/* How many calls from one place are failed. Some places loop, and are alike in every pass.
 * ThreadSanitizer is slow, and needs each place's way out rather than each of its callers. */
#ifdef __SANITIZE_THREAD__
enum { EVERY = 3, A_FEW = 1 };
#else
enum { EVERY = 64, A_FEW = 3 };
#endif

typedef struct site {
    const void *caller;
    const char *function;
    unsigned calls, tried;
} site;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static site sites[512];
static bool planned, armed;
static _Atomic bool struck;
static _Atomic long blocks, mappings;

static bool strikes(const void *caller, const char *function, unsigned most, int error)
{
    pthread_mutex_lock(&mutex);
    site *here = sites;
    for (; here->caller && here->caller != caller; here++)
        CHECK(here + 1 < sites + COUNT(sites));
    here->caller = caller;
    here->function = function;
    bool now = armed && here->calls++ == here->tried && here->tried < most;
    if (now) {
        here->tried++;
        armed = false;
        struck = true;
        fprintf(stderr, "failing call %u of %s at %p\n", here->tried, function, caller);
    }
    pthread_mutex_unlock(&mutex);
    if (now)
        errno = error;
    return now;
}

#define STRIKES(name, most, error) strikes(__builtin_return_address(0), #name, most, error)

/* CMakeLists.txt finds the functions to divert by these lines. */
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

#define CALL(name, most, error, ...) (STRIKES(name, most, error) ? -1 : __real_##name(__VA_ARGS__))
#define ALLOCATE(name, ...)                                                                        \
    counted(STRIKES(name, EVERY, ENOMEM) ? NULL : __real_##name(__VA_ARGS__))

static void *counted(void *block)
{
    blocks += block != NULL;
    return block;
}

WRAP(void *, malloc, size_t size)
{
    return ALLOCATE(malloc, size);
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return ALLOCATE(calloc, count, size);
}

WRAP(void *, aligned_alloc, size_t alignment, size_t size)
{
    return ALLOCATE(aligned_alloc, alignment, size);
}

WRAP(char *, strdup, const char *text)
{
    return ALLOCATE(strdup, text);
}

WRAP(void *, reallocarray, void *old, size_t count, size_t size)
{
    void *block = ALLOCATE(reallocarray, old, count, size);
    blocks -= old && block;
    return block;
}

WRAP(int, posix_memalign, void **block, size_t alignment, size_t size)
{
    int error = STRIKES(posix_memalign, EVERY, ENOMEM)
                    ? ENOMEM
                    : __real_posix_memalign(block, alignment, size);
    blocks += !error;
    return error;
}

WRAP(void, free, void *block)
{
    blocks -= block != NULL;
    __real_free(block);
}

static long pages_in(size_t size)
{
    return ((long)size + getpagesize() - 1) / getpagesize();
}

WRAP(void *, mmap, void *hint, size_t size, int access, int flags, int fd, off_t offset)
{
    void *memory = STRIKES(mmap, EVERY, ENOMEM)
                       ? MAP_FAILED
                       : __real_mmap(hint, size, access, flags, fd, offset);
    if (memory != MAP_FAILED && !(flags & MAP_FIXED))
        mappings += pages_in(size);
    return memory;
}

WRAP(int, munmap, void *memory, size_t size)
{
    mappings -= pages_in(size);
    return __real_munmap(memory, size);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
    return STRIKES(pthread_create, EVERY, EAGAIN)
               ? EAGAIN
               : __real_pthread_create(thread, attributes, run, argument);
}

WRAP(int, getaddrinfo, const char *host, const char *service, const struct addrinfo *hints,
     struct addrinfo **found)
{
    if (STRIKES(getaddrinfo, EVERY, ENOMEM))
        return EAI_MEMORY;
    bool known = !(hints->ai_flags & AI_NUMERICHOST) && !strcmp(host, FAULTS_HOST);
    return __real_getaddrinfo(known ? "127.0.0.1" : host, service, hints, found);
}

/* Changing or removing an entry needs nothing that can run out. */
WRAP(int, epoll_ctl, int epoll, int change, int fd, struct epoll_event *event)
{
    return CALL(epoll_ctl, change == EPOLL_CTL_ADD ? EVERY : 0, ENOSPC, epoll, change, fd, event);
}

WRAP(unsigned, if_nametoindex, const char *name)
{
    return STRIKES(if_nametoindex, EVERY, EMFILE) ? 0 : __real_if_nametoindex(name);
}

WRAP(FILE *, fmemopen, void *text, size_t size, const char *mode)
{
    return STRIKES(fmemopen, EVERY, ENOMEM) ? NULL : __real_fmemopen(text, size, mode);
}

/* The library creates no file, so there is no mode. */
WRAP(int, open, const char *path, int flags, mode_t mode)
{
    return CALL(open, EVERY, EMFILE, path, flags, mode);
}

WRAP(int, epoll_create1, int flags)
{
    return CALL(epoll_create1, EVERY, EMFILE, flags);
}

WRAP(int, epoll_wait, int epoll, struct epoll_event *events, int capacity, int timeout)
{
    return CALL(epoll_wait, A_FEW, EINTR, epoll, events, capacity, timeout);
}

WRAP(int, eventfd, unsigned count, int flags)
{
    return CALL(eventfd, A_FEW, EMFILE, count, flags);
}

WRAP(int, timerfd_create, int clock, int flags)
{
    return CALL(timerfd_create, EVERY, EMFILE, clock, flags);
}

WRAP(int, memfd_create, const char *name, unsigned flags)
{
    return CALL(memfd_create, EVERY, EMFILE, name, flags);
}

WRAP(int, ftruncate, int fd, off_t size)
{
    return CALL(ftruncate, EVERY, ENOSPC, fd, size);
}

WRAP(int, fcntl, int fd, int command, long value)
{
    return CALL(fcntl, EVERY, EPERM, fd, command, value);
}

WRAP(int, madvise, void *memory, size_t size, int advice)
{
    return CALL(madvise, EVERY, ENOMEM, memory, size, advice);
}

WRAP(int, getentropy, void *bytes, size_t size)
{
    return CALL(getentropy, EVERY, ENOSYS, bytes, size);
}

WRAP(int, getifaddrs, struct ifaddrs **all)
{
    return CALL(getifaddrs, EVERY, ENOBUFS, all);
}

WRAP(int, socket, int family, int type, int protocol)
{
    return CALL(socket, EVERY, EMFILE, family, type, protocol);
}

WRAP(int, bind, int fd, const struct sockaddr *address, socklen_t size)
{
    return CALL(bind, EVERY, ENOMEM, fd, address, size);
}

WRAP(int, listen, int fd, int backlog)
{
    return CALL(listen, EVERY, EADDRINUSE, fd, backlog);
}

WRAP(int, connect, int fd, const struct sockaddr *address, socklen_t size)
{
    return CALL(connect, EVERY, ENOBUFS, fd, address, size);
}

WRAP(int, accept4, int fd, struct sockaddr *address, socklen_t *size, int flags)
{
    return CALL(accept4, EVERY, EMFILE, fd, address, size, flags);
}

WRAP(int, getsockname, int fd, struct sockaddr *address, socklen_t *size)
{
    return CALL(getsockname, EVERY, ENOBUFS, fd, address, size);
}

WRAP(int, getpeername, int fd, struct sockaddr *address, socklen_t *size)
{
    return CALL(getpeername, EVERY, ENOBUFS, fd, address, size);
}

WRAP(int, getsockopt, int fd, int level, int name, void *value, socklen_t *size)
{
    return CALL(getsockopt, EVERY, ENOMEM, fd, level, name, value, size);
}

WRAP(int, setsockopt, int fd, int level, int name, const void *value, socklen_t size)
{
    return CALL(setsockopt, EVERY, ENOMEM, fd, level, name, value, size);
}

WRAP(ssize_t, send, int fd, const void *bytes, size_t size, int flags)
{
    return CALL(send, 4 * A_FEW, ENOBUFS, fd, bytes, size, flags);
}

WRAP(ssize_t, recv, int fd, void *bytes, size_t size, int flags)
{
    return CALL(recv, 4 * A_FEW, ENOMEM, fd, bytes, size, flags);
}

WRAP(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
    return CALL(sendmsg, EVERY, ENOBUFS, fd, message, flags);
}

WRAP(ssize_t, recvmsg, int fd, struct msghdr *message, int flags)
{
    return CALL(recvmsg, EVERY, ENOMEM, fd, message, flags);
}

WRAP(ssize_t, process_vm_readv, pid_t pid, const struct iovec *local, size_t locals,
     const struct iovec *remote, size_t remotes, size_t flags)
{
    return CALL(process_vm_readv, A_FEW, ENOMEM, pid, local, locals, remote, remotes, flags);
}

WRAP(ssize_t, process_vm_writev, pid_t pid, const struct iovec *local, size_t locals,
     const struct iovec *remote, size_t remotes, size_t flags)
{
    return CALL(process_vm_writev, A_FEW, ENOMEM, pid, local, locals, remote, remotes, flags);
}

typedef struct holdings {
    long blocks, mappings, descriptors;
} holdings;

static holdings held(void)
{
    holdings now = {blocks, mappings, 0};
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    while (readdir(folder))
        now.descriptors++;
    closedir(folder);
    return now;
}

/* The thread that looks up a name may outlast its node, and nothing can join it. */
static void await_return_to(holdings before)
{
    for (int tries = 5000;; tries--) {
        holdings now = held();
        if (!memcmp(&now, &before, sizeof now))
            return;
        if (!tries)
            FAIL("leaked %ld blocks, %ld pages and %ld descriptors", now.blocks - before.blocks,
                 now.mappings - before.mappings, now.descriptors - before.descriptors);
        poll(NULL, 0, 1);
    }
}

static void arm(bool on)
{
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < COUNT(sites); i++)
        sites[i].calls = 0;
    armed = on;
    pthread_mutex_unlock(&mutex);
}

void faults_begin(void)
{
    if (planned)
        arm(true);
    planned = false;
}

void faults_try_each(void (*scenario)(void))
{
    scenario();
    /* The first round leaves what lasts as long as the process, which includes no block. */
    while (blocks)
        poll(NULL, 0, 1);
    holdings before = held();
    do {
        test_renew_deadline();
        struck = false;
        planned = true;
        scenario();
        arm(false);
        await_return_to(before);
    } while (struck);
}

bool faults_struck(void)
{
    return struck;
}

unsigned faults_of(const char *function)
{
    unsigned count = 0;
    for (const site *each = sites; each->caller; each++)
        count += strcmp(each->function, function) ? 0 : each->tried;
    return count;
}
