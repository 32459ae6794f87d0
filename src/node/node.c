/* Creating, closing and destroying a node. */
#include "node/node.h"

#include "collective/group.h"
#include "core/progress.h"
#include "rpc/rpc.h"

typedef struct closer {
    tow_listed_op listed;
    bool aborts;
} closer;

static void free_node(tow_task *task)
{
    tow_node *node = TOW_CONTAINER_OF(task, tow_node, engine.destroy);
    tow_inspector_close(&node->inspector);
    tow_trace_free(&node->engine);
    tow_protocols_free(&node->cm);
    tow_config_free(&node->config);
    tow_engine_free(&node->engine);
    free(node);
}

/* This is a deferred task, because the last peer goes inside a callback of its link, and UCX cannot
 * be shut down from there. */
static void finish_closing(tow_task *task)
{
    tow_node *node = TOW_CONTAINER_OF(task, tow_node, last_step);
    tow_conn_manager *cm = &node->cm;
    tow_engine_lock(&node->engine);
    tow_regions_shut_down(&node->regions);
    tow_ucx_shut_down(&cm->ucx);
    tow_inspector_close(&node->inspector);
    tow_trace_stop_buffering(&node->engine);
    node->finished = true;
    for (tow_op *op; (op = tow_listed_pop(&node->closers));) {
        if (((closer *)op)->aborts)
            tow_op_finish(op, TOW_OK);
        else if (cm->discarded)
            tow_op_fail(op, TOW_CLOSED,
                        "closing the node was aborted, so its peers may lack the last messages");
        else
            tow_losses_report(cm, op);
    }
    tow_background_stop(&node->engine);
    tow_engine_release(&node->engine);
    tow_engine_unlock(&node->engine);
}

static void on_emptied(tow_conn_manager *cm)
{
    tow_node *node = TOW_CONTAINER_OF(cm, tow_node, cm);
    if (node->finishing)
        return;
    node->finishing = true;
    tow_engine_retain(&node->engine);
    tow_engine_defer(&node->engine, &node->last_step, finish_closing);
}

static void add_protocols(tow_node *node)
{
    tow_conn_manager *cm = &node->cm;
    tow_mailbox_init(&node->mailbox, cm);
    tow_gpu_node_init(&node->gpu, cm);
    tow_regions_init(&node->regions, cm);
    cm->protocols[TOW_RPC_PROTOCOL] = tow_rpc_protocol();
    cm->protocols[TOW_GROUP_PROTOCOL] = tow_group_protocol();
}

tow_status tow_node_create(const tow_node_options *options, tow_node **node)
{
    tow_node *made = calloc(1, sizeof *made);
    if (!made)
        return tow_fail_memory();
    tow_list_init(&made->closers);
    tow_status status = tow_engine_init(&made->engine, free_node);
    if (status == TOW_OK)
        status = tow_config_read(options, &made->config);
    if (status == TOW_OK && made->config.encrypt && (made->config.transports & TOW_USE_TCP))
        status = tow_tls_load(&made->config);
    if (status == TOW_OK)
        status = tow_cm_init(&made->cm, &made->engine, &made->config, on_emptied);
    if (status == TOW_OK && made->config.trace_folder)
        status = tow_trace_start(&made->engine, made->config.trace_folder, made->cm.instance);
    if (status == TOW_OK) {
        add_protocols(made);
        tow_log_set_echo(made->config.echo_level);
        tow_engine_lock(&made->engine);
        tow_log(&made->engine, TOW_LOG_DEBUG, "node %08x starts, with a peer_timeout of %g s",
                tow_short_id(made->cm.instance), tow_to_seconds(made->config.peer_timeout));
        tow_inspector_open(&made->inspector, made);
        tow_engine_unlock(&made->engine);
    }
    if (status == TOW_OK)
        status = tow_background_start(&made->engine);
    if (status == TOW_OK)
        *node = made;
    else
        free_node(&made->engine.destroy);
    return status;
}

static void start_closing(tow_node *node, uint64_t flags)
{
    tow_cm_close(&node->cm, flags);
    tow_mailbox_close(&node->mailbox);
    tow_cm_progress(&node->cm);
}

tow_status tow_node_close(tow_node *node, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {
        .name = "close", .stop = tow_listed_stop, .dispose = tow_op_drop_peer};
    tow_engine *engine = &node->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *started = tow_op_begin(engine, &kind, &settings);
    if (started) {
        ((closer *)started)->aborts = settings.flags & TOW_ABORT;
        start_closing(node, settings.flags);
        if (node->finished)
            tow_losses_report(&node->cm, started);
        else
            tow_listed_add(&node->closers, started);
    }
    return tow_op_leave(engine, started, op);
}

/* It waits for the background thread, which stops once the node has closed. Waiting for an op would
 * need memory, and so could fail. */
void tow_node_destroy(tow_node *node)
{
    if (!node || tow_engine_inherited(&node->engine))
        return;
    tow_engine_lock(&node->engine);
    start_closing(node, TOW_AT_EXIT);
    tow_background_take_over(&node->engine);
    tow_engine_unlock(&node->engine);
    tow_background_join(&node->engine);
    tow_engine_lock(&node->engine);
    tow_engine_release(&node->engine);
    tow_engine_unlock(&node->engine);
}

void tow_node_hand_over(tow_node *node)
{
    if (tow_engine_enter(&node->engine) != TOW_OK)
        return;
    tow_background_take_over(&node->engine);
    tow_engine_unlock(&node->engine);
}
