/* A listener's accessors and its reference count. */
#include "peer/peer.h"

const char *tow_listener_address(const tow_listener *listener)
{
    return listener->address;
}

const char *tow_listener_host(const tow_listener *listener)
{
    return listener->host;
}

uint16_t tow_listener_port(const tow_listener *listener)
{
    return listener->port;
}

void tow_listener_set_context(tow_listener *listener, void *context)
{
    listener->context = context;
}

void *tow_listener_context(const tow_listener *listener)
{
    return listener->context;
}

void tow_listener_unref(tow_listener *listener)
{
    if (--listener->references)
        return;
    tow_engine_release(listener->cm->engine);
    free(listener);
}

tow_listener *tow_listener_retain(tow_listener *listener)
{
    tow_engine *engine = listener->cm->engine;
    if (tow_engine_inherited(engine))
        return listener;
    tow_engine_lock(engine);
    listener->references++;
    tow_engine_unlock(engine);
    return listener;
}

void tow_listener_release(tow_listener *listener)
{
    tow_engine *engine = listener ? listener->cm->engine : NULL;
    if (!engine || tow_engine_inherited(engine))
        return;
    tow_engine_lock(engine);
    tow_listener_unref(listener);
    tow_engine_unlock(engine);
}
