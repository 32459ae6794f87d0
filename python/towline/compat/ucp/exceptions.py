"""UCX-Py's exceptions."""

from towline.compat.ucp._libs.exceptions import *  # noqa: F403
