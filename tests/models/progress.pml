/* Who drives an engine (src/core/progress.h, wait.c, background.c, engine.c): users' threads that
 * spin, lead or follow, a thread that calls without waiting, and the background thread.
 *
 * Each waiter has one op, which a message from the peer or a cancel ends. One more message is for
 * nobody. Messages may never come, and threads may never call. An atomic block is a stretch under
 * the engine's lock. Arming is one step here: doorbell.pml shows that it acts like one. Time is
 * left out, so a spin and a tick end at any moment, and no timeout rescues a sleeper.
 *
 * Properties, when nothing can move any more:
 * - every message that came has been taken in, and no thread sleeps for an op that has ended;
 * - every poller is armed, and no thread follows without a lead.
 *
 * WITHOUT_COOLING_FIRST  a lead or the background thread sleeps though a poller has work
 * WITHOUT_SETTLING       releasing the lock leaves a poller disarmed while a thread sleeps
 * WITHOUT_WAKING_LEAD    an op that another thread ends does not wake its lead
 * WITHOUT_SOLE_HARVEST   spinners poll the epoll set while a lead sleeps, and can take its wake-up
 * WITHOUT_PROMOTION      a thread that leaves does not wake a follower
 * WITHOUT_TICKS_AGAIN    a thread that leaves does not restart the background thread's ticks
 * WITHOUT_ALARM          the ticks are restarted without waking the background thread
 * WITHOUT_TAKE_OVER      the background thread stops ticking, and does not watch the epoll set
 */

#define WAITERS 2
#define NOBODY WAITERS

byte arrived; /* A bit for each message in the ring. */
byte ended;   /* A bit for each op. */
bool hot, bell = true;
bool socket, waker; /* The engine's epoll set: readable or not. */

byte spinners, lead = NOBODY;
byte following, woken; /* A bit for each waiter. */
bool watching = true, ticking, alarm;

#define bit_of(waiter) (1 << (waiter))
#define left_alone() (!spinners && lead == NOBODY)

inline warm() {
    hot = true;
    bell = false
}

inline cool() {
    if
    :: hot && !arrived -> hot = false; bell = true
    :: else
    fi
}

inline cool_for_sleep() {
#ifdef WITHOUT_COOLING_FIRST
    hot = false;
    bell = true
#else
    cool()
#endif
}

/* tow_engine_unlock() */
inline unlock() {
#ifdef WITHOUT_SETTLING
    skip
#else
    if
    :: (lead != NOBODY || watching) && !spinners -> cool(); waker = waker || hot
    :: else
    fi
#endif
}

/* tow_op_finish() and wake_sleeper(), for a set of ops. */
inline finish(ops) {
    ended = ended | ops;
    woken = woken | (ops & following);
#ifndef WITHOUT_WAKING_LEAD
    waker = waker || (lead != NOBODY && (ops & bit_of(lead)))
#endif
}

inline serve_sources() {
    if
    :: socket -> warm()
    :: else
    fi;
    socket = false;
    waker = false
}

/* One iteration of tow_drive(): a poll, and now and then the epoll set or a sweep. */
inline turn() {
    if
    :: hot -> finish(arrived); arrived = 0
    :: else
    fi;
    if
#ifdef WITHOUT_SOLE_HARVEST
    :: true -> serve_sources()
#else
    :: lead == NOBODY -> serve_sources()
#endif
    :: true -> cool()
    :: skip
    fi
}

inline step_back() {
    watching = false;
#ifndef WITHOUT_ALARM
    alarm = alarm || !ticking;
#endif
    ticking = true
}

inline take_over() {
    watching = watching || left_alone()
}

inline arrive() {
    spinners++;
    if
    :: watching || !ticking -> step_back()
    :: else
    fi;
    if
    :: warm()
    :: skip /* A receive from any peer names no poller. */
    fi
}

inline depart() {
    spinners--;
#ifndef WITHOUT_PROMOTION
    if /* The oldest follower, which can be any of them. */
    :: lead == NOBODY && (following & 1) -> woken = woken | 1
    :: lead == NOBODY && (following & 2) -> woken = woken | 2
    :: else
    fi;
#endif
#ifndef WITHOUT_TICKS_AGAIN
    if
    :: !ticking -> step_back()
    :: else
    fi;
#endif
    unlock()
}

/* sleep_for(), up to the system call. */
inline lie_down() {
    if
    :: lead != NOBODY -> following = following | bit_of(me); spinners--
    :: else ->
       cool_for_sleep();
       if
       :: !hot -> lead = me; spinners--
       :: else
       fi
    fi;
    unlock()
}

/* The lead serves what epoll_wait() reported, which may be stale once it has the lock. */
inline sleep_as_lead() {
    atomic { socket || waker -> had_socket = socket; had_waker = waker }
    atomic {
        if
        :: had_socket -> socket = false; warm()
        :: else
        fi;
        waker = waker && !had_waker;
        had_socket = false;
        had_waker = false;
        lead = NOBODY;
        spinners++
    }
}

inline sleep_as_follower() {
    woken & bit_of(me);
    atomic { following = following & ~bit_of(me); woken = woken & ~bit_of(me); spinners++ }
}

/* tow_op_wait_for(). A waiter leaves when its op has ended, or at any time for a timeout. */
proctype waiter(byte me) {
    bool had_socket, had_waker, here;
    if
    :: atomic { arrive(); unlock(); here = true }
    :: skip
    fi;
    do
    :: atomic {
           here && lead != me && !(following & bit_of(me));
           turn();
           if
           :: depart(); here = false
           :: !(ended & bit_of(me)) -> unlock()
           :: !(ended & bit_of(me)) -> lie_down()
           fi
       }
    :: lead == me -> sleep_as_lead()
    :: following & bit_of(me) -> sleep_as_follower()
    od
}

/* Calls that take the lock and do not wait. */
proctype caller() {
    bool submitted;
    do
    /* A queued I/O request, or the end of one in an I/O thread, is work that rings no bell. */
    :: atomic { !submitted -> submitted = true; arrived = arrived | bit_of(NOBODY); warm(); unlock() }
    :: atomic { warm(); unlock() }              /* A send that found no room. */
    :: atomic { finish(bit_of(0)); unlock() }   /* tow_op_cancel() */
    :: atomic { take_over(); unlock() }         /* tow_node_hand_over() */
    :: atomic { submitted = false; break }
    od
}

inline doze() {
    ticking = !watching && lead == NOBODY;
    ticks = ticking;
    serving = false;
    unlock()
}

proctype background() {
    bool ticks, serving;
    do
    :: atomic { !serving && (ticks || alarm || (watching && (socket || waker))) -> alarm = false }
       atomic {
           if
           :: left_alone() -> watching = false; ticking = true; serve_sources(); serving = true
           :: else -> doze()
           fi
       }
    :: atomic {
           serving && left_alone();
           turn();
           if
           :: true -> unlock()
           :: true -> cool_for_sleep();
              if
#ifdef WITHOUT_TAKE_OVER
              :: !hot -> doze(); ticking = false; ticks = false
#else
              :: !hot -> take_over(); doze()
#endif
              :: else
              fi
           fi
       }
    :: atomic { serving && !left_alone() -> doze() }
    od
}

inline send(message) {
    d_step {
        !(sent & bit_of(message));
        sent = sent | bit_of(message);
        arrived = arrived | bit_of(message);
        socket = socket || bell;
        bell = false
    }
}

proctype peer() {
    byte sent;
    do
    :: send(0)
    :: send(1)
    :: send(NOBODY)
    :: atomic { sent = 0; break }
    od
}

init {
    atomic { run background(); run waiter(0); run waiter(1); run caller(); run peer() }
    timeout;
    assert(!arrived && !hot);
    assert(!(ended & (following | (lead == NOBODY -> 0 : bit_of(lead)))));
    assert(!following || lead != NOBODY)
}
