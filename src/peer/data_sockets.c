/* When data sockets are opened, how many, and by which paths. */
#include "peer/data_sockets.h"

#include "peer/conn_manager.h"
#include "peer/listen_socket.h"

static bool names_several_interfaces(const tow_config *config)
{
    const char *list = config->interfaces;
    unsigned count = 0;
    for (char word[TOW_WORD_MAX]; tow_next_word(&list, word, sizeof word);)
        count += strcmp(word, "lo") != 0 && if_nametoindex(word);
    return count > 1;
}

static bool make_state(tow_peer *peer)
{
    tow_data_sockets *state = peer->data_sockets = calloc(1, sizeof *state);
    if (!state)
        return false;
    tow_list_init(&state->joins);
    for (size_t i = 0; i < TOW_COUNT(state->held); i++)
        state->held[i] = -1;
    return true;
}

void tow_data_sockets_close(tow_peer *peer)
{
    if (!peer->data_sockets)
        return;
    tow_data_socket_cancel_joins(peer);
    for (size_t i = 0; i < TOW_COUNT(peer->data_sockets->held); i++)
        tow_socket_close(&peer->data_sockets->held[i]);
    free(peer->data_sockets);
    peer->data_sockets = NULL;
}

/* The query holds the address that the caller connected to, and whether it names interfaces. */
static void on_demand(void *user)
{
    tow_peer *peer = user;
    tow_sockaddr theirs;
    if (peer->state != TOW_PEER_OPEN ||
        !tow_socket_end(tow_tcp_control_socket(peer->link), false, &theirs) || !make_state(peer))
        return;
    tow_frame query = {
        .paths_query = {TOW_FRAME_PATHS_QUERY,
                        .several_interfaces = names_several_interfaces(peer->cm->config)}};
    tow_peer_signal(peer, &query, &theirs, sizeof theirs);
}

void tow_data_sockets_await_demand(tow_peer *peer)
{
    if (peer->state == TOW_PEER_OPEN && tow_tcp_control_socket(peer->link) >= 0)
        tow_tcp_watch_demand(peer->link, on_demand);
}

/* A caller that came through NAT or a proxy is given no way around it. */
static void list_own_paths(tow_peer *peer, const tow_sockaddr *called, tow_sockaddrs *paths)
{
    tow_sockaddr ours;
    tow_sockaddrs own;
    if (!tow_socket_end(tow_tcp_control_socket(peer->link), true, &ours) ||
        tow_sockaddr_is_loopback(&ours) || !tow_sockaddr_covers(&ours, called) ||
        tow_host_sockaddrs(peer->cm->config, &own) != TOW_OK)
        return;
    for (size_t i = 0; i < own.count; i++) {
        own.at[i].v4.sin_port = ours.v4.sin_port;
        if (!tow_sockaddr_is_loopback(&own.at[i]) && tow_listen_socket_find(peer->cm, &own.at[i]))
            tow_sockaddrs_add(paths, &own.at[i]);
    }
}

static void on_query(tow_peer *peer, const tow_frame *frame, const void *payload)
{
    tow_sockaddr called;
    tow_sockaddrs paths = {0};
    if (!make_state(peer))
        return;
    memcpy(&called, payload, sizeof called);
    if (frame->paths_query.several_interfaces || names_several_interfaces(peer->cm->config))
        list_own_paths(peer, &called, &paths);
    tow_peer_signal(peer, &(tow_frame){.kind = TOW_FRAME_PATHS}, paths.at,
                    paths.count * sizeof *paths.at);
}

/* Finds the interface by which this host reaches `sockaddr`. False if there is none, or if that is
 * an address of this host. No packet is sent. */
static bool find_route(const tow_sockaddr *sockaddr, tow_interface *interface)
{
    int fd = tow_socket_adopt(socket(sockaddr->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    bool routed = fd >= 0 && connect(fd, &sockaddr->any, tow_sockaddr_size(sockaddr)) == 0;
    if (routed)
        tow_interface_find(fd, interface);
    tow_socket_close(&fd);
    return routed && !tow_sockaddr_same_host(sockaddr, &interface->sockaddr);
}

/* Keeps one of the callee's addresses for each allowed interface of this host. The control socket's
 * comes first, since it is known to work. */
static void choose_paths(const tow_config *config, const tow_sockaddr *control,
                         const tow_sockaddrs *offered, tow_sockaddrs *chosen)
{
    tow_interface used[TOW_SOCKADDRS_MAX] = {0};
    for (int is_control = 1; is_control >= 0; is_control--) {
        for (size_t i = 0; i < offered->count; i++) {
            tow_interface *interface = &used[chosen->count];
            bool usable = tow_sockaddr_same_host(&offered->at[i], control) == is_control &&
                          find_route(&offered->at[i], interface) &&
                          tow_config_allows(config, interface->name);
            for (size_t j = 0; usable && j < chosen->count; j++)
                usable = strcmp(used[j].name, interface->name) != 0;
            if (usable)
                tow_sockaddrs_add(chosen, &offered->at[i]);
        }
    }
}

/* There is a socket for each I/O thread, and the same number on every path. */
static void on_paths(tow_peer *peer, const void *payload, size_t size)
{
    tow_sockaddr control;
    tow_sockaddrs offered = {.count = size / sizeof control}, paths = {0};
    peer->data_sockets->has_paths = true;
    if (peer->state != TOW_PEER_OPEN ||
        !tow_socket_end(tow_tcp_control_socket(peer->link), false, &control))
        return;
    memcpy(offered.at, payload, size);
    if (peer->trusted)
        choose_paths(peer->cm->config, &control, &offered, &paths);
    if (!paths.count)
        tow_sockaddrs_add(&paths, &control);
    size_t each = TOW_MAX(peer->engine->io.thread_limit / paths.count, 1);
    for (unsigned i = 0; i < TOW_MIN(each * paths.count, TOW_TCP_DATA_SOCKETS_MAX); i++)
        tow_data_socket_join(peer, &paths.at[i % paths.count], i);
}

/* The caller may be sending on the socket already, so there is no way back. */
static void on_data_socket(tow_peer *peer, int *held)
{
    if (tow_tcp_add_data_socket(peer->link, *held) == TOW_OK)
        *held = -1;
    else
        tow_link_break(peer->link, "%s", tow_last_error());
}

bool tow_data_sockets_on_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                               size_t size)
{
    tow_data_sockets *state = peer->data_sockets;
    if (frame->kind == TOW_FRAME_PATHS_QUERY && peer->called_us && !state &&
        size == sizeof(tow_sockaddr) && tow_tcp_control_socket(peer->link) >= 0)
        on_query(peer, frame, payload);
    else if (frame->kind == TOW_FRAME_PATHS && !peer->called_us && state && !state->has_paths &&
             size <= TOW_SOCKADDRS_MAX * sizeof(tow_sockaddr))
        on_paths(peer, payload, size);
    else if (frame->kind == TOW_FRAME_DATA_SOCKET && state &&
             frame->data_socket.index < TOW_COUNT(state->held) &&
             state->held[frame->data_socket.index] >= 0)
        on_data_socket(peer, &state->held[frame->data_socket.index]);
    else
        return false;
    return true;
}
