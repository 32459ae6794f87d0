#include "core/op.h"

#include "core/progress.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

tow_op tow_op_done = {.status = TOW_OK};

tow_status tow_op_read_options(const tow_op_options *options, tow_op_settings *settings)
{
    if (options->size < sizeof *options)
        return tow_fail(TOW_INVALID, "the options have no size: start from TOW_OP_OPTIONS_INIT");
    if (options->flags & ~(uint64_t)(TOW_RETRY | TOW_ABORT | TOW_DISCARD | TOW_KEEP | TOW_WAIT |
                                     TOW_AT_EXIT | TOW_IF_TRUSTED | TOW_GPU_TAIL))
        return tow_fail(TOW_INVALID, "unknown flags: use TOW_RETRY, TOW_ABORT, TOW_DISCARD, "
                                     "TOW_KEEP, TOW_WAIT, TOW_AT_EXIT, TOW_IF_TRUSTED or "
                                     "TOW_GPU_TAIL");
    if (options->space >= TOW_SPACES)
        return tow_fail(TOW_INVALID, "there is no tag space %llu: choose from 0 to %d",
                        (unsigned long long)options->space, TOW_SPACES - 1);
    settings->space = (uint8_t)options->space;
    settings->flags = options->flags;
    if (options->timeout == TOW_DEFAULT_TIMEOUT)
        return TOW_OK;
    if (!(options->timeout >= 0))
        return tow_fail(TOW_INVALID, "the timeout is %g: give seconds, 0 or more",
                        options->timeout);
    settings->timeout = tow_from_seconds(options->timeout);
    settings->has_timeout = true;
    return TOW_OK;
}

static void expire(tow_timer *timer)
{
    tow_op_stop(TOW_CONTAINER_OF(timer, tow_op, deadline), TOW_TIMEOUT);
}

tow_op *tow_op_begin(tow_engine *engine, const tow_op_kind *kind, const tow_op_settings *settings)
{
    tow_op *op = tow_pool_take(&engine->op_pool, TOW_OP_SIZE);
    if (!op)
        return NULL;
    /* Field by field: compilers clear a struct of this size with a slow string instruction. */
    atomic_init(&op->status, TOW_PENDING);
    op->stopping = TOW_OK;
    op->references = 2;
    op->has_message = op->was_put_back = op->ignored = op->tells_of_loss = op->ends_later = false;
    op->takes_gpu_tail = settings->flags & TOW_GPU_TAIL;
    op->space = settings->space;
    op->engine = engine;
    op->kind = kind;
    op->peer_info = NULL;
    op->deadline.due = op->idle_at = op->tag = op->mask = op->size = 0;
    op->timeout = settings->timeout;
    op->began_at = tow_clock(engine->op_clock);
    op->message.peer = NULL;
    op->data = op->error = NULL;
    op->gpu_tail = NULL;
    tow_list_init(&op->watches);
    tow_list_append(&engine->ops, &op->link);
    tow_engine_retain(engine);
    if (settings->timeout != TOW_NEVER)
        tow_timer_start(engine, &op->deadline, settings->timeout, expire);
    return op;
}

void tow_op_unref(tow_op *op)
{
    if (--op->references)
        return;
    tow_engine *engine = op->engine;
    if (op->kind->dispose)
        op->kind->dispose(op);
    if (op->error)
        free(op->error);
    tow_pool_give(&engine->op_pool, op);
    tow_engine_release(engine);
}

void tow_op_finish(tow_op *op, tow_status status)
{
    tow_list_remove(&op->link);
    if (op->engine->tracer)
        op->engine->tracer->record(op->engine->tracer, op, status);
    if (op->deadline.due)
        tow_timer_stop(op->engine, &op->deadline);
    if (op->idle_at)
        tow_spin_state_learn(&op->engine->spin_state, tow_now() - op->idle_at);
    atomic_store_explicit(&op->status, status, memory_order_release);
    for (tow_list *entry; (entry = tow_list_pop(&op->watches));) {
        tow_watch *watch = TOW_CONTAINER_OF(entry, tow_watch, link);
        watch->ended(watch, op);
    }
    tow_op_unref(op);
}

void tow_op_fail(tow_op *op, tow_status status, const char *format, ...)
{
    char text[TOW_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    tow_scrub(text);
    op->error = strdup(text);
    if (status != TOW_CANCELLED && op->timeout)
        tow_log(op->engine, TOW_LOG_DEBUG, "%s: %s", tow_status_name(status), text);
    if (op->ends_later)
        op->stopping = status;
    else
        tow_op_finish(op, status);
}

void tow_op_stopped(tow_op *op)
{
    char what[160], tag[48] = "";
    if (op->mask)
        tow_format(tag, sizeof tag, " (tag %llu)", (unsigned long long)op->tag);
    tow_format(what, sizeof what, "%s%s%s%s", op->kind->name, op->peer_info ? " with " : "",
               op->peer_info ? op->peer_info->name : "", tag);
    if (op->stopping == TOW_CANCELLED)
        tow_op_fail(op, TOW_CANCELLED, "the %s was cancelled", what);
    else
        tow_op_fail(op, TOW_TIMEOUT,
                    "the %s did not end within %g s. Check that the other side does its part, or "
                    "allow more time",
                    what, tow_to_seconds(op->timeout));
}

void tow_listed_stop(tow_op *op)
{
    tow_list_remove(&((tow_listed_op *)op)->link);
    tow_op_stopped(op);
}

void tow_op_stop(tow_op *op, tow_status reason)
{
    if (!tow_op_pending(op) || op->stopping)
        return;
    op->stopping = reason;
    op->idle_at = 0;
    op->kind->stop(op);
}

tow_status tow_op_status(const tow_op *op)
{
    tow_status status = atomic_load_explicit(&op->status, memory_order_acquire);
    return status == TOW_PENDING && tow_engine_inherited(op->engine) ? TOW_CLOSED : status;
}

const char *tow_op_error(const tow_op *op)
{
    if (tow_op_pending(op))
        return tow_engine_inherited(op->engine) ? TOW_INHERITED_TEXT : "";
    if (op->status == TOW_OK)
        return "";
    return op->error ? op->error : "memory ran out, and the details were lost";
}

void tow_op_cancel(tow_op *op)
{
    if (tow_op_status(op) != TOW_PENDING)
        return;
    tow_engine *engine = op->engine;
    tow_engine_lock(engine);
    tow_op_stop(op, TOW_CANCELLED);
    tow_engine_unlock(engine);
}

TOW_HOT void tow_op_release(tow_op *op)
{
    tow_engine *engine = op ? op->engine : NULL;
    if (!engine || tow_engine_inherited(engine))
        return;
    tow_engine_lock(engine);
    tow_op_unref(op);
    tow_engine_unlock(engine);
}

const tow_message *tow_op_message(const tow_op *op)
{
    return !tow_op_pending(op) && op->has_message ? &op->message : NULL;
}

tow_peer *tow_op_peer(const tow_op *op)
{
    return tow_op_status(op) == TOW_OK || tow_op_message(op) ? op->message.peer : NULL;
}

void *tow_op_data(const tow_op *op)
{
    return tow_op_status(op) == TOW_OK ? op->data : NULL;
}

tow_status tow_op_put_back(tow_op *op)
{
    tow_engine *engine = op->engine;
    if (!engine || tow_op_status(op) != TOW_OK || !op->kind->put_back)
        return tow_fail(TOW_INVALID,
                        "only a receive, an accept or a connect that succeeded can be put back");
    tow_status status = tow_engine_enter(engine);
    if (status != TOW_OK)
        return status;
    status = op->was_put_back ? tow_fail(TOW_INVALID, "this op was put back already")
                              : op->kind->put_back(op);
    op->was_put_back |= status == TOW_OK;
    tow_engine_unlock(engine);
    return status;
}
