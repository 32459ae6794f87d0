/* What the files of this folder share. */
#ifndef TOWLINE_EXT_GROUPS_H
#define TOWLINE_EXT_GROUPS_H

#include "ext.h"

typedef struct Group {
    PyObject ob_base;
    tow_group *group;
    Node *node;
    bool owns_node; /* The node was made for it, and no other group has come to share it. */
    PyObject *weak_references;
} Group;

/* The type of a buffer's elements. A type that tow_type lacks is moved as `scale` bytes each. */
typedef struct Element {
    tow_type type;
    size_t scale;
    PyObject *name; /* The name of such a type; otherwise NULL. */
} Element;

/* element.c. The caller releases `element->name`. Arrays that are more than their bytes fail. */
int element_of(PyObject *buffer, Element *element);
/* Each raises an error that says how to mend the argument, and returns -1. */
int refuse_untyped(const char *function, PyObject *buffer);
int refuse_mixed(const char *function, PyObject *data, PyObject *out);

/* group.c. It borrows `group`. */
PyObject *group_wrap(const Group *parent, tow_group *group);

/* values.c. These leave their output alone when `value` is NULL. */
int parse_int(PyObject *value, const char *name, int64_t most, int64_t *number);
int parse_rank(PyObject *value, const char *name, int *rank);
int parse_operator(PyObject *value, tow_operator *how);
int parse_algorithm(PyObject *value, tow_algorithm *algorithm);
int parse_tag_and_timeout(PyObject *tag, PyObject *timeout, tow_collective_options *options);
/* The caller frees `*counts` with PyMem_Free(), also after a failure. */
int parse_counts(PyObject *value, const char *name, int size, size_t scale, size_t **counts);

/* collectives.c */
PyObject *group_allreduce(Group *self, FAST_ARGUMENTS);
PyObject *group_reduce(Group *self, FAST_ARGUMENTS);
PyObject *group_reduce_scatter(Group *self, FAST_ARGUMENTS);
PyObject *group_broadcast(Group *self, FAST_ARGUMENTS);
PyObject *group_allgather(Group *self, FAST_ARGUMENTS);
PyObject *group_gather(Group *self, FAST_ARGUMENTS);
PyObject *group_scatter(Group *self, FAST_ARGUMENTS);
PyObject *group_all_to_all(Group *self, FAST_ARGUMENTS);

/* others.c */
PyObject *group_barrier(Group *self, FAST_ARGUMENTS);
PyObject *group_send(Group *self, FAST_ARGUMENTS);
PyObject *group_recv(Group *self, FAST_ARGUMENTS);
PyObject *group_split(Group *self, FAST_ARGUMENTS);
PyObject *group_shrink(Group *self, FAST_ARGUMENTS);

#endif
