/* Takes the place of this folder's other sources in a build without UCX's headers. */
#include "link/ucx/survey.h"

static tow_status unsupported(void)
{
    return tow_fail(TOW_UNSUPPORTED, "this towline was built without UCX. Install UCX's headers "
                                     "(Debian: libucx-dev), and build it again");
}

void tow_ucx_shut_down(tow_ucx *ucx)
{
    (void)ucx;
}

tow_status tow_ucx_prepare(tow_ucx *ucx, uint64_t instance, tow_link **link)
{
    (void)ucx, (void)instance, (void)link;
    return unsupported();
}

tow_status tow_ucx_take_socket(tow_link *link, int socket)
{
    (void)link, (void)socket;
    return unsupported();
}

bool tow_ucx_may_register_gpu(const tow_ucx *ucx)
{
    (void)ucx;
    return false;
}

tow_registration *tow_ucx_register_gpu(tow_ucx *ucx, const tow_span *span, bool takes_writes)
{
    (void)ucx, (void)span, (void)takes_writes;
    return NULL;
}

tow_status tow_ucx_identify(const tow_config *config, tow_ucx_release *release)
{
    (void)config, (void)release;
    return unsupported();
}

tow_status tow_ucx_list_devices(tow_ucx *ucx, char *list, size_t capacity)
{
    (void)ucx, (void)capacity;
    *list = '\0';
    return unsupported();
}
