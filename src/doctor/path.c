/* Tests the path to a listener, one step at a time, so that the first failure names the obstacle.
 */
#include "doctor/doctor.h"
#include "node/node.h"
#include "peer/connect.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>

typedef struct path {
    tow_doctor doctor;
    tow_node *node;
    tow_host_port target;
    tow_sockaddrs sockaddrs;
    uint64_t instance; /* Of the node that the first handshake reached. */
} path;

static bool report_failure(path *test, const char *topic, const char *cure)
{
    tow_doctor_report(&test->doctor, TOW_VERDICT_FAILED, topic, cure, "%s", tow_last_error());
    return false;
}

static bool test_name(path *test)
{
    if (tow_host_port_resolve(&test->target, false, &test->sockaddrs) != TOW_OK)
        return report_failure(test, "name", "Try `getent hosts` with that name, on this host");
    char list[TOW_SOCKADDRS_MAX * TOW_SOCKADDR_TEXT] = "", host[TOW_SOCKADDR_TEXT];
    for (size_t i = 0; i < test->sockaddrs.count; i++) {
        size_t length = strlen(list);
        tow_sockaddr_host(&test->sockaddrs.at[i], host);
        tow_format(list + length, sizeof list - length, "%s%s", i ? ", " : "", host);
    }
    tow_doctor_report(&test->doctor, TOW_VERDICT_OK, "name", NULL, "%s", list);
    return true;
}

/* Returns 0, or the errno of a plain TCP connection. */
static int try_sockaddr(const path *test, const tow_sockaddr *sockaddr, tow_interface *interface)
{
    int fd = tow_socket_open(sockaddr->any.sa_family), error = 0;
    int milliseconds = (int)TOW_MIN(test->node->config.peer_timeout / TOW_MS, INT_MAX);
    if (fd < 0 ||
        (connect(fd, &sockaddr->any, tow_sockaddr_size(sockaddr)) != 0 && errno != EINPROGRESS))
        error = errno;
    else if (poll(&(struct pollfd){fd, POLLOUT, 0}, 1, milliseconds) <= 0)
        error = ETIMEDOUT;
    else
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (!error)
        tow_interface_find(fd, interface);
    tow_socket_close(&fd);
    return error;
}

static bool test_port(path *test)
{
    char text[TOW_SOCKADDR_TEXT] = "";
    int error = 0;
    for (size_t i = 0; i < test->sockaddrs.count; i++) {
        tow_interface interface = {0};
        int result = try_sockaddr(test, &test->sockaddrs.at[i], &interface);
        if (!result || error != ECONNREFUSED) {
            error = result;
            tow_sockaddr_format(&test->sockaddrs.at[i], text);
        }
        if (!error) {
            tow_doctor_report(&test->doctor, TOW_VERDICT_OK, "port", NULL,
                              "a plain TCP connection reaches %s, by the interface %s", text,
                              interface.name);
            return true;
        }
    }
    if (error == ECONNREFUSED) {
        tow_set_error("%s refuses connections: nothing listens there, or a firewall rejects", text);
        return report_failure(test, "port",
                              "Start the listener, on \":port\" and not on loopback. If it runs in "
                              "a container, publish its port");
    }
    if (error == ETIMEDOUT) {
        tow_set_error("nothing answers at %s: a firewall drops packets, or the host is down", text);
        return report_failure(test, "port", "Check the address, and open that TCP port");
    }
    tow_set_error("%s is unreachable: %s", text, strerror(error));
    return report_failure(test, "port", "Check the address, and the route with `ip route get`");
}

/* Connects, with `padding` bytes in the first frame each way. The node keeps the peer. */
static tow_status connect_once(path *test, uint64_t padding, tow_peer **peer)
{
    tow_engine *engine = &test->node->engine;
    tow_op_settings settings = {.timeout = test->node->config.peer_timeout};
    tow_conn_private_data private_data = {TOW_PATH_TEST_KEY, padding, true, ""};
    tow_op *op;
    tow_engine_lock(engine);
    tow_status status = tow_op_leave(
        engine, tow_cm_connect(&test->node->cm, &test->target, NULL, &private_data, &settings),
        &op);
    if (status != TOW_OK)
        return status;
    status = tow_op_wait(op);
    if (status == TOW_OK)
        *peer = tow_peer_retain(op->message.peer);
    else
        tow_set_error("%s", tow_op_error(op));
    tow_op_release(op);
    return status;
}

static bool test_handshake(path *test)
{
    tow_peer *peer;
    uint64_t began = tow_now();
    tow_status status = connect_once(test, 0, &peer);
    if (status != TOW_OK)
        return report_failure(test, "handshake",
                              status == TOW_AUTH_ERROR
                                  ? "Run this with the program's user and TOWLINE_TOKEN"
                                  : "Check that this is a towline listener of the same release, "
                                    "and that any proxy on the way passes plain TCP");
    tow_doctor_report(&test->doctor, TOW_VERDICT_OK, "handshake", NULL,
                      "took %.1f ms; the link is %s on %s, and the peer is %s",
                      tow_to_seconds(tow_now() - began) * 1e3, peer->transports[0].name,
                      peer->transports[0].device, peer->trusted ? "trusted" : "not trusted");
    test->instance = peer->instance;
    tow_peer_release(peer);
    return true;
}

static void test_full_packets(path *test)
{
    tow_peer *peer;
    tow_status status = connect_once(test, TOW_PAYLOAD_MAX, &peer);
    if (status != TOW_OK) {
        tow_set_error("small packets pass, but %d KiB did not (%s)", TOW_PAYLOAD_MAX >> 10,
                      tow_last_error());
        report_failure(test, "packets",
                       "The MTU is probably larger than the path takes. Lower it on both hosts, or "
                       "set net.ipv4.tcp_mtu_probing=1");
        return;
    }
    tow_doctor_report(&test->doctor, TOW_VERDICT_OK, "packets", NULL, "%d KiB passed each way",
                      TOW_PAYLOAD_MAX >> 10);
    if (peer->instance != test->instance)
        tow_doctor_report(&test->doctor, TOW_VERDICT_NOTE, "balancer",
                          "For data sockets, give the balancer affinity by client address",
                          "two connections reached different nodes, so large transfers may have "
                          "to share the control socket");
    tow_peer_release(peer);
}

static bool read_target(path *test, const char *text)
{
    tow_host_port *target = &test->target;
    tow_status status = tow_host_port_parse(text, target);
    if (status == TOW_OK && !(*target->host && (target->port || target->is_path)))
        status = tow_fail(TOW_INVALID, "\"%s\" lacks a host or a port", text);
    return status == TOW_OK || report_failure(test, "name", "Give a listener's address");
}

bool tow_doctor_connect(const tow_node_options *options, const char *target,
                        tow_finding_handler handler, void *context)
{
    path test = {.doctor = {.options = options, .handler = handler, .context = context}};
    if (!read_target(&test, target ? target : ""))
        return false;
    if (tow_node_create(options, &test.node) != TOW_OK)
        return report_failure(&test, "settings",
                              "Correct or unset that TOWLINE_ variable: no node starts with it");
    if ((test.target.is_path || (test_name(&test) && test_port(&test))) && test_handshake(&test))
        test_full_packets(&test);
    tow_node_destroy(test.node);
    return !test.doctor.failed;
}
