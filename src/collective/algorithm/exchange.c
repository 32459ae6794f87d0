/* Sending to one rank while receiving from another. */
#include "collective/algorithm/algorithms.h"

enum { AHEAD = 2 };

char *tow_exchange_scratch(tow_plan *plan, size_t size)
{
    return tow_plan_scratch(plan, TOW_MIN(size, AHEAD * (size_t)TOW_SEGMENT));
}

void tow_exchange_copying(tow_plan *plan, int to, tow_run sent, int from, tow_run out)
{
    if (to >= 0)
        tow_plan_send(plan, to, sent);
    if (from >= 0)
        tow_plan_recv(plan, from, out);
    tow_plan_await_all(plan);
}

static tow_run recv_buffer(const tow_exchange *exchange, size_t segment)
{
    return (tow_run){exchange->scratch + segment % AHEAD * TOW_SEGMENT,
                     tow_piece_of(exchange->out, segment, TOW_SEGMENT).size};
}

void tow_exchange_combining(tow_plan *plan, const tow_exchange *exchange)
{
    size_t sends = exchange->to < 0 ? 0 : tow_pieces_in(exchange->sent.size, TOW_SEGMENT);
    size_t receives = tow_pieces_in(exchange->out.size, TOW_SEGMENT);
    size_t sending[AHEAD] = {0}, receiving[AHEAD] = {0};
    for (size_t next = 0; next < TOW_MAX(sends, receives) + AHEAD; next++) {
        size_t slot = next % AHEAD, due = next - AHEAD;
        if (next >= AHEAD && due < receives) {
            tow_run out = tow_piece_of(exchange->out, due, TOW_SEGMENT);
            const char *ours = exchange->own + due * TOW_SEGMENT;
            const char *theirs = recv_buffer(exchange, due).data;
            tow_plan_await(plan, receiving[slot]);
            if (due < sends && exchange->sent.data == exchange->out.data)
                tow_plan_await(plan, sending[slot]);
            tow_plan_combine(plan, out, exchange->own_last ? theirs : ours,
                             exchange->own_last ? ours : theirs);
        }
        if (next < sends)
            sending[slot] =
                tow_plan_send(plan, exchange->to, tow_piece_of(exchange->sent, next, TOW_SEGMENT));
        if (next < receives)
            receiving[slot] = tow_plan_recv(plan, exchange->from, recv_buffer(exchange, next));
    }
    tow_plan_await_all(plan);
}

void tow_exchange_contribute(tow_plan *plan, int to, tow_run sent, size_t length)
{
    for (size_t i = 0; i < tow_pieces_in(sent.size, length); i++)
        tow_plan_send(plan, to, tow_piece_of(sent, i, length));
    tow_plan_await_all(plan);
}
