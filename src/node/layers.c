/* The public calls that a node passes down to its layers, which do not know of nodes. */
#include "collective/group.h"
#include "core/custom_op.h"
#include "core/promise.h"
#include "discovery/directory.h"
#include "node/node.h"
#include "peer/connect.h"
#include "rpc/rpc.h"

#include <towline/call.h>
#include <towline/cuda.h>

tow_status tow_node_listen(tow_node *node, const char *address, tow_listener **listener)
{
    return tow_cm_listen(&node->cm, address, listener);
}

tow_status tow_node_address(tow_node *node, const void **address, size_t *size)
{
    return tow_cm_address(&node->cm, address, size);
}

double tow_node_peer_timeout(const tow_node *node)
{
    return tow_to_seconds(node->config.peer_timeout);
}

static tow_status connect_to(tow_node *node, const tow_host_port *target,
                             const tow_address *address, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_op_enter(&node->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    if (!settings.has_timeout)
        settings.timeout = TOW_CONNECT_TIMEOUT;
    tow_op *started = tow_cm_connect(&node->cm, target, address, NULL, &settings);
    return tow_op_leave(&node->engine, started, op);
}

tow_status tow_node_connect(tow_node *node, const char *target, const tow_op_options *options,
                            tow_op **op)
{
    tow_host_port parsed;
    tow_status status = tow_host_port_parse(target ? target : "", &parsed);
    if (status != TOW_OK)
        return status;
    if (!*parsed.host || !(parsed.port || parsed.is_path))
        return tow_fail(TOW_INVALID,
                        "\"%s\" has no %s: write \"host:port\", as in a listener's address", target,
                        *parsed.host ? "port" : "host");
    return connect_to(node, &parsed, NULL, options, op);
}

tow_status tow_node_connect_address(tow_node *node, const void *address, size_t size,
                                    const tow_op_options *options, tow_op **op)
{
    tow_address decoded;
    tow_status status = tow_address_decode(address, size, &decoded);
    return status == TOW_OK ? connect_to(node, NULL, &decoded, options, op) : status;
}

tow_status tow_node_accept(tow_node *node, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_op_enter(&node->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    return tow_op_leave(&node->engine, tow_cm_accept(&node->cm, &settings), op);
}

tow_status tow_node_promise(tow_node *node, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_op_enter(&node->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    return tow_op_leave(&node->engine, tow_promise_begin(&node->engine, &settings), op);
}

tow_status tow_node_custom_op(tow_node *node, const char *name, const tow_op_options *options,
                              tow_op **op, tow_op **stopping)
{
    tow_op_settings settings;
    tow_engine *engine = &node->engine;
    tow_status status = name ? tow_op_enter(engine, options, &settings)
                             : tow_fail(TOW_INVALID, "a custom op needs a name, not NULL");
    if (status != TOW_OK)
        return status;
    return tow_op_leave(engine, tow_custom_op_begin(engine, name, &settings, stopping), op);
}

tow_status tow_node_recv(tow_node *node, const tow_buffer *parts, size_t count, uint64_t tag,
                         uint64_t mask, const tow_op_options *options, tow_op **op)
{
    return tow_mailbox_recv(&node->mailbox, NULL, parts, count, tag, mask, options, op);
}

bool tow_node_probe(tow_node *node, uint64_t tag, uint64_t mask, uint64_t space,
                    tow_message *message)
{
    return tow_mailbox_probe(&node->mailbox, NULL, space, tag, mask, message);
}

tow_status tow_node_flush(tow_node *node, const tow_op_options *options, tow_op **op)
{
    return tow_mailbox_flush(&node->mailbox, options, op);
}

tow_status tow_node_expose(tow_node *node, const char *name, const tow_buffer *parts, size_t count,
                           bool writable, tow_region **region)
{
    return tow_regions_expose(&node->regions, name, parts, count, writable, region);
}

tow_status tow_node_serve(tow_node *node, const char *name)
{
    return tow_names_add(&node->cm, name, false);
}

tow_status tow_node_serve_gpu_tails(tow_node *node, const char *name)
{
    return tow_names_add(&node->cm, name, true);
}

void tow_node_stop_serving(tow_node *node, const char *name)
{
    tow_names_remove(&node->cm, name);
}

tow_status tow_node_take_call(tow_node *node, const char *name, const tow_op_options *options,
                              tow_op **op)
{
    return tow_names_take(&node->cm, name, options, op);
}

tow_status tow_node_join(tow_node *node, tow_store *store, const tow_join_options *options,
                         tow_directory **directory)
{
    return tow_directory_join(&node->cm, store, options, directory);
}

tow_status tow_group_create(tow_node *node, tow_store *store, int rank, int size,
                            const tow_group_options *options, tow_group **group)
{
    return tow_group_form(&node->mailbox, store, rank, size, options, group);
}
