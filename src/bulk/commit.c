#include "bulk/commit.h"

static uint64_t word_of(uint32_t aborts, uint32_t commits)
{
    return (uint64_t)aborts << 32 | commits;
}

bool tow_commit_receipt(tow_commits *commits, const tow_link *link)
{
    _Atomic uint64_t *word = link->inbound_commits;
    uint64_t expected = word_of(commits->aborts_seen, commits->commits_made);
    if (word && !atomic_compare_exchange_strong(
                    word, &expected, word_of(commits->aborts_seen, commits->commits_made + 1)))
        return false;
    commits->commits_made++;
    return true;
}

bool tow_commit_abort(tow_commits *commits, const tow_link *link)
{
    _Atomic uint64_t *word = link->outbound_commits;
    uint64_t expected = word_of(commits->aborts_made, commits->commits_seen);
    if (!word || !atomic_compare_exchange_strong(
                     word, &expected, word_of(commits->aborts_made + 1, commits->commits_seen)))
        return false;
    commits->aborts_made++;
    return true;
}

void tow_commit_on_receipt(tow_commits *commits)
{
    commits->commits_seen++;
}

void tow_commit_on_abort(tow_commits *commits)
{
    commits->aborts_seen++;
}
