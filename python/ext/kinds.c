/* The kinds of ops that messages and connections have: their results, and how to undo them. */
#include "ext.h"

static PyObject *make_message(Op *op)
{
    OpState *state = &op->state;
    if (!state->into && !state->payload) {
        state->payload = payload_new(state->op);
        if (!state->payload)
            return NULL;
    }
    PyObject *data = state->into ? state->into : state->payload;
    return message_new(state->node, tow_op_message(state->op), data);
}

static PyObject *make_peer(Op *op)
{
    return peer_wrap(op->state.node, tow_op_peer(op->state.op));
}

static bool put_back(tow_op *op)
{
    return tow_op_put_back(op) == TOW_OK;
}

static bool hang_up(tow_op *op)
{
    tow_op *close;
    if (tow_peer_close(tow_op_peer(op), NULL, &close) != TOW_OK)
        return false;
    tow_op_release(close);
    return true;
}

const OpClass OP_SEND[1] = {{.name = "send"}};
const OpClass OP_RECV[1] = {{"recv", make_message, put_back}};
const OpClass OP_FLUSH[1] = {{.name = "flush"}};
const OpClass OP_CONNECT[1] = {{"connect", make_peer, hang_up}};
const OpClass OP_ACCEPT[1] = {{"accept", make_peer, put_back}};
const OpClass OP_CLOSE[1] = {{.name = "close"}};
const OpClass OP_CLOSED[1] = {{.name = "closed"}};
const OpClass OP_GATHER[1] = {{.name = "gather", .result = gather_results}};
