/* Which UCX a node would load, and what that can use. */
#include "doctor/doctor.h"
#include "link/ucx/survey.h"
#include "node/node.h"

#include <link.h>

static size_t folder_length(const char *path)
{
    return (size_t)(strrchr(path, '/') - path);
}

/* Every UCX has a libucs. A wheel that bundles one renames it, so the loader would not find it. */
static int note_copy(struct dl_phdr_info *object, size_t size, void *notes)
{
    (void)size;
    tow_ucx_survey *seen = notes;
    char path[PATH_MAX];
    const char *name = strrchr(object->dlpi_name, '/');
    if (!name || strncmp(name, "/libucs", 7) != 0 || !strchr(".-", name[7]) ||
        !realpath(object->dlpi_name, path))
        return 0;
    if (!seen->loaded)
        seen->shared = true;
    else if (folder_length(path) != folder_length(seen->path) ||
             strncmp(path, seen->path, folder_length(path)) != 0)
        tow_format(seen->other, sizeof seen->other, "%s", path);
    return 0;
}

static tow_status list_devices(const tow_doctor *doctor, tow_ucx_survey *seen)
{
    tow_node *node;
    tow_status status = tow_node_create(doctor->options, &node);
    if (status != TOW_OK)
        return status;
    tow_engine_lock(&node->engine);
    status = tow_ucx_list_devices(&node->cm.ucx, seen->devices, sizeof seen->devices);
    tow_engine_unlock(&node->engine);
    return status;
}

static tow_status take_survey(const tow_doctor *doctor, int socket, void *notes)
{
    (void)socket;
    tow_ucx_survey *seen = notes;
    tow_ucx_release release;
    dl_iterate_phdr(note_copy, seen);
    tow_status status = tow_ucx_identify(&doctor->config, &release);
    if (status != TOW_OK)
        return status;
    if (!realpath(release.path, seen->path))
        return tow_fail_errno("find the file that UCX was loaded from");
    tow_format(seen->version, sizeof seen->version, "%u.%u.%u", release.major, release.minor,
               release.patch);
    seen->loaded = true;
    dl_iterate_phdr(note_copy, seen);
    return *doctor->ports.active ? list_devices(doctor, seen) : TOW_OK;
}

tow_status tow_doctor_survey_ucx(const tow_doctor *doctor, tow_ucx_survey *survey)
{
    *survey = (tow_ucx_survey){0};
    tow_subprocess_check check = {take_survey, NULL, survey, sizeof *survey, 0};
    tow_status status = tow_subprocess_check_run(doctor, &check);
    survey->signal = check.signal;
    return status;
}
