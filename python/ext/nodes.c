/* The list of this process's nodes. The GIL guards it. */
#include "ext.h"

/* Leaves time to abort what is left, within the second that an exit may take. */
#define EXIT_SECONDS 0.8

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

/* Starts closing every node before it waits for any. */
static void close_together(uint64_t flags, double seconds)
{
    const tow_op_options options = {sizeof options, TOW_DEFAULT_TIMEOUT, flags, 0};
    size_t count = 0;
    for (const Node *node = nodes; node; node = node->next)
        count++;
    tow_op **ops = (tow_op **)PyMem_Calloc(count, sizeof(tow_op *));
    if (!ops)
        return;
    count = 0;
    for (Node *node = nodes; node; node = node->next) {
        node->closed = true;
        count += tow_node_close(node->node, &options, &ops[count]) == TOW_OK;
    }
    double deadline = clock_now() + seconds;
    for (size_t i = 0; i < count; i++) {
        while (tow_op_status(ops[i]) == TOW_PENDING && clock_now() < deadline)
            WITHOUT_GIL(tow_op_wait_for(ops[i], deadline - clock_now()));
        tow_op_release(ops[i]);
    }
    PyMem_Free((void *)ops);
}

void nodes_close_all(void)
{
    close_together(0, EXIT_SECONDS);
    close_together(TOW_ABORT, (1 - EXIT_SECONDS) / 2);
}

/* A thread without the GIL may fork while the list changes, so the child trusts only `next`. */
void nodes_after_fork(void)
{
    for (Node *node = nodes; node; node = node->next)
        node->link = NULL;
    nodes = NULL;
}
