/* The doorbell of a shared-memory link (src/link/shm/state.h, shm.c): a writer sends records
 * through a ring to a reader, and either may go to sleep whenever it finds nothing to do.
 *
 * Each side's stores pass through a buffer of its own and reach memory later, in order, as on
 * x86-64. A fence waits until that buffer is empty.
 *
 * Property: when nothing can move any more, the reader has had every record.
 *
 * WITHOUT_NOTIFY_FENCE   no fence between publishing work and looking at the other's doorbell
 * WITHOUT_COOL_FENCE     no fence between setting one's own doorbell and looking for work
 * WITHOUT_SECOND_LOOK    a side sleeps as soon as it has set its doorbell
 * WITHOUT_ROOM_BIT       a writer that found no room does not ask to be told of it
 * WITHOUT_ROOM_NOTICE    the reader does not ring when it has made room
 * WITHOUT_CLEARING_FIRST the other's doorbell is cleared after the byte is sent, and not before
 */

#define RECORDS 4
#define CAPACITY 2

#define WRITER 0
#define READER 1
#define OTHER (1 - me)

#define WORK 1
#define ROOM 2

/* Shared memory. Each side advances its own count: of records published, or consumed. */
#define COUNT(side) (side)
#define BELL(side) (2 + (side))
byte memory[4];

chan buffered[2] = [3] of { byte, byte };
bool socket_readable[2];
byte count[2];

#define store(cell, value) buffered[me] ! cell, value
#define fence() empty(buffered[me])

/* Neither side loads a cell that it stores to, so loads go straight to memory. */
#define has_work()                                                                                 \
    (me == READER && count[READER] < memory[COUNT(WRITER)] ||                                      \
     me == WRITER && count[WRITER] < RECORDS && count[WRITER] - memory[COUNT(READER)] < CAPACITY)

/* tow_shm_ring_doorbell(). The exchange and the system call are fences themselves. */
inline ring_bell() {
#ifdef WITHOUT_CLEARING_FIRST
    atomic { fence(); socket_readable[OTHER] = true }
    memory[BELL(OTHER)] = 0
#else
    if
    :: atomic { fence() && memory[BELL(OTHER)] -> memory[BELL(OTHER)] = 0 }
       socket_readable[OTHER] = true
    :: fence() && !memory[BELL(OTHER)]
    fi
#endif
}

/* tow_shm_notify() */
inline notify(news) {
#ifndef WITHOUT_NOTIFY_FENCE
    fence();
#endif
    if
    :: memory[BELL(OTHER)] & news -> ring_bell()
    :: else
    fi
}

inline work() {
    count[me]++;
    store(COUNT(me), count[me]);
#ifdef WITHOUT_ROOM_NOTICE
    notify((me == WRITER -> WORK : 0))
#else
    notify((me == WRITER -> WORK : ROOM))
#endif
}

/* arm(), the sleep, answer_doorbell() and disarm(). */
inline rest() {
#ifdef WITHOUT_ROOM_BIT
    store(BELL(me), WORK);
#else
    store(BELL(me), (me == WRITER && count[WRITER] < RECORDS -> WORK | ROOM : WORK));
#endif
#ifndef WITHOUT_COOL_FENCE
    fence();
#endif
    if
#ifndef WITHOUT_SECOND_LOOK
    :: has_work()
#endif
    :: else -> atomic { socket_readable[me] -> socket_readable[me] = false }
    fi;
    store(BELL(me), 0)
}

proctype side(bit me) {
    do
    :: has_work() -> work()
    :: else -> rest()
    od
}

proctype drain(bit me) {
    byte cell, value;
    do
    :: d_step { buffered[me] ? cell, value; memory[cell] = value; cell = 0; value = 0 }
    od
}

init {
    atomic { run side(WRITER); run side(READER); run drain(WRITER); run drain(READER) }
    timeout -> assert(count[READER] == RECORDS)
}
