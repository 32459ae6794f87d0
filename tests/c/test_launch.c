/* Groups of a launcher's ranks. Its variables are covered in full by tests/launch/test_from_env.py.
 */
#include "node/launcher.h"
#include "nodes.h"

#include <netinet/in.h>
#include <stdio.h>

static void be_rank(const char *rank, const char *size)
{
    setenv("RANK", rank, 1);
    setenv("WORLD_SIZE", size, 1);
    unsetenv("TOWLINE_STORE");
}

/* The second group needs the first one's port again. */
static void form_two_groups(void)
{
    tow_node *node = make_node();
    for (int round = 0; round < 2; round++) {
        tow_group *group;
        tow_op *op;
        CHECK_OK(tow_group_from_env(node, NULL, NULL, &group));
        int32_t total = tow_group_rank(group) + 1;
        tow_buffer buffer = tow_host_buffer(&total, sizeof total);
        CHECK_OK(tow_group_allreduce(group, buffer, buffer, TOW_INT32, TOW_SUM, NULL, &op));
        FINISH(op, TOW_OK);
        CHECK_EQUAL(total, 3);
        CHECK_OK(tow_group_close(group, NULL, &op));
        FINISH(op, TOW_OK);
        tow_group_release(group);
    }
    tow_node_destroy(node);
}

/* The port stays ours, as under `towline run`, though a listener can share it. */
static void reserve_port(void)
{
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int reservation = socket(AF_INET, SOCK_STREAM, 0);
    char port[8];
    CHECK(reservation >= 0);
    CHECK(bind(reservation, (struct sockaddr *)&place, sizeof place) == 0);
    CHECK(setsockopt(reservation, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    CHECK(getsockname(reservation, (struct sockaddr *)&place, &(socklen_t){sizeof place}) == 0);
    snprintf(port, sizeof port, "%u", ntohs(place.sin_port));
    setenv("MASTER_PORT", port, 1);
}

TEST(ranks_meet_at_the_store_that_the_first_serves)
{
    reserve_port();
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    be_rank("1", "2");
    pid_t other = test_fork(form_two_groups);
    be_rank("0", "2");
    form_two_groups();
    test_join(other);
}

TEST(torchrun_without_a_store_is_told_what_to_set)
{
    tow_node *node = make_node();
    tow_group *group;
    be_rank("0", "2");
    setenv("TORCHELASTIC_USE_AGENT_STORE", "True", 1);
    CHECK_FAILS(tow_group_from_env(node, NULL, NULL, &group), TOW_UNSUPPORTED);
    CHECK_MENTIONS(tow_last_error(), "TOWLINE_STORE");
    tow_node_destroy(node);
}

static void check_address(const char *rank, const char *hosts, const char *expected)
{
    tow_launcher launcher;
    char address[64];
    setenv("SLURM_PROCID", rank, 1);
    setenv("SLURM_JOB_NODELIST", hosts, 1);
    CHECK_OK(tow_launcher_read(&launcher));
    CHECK_OK(tow_launcher_address(&launcher, address, sizeof address));
    CHECK_TEXT(address, expected);
}

TEST(slurms_first_host_is_called_by_name_and_listens_on_every_address)
{
    clearenv();
    setenv("SLURM_NTASKS", "4", 1);
    setenv("SLURM_JOB_ID", "3", 1);
    check_address("1", "r[2-3]n[08,11],login", "r2n08:20303");
    check_address("0", "r[2-3]n[08,11],login", "0.0.0.0:20303");
    check_address("0", " node17 ", "127.0.0.1:20303");
    setenv("MASTER_ADDR", "::1", 1);
    check_address("0", "a,b", "[::1]:20303");
}
