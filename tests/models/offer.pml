/* Large messages (src/message/state.h, send.c, recv.c): offer, claim and withdraw.
 *
 * The sender offers two messages, and may cancel each at any time; its grace may run out at any
 * time after that. The receiver posts two receives that match anything, and may cancel each,
 * discard a message, close, or freeze for good. An atomic block holds an engine's lock.
 *
 * Properties:
 * - no op ends twice, and no buffer is touched after its op has ended;
 * - a send succeeds only if its message was received or discarded, and one that fails is never
 *   received; no message is received twice, and messages are claimed in the order sent;
 * - neither side finds the other out of turn;
 * - when nothing can move any more, a cancelled send has ended unless it is moving; and unless the
 *   receiver is frozen, nothing is half done, and no receive waits beside a message.
 *
 * WITHOUT_ASKING        a cancelled send ends at once, and tells nobody
 * WITHOUT_GRACE         it waits for its answer for ever
 * WITHOUT_GONE          it ends after its grace, and does not say so
 * WITHOUT_STAGE_CHECK   it ends after its grace even if it was claimed meanwhile
 * WITHOUT_CLAIM_CHECK   the receiver says WITHDRAWN of a message that it has claimed
 * WITHOUT_REMOVAL       it keeps an offer that was withdrawn
 * WITHOUT_LOOKING_AGAIN a receive whose claim came to nothing does not look at what waits
 * WITHOUT_HOLDING_ON    a receive that has claimed a message can still be cancelled
 * WITHOUT_VOIDING       a receiver that closes keeps the offers that wait
 */

#define MESSAGES 2
#define RECEIVES 2
#define NONE 255

mtype = { OFFER, WITHDRAW, GONE, DATA, CLAIM, WITHDRAWN, DONE, BYE };
mtype = { UNUSED, OFFERED, MOVING, WAITING, CLAIMED, SUCCEEDED, FAILED };

chan forth = [4 * MESSAGES] of { mtype, byte };
chan back = [3 * MESSAGES + 1] of { mtype, byte };

mtype send[MESSAGES] = UNUSED;
bool send_stopping[MESSAGES], in_grace[MESSAGES], heard_bye;

mtype receive[RECEIVES] = UNUSED;
bool receive_stopping[RECEIVES], queued[MESSAGES], closed, frozen;
byte claimant[MESSAGES] = NONE;

bool received[MESSAGES], discarded[MESSAGES];
byte next_in_order;

#define sending(id) (send[id] == OFFERED || send[id] == MOVING)
#define receiving(r) (receive[r] == WAITING || receive[r] == CLAIMED)
#define oldest_offer() (queued[0] -> 0 : (queued[1] -> 1 : NONE))
#define oldest_receive() (receive[0] == WAITING -> 0 : (receive[1] == WAITING -> 1 : NONE))

inline end_send(id, how) {
    assert(sending(id));
    assert(how == SUCCEEDED && (received[id] || discarded[id]) || how == FAILED && !received[id]);
    send[id] = how;
    send_stopping[id] = false;
    in_grace[id] = false
}

inline end_receive(r, how) {
    assert(receiving(r));
    receive[r] = how;
    receive_stopping[r] = false
}

/* stop() */
inline cancel_send(id) {
    atomic {
        send[id] == OFFERED && !send_stopping[id];
#ifdef WITHOUT_ASKING
        end_send(id, FAILED)
#else
        send_stopping[id] = true;
        forth ! WITHDRAW, id;
#ifndef WITHOUT_GRACE
        in_grace[id] = true
#endif
#endif
    }
}

/* withdraw_unheard() */
inline expire(id) {
    atomic {
        in_grace[id] -> in_grace[id] = false;
        if
#ifndef WITHOUT_STAGE_CHECK
        :: send[id] != OFFERED
#endif
        :: else ->
#ifndef WITHOUT_GONE
           forth ! GONE, id;
#endif
           end_send(id, FAILED)
        fi
    }
}

/* tow_send_on_frame() and tow_send_on_change() */
inline sender_hears() {
    if
    :: kind == BYE ->
       heard_bye = true;
       for (m : 0 .. MESSAGES - 1) {
           if
           :: send[m] == OFFERED -> end_send(m, FAILED)
           :: else
           fi
       }
    :: kind != BYE && !sending(m) /* It crossed our GONE. */
    :: kind == CLAIM && send[m] == OFFERED -> send[m] = MOVING; forth ! DATA, m
    :: kind == DONE && sending(m) -> end_send(m, SUCCEEDED)
    :: kind == WITHDRAWN && send[m] == OFFERED && send_stopping[m] -> end_send(m, FAILED)
    :: else -> assert(false)
    fi
}

/* What happens by itself, for as long as the process runs. */
proctype sender_engine() {
    mtype kind;
    byte m;
    do
    :: atomic { back ? kind, m -> sender_hears(); kind = 0; m = 0 }
    :: expire(0)
    :: expire(1)
    od
}

/* What the program may or may not do. */
proctype sender() {
    byte m;
    do
    :: atomic { m < MESSAGES && !heard_bye -> send[m] = OFFERED; forth ! OFFER, m; m++ }
    :: cancel_send(0)
    :: cancel_send(1)
    :: atomic { m = 0; break }
    od
}

/* take() */
inline take(r, id) {
    assert(id >= next_in_order);
    next_in_order = id + 1;
    queued[id] = false;
    if
    :: receive[r] = CLAIMED; claimant[id] = r; back ! CLAIM, id
    :: end_receive(r, FAILED); discarded[id] = true; back ! DONE, id
    fi
}

/* post() */
inline post(r) {
    receive[r] = WAITING;
    if
    :: oldest_offer() != NONE -> m = oldest_offer(); take(r, m)
    :: oldest_offer() == NONE && closed -> end_receive(r, FAILED)
    :: else
    fi
}

/* post_again() */
inline post_again() {
    r = claimant[m];
    claimant[m] = NONE;
    if
    :: receive_stopping[r] -> end_receive(r, FAILED)
#ifdef WITHOUT_LOOKING_AGAIN
    :: !receive_stopping[r] && !closed -> receive[r] = WAITING
#endif
    :: else -> post(r)
    fi
}

/* tow_recv_on_withdrawal() */
inline on_withdrawal() {
#ifndef WITHOUT_REMOVAL
    queued[m] = false;
#endif
    if
#ifdef WITHOUT_CLAIM_CHECK
    :: kind == WITHDRAW -> back ! WITHDRAWN, m
#else
    :: kind == WITHDRAW && claimant[m] == NONE -> back ! WITHDRAWN, m
#endif
    :: kind == GONE && claimant[m] != NONE -> post_again()
    :: else
    fi
}

/* The link copies from one buffer to the other; then tow_recv_on_moved(). */
inline move() {
    r = claimant[m];
    assert(r != NONE && receive[r] == CLAIMED && send[m] == MOVING && !received[m]);
    received[m] = true;
    claimant[m] = NONE;
    back ! DONE, m;
    end_receive(r, SUCCEEDED)
}

proctype receiver_engine() {
    mtype kind;
    byte m, r;
    do
    :: atomic {
           !frozen && nempty(forth) -> forth ? kind, m;
           r = oldest_receive();
           if
           :: kind == OFFER && !closed && r != NONE -> take(r, m)
           :: kind == OFFER && !closed && r == NONE -> queued[m] = true
           :: kind == WITHDRAW || kind == GONE -> on_withdrawal()
           :: kind == DATA -> move()
           :: else
           fi;
           kind = 0; m = 0; r = 0
       }
    od
}

/* stop() */
inline cancel_receive(r) {
    atomic {
        receiving(r) && !receive_stopping[r];
        if
#ifndef WITHOUT_HOLDING_ON
        :: receive[r] == CLAIMED -> receive_stopping[r] = true
#endif
        :: else -> end_receive(r, FAILED)
        fi
    }
}

/* tow_recv_on_change(), and the BYE that follows. */
inline close() {
    closed = true;
#ifndef WITHOUT_VOIDING
    queued[0] = false;
    queued[1] = false;
#endif
    do
    :: oldest_receive() != NONE -> m = oldest_receive(); end_receive(m, FAILED)
    :: else -> break
    od;
    back ! BYE, 0
}

proctype receiver() {
    byte posted, m;
    do
    :: atomic { posted < RECEIVES -> post(posted); posted++; m = 0 }
    :: cancel_receive(0)
    :: cancel_receive(1)
    :: atomic { !closed -> close(); m = 0 }
    :: atomic { frozen = true; posted = 0; break }
    :: atomic { posted = 0; break }
    od
}

init {
    byte m;
    atomic { run sender(); run sender_engine(); run receiver(); run receiver_engine() }
    timeout;
    atomic {
        for (m : 0 .. MESSAGES - 1) {
            assert(!(send[m] == OFFERED && send_stopping[m]));
            assert(frozen || claimant[m] == NONE && send[m] != MOVING);
            assert(frozen || queued[m] == (send[m] == OFFERED))
        }
        assert(oldest_offer() == NONE || oldest_receive() == NONE)
    }
}
