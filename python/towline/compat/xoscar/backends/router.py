"""xoscar's router. Programs install one as they start, and towline needs none."""

from typing import ClassVar


class Router:
    """Holds nothing, since towline keeps each process's connections itself."""

    _instance: ClassVar["Router | None"] = None

    @staticmethod
    def get_instance() -> "Router | None":
        """What set_instance() was last given."""
        return Router._instance

    @staticmethod
    def set_instance(router: "Router | None") -> None:
        """Sets what get_instance() gives."""
        Router._instance = router

    @staticmethod
    def get_instance_or_empty() -> "Router":
        """The instance, which is made if there is none."""
        Router._instance = Router._instance or Router()
        return Router._instance
