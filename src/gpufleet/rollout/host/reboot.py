"""Asks the host's init for an orderly reboot."""

import os
from pathlib import Path

from gpufleet.api.errors import FleetError
from gpufleet.rollout.host.transcript import Transcript

_COMMANDS = (("usr/bin/systemctl", "reboot"), ("bin/systemctl", "reboot"), ("sbin/reboot",))


def reboot(host_root: Path, transcript: Transcript) -> None:
    for program, *arguments in _COMMANDS:
        # An absolute link resolves only inside the host's root.
        if os.path.lexists(host_root / program):
            transcript.run(Path("/", program), *arguments, environment={"SYSTEMD_IGNORE_CHROOT": "1"}, root=host_root)
            return
    raise FleetError(f"there is neither systemctl nor reboot below {host_root}")
