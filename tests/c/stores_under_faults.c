/* With any one failed allocation or system call, each call of a store or a directory succeeds or
 * gives an error, and trying again works. */
#include "faults.h"
#include "nodes.h"

static void check_caused_by_fault(tow_status status, const char *text)
{
    bool plausible = status == TOW_NO_MEMORY || status == TOW_SYSTEM ||
                     status == TOW_LIMIT_EXCEEDED || status == TOW_CONNECT_ERROR ||
                     status == TOW_PEER_LOST;
    if (!faults_struck() || !plausible || !*text)
        FAIL("no fault accounts for %s (\"%s\")", tow_status_name(status), text);
}

static bool failed(tow_status status)
{
    if (status != TOW_OK)
        check_caused_by_fault(status, tow_last_error());
    return status != TOW_OK;
}

#define RETRY_ONCE(call) (failed(call) ? CHECK_OK(call) : (void)0)

static void use_served_store(void)
{
    tow_store *served, *store, *part;
    tow_bytes found;
    faults_begin();
    RETRY_ONCE(tow_store_serve("127.0.0.1:0", NULL, &served));
    RETRY_ONCE(tow_store_open(tow_store_url(served), NULL, &store));
    RETRY_ONCE(tow_store_prefixed(store, "a/", &part));
    tow_status absent = tow_store_get(part, "key", 0.001, &found);
    CHECK(absent == TOW_NOT_FOUND || failed(absent));
    RETRY_ONCE(tow_store_set(part, "key", (tow_bytes){"value", 5}, 100));
    RETRY_ONCE(tow_store_get(part, "key", 0, &found));
    CHECK(found.size == 5 && !memcmp(found.data, "value", 5));
    free(found.data);
    RETRY_ONCE(tow_store_keys(part, "", &found));
    CHECK(found.size == 4 && !strcmp(found.data, "key"));
    free(found.data);
    const char *keys[] = {"other", "absent"};
    tow_bytes values[2];
    RETRY_ONCE(tow_store_set_many(part, keys, &(tow_bytes){"1", 1}, 1, TOW_FOREVER));
    RETRY_ONCE(tow_store_get_many(part, keys, 2, values));
    CHECK(values[0].size == 1 && !values[1].data);
    free(values[0].data);
    tow_store_release(part);
    tow_store_release(store);
    tow_store_release(served);
}

TEST(stores_survive_each_fault)
{
    faults_try_each(use_served_store);
}

static tow_directory *join(tow_node *node, tow_store *store, const char *name)
{
    tow_join_options options = TOW_JOIN_OPTIONS_INIT;
    tow_directory *directory = NULL;
    options.name = name;
    RETRY_ONCE(tow_node_join(node, store, &options, &directory));
    return directory;
}

static void use_directory(void)
{
    tow_store *store;
    tow_changes *changes;
    tow_member **members;
    tow_op *op;
    tow_node *nodes[] = {make_node(), make_node()};
    CHECK_OK(tow_store_open("memory://", NULL, &store));
    faults_begin();
    tow_directory *a = join(nodes[0], store, "a"), *b = join(nodes[1], store, "b");
    RETRY_ONCE(tow_directory_changes_with_updates(a, &changes));
    RETRY_ONCE(tow_changes_next(changes, NULL, &op));
    tow_op_release(op);
    RETRY_ONCE(tow_directory_update(b, (tow_bytes){"new", 3}));
    RETRY_ONCE(tow_directory_members(a, &members));
    CHECK(members[0] && members[1] && !strcmp(members[1]->metadata.data, "new"));
    tow_members_free(members);
    for (tow_status status = TOW_PENDING; status != TOW_OK; tow_op_release(op)) {
        RETRY_ONCE(tow_directory_connect(a, "b", NULL, &op));
        status = tow_op_wait(op);
        if (status != TOW_OK)
            check_caused_by_fault(status, tow_op_error(op));
    }
    tow_changes_destroy(changes);
    tow_store_release(store);
    tow_directory_release(a);
    tow_directory_release(b);
    tow_node_destroy(nodes[0]);
    tow_node_destroy(nodes[1]);
}

TEST(directories_survive_each_fault)
{
    faults_try_each(use_directory);
}
