/* The agreement of a split or a shrink (src/collective/agree.h) among three ranks. Each starts when
 * it likes, and frames between two ranks keep their order. There are three scenarios:
 *
 * SHRINK   Each leader would make a decision of its own. Up to two ranks die or give up.
 * SPLIT    A leader decides SUCCESS, and a rank ends its agreement once it has decided. Any rank
 *          may have missed the colors: it never starts, and recalls FAILURE. Up to two ranks die.
 * BROKEN   A shrink in which ranks take living ranks for gone, up to two times.
 *
 * A rank hears of a death at any time after it, also before it has read that rank's last frames.
 *
 * Properties: when nothing can move any more, each rank that lives and has not given up has a
 * decision. Except in BROKEN, they all have the same.
 *
 * WITHOUT_WAITING_FOR_ALL     the leader decides before all have joined
 * WITHOUT_LEADERS_JOIN        the leader sends no JOIN to those that have not joined
 * WITHOUT_PASSING_ON          only the rank that made a decision sends it
 * WITHOUT_IGNORING_THE_GONE   a rank takes a decision from one that is not present
 * WITHOUT_ANSWER_AFTER_END    a rank whose agreement has ended is silent
 * WITHOUT_RECALL              a rank that missed the colors only abstains
 * WITHOUT_ABSTAINING_TO_GONE  a rank is silent towards a leader that it takes for gone
 */

#define N 3

#define SHRINK 0
#define SPLIT 1
#define BROKEN 2

/* A frame is JOIN, ABSTAIN or a decision. In a shrink, a decision is its maker's rank plus one. */
#define SUCCESS 1
#define FAILURE 2
#define JOIN 8
#define ABSTAIN 9

#define IDLE 0
#define STARTED 1
#define ENDED 2
#define DEAD 3

byte scenario, faults = 2;
byte state[N], decision[N];
bool made[N];

/* A bit for each other rank. `absent` has those that have gone or abstained. */
byte absent[N], joined[N], asked[N], told[N];
#define has(set, rank) ((set[me] >> (rank)) & 1)
#define add(set, rank) set[me] = set[me] | (1 << (rank))

chan wire[N * N] = [3] of { byte };
#define inbox wire[other * N + me]

#define leader (me > 0 && !has(absent, 0) -> 0 : (me > 1 && !has(absent, 1) -> 1 : me))
#define awaits(rank) (rank != me && !has(absent, rank) && !has(joined, rank))
#define seeking (state[me] == STARTED && !decision[me])

#ifdef WITHOUT_WAITING_FOR_ALL
#define all_joined true
#else
#define all_joined (!awaits(0) && !awaits(1) && !awaits(2))
#endif

#ifdef WITHOUT_LEADERS_JOIN
#define must_ask (leader == other)
#else
#define must_ask (leader == other || leader == me && awaits(other))
#endif

#ifdef WITHOUT_PASSING_ON
#define has_decision (made[me])
#else
#define has_decision (decision[me])
#endif

#ifdef WITHOUT_IGNORING_THE_GONE
#define believes true
#else
#define believes (!has(absent, other))
#endif

#define in_touch(rank) (has(joined, rank) || has(asked, rank))
#define owes(rank) (in_touch(rank) && !has(told, rank))

inline say(frame) {
    if
    :: state[other] != DEAD -> wire[me * N + other] ! frame
    :: else
    fi
}

/* answer_after_end() */
inline answer_after_end() {
#ifndef WITHOUT_ANSWER_AFTER_END
#ifdef WITHOUT_RECALL
    say(ABSTAIN);
#else
    say((scenario == SPLIT && decision[me] == FAILURE -> FAILURE : ABSTAIN));
#endif
#endif
    add(told, other)
}

/* tow_agreements_on_frame(). After the end, a JOIN is answered in a step of its own. */
inline receive() {
    inbox ? frame;
    if
    :: state[me] == DEAD
    :: state[me] != DEAD && frame == JOIN -> add(joined, other)
    :: state[me] < ENDED && frame == ABSTAIN -> add(absent, other)
    :: state[me] < ENDED && frame < JOIN ->
       add(told, other);
       decision[me] = (!decision[me] && believes -> frame : decision[me])
    :: state[me] == ENDED && frame != JOIN
    fi;
    frame = 0
}

/* What one rank does about one other. Each frame is sent in a step of its own, so a rank can die
 * when it has told only some. */
proctype pair(byte me, other) {
    byte frame;
    do
    :: d_step { nempty(inbox) -> receive() }
    :: d_step { state[me] < ENDED && state[other] == DEAD && !has(absent, other) ->
                add(absent, other) }
    :: d_step { scenario == BROKEN && faults && !has(absent, other) ->
                faults--; add(absent, other) }
    /* ask() */
    :: d_step { seeking && must_ask && !has(asked, other) -> say(JOIN); add(asked, other) }
    /* answer() */
    :: d_step { state[me] == STARTED && has_decision && owes(other) ->
                say(decision[me]); add(told, other) }
#ifndef WITHOUT_ABSTAINING_TO_GONE
    :: d_step { seeking && other < me && has(joined, other) && has(absent, other) &&
                !has(told, other) -> say(ABSTAIN); add(told, other) }
#endif
    :: d_step { state[me] == ENDED && owes(other) -> answer_after_end() }
    od
}

proctype rank(byte me) {
    do
    :: d_step { state[me] == IDLE -> state[me] = STARTED }
    /* seek_decision() */
    :: d_step { seeking && leader == me && all_joined ->
                decision[me] = (scenario == SPLIT -> SUCCESS : me + 1);
#ifdef WITHOUT_PASSING_ON
                made[me] = true
#endif
       }
    :: d_step { scenario == SPLIT && state[me] == IDLE ->
                decision[me] = FAILURE; state[me] = ENDED }
    :: d_step { scenario == SPLIT && state[me] == STARTED && decision[me] && !owes(0) &&
                !owes(1) && !owes(2) -> state[me] = ENDED }
    :: d_step { scenario == SHRINK && faults && seeking -> faults--; state[me] = ENDED }
    :: d_step { scenario != BROKEN && faults && state[me] != DEAD ->
                faults--; state[me] = DEAD;
                decision[me] = 0; absent[me] = 0; joined[me] = 0; asked[me] = 0; told[me] = 0 }
    od
}

#define waits(rank) (state[rank] < ENDED && !decision[rank])
#define agree(a, b) (!decision[a] || !decision[b] || decision[a] == decision[b])

init {
    atomic {
        if
        :: scenario = SHRINK
        :: scenario = SPLIT
        :: scenario = BROKEN
        fi;
        run rank(0); run rank(1); run rank(2);
        run pair(0, 1); run pair(0, 2); run pair(1, 0); run pair(1, 2); run pair(2, 0);
        run pair(2, 1)
    }
    faults = 0;
    timeout;
    assert(!waits(0) && !waits(1) && !waits(2));
    assert(scenario == BROKEN || agree(0, 1) && agree(0, 2) && agree(1, 2))
}
