"""A GPU's health, and the actions that faults call for."""

from enum import StrEnum


class Health(StrEnum):
    HEALTHY = "Healthy"
    # It has degraded incidents and no fatal one. It takes no new work, and its running work goes on.
    DEGRADED = "Degraded"
    UNHEALTHY = "Unhealthy"
    UNKNOWN = "Unknown"

    @property
    def faulty(self) -> bool:
        return self in (Health.DEGRADED, Health.UNHEALTHY)


class Action(StrEnum):
    """What it takes to cure a fault, from mildest to harshest."""

    NONE = "none"
    RESTART_APP = "restart-app"
    # No reset or reboot cures it: a person should look at the part. It ranks below them, so that it hides none.
    INSPECT = "inspect"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"

    @property
    def severity(self) -> int:
        return list(Action).index(self)

    @property
    def remedy(self) -> str:
        """The action in words that can follow "needs"."""
        nouns = {Action.NONE: "no action", Action.RESTART_APP: "a restart of the application"}
        nouns |= {Action.INSPECT: "an inspection", Action.REPLACE: "a replacement"}
        return nouns.get(self, f"a {self}")

    @property
    def fences(self) -> bool:
        """Whether the hardware is at fault, so that the GPU must take no new work."""
        return self.severity >= Action.INSPECT.severity

    @property
    def needs_repair(self) -> bool:
        """Whether it calls for a reset, a reboot or a replacement."""
        return self.severity >= Action.RESET.severity
