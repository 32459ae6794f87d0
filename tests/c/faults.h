/* Makes the library's allocations and system calls fail, one in each round.
 *
 * The linker sends them through faults.c. A fault is the nth call from one place in the code, so
 * the rounds reach every place however the threads interleave. Calls inside UCX are not touched. */
#ifndef TESTS_FAULTS_H
#define TESTS_FAULTS_H

#include <stdbool.h>

/* The one host name that is known. It stands for 127.0.0.1. */
#define FAULTS_HOST "callee.test"

/* Runs `scenario` once undisturbed, and then until no fault is left to try. After each round, all
 * memory, mappings and descriptors must have been given back. */
void faults_try_each(void (*scenario)(void));

/* Faults happen only after the scenario has called this. Later calls do nothing. */
void faults_begin(void);

/* Whether this round's fault has happened. */
bool faults_struck(void);

/* How many rounds have failed a call of that function. */
unsigned faults_of(const char *function);

#endif
