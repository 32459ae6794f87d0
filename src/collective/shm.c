/* A group's shared segment, and the doorbells that wake its ranks.
 *
 * Each local rank has an abstract datagram socket. Local rank 0 makes a sealed memfd and sends it
 * to the others, with a password, since anyone on the host can send to such a socket. */
#include "collective/shm.h"

#include "core/memfd.h"
#include "peer/conn_manager.h"
#include "peer/hmac.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum { DATAGRAMS_PER_LOOK = 1024 };

static size_t memory_size(const tow_coll_shm *shm)
{
    return sizeof *shm->memory + (size_t)shm->size * sizeof *shm->memory->buffers;
}

static bool find_doorbell(const tow_group *group, int rank, tow_doorbell *doorbell)
{
    const tow_rank_info *rank_info = group->members[rank].rank_info;
    tow_address address;
    if (tow_address_decode(rank_info->address, rank_info->address_size, &address) != TOW_OK)
        return false;
    uint64_t words[1 + TOW_SECRET_SIZE / 8] = {tow_group_acceptor_key(group, rank_info->nonce)};
    memcpy(words + 1, address.secret, TOW_SECRET_SIZE);
    /* Whoever reads the store knows `words`, so they must not suffice where a token was given. */
    const char *token = group->mailbox->cm->config->token;
    tow_digest digest =
        tow_hmac(token ? token : "", token ? strlen(token) : 0, words, sizeof words);
    memcpy(doorbell, &digest, sizeof *doorbell);
    return true;
}

static socklen_t name_of(const tow_coll_shm *shm, int local_rank, struct sockaddr_un *name)
{
    return tow_unix_name(shm->doorbells[local_rank].name, name);
}

static void answer_doorbell(tow_source *source)
{
    tow_coll_shm *shm = TOW_CONTAINER_OF(source, tow_coll_shm, socket);
    char ring;
    if (recv(source->fd, &ring, 1, MSG_DONTWAIT) >= 0)
        tow_group_schedule(shm->group);
}

bool tow_coll_shm_open(tow_group *group, const int *ranks, int size)
{
    tow_coll_shm *shm = calloc(1, sizeof *shm + (size_t)size * sizeof *ranks);
    if (!shm)
        return false;
    group->shm = shm;
    shm->group = group;
    shm->size = size;
    shm->socket = (tow_source){-1, answer_doorbell};
    shm->doorbells = calloc((size_t)size, sizeof *shm->doorbells);
    for (int local_rank = 0; local_rank < size; local_rank++) {
        shm->ranks[local_rank] = ranks[local_rank];
        shm->local_rank = ranks[local_rank] == group->rank ? local_rank : shm->local_rank;
        if (!shm->doorbells ||
            !find_doorbell(group, ranks[local_rank], &shm->doorbells[local_rank]))
            return false;
    }
    struct sockaddr_un name;
    socklen_t length = name_of(shm, shm->local_rank, &name);
    shm->socket.fd = tow_socket_adopt(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    return shm->socket.fd >= 0 && bind(shm->socket.fd, (struct sockaddr *)&name, length) == 0;
}

static bool map(tow_coll_shm *shm, int fd)
{
    struct stat facts;
    size_t size = memory_size(shm);
    if (!tow_memfd_is_sealed(fd, &facts) || (size_t)facts.st_size != size)
        return false;
    shm->memory = tow_memfd_map(fd, size);
    return shm->memory && tow_source_watch(shm->group->engine, &shm->socket, EPOLLIN) == TOW_OK;
}

static bool send_memory(tow_coll_shm *shm, int local_rank, int fd)
{
    struct sockaddr_un name;
    struct iovec password = {&shm->doorbells[local_rank].password, sizeof(uint64_t)};
    struct msghdr message = {.msg_name = &name,
                             .msg_namelen = name_of(shm, local_rank, &name),
                             .msg_iov = &password,
                             .msg_iovlen = 1};
    return tow_send_with_fd(shm->socket.fd, message, fd, MSG_DONTWAIT) > 0;
}

bool tow_coll_shm_export(tow_coll_shm *shm)
{
    if (shm->local_rank)
        return true;
    int fd = tow_memfd_create("towline-group", memory_size(shm), F_SEAL_SEAL);
    if (fd < 0)
        return false;
    bool exported = map(shm, fd);
    for (int local_rank = 1; exported && local_rank < shm->size; local_rank++)
        exported = send_memory(shm, local_rank, fd);
    close(fd);
    return exported;
}

bool tow_coll_shm_import(tow_coll_shm *shm)
{
    for (int i = 0; !shm->memory && i < DATAGRAMS_PER_LOOK; i++) {
        uint64_t password = 0;
        int fd;
        if (tow_recv_with_fd(shm->socket.fd, &password, sizeof password, MSG_DONTWAIT, &fd) < 0)
            return false;
        if (fd < 0)
            continue;
        bool genuine = password == shm->doorbells[shm->local_rank].password;
        bool mapped = genuine && map(shm, fd);
        close(fd);
        if (genuine)
            return mapped;
    }
    return shm->memory;
}

void tow_coll_shm_close(tow_group *group)
{
    tow_coll_shm *shm = group->shm;
    if (!shm)
        return;
    if (shm->socket.fd >= 0)
        tow_source_stop(group->engine, &shm->socket);
    tow_socket_close(&shm->socket.fd);
    if (shm->memory)
        munmap(shm->memory, memory_size(shm));
    free(shm->doorbells);
    free(shm);
    group->shm = NULL;
}

/* Wakes a rank that waits for this one. If the datagram is lost, its next tick finds the mark. */
TOW_NOINLINE static void ring(tow_coll_shm *shm, int local_rank)
{
    struct sockaddr_un name;
    uint16_t us = (uint16_t)(shm->local_rank + 1);
    if (!atomic_compare_exchange_strong(&shm->memory->waits_for[local_rank], &us, 0))
        return;
    socklen_t length = name_of(shm, local_rank, &name);
    sendto(shm->socket.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, (struct sockaddr *)&name, length);
    shm->poll_flags |= TOW_PEER_WOKEN;
}

void tow_coll_shm_publish(tow_coll_shm *shm, uint64_t stamp, bool bulky)
{
    TOW_ASSERT(!shm->waiting);
    tow_shm_buffer *buffer = tow_coll_shm_ours(shm);
    shm->mark = tow_mix(stamp, ++shm->round);
    shm->seen = 0;
    shm->waiting = true;
    shm->poll_flags = bulky ? TOW_EXPECTING : TOW_IDLE;
    atomic_store(&buffer->mark, shm->mark);
    for (int local_rank = 0; local_rank < shm->size; local_rank++)
        if (atomic_load(&shm->memory->waits_for[local_rank]) == shm->local_rank + 1)
            ring(shm, local_rank);
}

bool tow_coll_shm_arm(tow_coll_shm *shm)
{
    if (!shm->waiting)
        return true;
    while (!tow_coll_shm_arrived(shm)) {
        int awaited = shm->seen;
        shm->sleeping = true;
        atomic_store(&shm->memory->waits_for[shm->local_rank], (uint16_t)(awaited + 1));
        if (!tow_coll_shm_arrived(shm) && shm->seen == awaited)
            return true;
    }
    tow_coll_shm_disarm(shm);
    return false;
}

void tow_coll_shm_disarm(tow_coll_shm *shm)
{
    if (shm->sleeping)
        atomic_store_explicit(&shm->memory->waits_for[shm->local_rank], 0, memory_order_relaxed);
    shm->sleeping = false;
}
