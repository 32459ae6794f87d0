/* Stores and directories through the C API, with threads, for the sanitizers. */
#include "discovery/topology.h"
#include "nodes.h"
#include "store/memory.h"

#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <towline/directory.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 50 };

static tow_bytes text(const char *value)
{
    return (tow_bytes){(void *)value, strlen(value)};
}

static tow_store *open_url(const char *url)
{
    tow_store *store = NULL;
    CHECK_OK(tow_store_open(url, NULL, &store));
    return store;
}

static tow_store *serve(const char *address)
{
    tow_store *store = NULL;
    CHECK_OK(tow_store_serve(address, NULL, &store));
    return store;
}

static void check_value(tow_store *store, const char *key, const char *expected)
{
    tow_bytes value;
    CHECK_OK(tow_store_get(store, key, 20, &value));
    CHECK(tow_bytes_equal(value, text(expected)));
    free(value.data);
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *position)
{
    (void)info, (void)kind, (void)position;
    return remove(path);
}

static void remove_folder(const char *path)
{
    CHECK(nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

static void *count_up(void *store)
{
    int64_t sum;
    check_value(store, "go", "");
    for (int i = 0; i < ROUNDS; i++)
        CHECK_OK(tow_store_add(store, "n", 1, &sum));
    return NULL;
}

static void exercise(tow_store *store)
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, count_up, store) == 0);
    tow_bytes found, one = text("1"), large = {make_pattern(LARGE, 1), LARGE};
    CHECK_FAILS(tow_store_get(store, "go", 0.02, &found), TOW_NOT_FOUND);
    CHECK_OK(tow_store_set(store, "go", (tow_bytes){0}, TOW_FOREVER));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    check_value(store, "n", "200");

    bool swapped;
    CHECK_OK(tow_store_compare_set(store, "a/large", NULL, &large, 100, &swapped));
    CHECK_OK(tow_store_compare_set(store, "a/large", &one, NULL, TOW_FOREVER, &swapped));
    CHECK(!swapped);
    CHECK_OK(tow_store_get(store, "a/large", 0, &found));
    CHECK(tow_bytes_equal(found, large));
    free(found.data);
    CHECK_OK(tow_store_set(store, "a/brief", one, 1e-9));
    CHECK_OK(tow_store_set(store, "a/first", one, 100));

    tow_store *part;
    CHECK_OK(tow_store_prefixed(store, "a/", &part));
    tow_store_release(store);
    CHECK_OK(tow_store_keys(part, NULL, &found));
    CHECK(tow_bytes_equal(found, (tow_bytes){"first\0large", 12}));
    free(found.data);
    CHECK_OK(tow_store_compare_set(part, "large", &large, NULL, TOW_FOREVER, &swapped));
    CHECK_OK(tow_store_delete(part, "first"));
    CHECK_OK(tow_store_keys(part, "", &found));
    CHECK(swapped && found.size == 0);
    free(found.data);
    free(large.data);
    tow_store_release(part);
}

TEST(memory_store_serves_threads)
{
    exercise(open_url("memory://"));
}

TEST(file_store_serves_threads)
{
    char url[] = "file:///tmp/towline-store-XXXXXX", *folder = mkdtemp(url + strlen("file://"));
    CHECK(folder);
    exercise(open_url(url));
    remove_folder(folder);
}

LINK_TEST(tcp_store_serves_threads)
{
    setenv("TOWLINE_TRANSPORTS", test_link, 1);
    tow_store *served = serve(NULL);
    exercise(open_url(tow_store_url(served)));
    tow_store_release(served);
}

static void *wait_until_closed(void *store)
{
    CHECK_FAILS(tow_store_get(store, "never", TOW_FOREVER, &(tow_bytes){0}), TOW_CLOSED);
    return NULL;
}

static bool always(void *context)
{
    (void)context;
    return true;
}

TEST(waits_end_with_an_interrupt_or_a_close_of_either_end)
{
    tow_store *stores[3] = {serve(NULL)};
    pthread_t threads[COUNT(stores)];
    for (size_t i = 0; i < COUNT(stores); i++) {
        stores[i] = i ? open_url(tow_store_url(stores[0])) : stores[0];
        CHECK(pthread_create(&threads[i], NULL, wait_until_closed, stores[i]) == 0);
    }
    tow_store_set_interrupt(always, NULL);
    CHECK_FAILS(tow_store_get(stores[1], "never", 20, &(tow_bytes){0}), TOW_CANCELLED);
    tow_store_set_interrupt(NULL, NULL);
    tow_store_close(stores[1]);
    tow_store_close(stores[0]);
    tow_store_close(stores[2]);
    for (size_t i = 0; i < COUNT(stores); i++) {
        pthread_join(threads[i], NULL);
        tow_store_release(stores[i]);
    }
}

static size_t woken;

static void count_wake(tow_waiter *waiter)
{
    (void)waiter;
    woken++;
}

TEST(waiters_are_limited)
{
    tow_store *store = open_url("memory://");
    tow_waiter *waiters = calloc(TOW_WAITERS_MAX, sizeof *waiters);
    CHECK(waiters);
    for (size_t i = 0; i < TOW_WAITERS_MAX; i++) {
        waiters[i].wake = count_wake;
        CHECK_OK(tow_memory_watch(store, i % 2 ? "odd" : "even", &waiters[i]));
    }
    CHECK_FAILS(tow_store_get(store, "more", 1, &(tow_bytes){0}), TOW_LIMIT_EXCEEDED);
    CHECK_OK(tow_store_set(store, "odd", text(""), TOW_FOREVER));
    CHECK_EQUAL(woken, TOW_WAITERS_MAX / 2);
    CHECK_FAILS(tow_store_get(store, "more", 0.001, &(tow_bytes){0}), TOW_NOT_FOUND);
    tow_store_release(store);
    free(waiters);
}

TEST(full_store_refuses_until_a_key_goes)
{
    tow_store *store;
    CHECK_OK(tow_memory_store_open(4 << 20, &store));
    tow_bytes value = {make_pattern(1 << 20, 0), 1 << 20};
    for (char key[2] = "0"; *key < '3'; ++*key)
        CHECK_OK(tow_store_set(store, key, value, TOW_FOREVER));
    CHECK_FAILS(tow_store_set(store, "more", value, TOW_FOREVER), TOW_LIMIT_EXCEEDED);
    CHECK_OK(tow_store_set(store, "0", value, 1e-9));
    CHECK_OK(tow_store_set(store, "more", value, TOW_FOREVER));
    tow_store_release(store);
    free(value.data);
}

static tow_status get_on_third_try(void *tries, const char *key, double wait, tow_bytes *value)
{
    CHECK(wait <= 1);
    if (++*(int *)tries < 3)
        return tow_store_fail(TOW_NOT_FOUND, "not yet");
    *value = (tow_bytes){strdup(key), strlen(key)};
    return TOW_OK;
}

static void add_ten(void *tries)
{
    *(int *)tries += 10;
}

TEST(own_store_need_not_wait_nor_have_every_method)
{
    /* This is the size in a program that was compiled before `get_many` existed. */
    tow_store_methods methods = {offsetof(tow_store_methods, get_many), .get = get_on_third_try,
                                 .close = add_ten, .destroy = add_ten};
    tow_store *store;
    int tries = 0;
    CHECK_OK(tow_store_create(&methods, &tries, &store));
    tow_bytes values[3];
    CHECK_OK(tow_store_get_many(store, (const char *[]){"a", "b", "c"}, 3, values));
    CHECK(!values[0].data && !values[1].data && tow_bytes_equal(values[2], text("c")));
    free(values[2].data);
    tries = 0;
    check_value(store, "key", "key");
    CHECK_FAILS(tow_store_delete(store, "key"), TOW_UNSUPPORTED);
    tow_store_close(store);
    tow_store_close(store);
    CHECK_EQUAL(tries, 13);
    tow_store_release(store);
    CHECK_EQUAL(tries, 23);
}

static tow_directory *join(tow_node *node, tow_store *store, const char *name)
{
    tow_join_options options = TOW_JOIN_OPTIONS_INIT;
    options.name = name;
    options.metadata = text(name);
    tow_directory *directory = NULL;
    CHECK_OK(tow_node_join(node, store, &options, &directory));
    return directory;
}

static tow_op *start_connect(tow_directory *directory, const char *name)
{
    tow_op *op = NULL;
    CHECK_OK(tow_directory_connect(directory, name, NULL, &op));
    return op;
}

static void check_change(tow_changes *changes, bool joined, const char *name, bool put_back)
{
    tow_op *op;
    CHECK_OK(tow_changes_next(changes, NULL, &op));
    AWAIT(op, TOW_OK);
    const tow_change *change = tow_op_data(op);
    CHECK_EQUAL(change->joined, joined);
    CHECK_TEXT(change->name, name);
    if (put_back)
        CHECK_OK(tow_op_put_back(op));
    tow_op_release(op);
}

LINK_TEST(members_that_ask_at_once_share_a_connection)
{
    tow_store *store = open_url("memory://");
    tow_node *nodes[] = {make_node(), make_node()};
    tow_directory *a = join(nodes[0], store, "a"), *b = join(nodes[1], store, "b");
    tow_store_release(store);
    for (int round = 0; round < 10; round++) {
        tow_op *asked = start_connect(a, "b");
        tow_peer *to_a = peer_of(start_connect(b, "a")), *to_b = peer_of(asked);
        int got = -1;
        FINISH(start_send(to_b, &round, sizeof round, 0), TOW_OK);
        FINISH(start_recv(to_a, &got, sizeof got, 0), TOW_OK);
        CHECK_EQUAL(got, round);
        CHECK_EQUAL(tow_node_peers(nodes[0], NULL, 0) + tow_node_peers(nodes[1], NULL, 0), 2);
        FINISH(start_close(to_a), TOW_OK);
        tow_peer_release(to_a);
        tow_peer_release(to_b);
    }
    tow_directory_release(a);
    tow_node_destroy(nodes[0]);
    tow_node_destroy(nodes[1]);
    tow_directory_release(b);
}

TEST(directory_objects_outlast_their_node_in_any_order)
{
    tow_store *store = serve(NULL);
    tow_node *node = make_node(), *other = make_node();
    tow_directory *a = join(node, store, "a"), *b;
    tow_changes *changes;
    CHECK_OK(tow_directory_changes(a, &changes));
    tow_join_options options = TOW_JOIN_OPTIONS_INIT;
    options.url = tow_store_url(store);
    options.name = "a";
    CHECK_FAILS(tow_node_join(other, NULL, &options, &b), TOW_ACCESS_DENIED);
    CHECK_MENTIONS(tow_last_error(), "live member");
    options.name = "b";
    CHECK_OK(tow_node_join(other, NULL, &options, &b));
    CHECK_OK(tow_directory_update(b, text("new")));

    tow_member **members;
    CHECK_OK(tow_directory_members(a, &members));
    CHECK(members[0] && members[1] && !members[2]);
    CHECK_TEXT(members[1]->name, tow_directory_name(b));
    CHECK_TEXT((char *)members[1]->metadata.data, "new");
    tow_members_free(members);
    tow_directory_release(b);
    tow_node_destroy(other);
    check_change(changes, true, "b", true);
    check_change(changes, true, "b", false);
    check_change(changes, false, "b", false);

    tow_op *connect = start_connect(a, "b"), *next, *closing;
    CHECK_OK(tow_changes_next(changes, NULL, &next));
    tow_node_destroy(node);
    CHECK_OK(tow_directory_close(a, NULL, &closing));
    FINISH(closing, TOW_OK);
    tow_directory_release(a);
    tow_changes_destroy(changes);
    FINISH(connect, TOW_CLOSED);
    FINISH(next, TOW_CLOSED);
    CHECK_OK(tow_store_members(store, NULL, &members));
    CHECK(!members[0]);
    tow_members_free(members);
    tow_store_release(store);
}

/* Makes a file, or with "->" a link, and the folders above it. */
static void put(const char *root, const char *name, const char *content)
{
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0700);
    }
    if (strncmp(content, "->", 2) == 0) {
        CHECK(symlink(content + 2, path) == 0);
        return;
    }
    FILE *file = fopen(path, "w");
    CHECK(file && fprintf(file, "%s\n", content) > 0 && fclose(file) == 0);
}

TEST(topology_has_rdma_ports_numa_nodes_and_gpus)
{
    static const char *const files[][2] = {
        {"bus/pci/devices/0000:03:00.0/class", "0x030000"},
        {"bus/pci/devices/0000:03:00.0/vendor", "0x1a03"},
        {"bus/pci/devices/0000:3b:00.0/class", "0x030200"},
        {"bus/pci/devices/0000:3b:00.0/vendor", "0x10de"},
        {"bus/pci/devices/0000:3b:00.0/numa_node", "-1"},
        {"bus/pci/devices/0000:5e:00.0/class", "0x020700"},
        {"bus/pci/devices/0000:5e:00.0/numa_node", "1"},
        {"class/infiniband/mlx5_0/device", "->../../../bus/pci/devices/0000:5e:00.0"},
        {"class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE"},
        {"class/infiniband/mlx5_0/ports/1/link_layer", "Ethernet"},
        {"class/infiniband/mlx5_0/ports/2/state", "1: DOWN"},
        {"class/infiniband/mlx5_1/ports/1/state", "4: ACTIVE"},
        {"devices/system/node/node1/cpulist", "\"16\"-31"},
    };
    char root[] = "/tmp/towline-sysfs-XXXXXX";
    CHECK(mkdtemp(root));
    for (size_t i = 0; i < COUNT(files); i++)
        put(root, files[i][0], files[i][1]);
    tow_bytes json;
    CHECK_OK(tow_topology_describe(root, &(tow_config){.interfaces = "mlx5_0"}, &json));
    remove_folder(root);
    char *found = json.data;
    for (char *quote; (quote = strchr(found, '"'));)
        *quote = '\'';
    CHECK_MENTIONS(found, "'nics':[{'name':'mlx5_0:1','kind':'roce','state':'up','addresses':[],"
                          "'pci':'0000:5e:00.0','numa_node':1},{'name':'mlx5_0:2','kind':"
                          "'infiniband','state':'down','addresses':[],'pci':'0000:5e:00.0',"
                          "'numa_node':1},{'name':'lo',");
    CHECK_MENTIONS(found, "'numa_nodes':[{'id':1,'cpus':'\\u002216\\u0022-31'}],'gpus':[{'vendor':"
                          "'nvidia','pci':'0000:3b:00.0','numa_node':null}]}");
    free(found);
}
