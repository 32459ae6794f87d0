/* Memory in files of its own, which local peers can map. It belongs to the process, not a node. */
#include "link/shm/allocation.h"

#include "core/list.h"
#include "core/memfd.h"
#include "core/memory.h"
#include "core/status.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <towline/region.h>
#include <unistd.h>

typedef struct allocation {
    tow_list link;
    char *data;
    size_t size;
    int fd;
    uint64_t inode;
} allocation;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static tow_list allocations = {&allocations, &allocations};

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

static void watch_forks(void)
{
    pthread_atfork(lock, unlock, unlock);
}

static void enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock();
}

void *tow_map_aligned(int fd, size_t size, int protection)
{
    size += -size % (size_t)getpagesize();
    char *room = mmap(NULL, size + TOW_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return MAP_FAILED;
    size_t before = -(uintptr_t)room % TOW_HUGE_PAGE;
    char *data = mmap(room + before, size, protection, MAP_SHARED | MAP_FIXED, fd, 0);
    if (data == MAP_FAILED) {
        munmap(room, size + TOW_HUGE_PAGE);
        return MAP_FAILED;
    }
    if (before)
        munmap(room, before);
    munmap(data + size, TOW_HUGE_PAGE - before);
    return data;
}

/* Most systems give shared memory huge pages only when asked in this way, which Linux has had since
 * 6.1, and only around a page that exists. */
static void ask_for_huge_pages(char *data, size_t size)
{
    enum { COLLAPSE = 25 };
    size -= size % TOW_HUGE_PAGE;
    for (size_t at = 0; at < size; at += TOW_HUGE_PAGE)
        data[at] = 0;
    madvise(data, size, COLLAPSE);
}

/* Sealed, so that a local peer can neither write it nor be made to fault by it. */
static tow_status map(allocation *made)
{
    struct stat facts;
    made->fd = tow_memfd_create("towline-allocate", made->size, 0);
    if (made->fd < 0 || fstat(made->fd, &facts) != 0)
        return tow_fail_errno("allocate shared memory");
    made->inode = facts.st_ino;
    made->data = tow_map_aligned(made->fd, made->size, PROT_READ | PROT_WRITE);
    if (made->data == MAP_FAILED || fcntl(made->fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE) != 0)
        return tow_fail_errno("map shared memory");
    ask_for_huge_pages(made->data, made->size);
    return TOW_OK;
}

static void unmap(allocation *old)
{
    if (old->data != MAP_FAILED)
        tow_host_mapping_unmap(old->data, old->size);
    if (old->fd >= 0)
        close(old->fd);
    free(old);
}

tow_status tow_allocate(size_t size, void **data)
{
    /* The kernel accounts for such a file by killing, not by refusing. */
    struct sysinfo machine = {0};
    sysinfo(&machine);
    unsigned long long most = (machine.totalram + machine.totalswap) * machine.mem_unit;
    if (size > most)
        return tow_fail(TOW_NO_MEMORY, "cannot allocate %zu bytes: this machine has %llu", size,
                        most);
    allocation *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    /* With a byte more, no two allocations adjoin and pass for one piece of a buffer. */
    *made = (allocation){.data = MAP_FAILED, .size = size + 1};
    tow_status status = map(made);
    if (status != TOW_OK) {
        unmap(made);
        return status;
    }
    enter();
    tow_list_append(&allocations, &made->link);
    unlock();
    *data = made->data;
    return TOW_OK;
}

static allocation *holding(const char *data, size_t size)
{
    TOW_LIST_EACH (entry, &allocations) {
        allocation *one = TOW_CONTAINER_OF(entry, allocation, link);
        if (size < one->size && (uintptr_t)data - (uintptr_t)one->data < one->size - size)
            return one;
    }
    return NULL;
}

void tow_deallocate(void *data)
{
    enter();
    allocation *old = holding(data, 0);
    if (old)
        tow_list_remove(&old->link);
    unlock();
    if (old)
        unmap(old);
}

tow_host_mapping tow_allocation_at(const char *data, size_t size)
{
    tow_host_mapping mapping = {0};
    enter();
    const allocation *one = holding(data, size);
    if (one)
        mapping = (tow_host_mapping){one->data, one->size, false};
    unlock();
    return mapping;
}

tow_backing tow_backing_of(const char *data, size_t size)
{
    tow_backing backing = {0};
    enter();
    const allocation *one = holding(data, size);
    if (one)
        backing = (tow_backing){(uint64_t)one->fd, one->inode, (uint64_t)(data - one->data)};
    unlock();
    return backing;
}
