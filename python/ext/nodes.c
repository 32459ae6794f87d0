/* The list of this process's nodes. The GIL guards it. */
#include "ext.h"

#define SIGNAL_CHECK_SECONDS 0.1

static Node *nodes;

void nodes_add(Node *node)
{
    node->next = nodes;
    node->link = &nodes;
    if (nodes)
        nodes->link = &node->next;
    nodes = node;
}

void nodes_remove(Node *node)
{
    if (!node->link)
        return;
    *node->link = node->next;
    if (node->next)
        node->next->link = node->link;
    node->link = NULL;
}

int nodes_check_own(const Node *node)
{
    if (node->link)
        return 0;
    PyErr_SetString(error_class(TOW_CLOSED), INHERITED_TEXT);
    return -1;
}

void nodes_hand_over(const void *spinner)
{
    for (Node *node = nodes; node; node = node->next) {
        if (node->spinner == spinner) {
            node->spinner = NULL;
            tow_node_hand_over(node->node);
        }
    }
}

/* False if a signal's handler has raised, as Ctrl-C does. An abort is too short to interrupt. */
static bool wait_for_close(tow_op *op, bool abort)
{
    while (tow_op_status(op) == TOW_PENDING) {
        if (!abort && PyErr_CheckSignals() < 0) {
            PyErr_Clear();
            return false;
        }
        WITHOUT_GIL(tow_op_wait_for(op, SIGNAL_CHECK_SECONDS));
    }
    return true;
}

/* Starts closing every node before it waits for any. Returns whether all have closed. */
static bool close_together(bool abort)
{
    const tow_op_options options = {sizeof options, TOW_DEFAULT_TIMEOUT,
                                    TOW_AT_EXIT | (abort ? TOW_ABORT : 0), 0};
    size_t count = 0;
    for (const Node *node = nodes; node; node = node->next)
        count++;
    tow_op **ops = (tow_op **)PyMem_Calloc(count, sizeof(tow_op *));
    if (!ops)
        return false;
    count = 0;
    for (Node *node = nodes; node; node = node->next) {
        node->closed = true;
        count += tow_node_close(node->node, &options, &ops[count]) == TOW_OK;
    }
    bool closed = true;
    for (size_t i = 0; i < count; i++) {
        closed = closed && wait_for_close(ops[i], abort);
        tow_op_release(ops[i]);
    }
    PyMem_Free((void *)ops);
    return closed;
}

void nodes_close_all(void)
{
    if (!close_together(false))
        close_together(true);
}

/* A thread without the GIL may fork while the list changes, so the child trusts only `next`. */
void nodes_after_fork(void)
{
    for (Node *node = nodes; node; node = node->next)
        node->link = NULL;
    nodes = NULL;
}
