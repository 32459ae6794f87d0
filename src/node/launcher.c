#include "node/launcher.h"

#include "core/index.h"
#include "core/status.h"
#include "core/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define DIGITS "0123456789"

/* DEFAULT_PORT is torchrun's. A port that is derived from a job's id lies below the range that the
 * kernel hands out. */
enum { DEFAULT_PORT = 29500, FIRST_JOB_PORT = 20000, JOB_PORTS = 9000 };

/* Returns the variable without its leading white space, or "" if it is not set. */
static const char *setting(const char *name)
{
    const char *text = getenv(name);
    return text ? text + strspn(text, TOW_WHITE_SPACE) : "";
}

static void copy_setting(const char *name, char *text, size_t capacity)
{
    (void)snprintf(text, capacity, "%s", setting(name));
    tow_trim(text);
}

static bool is(const char *name, const char *value)
{
    char text[TOW_SETTING_MAX];
    copy_setting(name, text, sizeof text);
    return !strcmp(text, value);
}

static tow_status read_number(const char *name, uint64_t *number)
{
    const char *text = setting(name);
    size_t digits = strspn(text, DIGITS);
    if (!getenv(name))
        return tow_fail(TOW_INVALID, "the variable %s is not set, and must be a whole number",
                        name);
    if (!digits || !tow_blank(text + digits))
        return tow_fail(TOW_INVALID, "the variable %s is '%.80s', and must be a whole number", name,
                        text);
    *number = strtoull(text, NULL, 10);
    return TOW_OK;
}

static tow_status read_number_if_set(const char *name, uint64_t *number)
{
    return *setting(name) ? read_number(name, number) : TOW_OK;
}

static tow_status read_counts(const char *rank_name, const char *size_name,
                              const char *local_size_name, tow_launch *launch)
{
    uint64_t rank = 0, size = 0;
    tow_status status = read_number(rank_name, &rank);
    if (status == TOW_OK)
        status = read_number(size_name, &size);
    if (status != TOW_OK)
        return status;
    if (rank >= size)
        return tow_fail(TOW_INVALID, "%s is %llu, and must be less than %s, %llu", rank_name,
                        (unsigned long long)rank, size_name, (unsigned long long)size);
    if (size > TOW_RANKS_MAX)
        return tow_fail(TOW_INVALID, "%s is %llu, and a group has 1 to %d ranks", size_name,
                        (unsigned long long)size, TOW_RANKS_MAX);
    bool one_host = local_size_name && strtoull(setting(local_size_name), NULL, 10) == size;
    *launch = (tow_launch){(int)rank, (int)size, one_host};
    return TOW_OK;
}

/* Gives the first host of a list in Slurm's notation: that of "r[2-3]n[08,11],login" is "r2n08". */
static void first_of(const char *hosts, char host[TOW_SETTING_MAX])
{
    size_t length = 0;
    bool in_brackets = false, skipping = false;
    for (; *hosts && (*hosts != ',' || in_brackets) && length < TOW_SETTING_MAX - 1; hosts++) {
        if (*hosts == '[' || *hosts == ']') {
            in_brackets = *hosts == '[';
            skipping = false;
        } else if (skipping || (in_brackets && !strchr(DIGITS, *hosts))) {
            skipping = true;
        } else {
            host[length++] = *hosts;
        }
    }
    host[length] = '\0';
    tow_trim(host);
}

/* Mixes `value` into `launcher->job`, which distinguishes this job from others. The value must be
 * the same on all ranks. */
static void identify(tow_launcher *launcher, const char *name, const char *value)
{
    size_t size = strlen(value), used = strlen(launcher->job_text);
    while (size && strchr(TOW_WHITE_SPACE, value[size - 1]))
        size--;
    if (!size)
        return;
    uint64_t parts[] = {launcher->job, tow_hash(name, strlen(name)), tow_hash(value, size)};
    launcher->job = tow_hash((const char *)parts, sizeof parts);
    tow_format(launcher->job_text + used, sizeof launcher->job_text - used, "%s%s=%.*s",
               used ? " " : "", name, (int)size, value);
}

static void identify_by(tow_launcher *launcher, const char *name)
{
    identify(launcher, name, setting(name));
}

/* Open MPI 4 has only 16 bits for the mpirun in a namespace, but gives each job a random key. */
static void identify_open_mpi(tow_launcher *launcher)
{
    identify_by(launcher, "PMIX_NAMESPACE");
    identify_by(launcher, "OMPI_MCA_orte_precondition_transports");
}

static void identify_hydra(tow_launcher *launcher, bool one_host)
{
    char job[TOW_SETTING_MAX];
    tow_hydra_job(one_host, job);
    identify(launcher, "mpirun", job);
}

static void identify_slurm(tow_launcher *launcher)
{
    identify_by(launcher, "SLURM_CLUSTER_NAME");
    identify_by(launcher, "SLURM_JOB_ID");
    identify_by(launcher, "SLURM_STEP_ID");
}

/* A batch script has SLURM_PROCID as well, though it runs only once. */
static bool under_srun(void)
{
    return *setting("SLURM_PROCID") && (*setting("SLURM_STEP_ID") || !is("ENVIRONMENT", "BATCH"));
}

static const char *slurm_size_name(void)
{
    return *setting("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
}

static bool counts_all(const char *name, const tow_launch *launch)
{
    return strtoull(setting(name), NULL, 10) == (uint64_t)launch->size;
}

/* torchrun and `towline run` set RANK, and so do scripts that copy it from another launcher. */
static void identify_by_rank(tow_launcher *launcher)
{
    const tow_launch *launch = &launcher->launch;
    char host[TOW_SETTING_MAX];
    /* Without TOWLINE_STORE the ranks meet at this address, which already keeps jobs apart, and
     * which ranks may spell differently. */
    if (*setting("TOWLINE_STORE")) {
        identify_by(launcher, "MASTER_ADDR");
        identify_by(launcher, "MASTER_PORT");
    }
    if (*setting("TORCHELASTIC_RUN_ID")) {
        identify_by(launcher, "TORCHELASTIC_RUN_ID");
        if (launch->one_host && gethostname(host, sizeof host) == 0)
            identify(launcher, "host", host);
    } else if (counts_all("OMPI_COMM_WORLD_SIZE", launch)) {
        identify_open_mpi(launcher);
    } else if (*setting("MPI_LOCALNRANKS") && counts_all("PMI_SIZE", launch)) {
        identify_hydra(launcher, counts_all("MPI_LOCALNRANKS", launch));
    } else if (under_srun() && counts_all(slurm_size_name(), launch)) {
        identify_slurm(launcher);
    }
}

static tow_status read_hydra(tow_launcher *launcher)
{
    tow_launch *launch = &launcher->launch;
    /* With -pmi-port, no variable has the job's size, unless all its ranks are on this host. */
    bool by_port = *setting("PMI_ID") && !*setting("PMI_RANK");
    if (by_port && (!is("PMI_ID", setting("MPI_LOCALRANKID")) || tow_hydra_spans_hosts()))
        return tow_fail(TOW_INVALID,
                        "on several hosts, mpirun -pmi-port does not tell a rank the job's size: "
                        "leave out -pmi-port, or set RANK and WORLD_SIZE");
    tow_status status = by_port
                            ? read_counts("PMI_ID", "MPI_LOCALNRANKS", "MPI_LOCALNRANKS", launch)
                            : read_counts("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", launch);
    if (status != TOW_OK)
        return status;
    identify_hydra(launcher, launch->one_host);
    if (launch->one_host)
        launcher->port = *launcher->job_text ? FIRST_JOB_PORT + launcher->job % JOB_PORTS : 0;
    return TOW_OK;
}

static tow_status read_slurm(tow_launcher *launcher)
{
    const char *hosts =
        setting(*setting("SLURM_STEP_NODELIST") ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST");
    uint64_t job = 0, step = 0;
    tow_status status = read_number_if_set("SLURM_JOB_ID", &job);
    if (status == TOW_OK)
        status = read_number_if_set("SLURM_STEP_ID", &step);
    if (status == TOW_OK)
        status = read_counts("SLURM_PROCID", slurm_size_name(), NULL, &launcher->launch);
    launcher->launch.one_host = *hosts && !strpbrk(hosts, ",[");
    identify_slurm(launcher);
    first_of(hosts, launcher->first_host);
    launcher->port = FIRST_JOB_PORT + (job * 101 + step) % JOB_PORTS;
    return status;
}

/* Launchers nest, as in `srun torchrun`, so the one that is usually innermost comes first. */
tow_status tow_launcher_read(tow_launcher *launcher)
{
    tow_launch *launch = &launcher->launch;
    *launcher = (tow_launcher){.port = DEFAULT_PORT,
                               .port_taken = is("TORCHELASTIC_USE_AGENT_STORE", "True")};
    identify_by(launcher, "TOWLINE_JOB");
    if (*setting("RANK")) {
        tow_status status = read_counts("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", launch);
        if (status == TOW_OK)
            identify_by_rank(launcher);
        return status;
    }
    if (*setting("OMPI_COMM_WORLD_RANK")) {
        identify_open_mpi(launcher);
        copy_setting("PMIX_SERVER_TMPDIR", launcher->directory, sizeof launcher->directory);
        return read_counts("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                           "OMPI_COMM_WORLD_LOCAL_SIZE", launch);
    }
    if (*setting("MPI_LOCALNRANKS")) /* MPICH's mpirun. Slurm can set PMI_RANK too. */
        return read_hydra(launcher);
    if (under_srun())
        return read_slurm(launcher);
    return tow_fail(TOW_INVALID,
                    "no launcher has started this process: run it under `towline run -n 2 -- ...`, "
                    "torchrun, mpirun or srun, or form the group with a store, a rank and a size");
}

tow_status tow_launch_read(tow_launch *launch)
{
    tow_launcher launcher;
    tow_status status = tow_launcher_read(&launcher);
    if (status == TOW_OK)
        *launch = launcher.launch;
    return status;
}

tow_status tow_launcher_address(const tow_launcher *launcher, char *address, size_t capacity)
{
    const tow_launch *launch = &launcher->launch;
    char master[TOW_SETTING_MAX];
    uint64_t port = launcher->port;
    copy_setting("MASTER_ADDR", master, sizeof master);
    const char *host = *master ? master : launch->one_host ? "127.0.0.1" : launcher->first_host;
    if (!*host)
        return tow_fail(
            TOW_INVALID,
            "rank %d cannot tell where the others are: give every rank MASTER_ADDR, the "
            "host of rank 0 (with mpirun: -x MASTER_ADDR=HOST), or TOWLINE_STORE, a store's URL",
            launch->rank);
    if (!port && !*setting("MASTER_PORT"))
        return tow_fail(TOW_INVALID,
                        "rank %d cannot see its mpirun in /proc, and so cannot tell its job from "
                        "another: give every rank TOWLINE_JOB, a text of this job's own",
                        launch->rank);
    bool v6 = strchr(host, ':'), is_name = !v6 && host[strspn(host, DIGITS ".")];
    /* On many systems a host's own name means 127.0.1.1 to itself, and something else to others. */
    if (!launch->rank && !launch->one_host && is_name && strcasecmp(host, "localhost") != 0)
        host = "0.0.0.0";
    tow_status status = read_number_if_set("MASTER_PORT", &port);
    tow_format(address, capacity, v6 && *host != '[' ? "[%s]:%llu" : "%s:%llu", host,
               (unsigned long long)port);
    return status;
}
