/* A stage's memory and its bells.
 *
 * Each seat has an abstract datagram socket. The first seat makes a sealed memfd and sends it to
 * the others, with a password, since anyone on the host can send to such a socket. */
#include "collective/stage.h"

#include "peer/hmac.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum { DATAGRAMS_PER_LOOK = 1024 };

typedef union parcel {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} parcel;

static size_t memory_size(const tow_stage *stage)
{
    return sizeof *stage->memory + (size_t)stage->size * sizeof *stage->memory->desks;
}

static bool find_bell(const tow_group *group, int rank, tow_bell *bell)
{
    const tow_card *card = group->members[rank].card;
    tow_address address;
    if (tow_address_decode(card->address, card->address_size, &address) != TOW_OK)
        return false;
    uint64_t words[1 + TOW_SECRET_SIZE / 8] = {tow_group_door(group, card->nonce)};
    memcpy(words + 1, address.secret, TOW_SECRET_SIZE);
    /* Whoever reads the store has those words, and they must not stand in for a given token. */
    const char *token = group->mailbox->roster.config->token;
    tow_digest digest =
        tow_hmac(token ? token : "", token ? strlen(token) : 0, words, sizeof words);
    memcpy(bell, &digest, sizeof *bell);
    return true;
}

static socklen_t name_of(const tow_stage *stage, int seat, struct sockaddr_un *name)
{
    return tow_unix_name(stage->bells[seat].name, name);
}

static void answer_bell(tow_source *source)
{
    tow_stage *stage = TOW_OWNER(source, tow_stage, socket);
    char ring;
    if (recv(source->fd, &ring, 1, MSG_DONTWAIT) >= 0)
        tow_group_stir(stage->group);
}

bool tow_stage_open(tow_group *group, const int *ranks, int size)
{
    tow_stage *stage = calloc(1, sizeof *stage + (size_t)size * sizeof *ranks);
    if (!stage)
        return false;
    group->stage = stage;
    stage->group = group;
    stage->size = size;
    stage->socket = (tow_source){-1, answer_bell};
    stage->bells = calloc((size_t)size, sizeof *stage->bells);
    for (int seat = 0; seat < size; seat++) {
        stage->ranks[seat] = ranks[seat];
        stage->seat = ranks[seat] == group->rank ? seat : stage->seat;
        if (!stage->bells || !find_bell(group, ranks[seat], &stage->bells[seat]))
            return false;
    }
    struct sockaddr_un name;
    socklen_t length = name_of(stage, stage->seat, &name);
    stage->socket.fd = tow_socket_adopt(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    return stage->socket.fd >= 0 && bind(stage->socket.fd, (struct sockaddr *)&name, length) == 0;
}

static bool map(tow_stage *stage, int fd)
{
    struct stat facts;
    size_t size = memory_size(stage);
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &facts) != 0 ||
        (size_t)facts.st_size != size)
        return false;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return false;
    madvise(memory, size, MADV_DONTFORK);
    stage->memory = memory;
    return tow_source_watch(stage->group->engine, &stage->socket, EPOLLIN) == TOW_OK;
}

static bool send_memory(tow_stage *stage, int seat, int fd)
{
    struct sockaddr_un name;
    parcel control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec password = {&stage->bells[seat].password, sizeof(uint64_t)};
    struct msghdr message = {.msg_name = &name,
                             .msg_namelen = name_of(stage, seat, &name),
                             .msg_iov = &password,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    return sendmsg(stage->socket.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

bool tow_stage_lend(tow_stage *stage)
{
    if (stage->seat)
        return true;
    int fd = memfd_create("towline-group", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return false;
    bool lent = ftruncate(fd, (off_t)memory_size(stage)) == 0 &&
                fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 &&
                map(stage, fd);
    for (int seat = 1; lent && seat < stage->size; seat++)
        lent = send_memory(stage, seat, fd);
    close(fd);
    return lent;
}

bool tow_stage_borrow(tow_stage *stage)
{
    for (int i = 0; !stage->memory && i < DATAGRAMS_PER_LOOK; i++) {
        uint64_t password = 0;
        parcel control = {0};
        int fd;
        /* Room for exactly one descriptor: the kernel closes any that a stranger adds. */
        struct msghdr message = {.msg_iov = &(struct iovec){&password, sizeof password},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = CMSG_LEN(sizeof fd)};
        if (recvmsg(stage->socket.fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0)
            return false;
        if (control.header.cmsg_len != CMSG_LEN(sizeof fd))
            continue;
        memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
        bool genuine = password == stage->bells[stage->seat].password;
        bool mapped = genuine && map(stage, fd);
        close(fd);
        if (genuine)
            return mapped;
    }
    return stage->memory;
}

void tow_stage_close(tow_group *group)
{
    tow_stage *stage = group->stage;
    if (!stage)
        return;
    if (stage->socket.fd >= 0)
        tow_source_stop(group->engine, &stage->socket);
    tow_socket_close(&stage->socket.fd);
    if (stage->memory)
        munmap(stage->memory, memory_size(stage));
    free(stage->bells);
    free(stage);
    group->stage = NULL;
}

/* If the datagram cannot go, the sleeper's next tick finds the mark. */
TOW_APART static void ring(tow_stage *stage, int seat)
{
    struct sockaddr_un name;
    uint16_t us = (uint16_t)(stage->seat + 1);
    if (!atomic_compare_exchange_strong(&stage->memory->waits_for[seat], &us, 0))
        return;
    socklen_t length = name_of(stage, seat, &name);
    sendto(stage->socket.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, (struct sockaddr *)&name, length);
    stage->outlook |= TOW_ROUSING;
}

void tow_stage_publish(tow_stage *stage, uint64_t stamp, bool bulky)
{
    tow_stage_desk *desk = tow_stage_ours(stage);
    stage->mark = tow_mix(stamp, ++stage->round);
    stage->seen = 0;
    stage->waiting = true;
    stage->outlook = bulky ? TOW_EXPECTING : TOW_IDLE;
    atomic_store(&desk->mark, stage->mark);
    for (int seat = 0; seat < stage->size; seat++)
        if (atomic_load(&stage->memory->waits_for[seat]) == stage->seat + 1)
            ring(stage, seat);
}

bool tow_stage_doze(tow_stage *stage)
{
    if (!stage->waiting)
        return true;
    while (!tow_stage_arrived(stage)) {
        int awaited = stage->seen;
        stage->dozing = true;
        atomic_store(&stage->memory->waits_for[stage->seat], (uint16_t)(awaited + 1));
        if (!tow_stage_arrived(stage) && stage->seen == awaited)
            return true;
    }
    tow_stage_rise(stage);
    return false;
}

void tow_stage_rise(tow_stage *stage)
{
    if (stage->dozing)
        atomic_store_explicit(&stage->memory->waits_for[stage->seat], 0, memory_order_relaxed);
    stage->dozing = false;
}
