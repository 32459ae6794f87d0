/* Opening and closing doors: listeners, and what stands behind a node's address. */
#include "peer/door.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define PAUSE (10 * TOW_MS)

void tow_doors_keep_spare(tow_roster *roster)
{
    if (roster->spare < 0)
        roster->spare = eventfd(0, EFD_CLOEXEC);
}

static void watch_doors(tow_roster *roster, uint32_t events)
{
    TOW_LIST_EACH (entry, &roster->doors)
        tow_source_watch(roster->engine, &TOW_OWNER(entry, tow_door, link)->source, events);
}

static void resume(tow_timer *timer)
{
    tow_roster *roster = TOW_OWNER(timer, tow_roster, reopen);
    tow_doors_keep_spare(roster);
    watch_doors(roster, EPOLLIN);
}

void tow_doors_pause(tow_roster *roster)
{
    watch_doors(roster, 0);
    tow_timer_start(roster->engine, &roster->reopen, PAUSE, resume);
}

static void close_door(tow_door *door)
{
    tow_list_remove(&door->link);
    tow_source_stop(door->roster->engine, &door->source);
    /* A child that is between its fork and its exec would keep the port. */
    shutdown(door->source.fd, SHUT_RDWR);
    tow_socket_close(&door->source.fd);
    if (door->listener) {
        door->listener->door = NULL;
        tow_listener_unref(door->listener);
    }
    free(door);
}

void tow_doors_close(tow_roster *roster)
{
    TOW_LIST_EACH (entry, &roster->doors)
        close_door(TOW_OWNER(entry, tow_door, link));
    tow_visitors_dismiss(roster);
    tow_timer_stop(roster->engine, &roster->reopen);
    tow_socket_close(&roster->spare);
}

/* Takes the socket over. */
static tow_status add_door(tow_roster *roster, int socket, tow_door **added)
{
    tow_door *door = malloc(sizeof *door);
    if (!door) {
        tow_socket_close(&socket);
        return tow_fail_memory();
    }
    *door = (tow_door){.source = {socket, tow_door_admit}, .roster = roster};
    tow_list_append(&roster->doors, &door->link);
    tow_status status = tow_source_watch(roster->engine, &door->source, EPOLLIN);
    if (status != TOW_OK) {
        close_door(door);
        return status;
    }
    tow_doors_keep_spare(roster);
    *added = door;
    return TOW_OK;
}

/* Returns a listening socket, or -1 with errno set. */
static int bind_and_listen(const struct sockaddr *address, socklen_t size)
{
    int fd = tow_socket_open(address->sa_family), on = 1, off = 0;
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(fd, address, size) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int error = errno;
    tow_socket_close(&fd);
    errno = error;
    return -1;
}

static tow_status open_local_door(tow_roster *roster)
{
    if (!(roster->config->transports & TOW_USE_SHM))
        return TOW_OK;
    TOW_LIST_EACH (entry, &roster->doors)
        if (TOW_OWNER(entry, tow_door, link)->local)
            return TOW_OK;
    struct sockaddr_un name;
    socklen_t size = tow_unix_name(roster->instance, &name);
    int fd = bind_and_listen((struct sockaddr *)&name, size);
    tow_door *door;
    tow_status status = fd < 0 ? tow_fail_errno("listen") : add_door(roster, fd, &door);
    if (status == TOW_OK)
        door->local = true;
    return status;
}

/* What a listener and the node's address both need. */
static tow_status prepare_for_callers(tow_roster *roster)
{
    if (roster->closed)
        return tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    tow_status status = tow_auth_prepare(&roster->auth, roster->config);
    return status == TOW_OK ? open_local_door(roster) : status;
}

static tow_status explain_binding(const tow_place *place)
{
    int error = errno;
    char text[TOW_PLACE_TEXT];
    tow_place_format(place, text);
    errno = error;
    const char *why =
        error == EADDRINUSE ? "the port is in use. Stop what has it, or let port 0 pick a free one"
        : error == EACCES   ? "this user may not. Take a port above 1023"
        : error == EADDRNOTAVAIL || error == EAFNOSUPPORT || error == EINVAL
            ? "no interface of this host has that address. `ip address` lists those that do"
            : NULL;
    return why ? tow_fail(TOW_CONNECT_ERROR, "cannot listen on %s: %s", text, why)
               : tow_fail_errno("listen");
}

/* Sets the port of `place` to the one that it got. */
static tow_status open_door(tow_roster *roster, tow_place *place, tow_door **door)
{
    int fd = bind_and_listen(&place->any, tow_place_size(place));
    if (fd < 0)
        return explain_binding(place);
    if (!tow_socket_end(fd, true, place)) {
        tow_status status = tow_fail_errno("learn a socket's address");
        tow_socket_close(&fd);
        return status;
    }
    tow_status status = add_door(roster, fd, door);
    if (status == TOW_OK)
        (*door)->loopback = tow_place_is_loopback(place);
    return status;
}

/* On a wildcard, a listener goes by the address that others are most likely to reach. */
static void name_listener(tow_listener *listener, const tow_place *bound, const tow_places *own)
{
    tow_place shown = *bound;
    bool settled = !tow_place_is_wildcard(bound);
    for (size_t i = 0; i < own->count && !settled; i++) {
        if (bound->any.sa_family == AF_INET && own->at[i].any.sa_family != AF_INET)
            continue;
        shown = own->at[i];
        shown.v4.sin_port = bound->v4.sin_port;
        settled = !tow_place_is_loopback(&shown);
    }
    tow_place_format(&shown, listener->address);
    tow_place_host(&shown, listener->host);
    listener->port = tow_place_port(&shown);
}

/* Where to try to listen, in order. IPv4 goes first for a name, since more callers can reach it. */
static tow_status find_places(const char *address, tow_places *places)
{
    tow_target target;
    tow_status status = tow_target_parse(address ? address : "127.0.0.1:0", &target);
    if (status != TOW_OK)
        return status;
    if (!*target.host) {
        *places = (tow_places){2,
                               {{.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(target.port)}},
                                {.v4 = {.sin_family = AF_INET, .sin_port = htons(target.port)}}}};
        return TOW_OK;
    }
    status = tow_target_resolve(&target, false, places);
    for (size_t i = 1; status == TOW_OK && i < places->count; i++) {
        tow_place first = places->at[0];
        if (first.any.sa_family != AF_INET && places->at[i].any.sa_family == AF_INET) {
            places->at[0] = places->at[i];
            places->at[i] = first;
        }
    }
    return status;
}

static tow_status open_listener(tow_roster *roster, tow_places *places, const tow_places *own,
                                tow_listener *listener)
{
    tow_status status = prepare_for_callers(roster);
    if (status != TOW_OK)
        return status;
    tow_place *place = places->at;
    /* A port that is taken on one of a name's addresses is taken: callers would reach the other. */
    while ((status = open_door(roster, place, &listener->door)) == TOW_CONNECT_ERROR &&
           errno != EADDRINUSE && place + 1 < places->at + places->count)
        place++;
    if (status != TOW_OK)
        return status;
    listener->door->listener = listener;
    name_listener(listener, place, own);
    tow_engine_retain(roster->engine);
    tow_log(roster->engine, TOW_LOG_INFO, "listening on %s", listener->address);
    return TOW_OK;
}

tow_status tow_roster_listen(tow_roster *roster, const char *address, tow_listener **listener)
{
    tow_places places, own = {0};
    tow_status status = find_places(address, &places);
    if (status == TOW_OK && tow_place_is_wildcard(places.at))
        status = tow_host_places(roster->config, &own);
    if (status != TOW_OK)
        return status;
    tow_listener *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_listener){.roster = roster, .references = 2};
    status = tow_random(&made->id, sizeof made->id);
    made->id |= 1; /* 0 stands for none. */
    if (status == TOW_OK)
        status = tow_engine_enter(roster->engine);
    if (status == TOW_OK) {
        status = open_listener(roster, &places, &own, made);
        int error = errno;
        tow_engine_unlock(roster->engine);
        errno = error;
    }
    if (status == TOW_OK)
        *listener = made;
    else
        free(made);
    return status;
}

static bool listens_on_loopback_alone(const tow_roster *roster)
{
    bool any = false;
    TOW_LIST_EACH (entry, &roster->doors) {
        const tow_door *door = TOW_OWNER(entry, tow_door, link);
        if (door->listener && !door->loopback)
            return false;
        any |= door->listener != NULL;
    }
    return any;
}

static void close_address_doors(tow_roster *roster)
{
    TOW_LIST_EACH (entry, &roster->doors) {
        tow_door *door = TOW_OWNER(entry, tow_door, link);
        if (!door->local && !door->listener)
            close_door(door);
    }
}

static tow_status make_address(tow_roster *roster)
{
    tow_places own = {0};
    tow_status status = prepare_for_callers(roster);
    if (status == TOW_OK && (roster->config->transports & TOW_USE_NETWORK))
        status = tow_host_places(roster->config, &own);
    tow_address address = {.instance = roster->instance};
    if (status == TOW_OK)
        status = tow_host_id(&address.host);
    bool loopback_alone = listens_on_loopback_alone(roster);
    for (size_t i = 0; status == TOW_OK && i < own.count; i++) {
        tow_door *door;
        if (loopback_alone && !tow_place_is_loopback(&own.at[i]))
            continue;
        status = open_door(roster, &own.at[i], &door);
        if (status == TOW_OK)
            address.places.at[address.places.count++] = own.at[i];
        else if (status == TOW_CONNECT_ERROR && errno != EADDRINUSE)
            status = TOW_OK; /* An IPv6 address is listed before it can be used. */
    }
    if (status != TOW_OK)
        close_address_doors(roster);
    memcpy(address.secret, roster->secret, sizeof address.secret);
    if (status == TOW_OK)
        roster->address_size = tow_address_encode(&address, roster->address);
    return status;
}

tow_status tow_roster_address(tow_roster *roster, const void **address, size_t *size)
{
    tow_status status = tow_engine_enter(roster->engine);
    if (status != TOW_OK)
        return status;
    if (!roster->address_size || roster->closed)
        status = make_address(roster);
    if (status == TOW_OK) {
        *address = roster->address;
        *size = roster->address_size;
    }
    tow_engine_unlock(roster->engine);
    return status;
}

tow_listener *tow_doors_find_listener(const tow_roster *roster, uint64_t id)
{
    TOW_LIST_EACH (entry, &roster->doors) {
        tow_listener *listener = TOW_OWNER(entry, tow_door, link)->listener;
        if (listener && listener->id == id)
            return listener;
    }
    return NULL;
}

tow_status tow_listener_close(tow_listener *listener, const tow_op_options *options, tow_op **op)
{
    tow_engine *engine = listener->roster->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    if (listener->door)
        close_door(listener->door);
    return tow_op_leave(engine, &tow_op_done, op);
}
