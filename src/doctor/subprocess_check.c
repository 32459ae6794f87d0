/* Runs one or two children against a deadline, and tells how they ended. */
#include "core/clock.h"
#include "core/list.h"
#include "doctor/doctor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio_ext.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <towline/log.h>
#include <unistd.h>

/* A check's deadline is peer_timeout, within these bounds. */
#define TIMEOUT_MIN (2 * TOW_SECOND)
#define TIMEOUT_MAX (30 * TOW_SECOND)

enum { LEAD, PARTNER };

typedef struct shared_state {
    _Atomic int first_failure; /* Which child's, plus one. */
    struct {
        _Atomic tow_status status; /* TOW_PENDING until its role has returned. */
        char error[TOW_TEXT_MAX];
    } children[2];
    alignas(max_align_t) char notes[];
} shared_state;

void tow_subprocess_check_ready(int socket)
{
    send(socket, "", 1, MSG_NOSIGNAL);
}

tow_status tow_subprocess_check_await(int socket)
{
    char byte;
    return recv(socket, &byte, 1, 0) == 1 ? TOW_OK
                                          : tow_fail(TOW_SYSTEM, "the other process has ended");
}

/* A child must not run the program's signal handlers, write to its standard output or outlive it.
 */
static void leave_program(pid_t parent)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(1);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            signal(number, SIG_DFL);
    }
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    dup2(STDERR_FILENO, STDOUT_FILENO);
    /* UCX logs there, and a child ends without flushing. What is buffered now is the program's. */
    __fpurge(stdout);
    (void)setvbuf(stdout, NULL, _IONBF, 0);
    tow_log_set_handler(TOW_LOG_WARNING, NULL, NULL);
}

static pid_t start(const tow_doctor *doctor, tow_role role, int who, const int sockets[2],
                   shared_state *shared)
{
    pid_t parent = getpid(), child = fork();
    if (child != 0)
        return child;
    leave_program(parent);
    close(sockets[!who]);
    tow_status status = role(doctor, sockets[who], shared->notes);
    tow_format(shared->children[who].error, TOW_TEXT_MAX, "%s", tow_last_error());
    shared->children[who].status = status;
    if (status != TOW_OK)
        atomic_compare_exchange_strong(&shared->first_failure, &(int){0}, who + 1);
    _exit(0);
}

static bool ends_within(int lifeline, uint64_t timeout)
{
    uint64_t deadline = tow_now() + timeout;
    for (uint64_t now; (now = tow_now()) < deadline;)
        if (poll(&(struct pollfd){lifeline, POLLIN, 0}, 1, (int)((deadline - now) / TOW_MS) + 1) >
            0)
            return true;
    return false;
}

/* Returns the signal that had ended the child by then, or 0. */
static int reap(pid_t child)
{
    int status = 0;
    if (child <= 0)
        return 0;
    if (waitpid(child, &status, WNOHANG) == 0) {
        kill(child, SIGKILL);
        while (waitpid(child, &status, 0) < 0 && errno == EINTR)
            continue;
    }
    return WIFSIGNALED(status) && WTERMSIG(status) != SIGKILL ? WTERMSIG(status) : 0;
}

static tow_status judge(const tow_subprocess_check *check, const shared_state *shared)
{
    int failed = shared->first_failure;
    if (check->signal)
        return tow_fail(TOW_SYSTEM, "the process was ended by signal %d (%s)", check->signal,
                        strsignal(check->signal));
    if (failed)
        return tow_fail(shared->children[failed - 1].status, "%s",
                        shared->children[failed - 1].error);
    if (shared->children[LEAD].status == TOW_PENDING)
        return tow_fail(TOW_SYSTEM, "the process exited or was killed half-way");
    return TOW_OK;
}

/* Closes `sockets`. Only the lead holds the write end of `lifeline`, so its end-of-file shows
 * that the lead has ended. */
static tow_status supervise(const tow_doctor *doctor, tow_subprocess_check *check, int sockets[2],
                            shared_state *shared)
{
    uint64_t timeout = TOW_MIN(TOW_MAX(doctor->config.peer_timeout, TIMEOUT_MIN), TIMEOUT_MAX);
    int lifeline[2] = {-1, -1};
    pid_t lead = -1;
    pid_t partner = check->partner ? start(doctor, check->partner, PARTNER, sockets, shared) : 0;
    if (partner >= 0 && pipe2(lifeline, O_CLOEXEC) == 0)
        lead = start(doctor, check->lead, LEAD, sockets, shared);
    tow_status status = lead < 0 ? tow_fail_errno("start a process") : TOW_OK;
    close(sockets[LEAD]);
    close(sockets[PARTNER]);
    if (lifeline[0] >= 0) {
        close(lifeline[1]);
        if (status == TOW_OK && !ends_within(lifeline[0], timeout))
            status = tow_fail(TOW_TIMEOUT, "the process hung for %g s", tow_to_seconds(timeout));
        close(lifeline[0]);
    }
    int signals[] = {reap(lead), reap(partner)};
    check->signal = signals[LEAD] ? signals[LEAD] : signals[PARTNER];
    return status == TOW_OK ? judge(check, shared) : status;
}

tow_status tow_subprocess_check_run(const tow_doctor *doctor, tow_subprocess_check *check)
{
    int sockets[2];
    size_t size = sizeof(shared_state) + check->notes_size;
    shared_state *shared =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return tow_fail_errno("map shared memory");
    shared->children[LEAD].status = shared->children[PARTNER].status = TOW_PENDING;
    memcpy(shared->notes, check->notes, check->notes_size);
    tow_status status = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0
                            ? supervise(doctor, check, sockets, shared)
                            : tow_fail_errno("open a socket");
    memcpy(check->notes, shared->notes, check->notes_size);
    munmap(shared, size);
    return status;
}
