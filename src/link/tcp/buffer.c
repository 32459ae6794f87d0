/* The buffers that frames pass through. They grow with the traffic, and an idle link frees them. */
#include "link/tcp/state.h"

enum { CAPACITY_MIN = 4 << 10 };

/* False if it is in use. */
static bool trim(tow_tcp_flow *flow)
{
    if (flow->buffer.capacity <= CAPACITY_MIN)
        return true;
    if (flow->io.busy || tow_tcp_buffered(&flow->buffer))
        return false;
    free(flow->buffer.bytes);
    flow->buffer = (tow_tcp_buffer){0};
    return true;
}

static bool trim_tls(tow_tcp_socket *socket)
{
    bool in = !socket->in.io.busy && tow_tls_trim_input(socket->tls);
    bool out = !socket->out.io.busy && tow_tls_trim_output(socket->tls);
    return in && out;
}

/* Of the buffers for frames, only the control socket's grow. */
static void on_trim_timer(tow_timer *timer)
{
    tow_tcp_link *link = TOW_CONTAINER_OF(timer, tow_tcp_link, trim_timer);
    bool in = trim(&link->control.in), out = trim(&link->control.out);
    bool tls = true;
    for (size_t i = 0; link->link.encrypted && i < link->socket_count; i++)
        tls &= trim_tls(link->sockets[i]);
    if (!in || !out || !tls)
        tow_timer_start(link->link.engine, timer, TOW_SECOND, on_trim_timer);
}

void tow_tcp_note_tls_traffic(tow_tcp_link *link, size_t size)
{
    if (size > CAPACITY_MIN / 2 && !link->trim_timer.due)
        tow_timer_start(link->link.engine, &link->trim_timer, TOW_SECOND, on_trim_timer);
}

TOW_NOINLINE static bool grow(tow_tcp_link *link, tow_tcp_buffer *buffer, size_t size)
{
    size_t capacity = TOW_MAX(TOW_MAX(size, 2 * buffer->capacity), CAPACITY_MIN);
    char *bytes = reallocarray(buffer->bytes, capacity, 1);
    if (!bytes) {
        tow_link_break(&link->link, TOW_OUT_OF_MEMORY_TEXT);
        return false;
    }
    buffer->bytes = bytes;
    buffer->capacity = capacity;
    if (capacity > CAPACITY_MIN && !link->trim_timer.due)
        tow_timer_start(link->link.engine, &link->trim_timer, TOW_SECOND, on_trim_timer);
    return true;
}

bool tow_tcp_reserve(tow_tcp_link *link, tow_tcp_buffer *buffer, size_t size)
{
    if (size <= buffer->capacity - buffer->start)
        return true;
    if (buffer->start) {
        memmove(buffer->bytes, buffer->bytes + buffer->start, tow_tcp_buffered(buffer));
        buffer->end -= buffer->start;
        buffer->start = 0;
    }
    return size <= buffer->capacity || grow(link, buffer, size);
}

void tow_tcp_consume(tow_tcp_buffer *buffer, size_t size)
{
    buffer->start += size;
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
}
