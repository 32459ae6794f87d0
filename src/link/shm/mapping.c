#include "link/shm/mapping.h"

#include "core/memfd.h"
#include "core/status.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* A process may have about 65,000 mappings, and the program needs most of them. */
enum { MAPPINGS_MAX = 8192 };
static _Atomic size_t mapping_total;

/* The kernel lets us open the file only if we may look into the owner's process anyway. */
bool tow_mapping_open(tow_mapping *mapping, pid_t owner, const tow_backing *backing)
{
    char path[64];
    struct stat facts;
    tow_format(path, sizeof path, "/proc/%d/fd/%d", owner, (int)backing->descriptor);
    bool wanted = backing->inode && mapping_total < MAPPINGS_MAX;
    int fd = wanted ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) : -1;
    if (fd < 0)
        return false;
    bool safe = tow_memfd_is_sealed(fd, &facts) && facts.st_ino == backing->inode;
    char *data = safe ? tow_map_aligned(fd, (size_t)facts.st_size, PROT_READ) : MAP_FAILED;
    close(fd);
    if (data == MAP_FAILED)
        return false;
    madvise(data, (size_t)facts.st_size, MADV_DONTFORK);
    *mapping = (tow_mapping){data, (size_t)facts.st_size, facts.st_ino};
    mapping_total++;
    return true;
}

void tow_mapping_close(const tow_mapping *mapping)
{
    tow_host_mapping_unmap(mapping->data, mapping->size);
    mapping_total--;
}
