/* A group's connections: at most one to each rank in each lane.
 *
 * Either side may call. The callee decides: it welcomes the call, or closes it because there is a
 * line already or its own call is under way. Of two calls that cross, the lower rank's wins. */
#include "collective/state.h"

/* What a peer that is, or may become, a line keeps at its desk. */
typedef struct plug {
    tow_line *line;
} plug;

static tow_line *line_of(const tow_peer *peer)
{
    const plug *state = peer->desk_states[TOW_GROUP_DESK];
    return state ? state->line : NULL;
}

static bool plug_in(tow_peer *peer, tow_line *line)
{
    plug *state = malloc(sizeof *state);
    if (state)
        state->line = line;
    peer->desk_states[TOW_GROUP_DESK] = state;
    return state;
}

static void unplug(tow_peer *peer)
{
    free(peer->desk_states[TOW_GROUP_DESK]);
    peer->desk_states[TOW_GROUP_DESK] = NULL;
}

static tow_line *find_or_make(tow_group *group, int rank, tow_lane lane)
{
    tow_line **line = &group->members[rank].lines[lane];
    if (*line)
        return *line;
    *line = malloc(sizeof **line);
    if (*line) {
        **line = (tow_line){.group = group, .rank = rank, .lane = lane};
        tow_list_append(&group->lines, &(*line)->link);
    }
    return *line;
}

static void drop_dial(tow_line *line)
{
    tow_op *dial = line->dial;
    if (!dial)
        return;
    line->dial = NULL;
    tow_list_remove(&line->dialled.link);
    tow_op_stop(dial, TOW_CANCELLED);
    tow_peer *candidate = dial->message.peer;
    if (candidate && candidate != line->peer) {
        unplug(candidate);
        tow_peer_start_closing(candidate, false);
    }
    tow_op_unref(dial);
}

/* A call of ours that has lost is left to be turned down: cut off, it would look like a death. */
static void adopt(tow_line *line, tow_peer *peer)
{
    line->peer = tow_peer_ref(peer);
    tow_commons_add(&line->group->commons, peer);
    tow_alarm_brief(line);
    /* Before its first message, which a later receive from any rank would otherwise take. */
    tow_mail_review(line->group);
    tow_group_note(line->group);
}

static void on_dialled(tow_watch *watch, tow_op *dial)
{
    tow_line *line = TOW_OWNER(watch, tow_line, dialled);
    if (dial->status == TOW_OK && !plug_in(dial->message.peer, line))
        tow_peer_lose(dial->message.peer, "memory ran out on this side");
    tow_group_note(line->group);
}

void tow_line_call(tow_group *group, int rank, tow_lane lane)
{
    const tow_fellow *member = &group->members[rank];
    tow_line *line = find_or_make(group, rank, lane);
    if (line && (line->peer || line->dial || member->presence || group->closed))
        return;
    tow_address address;
    uint64_t detail = (uint64_t)group->roll << 32 | ((uint64_t)group->rank * TOW_LANES + lane);
    tow_purpose purpose = {tow_group_door(group, member->card->nonce), detail, true};
    /* A shrink calls ranks to learn whether they are there, and silence is an answer. */
    tow_op_settings settings = {.timeout = group->mailbox->roster.config->peer_timeout,
                                .has_timeout = group->shrunk};
    if (line &&
        tow_address_decode(member->card->address, member->card->address_size, &address) == TOW_OK)
        line->dial =
            tow_roster_connect(&group->mailbox->roster, NULL, &address, &purpose, &settings);
    if (!line || !line->dial) {
        tow_alarm(group, 0, 0, TOW_NO_MEMORY, "rank %d ran out of memory", group->rank);
        return;
    }
    tow_op_watch(line->dial, &line->dialled, on_dialled);
}

bool tow_line_hopeless(const tow_group *group, int rank, tow_lane lane)
{
    const tow_line *line = group->members[rank].lines[lane];
    return group->members[rank].presence && !(line && (line->peer || line->dial));
}

/* Whether a call may still be welcomed. A rank that has left may have taken it, and sent on it. */
static bool has_prospects(const tow_line *line)
{
    if (line->dial->status == TOW_OK)
        return line->dial->message.peer->state == TOW_PEER_OPEN;
    tow_presence presence = line->group->members[line->rank].presence;
    return presence == TOW_HERE || presence == TOW_LEFT;
}

/* A call without prospects is kept until a tick. That leaves time for the other side's call, or for
 * its welcome. */
void tow_lines_review(tow_group *group, bool ticked)
{
    TOW_LIST_EACH (entry, &group->lines) {
        tow_line *line = TOW_OWNER(entry, tow_line, link);
        const tow_op *dial = line->dial;
        if (!dial)
            continue;
        tow_status status = dial->status;
        if (line->peer) {
            if (status != TOW_PENDING)
                drop_dial(line);
            continue;
        }
        group->members[line->rank].silent |= status == TOW_TIMEOUT;
        if (status == TOW_CONNECT_ERROR || status == TOW_TIMEOUT || status == TOW_PEER_LOST)
            tow_fellow_goes(group, line->rank, TOW_UNREACHABLE, tow_op_error(dial));
        /* The callee may have taken it as the line, and would then turn down every other. */
        else if (status == TOW_OK && dial->message.peer->fate == TOW_PEER_LOST)
            tow_fellow_goes(group, line->rank, TOW_UNREACHABLE, dial->message.peer->why);
        else if (status != TOW_OK && status != TOW_PENDING)
            tow_alarm(group, 0, 0, status, "rank %d could not call rank %d: %s", group->rank,
                      line->rank, tow_op_error(dial));
        else if (!ticked || has_prospects(line))
            continue;
        drop_dial(line);
        tow_group_note(group);
    }
}

void tow_line_say(const tow_line *line, const tow_frame *frame, const void *payload, size_t size)
{
    if (line->peer && line->peer->state == TOW_PEER_OPEN)
        tow_peer_signal(line->peer, frame, payload, size);
}

typedef struct caller {
    uint32_t roll;
    int rank;
    tow_lane lane;
} caller;

static caller caller_of(const tow_peer *peer)
{
    uint32_t place = (uint32_t)peer->purpose.detail;
    return (caller){(uint32_t)(peer->purpose.detail >> 32), (int)(place / TOW_LANES),
                    (tow_lane)(place % TOW_LANES)};
}

static bool admits(tow_reception *reception, const tow_peer *peer)
{
    const tow_group *group = TOW_OWNER(reception, tow_group, reception);
    caller who = caller_of(peer);
    if (!group->size)
        return who.rank < group->capacity;
    return who.roll == group->roll && who.rank < group->size && who.rank != group->rank;
}

static void on_called(tow_reception *reception, tow_peer *peer)
{
    tow_group *group = TOW_OWNER(reception, tow_group, reception);
    caller who = caller_of(peer);
    if (!group->roll)
        group->roll = who.roll;
    tow_line *line = who.roll == group->roll ? find_or_make(group, who.rank, who.lane) : NULL;
    if (!line || line->peer || (line->dial && group->rank < who.rank) || !plug_in(peer, line)) {
        tow_peer_start_closing(peer, false);
        return;
    }
    tow_peer_signal(peer, &(tow_frame){.kind = TOW_FRAME_WELCOME}, NULL, 0);
    adopt(line, peer);
}

static void on_node_closed(tow_reception *reception)
{
    tow_group_leave(TOW_OWNER(reception, tow_group, reception), false);
}

void tow_lines_open(tow_group *group)
{
    tow_roster *roster = &group->mailbox->roster;
    group->reception = (tow_reception){.key = tow_group_door(group, group->nonce),
                                       .admits = admits,
                                       .opened = on_called,
                                       .closed = on_node_closed};
    tow_list_append(&roster->receptions, &group->reception.link);
    if (roster->closed)
        tow_group_leave(group, true);
}

/* From here on, what a rank may lack is reported by the group's close or else by the node, unless
 * the program has heard that the rank is gone, or has given it up. */
static void account_for(tow_line *line, bool abort)
{
    const tow_group *group = line->group;
    const tow_fellow *member = &group->members[line->rank];
    tow_peer *peer = line->peer;
    bool known = group->reported || member->reported || peer->roster->aborted;
    line->excused |= abort || !group->formed || (member->presence && known);
    if (line->excused) {
        tow_loss_dismiss(peer);
    } else if (!peer->loss.group_closed) {
        peer->loss.group_closed = true;
        peer->loss.dismissed = false;
        tow_loss_review(peer);
    }
}

static void close_line(tow_line *line, bool abort)
{
    const tow_group *group = line->group;
    const tow_fellow *member = &group->members[line->rank];
    /* A rank that another has lost would not answer either. */
    bool lost = member->presence == TOW_LOST;
    if (group->shrunk && group->listed)
        tow_line_say(line, &(tow_frame){.kind = TOW_FRAME_GOES_ON}, NULL, 0);
    if (lost && !line->excused)
        tow_peer_lose(line->peer, member->why ? member->why : "another rank has lost it");
    tow_peer_start_closing(line->peer, abort || lost);
}

void tow_lines_close(tow_group *group, bool abort)
{
    tow_list_remove(&group->reception.link);
    /* All first, since closing one line may end the group's close. */
    TOW_LIST_EACH (entry, &group->lines)
        if (TOW_OWNER(entry, tow_line, link)->peer)
            account_for(TOW_OWNER(entry, tow_line, link), abort);
    TOW_LIST_EACH (entry, &group->lines)
        drop_dial(TOW_OWNER(entry, tow_line, link));
    TOW_LIST_EACH (entry, &group->lines)
        if (TOW_OWNER(entry, tow_line, link)->peer)
            close_line(TOW_OWNER(entry, tow_line, link), abort);
}

void tow_lines_free(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->lines) {
        tow_line *line = TOW_OWNER(entry, tow_line, link);
        if (line->peer) {
            unplug(line->peer);
            tow_commons_add(&group->mailbox->commons, line->peer);
            tow_peer_unref(line->peer);
        }
        free(line);
    }
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_line *line = line_of(peer);
    if (peer->closed_here)
        return;
    if (!line && frame->kind == TOW_FRAME_PRESENCE) {
        tow_probe_on_answer(peer, frame);
    } else if (line && frame->kind == TOW_FRAME_WELCOME && !line->peer) {
        adopt(line, peer);
    } else if (!line || line->peer != peer) {
        tow_peer_lose(peer, "it sent a frame of a group that it has no place in");
    } else if (frame->kind == TOW_FRAME_ASK && size >= sizeof(tow_signature)) {
        tow_inquiry_on_ask(line, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_ANSWER) {
        tow_inquiry_on_answer(line, frame);
    } else if (frame->kind == TOW_FRAME_ALARM) {
        tow_alarm_on_frame(line, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_LOST) {
        tow_alarm_on_loss(line, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_JOIN || frame->kind == TOW_FRAME_SURVIVORS) {
        tow_shrink_on_frame(line, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_GOES_ON) {
        line->group->members[line->rank].goes_on = true;
    } else if (frame->kind == TOW_FRAME_CANVASS) {
        tow_canvass_on_question(line, frame);
    } else if (frame->kind == TOW_FRAME_REPLY) {
        tow_canvass_on_reply(line, frame);
    } else {
        tow_peer_lose(peer, "it sent a frame out of turn");
    }
}

static void on_change(tow_peer *peer)
{
    tow_line *line = line_of(peer);
    tow_group *group = line->group;
    if (line->peer != peer)
        return;
    if (!peer->closed_here)
        tow_fellow_goes_with(group, line->rank, peer);
    else if (peer->state == TOW_PEER_GONE && group->closed)
        tow_group_advance(group);
}

const tow_desk *tow_group_desk(void)
{
    static const tow_desk desk = {.frame = on_frame, .changed = on_change, .free = tow_probes_free};
    return &desk;
}
