/* What belongs to the whole process: forks, threads and randomness. */
#ifndef TOW_CORE_PROCESS_H
#define TOW_CORE_PROCESS_H

#include <pthread.h>
#include <towline/base.h>

/* Grows by one in the child of every fork. An object of another generation was inherited. */
extern unsigned tow_generation;

/* Returns tow_generation, and has it kept from now on. */
unsigned tow_watch_forks(void);

/* Marks a socket, or passes -1 through. A forked child closes marked sockets, since its copies
 * would hide our death from the peers. */
int tow_socket_adopt(int fd);

/* Closes a marked socket, if `*fd` is one, and sets it to -1. */
void tow_socket_close(int *fd);

/* Starts a thread that takes no signals but those that it causes. */
tow_status tow_thread_start(void *(*run)(void *), void *argument, pthread_t *thread);

/* Runs it on such a thread, which nobody waits for; or here, if none can be had. */
void tow_run_aside(void *(*run)(void *), void *argument);

tow_status tow_random(void *bytes, size_t size);

#endif
