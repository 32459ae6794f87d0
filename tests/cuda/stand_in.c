/* A stand-in for libcuda.so.1, with two GPUs, for testing on machines that have none.
 *
 * It is as strict as CUDA's documentation allows. The CPU faults on device memory. Each stream is a
 * thread that dawdles before each copy, so whatever fails to wait sees old bytes. Calls need the
 * right context, and a kernel that leaves its memory spoils the process for good. Its one kernel is
 * towline's, written again in C. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { INVALID_CONTEXT = 201, ALREADY_MAPPED = 208, NO_PEER_ACCESS = 217, INVALID_PTX = 218 };
enum { INVALID_HANDLE = 400, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
enum { ALREADY_REGISTERED = 712, NOT_REGISTERED = 713, NOT_SUPPORTED = 801 };
enum { DEVICES = 2, RANGES = 4096, BY_FD = 1 };

typedef struct handle {
    int pid, fd;
    uint64_t start, size, id; /* In the exporter. */
    uint64_t inode;
    char padding[24];
} handle;

typedef struct range {
    char *start, *bytes; /* The address that is handed out, and where the bytes are. */
    size_t size;
    int device, fd;
    enum { UNUSED, DEVICE, IMPORTED, PINNED, PINNED_FOR_GPU } kind;
    uint64_t id;
    size_t reserved; /* Of a virtual mapping: the size of its whole reservation, */
    size_t block;    /* and that of its physical blocks, or 0 if they cannot be shared. */
    handle source;   /* Of an import. */
    int opened;      /* How often that was. */
} range;

/* A physical block of a virtual mapping, as a part of a file. */
typedef struct block {
    int fd;
    size_t offset, size;
} block;

typedef struct work {
    struct work *next;
    void (*run)(struct work *);
    char *to, *from;
    size_t size;
    void (*function)(void *);
    void *argument;
} work;

typedef struct stream {
    int device;
    work *first, **last;
    uint64_t queued, finished;
    pthread_cond_t changed;
} stream;

typedef struct event {
    int device;
    stream *stream;
    uint64_t queued;
} event;

typedef struct kept_event {
    event event;
    struct kept_event *next;
} kept_event;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static range ranges[RANGES], last_freed;
static size_t range_count;
static stream *default_streams[DEVICES];
static int contexts[DEVICES] = {0, 1};
static _Atomic bool retained[DEVICES];
static _Thread_local int *context_stack[8], depth, capture_mode;
static _Atomic int spoilt;
static stream *_Atomic held_up; /* The last to be given a host function. */

/* For the tests. The calls leave out those that only poll or switch contexts, and those that free
 * something, which timers and garbage collection make at any time. */
_Atomic long stand_in_calls, stand_in_events, stand_in_pinned_bytes, stand_in_imports;
_Atomic long stand_in_copied_bytes, stand_in_inits, stand_in_launches;
_Atomic long
    stand_in_host_bytes; /* Those of the copied bytes that came from or went to the host. */
_Atomic long stand_in_allocated_bytes, stand_in_capacity = 1L << 36; /* Of all GPUs together. */
_Atomic long stand_in_registrations, stand_in_pageable_bytes; /* Bytes copied without pinning. */
_Atomic long stand_in_handles; /* Of physical blocks, and reservations of addresses. */
_Atomic long stand_in_begun,
    stand_in_delay_us = 100; /* Copies and kernels, and the pause of each. */
const char *stand_in_kernel;

/* The driver's own lock, as another thread's first kernel launch holds it. While a test has set the
 * first, every call waits, and is counted in the second. */
_Atomic long stand_in_locked, stand_in_waiting;
_Atomic long stand_in_lock_at_next_copy, stand_in_lock_at_next_export;
_Atomic long stand_in_calls_by_nodes; /* By their background threads and I/O threads. */

static void pass_lock(void)
{
    static _Thread_local char thread[16];
    if (!*thread)
        pthread_getname_np(pthread_self(), thread, sizeof thread);
    if (!strcmp(thread, "towline") || !strcmp(thread, "towline-io"))
        stand_in_calls_by_nodes++;
    if (!stand_in_locked)
        return;
    stand_in_waiting++;
    while (stand_in_locked)
        usleep(1000);
    stand_in_waiting--;
}

#define NEED(condition, error)                                                                     \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return (error);                                                                        \
    } while (0)
#define ENTER_UNCOUNTED()                                                                          \
    do {                                                                                           \
        pass_lock();                                                                               \
        NEED(!spoilt, spoilt);                                                                     \
        NEED(depth, INVALID_CONTEXT);                                                              \
    } while (0)
#define ENTER()                                                                                    \
    do {                                                                                           \
        stand_in_calls++;                                                                          \
        ENTER_UNCOUNTED();                                                                         \
    } while (0)

static bool lacks(const char *feature)
{
    const char *lacking = getenv("STAND_IN_LACKS");
    return lacking && strstr(lacking, feature);
}

static int current(void)
{
    return *context_stack[depth - 1];
}

static range find(const char *address, size_t size)
{
    range found = {0};
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < range_count && !found.kind; i++) {
        size_t offset = (uintptr_t)address - (uintptr_t)ranges[i].start;
        if (offset < ranges[i].size && size <= ranges[i].size - offset)
            found = ranges[i];
    }
    pthread_mutex_unlock(&mutex);
    return found;
}

static char *bytes_at(range where, const char *address)
{
    return where.bytes + (address - where.start);
}

static void add(range made)
{
    size_t i = 0;
    pthread_mutex_lock(&mutex);
    while (ranges[i].kind)
        if (++i == RANGES)
            abort();
    static uint64_t last_id;
    ranges[i] = made;
    ranges[i].id = ++last_id;
    range_count += i == range_count;
    pthread_mutex_unlock(&mutex);
}

static void forget(const char *start)
{
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < range_count; i++)
        if (ranges[i].start == start)
            ranges[i] = (range){0};
    pthread_mutex_unlock(&mutex);
}

/* Allocations of whole pages adjoin, as a real driver's do. */
static char *untouchable(size_t size)
{
    static char *next, *end;
    size = (size + 4095) / 4096 * 4096;
    pthread_mutex_lock(&mutex);
    if ((size_t)(end - next) < size) {
        size_t reserved = size + ((size_t)4 << 30);
        next = mmap(NULL, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        end = next + reserved;
    }
    char *address = next;
    next += size;
    pthread_mutex_unlock(&mutex);
    return address;
}

static int map(int fd, size_t size, int kind, handle source, char **address)
{
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    NEED(bytes != MAP_FAILED, OUT_OF_MEMORY);
    bool again = kind == DEVICE && size == last_freed.size && lacks("fresh-addresses");
    *address = again ? last_freed.start : untouchable(size);
    if (again)
        last_freed.size = 0;
    add((range){*address, bytes, size, current(), fd, kind, .source = source, .opened = 1});
    return 0;
}

/* The address is not used again, so whatever still has it fails; unless a test asks for that. */
static int unmap(char *address, unsigned kind)
{
    range old = find(address, 1);
    NEED(old.kind == kind && old.start == address, INVALID_VALUE);
    forget(address);
    if (kind == DEVICE && lacks("fresh-addresses"))
        last_freed = old;
    munmap(old.bytes, old.size);
    close(old.fd);
    return 0;
}

static void *serve(void *argument)
{
    stream *self = argument;
    pthread_mutex_lock(&mutex);
    for (;;) {
        while (!self->first)
            pthread_cond_wait(&self->changed, &mutex);
        work *next = self->first;
        self->first = next->next;
        if (!self->first)
            self->last = &self->first;
        pthread_mutex_unlock(&mutex);
        next->run(next);
        free(next);
        pthread_mutex_lock(&mutex);
        self->finished++;
        pthread_cond_broadcast(&self->changed);
    }
    return NULL;
}

static stream *new_stream(void)
{
    pthread_t thread;
    stream *made = calloc(1, sizeof *made);
    made->device = current();
    made->last = &made->first;
    pthread_cond_init(&made->changed, NULL);
    pthread_create(&thread, NULL, serve, made);
    pthread_detach(thread);
    return made;
}

/* 0, 1 and 2 name default streams. */
static stream *stream_of(stream *given)
{
    if ((uintptr_t)given > 2)
        return given;
    pthread_mutex_lock(&mutex);
    if (!default_streams[current()])
        default_streams[current()] = new_stream();
    pthread_mutex_unlock(&mutex);
    return default_streams[current()];
}

static int enqueue(stream *given, work wanted)
{
    stream *on = stream_of(given);
    NEED(on->device == current(), INVALID_HANDLE);
    work *made = malloc(sizeof *made);
    *made = wanted;
    pthread_mutex_lock(&mutex);
    *on->last = made;
    on->last = &made->next;
    on->queued++;
    pthread_cond_broadcast(&on->changed);
    pthread_mutex_unlock(&mutex);
    if (atomic_exchange(&stand_in_lock_at_next_copy, 0))
        stand_in_locked = 1;
    return 0;
}

static event now_on(stream *on)
{
    pthread_mutex_lock(&mutex);
    event now = {on->device, on, on->queued};
    pthread_mutex_unlock(&mutex);
    return now;
}

static void await(event moment)
{
    pthread_mutex_lock(&mutex);
    while (moment.stream && moment.stream->finished < moment.queued)
        pthread_cond_wait(&moment.stream->changed, &mutex);
    pthread_mutex_unlock(&mutex);
}

int cuInit(unsigned flags)
{
    stand_in_inits++;
    NEED(!flags, INVALID_VALUE);
    return lacks("gpu") ? NO_DEVICE : 0;
}

int cuGetErrorName(int error, const char **name)
{
    *name = error == NO_DEVICE         ? "CUDA_ERROR_NO_DEVICE"
            : error == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
            : error == INVALID_VALUE   ? "CUDA_ERROR_INVALID_VALUE"
                                       : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal)
{
    NEED(ordinal >= 0 && ordinal < DEVICES, INVALID_DEVICE);
    *device = ordinal;
    return 0;
}

int cuDeviceGetAttribute(int *answer, int attribute, int device)
{
    enum { PCI_BUS = 33, RDMA_WRITES_ORDERING = 118, FOR_OWNER = 100 };
    bool ordered = attribute == RDMA_WRITES_ORDERING && !lacks("write-order");
    *answer = attribute == PCI_BUS ? 0xe0 + device : ordered ? FOR_OWNER : 0;
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    *flags = 0;
    *active = retained[device];
    return 0;
}

int cuDevicePrimaryCtxRetain(int **context, int device)
{
    retained[device] = true;
    *context = &contexts[device];
    return 0;
}

int cuCtxPushCurrent_v2(int *context)
{
    pass_lock();
    if (depth == sizeof context_stack / sizeof *context_stack)
        abort();
    NEED(context, INVALID_CONTEXT);
    context_stack[depth++] = context;
    return 0;
}

int cuCtxPopCurrent_v2(int **context)
{
    NEED(depth, INVALID_CONTEXT);
    depth--;
    if (context)
        *context = context_stack[depth];
    return 0;
}

int cuCtxGetCurrent(int **context)
{
    *context = depth ? context_stack[depth - 1] : NULL;
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

static block block_at(range where, const char *address)
{
    size_t offset = where.block ? (size_t)(address - where.start) / where.block * where.block : 0;
    size_t rest = where.size - offset;
    return (block){where.fd, offset, where.block && where.block < rest ? where.block : rest};
}

/* The buffer id of a virtual mapping is that of its addresses, whatever blocks are behind them. */
int cuPointerGetAttributes(unsigned count, const int *attributes, void **answers, char *address)
{
    enum { CONTEXT = 1, MEMORY_TYPE = 2, BUFFER_ID = 7, IS_MANAGED = 8, ORDINAL = 9 };
    enum { CAN_BE_SHARED = 10, START = 11, SIZE = 12, HANDLE_TYPES = 14, POOL = 17 };
    enum { MAPPING_SIZE = 18, MAPPING_START = 19, BLOCK_ID = 20, RDMA_CAPABLE = 15 };
    pass_lock();
    stand_in_calls++;
    range found = find(address, 1);
    block part = block_at(found, address);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CONTEXT)
            *(int **)answers[i] = found.kind ? &contexts[found.device] : NULL;
        else if (attributes[i] == MEMORY_TYPE)
            *(unsigned *)answers[i] = !found.kind ? 0 : found.kind >= PINNED ? 1 : 2;
        else if (attributes[i] == BUFFER_ID)
            *(uint64_t *)answers[i] = found.reserved ? (uintptr_t)found.start : found.id;
        else if (attributes[i] == IS_MANAGED)
            *(unsigned *)answers[i] = found.kind == DEVICE && lacks("unmanaged");
        else if (attributes[i] == RDMA_CAPABLE)
            *(int *)answers[i] = found.kind == DEVICE && !lacks("rdma-memory");
        else if (attributes[i] == ORDINAL)
            *(int *)answers[i] = found.kind ? found.device : -2;
        else if (attributes[i] == CAN_BE_SHARED)
            *(int *)answers[i] = found.kind == DEVICE && !found.reserved && !lacks("export");
        else if (attributes[i] == START)
            *(char **)answers[i] = found.start;
        else if (attributes[i] == SIZE)
            *(size_t *)answers[i] = found.reserved ? found.reserved : found.size;
        else if (attributes[i] == HANDLE_TYPES)
            *(uint64_t *)answers[i] = found.block ? BY_FD : 0;
        else if (attributes[i] == POOL)
            *(uint64_t *)answers[i] = 0;
        else if (attributes[i] == MAPPING_SIZE)
            *(size_t *)answers[i] = part.size;
        else if (attributes[i] == MAPPING_START)
            *(uintptr_t *)answers[i] = (uintptr_t)found.start + part.offset;
        else if (attributes[i] == BLOCK_ID)
            *(uint64_t *)answers[i] = found.id << 32 | part.offset;
        else
            return INVALID_VALUE;
    }
    return 0;
}

int cuMemGetInfo_v2(size_t *available, size_t *total)
{
    ENTER();
    *total = (size_t)stand_in_capacity;
    *available = *total - (size_t)stand_in_allocated_bytes;
    return 0;
}

int cuMemAlloc_v2(char **address, size_t size)
{
    ENTER();
    NEED(size, INVALID_VALUE);
    NEED(size <= (size_t)(stand_in_capacity - stand_in_allocated_bytes), OUT_OF_MEMORY);
    stand_in_allocated_bytes += (long)size;
    int fd = memfd_create("stand-in-gpu", MFD_CLOEXEC);
    NEED(fd >= 0 && ftruncate(fd, (off_t)size) == 0, OUT_OF_MEMORY);
    return map(fd, size, DEVICE, (handle){0}, address);
}

/* For the tests: the allocation now counts as part of a larger one that cuMemMap() fills, as
 * torch's expandable_segments are. */
void stand_in_make_virtual(const char *address, size_t block_size)
{
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < range_count; i++)
        if (ranges[i].start == address) {
            ranges[i].reserved = (size_t)1 << 40;
            ranges[i].block = block_size;
        }
    pthread_mutex_unlock(&mutex);
}

int cuMemFree_v2(char *address)
{
    ENTER_UNCOUNTED();
    stand_in_allocated_bytes -= (long)find(address, 1).size;
    return unmap(address, DEVICE);
}

int cuMemGetAddressRange_v2(char **start, size_t *size, char *address)
{
    ENTER();
    range found = find(address, 1);
    if (start)
        *start = found.start;
    if (size)
        *size = found.size;
    return found.kind ? 0 : INVALID_VALUE;
}

typedef struct host_mapping {
    bool whole, writable, shared;
    unsigned long inode;
} host_mapping;

static host_mapping host_mapping_at(const char *address, size_t size)
{
    host_mapping found = {.writable = true};
    uintptr_t at = (uintptr_t)address, end = at + size, from, to;
    unsigned long inode;
    char rights[5];
    FILE *maps = fopen("/proc/self/maps", "re");
    // NOLINTBEGIN(bugprone-unchecked-string-to-number-conversion,cert-err34-c): Linux wrote it.
    while (maps && at < end &&
           fscanf(maps, "%lx-%lx %4s %*x %*s %lu%*[^\n]", &from, &to, rights, &inode) == 4) {
        if (from > at || to <= at || rights[0] != 'r')
            continue;
        found =
            (host_mapping){to >= end, found.writable && rights[1] == 'w', rights[3] == 's', inode};
        at = to;
    }
    // NOLINTEND(bugprone-unchecked-string-to-number-conversion,cert-err34-c)
    if (maps)
        (void)fclose(maps);
    return found;
}

static bool overlaps_registered(const char *address, size_t size)
{
    bool overlaps = false;
    pthread_mutex_lock(&mutex);
    for (range *old = ranges; old < ranges + range_count; old++)
        overlaps |=
            old->kind == PINNED && old->start < address + size && address < old->start + old->size;
    pthread_mutex_unlock(&mutex);
    return overlaps;
}

/* As on some real systems, a kernel reaches such memory at another address. */
int cuMemHostRegister_v2(char *address, size_t size, unsigned flags)
{
    enum { PORTABLE_AND_MAPPED = 3, READ_ONLY = 8 };
    ENTER();
    NEED(!lacks("pinning"), OUT_OF_MEMORY);
    NEED(size && !(flags & ~(PORTABLE_AND_MAPPED | READ_ONLY)), INVALID_VALUE);
    NEED(!overlaps_registered(address, size), ALREADY_REGISTERED);
    host_mapping mapping = host_mapping_at(address, size);
    stand_in_registrations += mapping.shared;
    NEED(!mapping.shared || !lacks("shared-memory"), NOT_SUPPORTED);
    NEED(mapping.whole && (mapping.writable || flags & READ_ONLY), INVALID_VALUE);
    add((range){address, address, size, current(), -1, PINNED, .source.inode = mapping.inode});
    stand_in_pinned_bytes += (long)size;
    return 0;
}

/* Like a free, this may wait for all that the program has queued. Memory that was unmapped first
 * leaves a real driver with stale pages, and aborts this one. */
int cuMemHostUnregister(char *address)
{
    ENTER_UNCOUNTED();
    if (held_up)
        await(now_on(held_up));
    range old = find(address, 1);
    NEED(old.kind == PINNED && old.start == address, NOT_REGISTERED);
    host_mapping mapping = host_mapping_at(address, old.size);
    if (!mapping.whole || mapping.inode != old.source.inode)
        abort();
    pthread_mutex_lock(&mutex);
    for (range *each = ranges; each < ranges + range_count; each++)
        if (each->kind >= PINNED && each->bytes == address)
            *each = (range){0};
    pthread_mutex_unlock(&mutex);
    stand_in_pinned_bytes -= (long)old.size;
    return 0;
}

int cuMemHostGetDevicePointer_v2(char **for_gpu, char *address, unsigned flags)
{
    ENTER();
    range found = find(address, 1);
    NEED(!flags && found.kind == PINNED && found.start == address, INVALID_VALUE);
    *for_gpu = untouchable(found.size);
    add((range){*for_gpu, address, found.size, current(), -1, PINNED_FOR_GPU, .id = 0});
    return 0;
}

/* NULL if the bytes begin in memory that the driver knows, and leave it. */
static char *for_copying(char *address, size_t size)
{
    range whole = find(address, size);
    if (whole.kind)
        return bytes_at(whole, address);
    return find(address, 1).kind ? NULL : address;
}

static void dawdle(void)
{
    stand_in_begun++;
    usleep((useconds_t)stand_in_delay_us);
}

static bool is_on_host(const char *address)
{
    range found = find(address, 1);
    return !found.kind || found.kind >= PINNED;
}

static void count_copy(const char *to, const char *from, size_t size)
{
    stand_in_copied_bytes += (long)size;
    if (is_on_host(to) || is_on_host(from))
        stand_in_host_bytes += (long)size;
}

static void run_copy(work *copy)
{
    dawdle();
    count_copy(copy->to, copy->from, copy->size);
    memmove(for_copying(copy->to, copy->size), for_copying(copy->from, copy->size), copy->size);
}

/* A virtual mapping is within the reach of its own GPU alone. */
static bool is_mapped_here(const char *address)
{
    range found = find(address, 1);
    return !found.reserved || found.device == current();
}

int cuMemcpyAsync(char *to, char *from, size_t size, stream *on)
{
    ENTER();
    NEED(for_copying(to, size) && for_copying(from, size), INVALID_VALUE);
    NEED(is_mapped_here(to) && is_mapped_here(from), INVALID_VALUE);
    if (!find(to, 1).kind || !find(from, 1).kind)
        stand_in_pageable_bytes += (long)size;
    return enqueue(on, (work){.run = run_copy, .to = to, .from = from, .size = size});
}

int cuMemcpyPeerAsync(char *to, const int *to_context, char *from, const int *from_context,
                      size_t size, stream *on)
{
    ENTER();
    range target = find(to, size), source = find(from, size);
    NEED(target.kind && source.kind, INVALID_VALUE);
    NEED(target.device == *to_context && source.device == *from_context, INVALID_VALUE);
    return enqueue(on, (work){.run = run_copy, .to = to, .from = from, .size = size});
}

int cuStreamCreateWithPriority(stream **made, unsigned flags, int priority)
{
    (void)priority;
    ENTER();
    NEED(flags == 1, INVALID_VALUE); /* Streams that wait for the default one are not modelled. */
    *made = new_stream();
    return 0;
}

int cuStreamGetCtx(stream *on, int **context)
{
    ENTER();
    *context = &contexts[stream_of(on)->device];
    return 0;
}

int cuStreamIsCapturing(stream *on, int *status)
{
    (void)on;
    ENTER();
    *status = lacks("eager-streams");
    return 0;
}

int cuStreamSynchronize(stream *on)
{
    pass_lock();
    stand_in_calls++;
    NEED(depth, INVALID_CONTEXT);
    await(now_on(stream_of(on)));
    return spoilt;
}

static void run_function(work *call)
{
    call->function(call->argument);
}

int cuLaunchHostFunc(stream *on, void (*function)(void *), void *argument)
{
    ENTER();
    held_up = stream_of(on);
    return enqueue(on, (work){.run = run_function, .function = function, .argument = argument});
}

static void run_wait(work *wait)
{
    await((event){0, wait->argument, wait->size});
}

int cuStreamWaitEvent(stream *on, const event *awaited, unsigned flags)
{
    ENTER();
    NEED(!flags, INVALID_VALUE);
    return enqueue(on,
                   (work){.run = run_wait, .argument = awaited->stream, .size = awaited->queued});
}

int cuEventCreate(event **made, unsigned flags)
{
    ENTER();
    NEED(flags <= 3, INVALID_VALUE);
    static kept_event *_Atomic all;
    kept_event *kept = calloc(1, sizeof *kept);
    kept->next = atomic_exchange(&all, kept);
    kept->event.device = current();
    *made = &kept->event;
    stand_in_events++;
    return 0;
}

int cuEventRecord(event *marked, stream *on)
{
    ENTER();
    NEED(marked->device == stream_of(on)->device, INVALID_HANDLE);
    *marked = now_on(stream_of(on));
    return 0;
}

int cuEventQuery(const event *asked)
{
    pass_lock();
    if (asked->device < 0)
        abort();
    pthread_mutex_lock(&mutex);
    bool happened = !asked->stream || asked->stream->finished >= asked->queued;
    pthread_mutex_unlock(&mutex);
    return spoilt ? spoilt : happened ? 0 : NOT_READY;
}

/* Its memory stays, so that a later use is caught. */
int cuEventDestroy_v2(event *old)
{
    pass_lock();
    if (old->device < 0)
        abort();
    old->device = -1;
    stand_in_events--;
    return 0;
}

int cuModuleLoadData(int **module, const char *image)
{
    ENTER();
    NEED(!lacks("compiler"), INVALID_PTX);
    stand_in_kernel = image;
    *module = &contexts[current()];
    return 0;
}

int cuModuleGetFunction(int **function, int *module, const char *name)
{
    ENTER();
    NEED(strstr(stand_in_kernel, name), INVALID_VALUE);
    *function = module;
    return 0;
}

static char *for_kernel(int device, char *address, size_t size)
{
    range whole = find(address, size);
    if (whole.kind && whole.kind != PINNED && whole.device == device)
        return bytes_at(whole, address);
    spoilt = ILLEGAL_ADDRESS;
    return NULL;
}

static void run_kernel(work *launch)
{
    int device = *(int *)launch->argument;
    dawdle();
    struct row {
        char *to, *from;
        uint64_t size;
    } *rows = (void *)for_kernel(device, launch->from, launch->size * sizeof *rows);
    for (size_t i = 0; rows && i < launch->size && !spoilt; i++) {
        char *to = for_kernel(device, rows[i].to, rows[i].size);
        char *from = for_kernel(device, rows[i].from, rows[i].size);
        if (to && from)
            memcpy(to, from, rows[i].size);
        count_copy(rows[i].to, rows[i].from, rows[i].size);
    }
}

int cuLaunchKernel(int *function, unsigned blocks, unsigned y, unsigned z, unsigned threads,
                   unsigned thread_y, unsigned thread_z, unsigned shared, stream *on,
                   void **arguments, void **extra)
{
    ENTER();
    NEED(*function == current(), INVALID_HANDLE);
    NEED(blocks && threads == 256 && y * z * thread_y * thread_z == 1 && !shared && !extra,
         INVALID_VALUE);
    char *rows = *(char **)arguments[0];
    stand_in_launches++;
    return enqueue(on,
                   (work){.run = run_kernel, .from = rows, .size = blocks, .argument = function});
}

int cuIpcGetMemHandle(handle *made, char *address)
{
    struct stat facts;
    if (atomic_exchange(&stand_in_lock_at_next_export, 0))
        stand_in_locked = 1;
    ENTER();
    range found = find(address, 1);
    NEED(found.kind == DEVICE && !found.reserved && !lacks("export"), INVALID_VALUE);
    NEED(fstat(found.fd, &facts) == 0, INVALID_VALUE);
    *made = (handle){getpid(),     found.fd, (uintptr_t)found.start, found.size, found.id,
                     facts.st_ino, ""};
    return 0;
}

/* A handle that is open is counted. New memory cannot be mapped while what its exporter had at the
 * same addresses is. Sets `*address` to NULL if neither holds. */
static int open_again(handle theirs, char **address)
{
    int result = 0;
    *address = NULL;
    pthread_mutex_lock(&mutex);
    for (range *old = ranges; old < ranges + range_count; old++) {
        if (old->kind != IMPORTED || old->source.pid != theirs.pid)
            continue;
        if (old->source.id == theirs.id && old->device == current() && old->opened) {
            old->opened++;
            *address = old->start;
        } else if (old->source.id != theirs.id && old->source.start < theirs.start + theirs.size &&
                   theirs.start < old->source.start + old->source.size) {
            result = ALREADY_MAPPED;
        }
    }
    pthread_mutex_unlock(&mutex);
    return *address ? 0 : result;
}

static bool is_last_close(const char *address)
{
    bool last = true;
    pthread_mutex_lock(&mutex);
    for (range *old = ranges; old < ranges + range_count; old++)
        if (old->kind == IMPORTED && old->start == address)
            last = --old->opened == 0;
    pthread_mutex_unlock(&mutex);
    return last;
}

/* Fails if the exporter has freed the memory, whatever file has its descriptor's number now. */
static int open_file(handle theirs)
{
    char path[64];
    struct stat facts;
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs.pid, theirs.fd);
    int found = open(path, O_PATH | O_CLOEXEC);
    NEED(found >= 0, -1);
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", found);
    bool same = fstat(found, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_ino == theirs.inode;
    int fd = same ? open(path, O_RDWR | O_CLOEXEC) : -1;
    close(found);
    return fd;
}

int cuIpcOpenMemHandle_v2(char **address, handle theirs, unsigned flags)
{
    ENTER();
    NEED(flags == 1, INVALID_VALUE);
    NEED(theirs.pid != getpid(), INVALID_CONTEXT);
    NEED(!lacks("import"), NO_PEER_ACCESS);
    int result = open_again(theirs, address);
    NEED(!result && !*address, result);
    int fd = open_file(theirs);
    NEED(fd >= 0, INVALID_HANDLE);
    stand_in_imports++;
    return map(fd, theirs.size, IMPORTED, theirs, address);
}

/* Like a free, this may wait for all that the program has queued. */
int cuIpcCloseMemHandle(char *address)
{
    ENTER_UNCOUNTED();
    if (held_up)
        await(now_on(held_up));
    NEED(is_last_close(address), 0);
    stand_in_imports--;
    return unmap(address, IMPORTED);
}

static int keep(block **made, block wanted)
{
    wanted.fd = fcntl(wanted.fd, F_DUPFD_CLOEXEC, 0);
    NEED(wanted.fd >= 0, OUT_OF_MEMORY);
    *made = malloc(sizeof wanted);
    **made = wanted;
    stand_in_handles++;
    return 0;
}

int cuMemRetainAllocationHandle(block **made, char *address)
{
    ENTER();
    range found = find(address, 1);
    NEED(found.kind == DEVICE && found.reserved, INVALID_VALUE);
    return keep(made, block_at(found, address));
}

int cuMemRelease(block *old)
{
    close(old->fd);
    free(old);
    stand_in_handles--;
    return 0;
}

/* The descriptor's position says which part of the file it stands for. */
int cuMemExportToShareableHandle(int *fd, const block *wanted, int type, uint64_t flags)
{
    char path[64];
    ENTER();
    NEED(type == BY_FD && !flags && !lacks("fd-out"), INVALID_VALUE);
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", wanted->fd);
    *fd = open(path, O_RDWR | O_CLOEXEC);
    NEED(*fd >= 0, OUT_OF_MEMORY);
    lseek(*fd, (off_t)(wanted->offset << 32 | wanted->size), SEEK_SET);
    return 0;
}

int cuMemImportFromShareableHandle(block **made, intptr_t fd, int type)
{
    ENTER();
    off_t position = lseek((int)fd, 0, SEEK_CUR);
    NEED(type == BY_FD && position > 0, INVALID_VALUE);
    return keep(made, (block){(int)fd, (size_t)position >> 32, (uint32_t)position});
}

int cuMemAddressReserve(char **address, size_t size, size_t alignment, char *hint, uint64_t flags)
{
    ENTER();
    NEED(size && !alignment && !hint && !flags, INVALID_VALUE);
    *address = untouchable(size);
    stand_in_handles++;
    return 0;
}

int cuMemAddressFree(char *address, size_t size)
{
    NEED(!find(address, size).kind, INVALID_VALUE);
    stand_in_handles--;
    return 0;
}

/* No GPU reaches it before cuMemSetAccess(). */
int cuMemMap(char *address, size_t size, size_t offset, const block *what, uint64_t flags)
{
    ENTER();
    NEED(size == what->size && !offset && !flags, INVALID_VALUE);
    char *bytes =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, what->fd, (off_t)what->offset);
    NEED(bytes != MAP_FAILED, OUT_OF_MEMORY);
    add((range){address, bytes, size, -1, -1, IMPORTED, .reserved = size});
    stand_in_imports++;
    return 0;
}

int cuMemSetAccess(char *address, size_t size, const int access[3], size_t count)
{
    ENTER();
    NEED(count == 1 && access[0] == 1 && access[2] == 3 && find(address, size).kind, INVALID_VALUE);
    NEED(!lacks("fd-in"), INVALID_DEVICE);
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < range_count; i++)
        if (ranges[i].start == address)
            ranges[i].device = access[1];
    pthread_mutex_unlock(&mutex);
    return 0;
}

int cuMemUnmap(char *address, size_t size)
{
    ENTER_UNCOUNTED();
    if (held_up)
        await(now_on(held_up));
    NEED(find(address, 1).size == size, INVALID_VALUE);
    stand_in_imports--;
    return unmap(address, IMPORTED);
}

/* For the tests: it is called whenever a card is given GPU memory. */
void (*stand_in_on_pin)(size_t size);

/* Does what nvidia_peermem does for verbs: the card reaches the bytes by their GPU address. */
void *ibv_reg_mr_iova2(void *domain, char *address, size_t size, uint64_t iova, unsigned access)
{
    __typeof__(ibv_reg_mr_iova2) *real =
        dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), "ibv_reg_mr_iova2");
    range found = find(address, 1);
    bool reached = found.kind == DEVICE && !lacks("peer-memory");
    if (reached && stand_in_on_pin)
        stand_in_on_pin(size);
    return real(domain, reached ? bytes_at(found, address) : address, size, iova, access);
}
