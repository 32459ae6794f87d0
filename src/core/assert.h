/* Invariants, which test builds check. Nothing that a peer or a program can cause is asserted. */
#ifndef TOW_CORE_ASSERT_H
#define TOW_CORE_ASSERT_H

#ifdef TOW_ASSERTIONS
#include <stdio.h>

#define TOW_ASSERT(condition)                                                                      \
    ((condition) ? (void)0                                                                         \
                 : ((void)fprintf(stderr, "%s:%d: towline's invariant is broken: %s\n", __FILE__,  \
                                  __LINE__, #condition),                                           \
                    __builtin_abort()))
#else
#define TOW_ASSERT(condition) ((void)sizeof(!(condition)))
#endif

#endif
