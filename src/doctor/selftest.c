/* Two processes connect over one link, and one echoes what the other sends. */
#include "core/list.h"
#include "core/process.h"
#include "doctor/doctor.h"
#include "peer/address.h"

#include <stdlib.h>
#include <string.h>
#include <towline/towline.h>

enum { LARGEST = 8 << 20 };

/* These lie on both sides of the eager limit. */
static const size_t sizes[] = {0, 8, 32 << 10, (32 << 10) + 1, LARGEST};

typedef struct test {
    bool local;
    char token[40];
    char address[TOW_ADDRESS_MAX]; /* A node's if `local`, and otherwise a listener's. */
    size_t address_size;
    tow_transport used;
} test;

/* Whatever the settings say, the node stays on loopback, and has a random token. */
static tow_status make_node(const tow_doctor *doctor, const test *run, tow_node **node)
{
    tow_node_options options = TOW_NODE_OPTIONS_INIT;
    options.token = run->token;
    options.interfaces = "lo";
    options.encrypt = doctor->config.encrypt ? 1 : -1;
    options.transports = run->local ? "shm" : "tcp";
    options.peer_timeout = 60; /* The check's deadline comes first. */
    options.unexpected_limit = doctor->config.unexpected_limit;
    return tow_node_create(&options, node);
}

/* Waits for `*op`, if the call that gave `started` has made one. */
static tow_status finish(tow_status started, tow_op **op)
{
    if (started != TOW_OK)
        return started;
    tow_status status = tow_op_wait(*op);
    return status == TOW_OK ? TOW_OK : tow_fail(status, "%s", tow_op_error(*op));
}

static tow_status publish_address(tow_node *node, test *run)
{
    const void *address = "";
    tow_listener *listener = NULL;
    tow_status status = run->local ? tow_node_address(node, &address, &run->address_size)
                                   : tow_node_listen(node, "127.0.0.1:0", &listener);
    if (status == TOW_OK && run->local)
        memcpy(run->address, address, run->address_size);
    else if (status == TOW_OK)
        tow_format(run->address, sizeof run->address, "%s", tow_listener_address(listener));
    return status;
}

static tow_status echo(const tow_doctor *doctor, int socket, void *notes)
{
    tow_node *node;
    tow_op *received, *sent;
    tow_status status = make_node(doctor, notes, &node);
    if (status == TOW_OK)
        status = publish_address(node, notes);
    if (status == TOW_OK)
        tow_subprocess_check_ready(socket);
    for (size_t i = 0; status == TOW_OK && i < TOW_COUNT(sizes); i++) {
        status = finish(tow_node_recv(node, NULL, 0, i, TOW_EXACT_TAG, NULL, &received), &received);
        if (status != TOW_OK)
            break;
        tow_buffer data = tow_host_buffer(tow_op_data(received), tow_op_message(received)->size);
        status = finish(tow_peer_send(tow_op_peer(received), &data, 1, i, NULL, &sent), &sent);
    }
    if (status == TOW_OK)
        tow_subprocess_check_await(socket);
    return status;
}

static tow_status round_trip(tow_peer *peer, uint64_t tag, tow_buffer data)
{
    tow_op *op;
    tow_status status = finish(tow_peer_send(peer, &data, 1, tag, NULL, &op), &op);
    if (status == TOW_OK)
        status = finish(tow_peer_recv(peer, NULL, 0, tag, TOW_EXACT_TAG, NULL, &op), &op);
    if (status == TOW_OK && (tow_op_message(op)->size != data.size ||
                             memcmp(tow_op_data(op), data.data, data.size) != 0))
        return tow_fail(TOW_MISMATCH, "a message of %zu bytes came back changed", data.size);
    return status;
}

static tow_status exchange(tow_peer *peer)
{
    uint32_t *words = malloc(LARGEST);
    if (!words)
        return tow_fail_memory();
    tow_status status = TOW_OK;
    for (size_t i = 0; status == TOW_OK && i < TOW_COUNT(sizes); i++) {
        for (size_t at = 0; at * sizeof *words < sizes[i]; at++)
            words[at] = (uint32_t)(at + i) * 2654435761U;
        status = round_trip(peer, i, tow_host_buffer(words, sizes[i]));
    }
    free(words);
    return status;
}

static tow_status call(const tow_doctor *doctor, int socket, void *notes)
{
    test *run = notes;
    tow_node *node;
    tow_op *op;
    tow_status status = tow_subprocess_check_await(socket);
    if (status == TOW_OK)
        status = make_node(doctor, run, &node);
    if (status != TOW_OK)
        return status;
    status = run->local ? tow_node_connect_address(node, run->address, run->address_size, NULL, &op)
                        : tow_node_connect(node, run->address, NULL, &op);
    status = finish(status, &op);
    if (status != TOW_OK)
        return status;
    const tow_transport *transports;
    if (tow_peer_transports(tow_op_peer(op), &transports))
        run->used = *transports;
    return exchange(tow_op_peer(op));
}

void tow_examine_link(tow_doctor *doctor, unsigned transport)
{
    test run = {.local = transport == TOW_USE_SHM};
    const char *topic = run.local ? "test-shm" : "test-tcp";
    unsigned long long secret[2] = {0};
    tow_status status = tow_random(secret, sizeof secret);
    tow_format(run.token, sizeof run.token, "%016llx%016llx", secret[0], secret[1]);
    if (status == TOW_OK)
        status = tow_subprocess_check_run(doctor,
                                          &(tow_subprocess_check){call, echo, &run, sizeof run, 0});
    if (status == TOW_OK)
        tow_doctor_report(doctor, TOW_VERDICT_OK, topic, NULL,
                          "two processes exchanged messages of 0 bytes to %d MiB over %s/%s",
                          LARGEST >> 20, run.used.name, run.used.device);
    else
        tow_doctor_report(
            doctor, TOW_VERDICT_FAILED, topic,
            run.local ? "Cure the findings above, and let any sandbox allow memfd_create and "
                        "abstract Unix sockets. TOWLINE_TRANSPORTS=tcp needs neither"
                      : "Cure the findings above, bring loopback up (`ip link set lo up`), "
                        "and let any firewall pass it",
            "%s", tow_last_error());
}
