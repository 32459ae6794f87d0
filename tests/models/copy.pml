/* Copies between two processes, and the write that can be revoked (src/link/shm/copy.c).
 *
 * Two transfers pass through one slot. Each is one share, of two pieces, which the owner of the
 * destination reads or the sender writes. The owner may revoke or die at any time, and a stranger
 * then has its process id. The sender may leave and reuse its source, be killed, or be stopped
 * and continued; each of its two threads stops by itself, and only between system calls. The kernel
 * reads the iovecs one by one, and then copies piece by piece.
 *
 * Properties:
 * - nothing is written to a buffer that the owner has taken back, or to a stranger;
 * - each piece lands in its own place, and a transfer that is called whole has the right bytes;
 * - when nothing can move any more, a revoke has ended, even if the writer stays stopped.
 *
 * WITHOUT_FILLING_FIRST  the writer sets BUSY, and then fills the iovecs
 * WITHOUT_OPEN_CHECK     it sets BUSY in a slot that has been shut since it looked
 * WITHOUT_SERIAL         it takes the next transfer for the one that it had planned
 * WITHOUT_GIVING_BACK    it keeps a share that it failed to write
 * WITHOUT_GATE           its call does not begin with the owner's guard page
 * WITHOUT_ZEROING        the owner leaves the iovecs as they are
 * WITHOUT_LAST_TO_FIRST  it zeroes them from first to last
 * WITHOUT_WAITING        it takes its buffer back once it has zeroed them
 * WITHOUT_PROC           it waits for BUSY alone
 * WITHOUT_THREAD_ID      it looks at the process, and not at the thread that writes
 * WITHOUT_BUSY_CHECK     it calls a transfer whole while the last share is being written
 * WITHOUT_SOURCE_CHECK   it does not check, after reading, that the source is still valid
 */

#define TRANSFERS 2
#define VECTORS 3 /* The guard page, and the two pieces. */

/* The slot. Its state is one word, of which `left` is the share that nobody has taken. */
bool open, busy, left;
byte serial, writer_id;
byte vector_buffer;
bool vector_size[VECTORS];

/* The owner. `held` is the transfer whose buffer may be written, or 0. */
byte held, filled;
bool revoking, stranger;

/* The sender. */
#define MAIN 0
#define WRITER 1
bool stop_pending, stopped[2], killed, dead, closed, reused, in_call;

#define runs() (!stopped[WRITER] && !dead)
#define step(statements) atomic { runs() -> statements }

inline fill() {
    step(writer_id = WRITER);
    step(vector_buffer = planned; vector_size[0] = true);
    step(vector_size[1] = true);
    step(vector_size[2] = true)
}

/* Bytes go to the iovecs that have a size, in order, wherever they were meant to go. */
inline land(piece) {
    atomic {
        if
        :: seen[piece] && !failed ->
           assert(!to_stranger);
           assert(stranger || held == vector_buffer);
           assert(written == piece);
           filled = filled | piece;
           written++
        :: else
        fi
    }
}

/* process_vm_writev() */
inline write() {
    step(in_call = true);
    seen[0] = vector_size[0];
    seen[1] = vector_size[1];
    seen[2] = vector_size[2];
    atomic {
        to_stranger = stranger;
        if
        :: failed = true /* Say, the owner has become another user. */
#ifdef WITHOUT_GATE
        :: true
#else
        :: failed = to_stranger && seen[0]
#endif
        fi;
        written = seen[0]
    }
    land(1);
    land(2);
    atomic {
        failed = written != VECTORS;
        in_call = false;
        seen[0] = 0; seen[1] = 0; seen[2] = 0; written = 0; to_stranger = false
    }
}

#ifdef WITHOUT_OPEN_CHECK
#define still_open() true
#else
#define still_open() open
#endif
#ifdef WITHOUT_SERIAL
#define same_transfer() true
#else
#define same_transfer() (serial == planned)
#endif

/* tow_copy_write(), and close_link() on the sender's side. */
proctype writer() {
    byte planned, written;
    bool seen[VECTORS], failed, to_stranger;
    do
    :: atomic { runs() && open && left && !busy -> planned = serial }
#ifndef WITHOUT_FILLING_FIRST
       fill();
#endif
       if
       :: atomic {
              runs() && still_open() && same_transfer() && left -> busy = true; left = false
          }
#ifdef WITHOUT_FILLING_FIRST
          fill();
#endif
          write();
#ifdef WITHOUT_GIVING_BACK
          step(busy = false; failed = false)
#else
          step(busy = false; left = failed; failed = false)
#endif
       :: runs() && !(still_open() && same_transfer() && left)
       fi
    :: step(closed = true);
       step(reused = true);
       break
    :: break
    od
}

/* The user's signals: one stop, which may last, and perhaps a kill. */
proctype user() {
    if
    :: stop_pending = true;
       if
       :: atomic { stop_pending = false; stopped[MAIN] = false; stopped[WRITER] = false }
       :: skip
       fi
    :: killed = true
    :: skip
    fi
}

proctype kernel() {
    do
    :: atomic { stop_pending && !stopped[MAIN] -> stopped[MAIN] = true }
    :: atomic { stop_pending && !stopped[WRITER] && !in_call -> stopped[WRITER] = true }
    :: atomic { killed && !dead && !in_call -> dead = true }
    od
}

/* tow_copy_revoke() and tow_copy_quiet() */
inline revoke() {
    atomic { revoking = true; open = false }
#if defined(WITHOUT_LAST_TO_FIRST)
    vector_size[0] = false;
    vector_size[1] = false;
    vector_size[2] = false;
#elif !defined(WITHOUT_ZEROING)
    vector_size[2] = false;
    vector_size[1] = false;
    vector_size[0] = false;
#endif
#if defined(WITHOUT_PROC)
    !busy;
#elif defined(WITHOUT_THREAD_ID)
    !busy || dead || stopped[MAIN];
#elif !defined(WITHOUT_WAITING)
    !busy || dead || stopped[writer_id];
#endif
    atomic { held = 0; revoking = false }
}

#ifdef WITHOUT_BUSY_CHECK
#define whole() (!left)
#else
#define whole() (!left && !busy)
#endif
#ifdef WITHOUT_SOURCE_CHECK
#define source_stands() true
#else
#define source_stands() (!closed)
#endif

/* reader.c, and close_link() on the owner's side. */
proctype owner() {
    do
    :: atomic {
           !held && serial < TRANSFERS;
           serial++; open = true; busy = false; left = true; held = serial; filled = 0
       }
    :: atomic { held && left -> left = false }
       filled = (reused -> 0 : 3)
    :: atomic { held && whole() && source_stands() -> assert(filled == 3); held = 0 }
    :: revoke(); break
    :: stranger = true; break
    od
}

init {
    atomic { run owner(); run writer(); run user(); run kernel() }
    timeout -> assert(!revoking)
}
