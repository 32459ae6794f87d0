#include "link/ucx/survey.h"

#include "link/ucx/state.h"

#include <stdio.h>

tow_status tow_ucx_identify(const tow_config *config, tow_ucx_release *release)
{
    tow_status status = tow_ucx_load(config);
    if (status == TOW_OK)
        *release = (tow_ucx_release){tow_ucx_api.major, tow_ucx_api.minor, tow_ucx_api.release,
                                     tow_ucx_api.path};
    return status;
}

/* No call lists a context's resources, but every version prints them as
 * "# resource 0 : md 0 dev 0 flags -- rc_verbs/mlx5_0:1". */
static void read_resources(char *text, char *list, size_t capacity)
{
    *list = '\0';
    for (char *line; (line = strsep(&text, "\n"));) {
        char name[96];
        size_t length = strlen(list);
        if (sscanf(line, "# resource %*[^f]flags %*s %95s", name) == 1)
            tow_format(list + length, capacity - length, "%s%s", length ? ", " : "", name);
    }
}

tow_status tow_ucx_list_devices(tow_ucx *ucx, char *list, size_t capacity)
{
    tow_ucx_context *context;
    tow_status status = tow_ucx_check_descriptors();
    if (status == TOW_OK)
        status = tow_ucx_context_get(ucx, &context);
    if (status != TOW_OK)
        return status;
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return tow_fail_memory();
    tow_ucx_api.ucp_context_print_info(context->handle, stream);
    status = fclose(stream) == 0 ? TOW_OK : tow_fail_memory();
    if (status == TOW_OK)
        read_resources(text, list, capacity);
    free(text);
    return status;
}
