/* The names that a node serves, and the takes through which its program gets and answers calls. */
#include "rpc/names.h"
#include "gpu/span.h"
#include "peer/conn_manager.h"
#include "rpc/block.h"
#include "rpc/callee.h"
#include "rpc/caller.h"

/* At most one of its two lists has entries. */
typedef struct served_name {
    tow_keyed keyed;
    tow_list link, takes, requests;
    bool takes_gpu_tails;
} served_name;

typedef struct take_op {
    tow_listed_op listed;
    tow_request *request;
} take_op;

typedef struct watch_op {
    tow_op op;
    tow_request *request;
} watch_op;

static served_name *find(const tow_rpc_node *rpc_node, uint64_t key)
{
    return rpc_node ? (served_name *)tow_index_find(&rpc_node->names, NULL, key) : NULL;
}

bool tow_names_serve(const tow_rpc_node *rpc_node, uint64_t key)
{
    return find(rpc_node, key);
}

bool tow_names_take_gpu_tails(const tow_rpc_node *rpc_node, uint64_t key)
{
    const served_name *served = find(rpc_node, key);
    return served && served->takes_gpu_tails;
}

static tow_status add(tow_conn_manager *cm, const char *name, uint64_t key, bool takes_gpu_tails)
{
    if (cm->closed)
        return tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    tow_rpc_node *rpc_node = tow_rpc_node_of(cm);
    if (find(rpc_node, key))
        return tow_fail(TOW_INVALID, "this node serves '%s' already: stop that first", name);
    served_name *served = rpc_node ? malloc(sizeof *served) : NULL;
    if (!served)
        return tow_fail_memory();
    served->takes_gpu_tails = takes_gpu_tails;
    tow_list_init(&served->takes);
    tow_list_init(&served->requests);
    tow_list_append(&rpc_node->served, &served->link);
    tow_index_add(&rpc_node->names, &served->keyed, NULL, key, 0);
    return TOW_OK;
}

tow_status tow_names_add(tow_conn_manager *cm, const char *name, bool takes_gpu_tails)
{
    uint64_t key;
    tow_status status = tow_name_key(name, &key);
    if (status == TOW_OK)
        status = tow_engine_enter(cm->engine);
    if (status != TOW_OK)
        return status;
    status = add(cm, name, key, takes_gpu_tails);
    tow_engine_unlock(cm->engine);
    return status;
}

static void fail_take(tow_op *op, const tow_conn_manager *cm)
{
    tow_op_fail(op, TOW_CLOSED,
                cm->closed ? TOW_NODE_CLOSED_TEXT : "this node does not serve that name");
}

static void withdraw(tow_rpc_node *rpc_node, served_name *served)
{
    tow_list_remove(&served->link);
    tow_index_remove(&rpc_node->names, &served->keyed);
    for (tow_op *take; (take = tow_listed_pop(&served->takes));)
        fail_take(take, rpc_node->cm);
    for (tow_list *entry; (entry = tow_list_pop(&served->requests));)
        tow_request_refuse(TOW_CONTAINER_OF(entry, tow_request, queued), TOW_NOT_FOUND, "");
    free(served);
}

void tow_names_remove(tow_conn_manager *cm, const char *name)
{
    uint64_t key;
    if (tow_name_key(name, &key) != TOW_OK || tow_engine_enter(cm->engine) != TOW_OK)
        return;
    tow_rpc_node *rpc_node = cm->protocol_states[TOW_RPC_PROTOCOL];
    served_name *served = find(rpc_node, key);
    if (served)
        withdraw(rpc_node, served);
    tow_engine_unlock(cm->engine);
}

void tow_names_close(tow_rpc_node *rpc_node)
{
    for (tow_list *entry; (entry = tow_list_pop(&rpc_node->served));)
        withdraw(rpc_node, TOW_CONTAINER_OF(entry, served_name, link));
}

static void hand_over(tow_request *request, tow_op *op)
{
    tow_request_unqueue(request);
    request->state = TOW_REQUEST_TAKEN;
    request->take = op;
    ((take_op *)op)->request = request;
    op->message = (tow_message){request->rpc_peer->peer, request->tag, request->size};
    op->has_message = true;
    op->data = request->data;
    op->gpu_tail = request->gpu_tail;
    request->data = NULL;
    request->gpu_tail = NULL;
    tow_op_finish(op, TOW_OK);
}

void tow_names_deliver(tow_request *request)
{
    served_name *served = find(request->rpc_peer->rpc_node, request->name);
    TOW_ASSERT(!served || tow_list_empty(&served->takes) || tow_list_empty(&served->requests));
    request->rpc_peer->peer->cm->moved.call_bytes_received += request->size;
    /* The name may have got another server while the request arrived. */
    if (served && request->gpu_tail && !served->takes_gpu_tails)
        served = NULL;
    tow_op *take = served ? tow_listed_pop(&served->takes) : NULL;
    if (take) {
        hand_over(request, take);
    } else if (served) {
        request->state = TOW_REQUEST_WAITING;
        tow_list_append(&served->requests, &request->queued);
    } else {
        tow_request_refuse(request, TOW_NOT_FOUND, "");
    }
}

static void dispose_take(tow_op *op)
{
    tow_request *request = ((take_op *)op)->request;
    if (!request)
        return;
    tow_block_give(request->rpc_peer->rpc_node, op->data, op->message.size);
    tow_gpu_tail_drop(&op->gpu_tail);
    tow_request_let_go(request);
}

static const tow_op_kind take_kind = {
    .name = "take", .stop = tow_listed_stop, .dispose = dispose_take};

TOW_HOT tow_status tow_names_take(tow_conn_manager *cm, const char *name,
                                  const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    uint64_t key;
    tow_status status = tow_name_key(name, &key);
    if (status == TOW_OK)
        status = tow_op_enter(cm->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *take = tow_op_begin(cm->engine, &take_kind, &settings);
    if (!take)
        return tow_op_leave(cm->engine, NULL, op);
    served_name *served = find(cm->protocol_states[TOW_RPC_PROTOCOL], key);
    ((take_op *)take)->request = NULL;
    if (!served)
        fail_take(take, cm);
    else if (tow_list_empty(&served->requests))
        tow_listed_add(&served->takes, take);
    else
        hand_over(TOW_CONTAINER_OF(served->requests.next, tow_request, queued), take);
    return tow_op_leave(cm->engine, take, op);
}

/* Takes the lock, unless it fails. */
static tow_status enter_call(tow_op *call, tow_request **request)
{
    if (call->kind != &take_kind || tow_op_status(call) != TOW_OK)
        return tow_fail(TOW_INVALID, "this op is no call: pass a take that has succeeded");
    tow_status status = tow_engine_enter(call->engine);
    *request = ((take_op *)call)->request;
    if (status != TOW_OK || (*request)->state == TOW_REQUEST_TAKEN)
        return status;
    tow_engine_unlock(call->engine);
    return tow_fail(TOW_INVALID, "this call has been answered already");
}

TOW_HOT tow_status tow_call_reply(tow_op *call, const tow_buffer *parts, size_t count, tow_op **op)
{
    tow_request *request;
    tow_span span;
    tow_status status = tow_payload_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = enter_call(call, &request);
    if (status == TOW_OK)
        status = tow_op_leave(call->engine, tow_request_reply(request, &span), op);
    tow_payload_free(&span);
    return status;
}

tow_status tow_call_refuse(tow_op *call, const char *why)
{
    tow_request *request;
    tow_status status = enter_call(call, &request);
    if (status != TOW_OK)
        return status;
    tow_request_refuse(request, TOW_REMOTE_ERROR, why && *why ? why : "it gave no reason");
    tow_engine_unlock(call->engine);
    return TOW_OK;
}

static void stop_watch(tow_op *op)
{
    ((watch_op *)op)->request->watch = NULL;
    tow_op_stopped(op);
}

tow_status tow_call_abandoned(tow_op *call, tow_op **op)
{
    static const tow_op_kind kind = {.name = "watch", .stop = stop_watch};
    tow_request *request;
    tow_status status = enter_call(call, &request);
    if (status != TOW_OK)
        return status;
    if (request->abandoned)
        return tow_op_leave(call->engine, &tow_op_done, op);
    if (request->watch) {
        tow_engine_unlock(call->engine);
        return tow_fail(TOW_INVALID, "this call is watched already: use that op");
    }
    request->watch = tow_op_begin(call->engine, &kind, &(tow_op_settings){.timeout = TOW_NEVER});
    if (request->watch)
        ((watch_op *)request->watch)->request = request;
    return tow_op_leave(call->engine, request->watch, op);
}

bool tow_call_follows(tow_op *op, tow_op *call)
{
    tow_request *request;
    if (enter_call(call, &request) != TOW_OK)
        return false;
    uint64_t instance = request->rpc_peer->rpc_node->cm->instance, name = request->name;
    tow_engine_unlock(call->engine);
    return tow_caller_awaits(op, instance, name);
}
