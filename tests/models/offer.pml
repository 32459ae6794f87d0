/* Large messages over the bulk layer (src/bulk, src/message/send.c and pull.c): RTS, CTS, FIN,
 * WITHDRAW and ABORT, with the commit word of commit.h.
 *
 * The sender offers two messages, and may cancel each. The receiver posts two receives that match
 * anything, and may cancel each, discard a message, close, or freeze for good. The time that a
 * cancel gives runs out at any moment. On shared memory, DATA stands for the START frame, after which
 * the receiver copies by itself. On other links it is the last chunk. A buffer is free as soon as
 * its transfer stops: copy.pml is about that. An atomic block holds an engine's lock.
 *
 * Properties:
 * - no op ends twice, and neither side finds the other out of turn;
 * - a send succeeds only if its message was received or discarded, and one that fails never is;
 * - no message is received twice or out of order, and no receive waits behind one that succeeded;
 * - when nothing can move any more, the last send has ended if it was cancelled, unless its last
 *   chunk has gone; and unless the receiver is frozen, nothing is half done, every offer is in the
 *   queue, and no receive waits beside a message.
 *
 * WITHOUT_ABORT            a send that has had its time ends, and does not say so
 * WITHOUT_HOLDING_BACK     it aborts although its last chunk has gone
 * WITHOUT_COUNTING_ABORTS  it aborts on shared memory without the commit word
 * WITHOUT_COMMIT           a receive completes without that word
 * WITHOUT_RETRYING_ABORTS  an abort that the word has refused is not tried again
 * WITHOUT_RETRYING_COMMITS nor is such a receipt
 * WITHOUT_ASKING           a send is aborted although a later one may be received
 * WITHOUT_REFUSING         a receive that was overtaken agrees to a WITHDRAW
 * WITHOUT_CANCELLING_AGAIN a cancelled send forgets that when its receive abandons it
 * WITHOUT_REMOVAL          the receiver keeps an offer that was taken back
 * WITHOUT_LOOKING_AGAIN    a receive whose message was taken back does not look at what waits
 * WITHOUT_GIVING_BACK      a receive that abandons a message does not put it back in the queue
 * WITHOUT_KEEPING_ORDER    it abandons a message although a later receive has the next
 * WITHOUT_DROPPING         data for a transfer that has stopped goes to the next that pulls
 * WITHOUT_VOIDING          a receiver that closes keeps the offers that wait
 */

#define MESSAGES 2
#define RECEIVES 2
#define NONE 255
#define UPSETS 3 /* Cancels, discards, closes and freezes in one run, which keeps the search short. */
#define may_upset() (upsets < UPSETS)

mtype = { RTS, WITHDRAW, ABORT, DATA, CTS, WITHDRAWN, RECEIVED, DISCARDED, ABANDONED, BYE };
mtype = { UNUSED, OFFERED, MOVING, WAITING, PULLING, COPYING, UNCOMMITTED, SUCCEEDED, FAILED };

/* The kind, the message, and an argument. A transfer's id is the number of its receive. */
chan forth = [14] of { mtype, byte, byte };
chan back = [14] of { mtype, byte, byte };

bool shared_memory;
byte upsets;
byte aborts, commits; /* The commit word. */

mtype send[MESSAGES] = UNUSED;
bool send_stopping[MESSAGES], in_grace[MESSAGES], awaits_fin[MESSAGES], heard_bye;
byte unsent[MESSAGES] = NONE; /* The transfer whose DATA is yet to go. */
byte commits_seen;

mtype receive[RECEIVES] = UNUSED;
bool receive_stopping[RECEIVES], queued[MESSAGES], overtaken, closed, frozen;
byte puller[MESSAGES] = NONE;
byte aborts_seen;

byte received_by[MESSAGES] = NONE;
bool discarded[MESSAGES];

#define sending(id) (send[id] == OFFERED || send[id] == MOVING)
#define received(id) (received_by[id] != NONE)
#define holds_back(id) (send[id] == OFFERED || unsent[id] != NONE)
#define oldest_offer() (queued[0] -> 0 : (queued[1] -> 1 : NONE))
#define waits(r) (receive[r] == WAITING)
#define oldest_receive() (waits(0) -> 0 : (waits(1) -> 1 : NONE))

inline end_send(id, how) {
    assert(sending(id));
    assert(how == SUCCEEDED && (received(id) || discarded[id]) || how == FAILED && !received(id));
    send[id] = how;
    send_stopping[id] = false;
    in_grace[id] = false;
    awaits_fin[id] = false;
    unsent[id] = NONE
}

/* tow_bulk_cancel() */
inline cancel_bulk(id) {
    in_grace[id] = true;
    if
    :: send[id] == OFFERED -> forth ! WITHDRAW, id, 0
    :: else
    fi
}

inline say_abort(id, counted) {
#ifndef WITHOUT_ABORT
    forth ! ABORT, id, counted;
#endif
    end_send(id, FAILED)
}

/* tow_bulk_sender_abort() */
inline abort(id) {
    in_grace[id] = false;
    awaits_fin[id] = false;
    if
    :: holds_back(id) -> say_abort(id, 0)
#ifdef WITHOUT_HOLDING_BACK
    :: !shared_memory -> say_abort(id, 0)
#endif
#ifdef WITHOUT_COUNTING_ABORTS
    :: shared_memory -> say_abort(id, 0)
#endif
    :: !holds_back(id) && shared_memory && commits == commits_seen -> aborts++; say_abort(id, 1)
    :: else -> awaits_fin[id] = shared_memory
    fi
}

/* on_bulk_overdue() */
inline expire_send(id) {
    in_grace[id] = false;
    awaits_fin[id] = false;
    if
    :: send_stopping[1] -> abort(1)
    :: else
    fi;
    if
#ifdef WITHOUT_ASKING
    :: send_stopping[0] -> abort(0)
#endif
    :: send_stopping[0] && (send[1] == UNUSED || send[1] == FAILED) -> abort(0)
    :: else ->
       if
       :: id == 0 -> forth ! WITHDRAW, 0, 1
       :: else
       fi
    fi
}

inline void_if_unmatched(id) {
    if
    :: heard_bye && send[id] == OFFERED -> say_abort(id, 0)
    :: else
    fi
}

inline on_abandoned() {
    send[m] = OFFERED;
    unsent[m] = NONE;
    in_grace[m] = false;
    awaits_fin[m] = false;
#ifndef WITHOUT_CANCELLING_AGAIN
    if
    :: send_stopping[m] -> cancel_bulk(m)
    :: else
    fi;
#endif
    void_if_unmatched(m)
}

inline retry_abort(id) {
    if
#ifndef WITHOUT_RETRYING_ABORTS
    :: kind == RECEIVED && awaits_fin[id] -> expire_send(id)
#endif
    :: kind != RECEIVED
    :: else
    fi
}

/* tow_bulk_sender_on_frame() and tow_send_on_change() */
inline sender_hears() {
    commits_seen = commits_seen + (kind == RECEIVED);
    if
    :: kind == BYE -> heard_bye = true; void_if_unmatched(0); void_if_unmatched(1)
    :: kind != BYE && !sending(m) /* It has crossed the end. */
    :: kind == CTS && send[m] == OFFERED -> send[m] = MOVING; unsent[m] = arg
    :: kind == WITHDRAWN && send_stopping[m] -> end_send(m, FAILED)
    :: kind == RECEIVED && send[m] == MOVING && !holds_back(m) -> end_send(m, SUCCEEDED)
    :: kind == DISCARDED && send[m] == OFFERED -> end_send(m, SUCCEEDED)
    :: kind == ABANDONED && send[m] == MOVING -> on_abandoned()
    :: else -> assert(false)
    fi;
    retry_abort(0);
    retry_abort(1)
}

/* What happens by itself, for as long as the process runs. */
proctype sender_engine() {
    mtype kind;
    byte m, arg;
    do
    :: atomic { back ? kind, m, arg -> sender_hears(); kind = 0; m = 0; arg = 0 }
    :: atomic { unsent[0] != NONE -> forth ! DATA, 0, unsent[0]; unsent[0] = NONE }
    :: atomic { unsent[1] != NONE -> forth ! DATA, 1, unsent[1]; unsent[1] = NONE }
    :: atomic { in_grace[0] -> expire_send(0) }
    :: atomic { in_grace[1] -> expire_send(1) }
    od
}

/* stop() in send.c */
inline cancel_send(id) {
    atomic {
        may_upset() && sending(id) && !send_stopping[id];
        upsets++;
        send_stopping[id] = true;
        cancel_bulk(id)
    }
}

/* What the program may or may not do. */
proctype sender() {
    byte m;
    do
    :: atomic { m < MESSAGES && !heard_bye -> send[m] = OFFERED; forth ! RTS, m, 0; m++ }
    :: cancel_send(0)
    :: cancel_send(1)
    :: atomic { m = 0; break }
    od
}

inline end_receive(r, how) {
    assert(receive[r] != UNUSED && receive[r] != SUCCEEDED && receive[r] != FAILED);
    receive[r] = how;
    receive_stopping[r] = false
}

/* take(). Only the receive that pulls the first message can be overtaken. */
inline take(r, id) {
    queued[id] = false;
    overtaken = id == 1 && puller[0] != NONE;
    if
    :: receive[r] = PULLING; puller[id] = r; back ! CTS, id, r
    :: may_upset() -> upsets++; end_receive(r, FAILED); discarded[id] = true; back ! DISCARDED, id, 0
    fi
}

/* tow_recv_post() */
inline post(r) {
    receive[r] = WAITING;
    if
    :: oldest_offer() != NONE -> offer = oldest_offer(); take(r, offer); offer = 0
    :: oldest_offer() == NONE && closed -> end_receive(r, FAILED)
    :: else
    fi
}

/* tow_recv_deliver() */
inline deliver(id) {
    r = oldest_receive();
    if
    :: closed
    :: !closed && r != NONE -> take(r, id)
    :: else -> queued[id] = true
    fi
}

inline leave_pulls(id) {
    r = puller[id];
    puller[id] = NONE;
    overtaken = overtaken && id != 0
}

/* post_again() */
inline post_again() {
    leave_pulls(m);
    assert(m == 1 || !received(1));
    if
    :: receive_stopping[r] -> end_receive(r, FAILED)
#ifdef WITHOUT_LOOKING_AGAIN
    :: !receive_stopping[r] && !closed -> receive[r] = WAITING
#endif
    :: else -> post(r)
    fi
}

/* commit() in receiver.c */
inline commit(id) {
    if
#ifndef WITHOUT_COMMIT
    :: aborts != aborts_seen -> receive[puller[id]] = UNCOMMITTED
#endif
    :: else ->
       commits++;
       leave_pulls(id);
       assert(send[id] == MOVING && !received(id));
       assert(oldest_receive() > r && oldest_offer() > id);
       received_by[id] = r;
       assert(!received(0) || !received(1) || received_by[0] < received_by[1]);
       back ! RECEIVED, id, 0;
       end_receive(r, SUCCEEDED)
    fi
}

#define pulled_as(id, state) (puller[id] != NONE && receive[puller[id]] == state)

inline retry_commit(id) {
    if
#ifndef WITHOUT_RETRYING_COMMITS
    :: arg && pulled_as(id, UNCOMMITTED) -> commit(id)
#endif
    :: !arg
    :: else
    fi
}

#ifdef WITHOUT_REFUSING
#define gives_up(id) true
#else
#define gives_up(id) (id != 0 || !overtaken)
#endif

/* tow_bulk_receiver_on_frame() */
inline on_withdrawal() {
#ifndef WITHOUT_REMOVAL
    queued[m] = false;
#endif
    if
    :: kind == WITHDRAW && puller[m] == NONE -> back ! WITHDRAWN, m, 0
    :: kind == WITHDRAW && puller[m] != NONE && arg && gives_up(m) ->
       back ! WITHDRAWN, m, 0;
       post_again()
    :: kind == ABORT ->
       aborts_seen = aborts_seen + arg;
       if
       :: puller[m] != NONE -> post_again()
       :: else
       fi;
       retry_commit(0);
       retry_commit(1)
    :: else
    fi
}

inline on_data() {
    if
#ifdef WITHOUT_DROPPING
    :: !pulled_as(m, PULLING)
#else
    :: puller[m] != arg
#endif
    :: else ->
       if
       :: shared_memory -> receive[puller[m]] = COPYING
       :: else -> commit(m)
       fi
    fi
}

/* give_back() */
inline give_back(id) {
    assert(id == 1 || !received(1));
    back ! ABANDONED, id, 0;
    leave_pulls(id);
    end_receive(r, FAILED);
#ifndef WITHOUT_GIVING_BACK
    deliver(id)
#endif
}

#define stopping(id) (puller[id] != NONE && receive_stopping[puller[id]])
#ifdef WITHOUT_KEEPING_ORDER
#define keeps_order() true
#else
#define keeps_order() (!overtaken || !received(1) && puller[1] == NONE)
#endif

proctype receiver_engine() {
    mtype kind;
    byte m, arg, r, offer;
    do
    :: atomic {
           !frozen && nempty(forth) -> forth ? kind, m, arg;
           if
           :: kind == RTS -> deliver(m)
           :: kind == DATA -> on_data()
           :: else -> on_withdrawal()
           fi;
           kind = 0; m = 0; arg = 0; r = 0
       }
    :: atomic { !frozen && pulled_as(0, COPYING) -> commit(0); r = 0 }
    :: atomic { !frozen && pulled_as(1, COPYING) -> commit(1); r = 0 }
    /* on_overdue() */
    :: atomic { !frozen && stopping(1) -> give_back(1); r = 0 }
    :: atomic { !frozen && stopping(0) && keeps_order() -> give_back(0); r = 0 }
    :: atomic { !frozen && stopping(0) && stopping(1) -> give_back(0); give_back(1); r = 0 }
    od
}

/* stop() in recv.c */
inline cancel_receive(r) {
    if
    :: atomic { may_upset() && waits(r) -> upsets++; end_receive(r, FAILED) }
    :: atomic {
           may_upset() && (receive[r] == PULLING || receive[r] == COPYING) && !receive_stopping[r];
           upsets++;
           receive_stopping[r] = true
       }
    fi
}

/* tow_recv_on_change(), and the BYE that follows. */
inline close() {
    closed = true;
#ifndef WITHOUT_VOIDING
    queued[0] = false;
    queued[1] = false;
#endif
    do
    :: oldest_receive() != NONE -> offer = oldest_receive(); end_receive(offer, FAILED)
    :: else -> break
    od;
    back ! BYE, 0, 0
}

proctype receiver() {
    byte posted, offer;
    do
    :: atomic { posted < RECEIVES -> post(posted); posted++ }
    :: cancel_receive(0)
    :: cancel_receive(1)
    :: atomic { may_upset() && !closed -> upsets++; close(); offer = 0 }
    :: atomic { may_upset() -> upsets++; frozen = true; posted = 0; break }
    :: atomic { posted = 0; break }
    od
}

init {
    byte m;
    atomic {
        if
        :: shared_memory = true
        :: skip
        fi;
        run sender(); run sender_engine(); run receiver(); run receiver_engine()
    }
    timeout;
    atomic {
        assert(len(forth) < 14 && len(back) < 14);
        m = (send[1] == UNUSED -> 0 : 1);
        assert(!send_stopping[m] || !shared_memory && !holds_back(m));
        for (m : 0 .. MESSAGES - 1) {
            assert(frozen || puller[m] == NONE && send[m] != MOVING && !send_stopping[m]);
            assert(frozen || queued[m] == (send[m] == OFFERED));
            assert(!closed || !queued[m])
        }
        assert(oldest_offer() == NONE || oldest_receive() == NONE)
    }
}
