/* The kinds of ops that messages and connections have, and their results. */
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

const OpClass OP_SEND[1] = {{.name = "send"}};
const OpClass OP_RECV[1] = {{"recv", make_message}};
const OpClass OP_FLUSH[1] = {{.name = "flush"}};
const OpClass OP_CONNECT[1] = {{"connect", make_peer}};
const OpClass OP_ACCEPT[1] = {{"accept", make_peer}};
const OpClass OP_CLOSE[1] = {{.name = "close"}};
const OpClass OP_CLOSED[1] = {{.name = "closed"}};
const OpClass OP_GATHER[1] = {{.name = "gather", .result = gather_results}};
const OpClass OP_FIRST[1] = {{.name = "first", .result = first_result}};
