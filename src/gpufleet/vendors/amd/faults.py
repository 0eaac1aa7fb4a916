"""The faults that amdgpu logs. The files named here are under Linux's drivers/gpu/drm."""

from gpufleet.api.health import Action
from gpufleet.api.names import Vendor
from gpufleet.vendors.common.faults.drm import DrmLogReader, Line
from gpufleet.vendors.common.faults.events import INIT_FAILED

_SOME_ERRORS = r"(?:\{\d+\} ?)?(?:socket: \d+, die: \d+,? )?[1-9]\d* (?:new )?uncorrectable hardware errors detected"
_FATAL_INTERRUPT = r"(?:\{\d+\} ?)?uncorrectable hardware error ?\(ERREVENT_ATHUB_INTERRUPT\)"


class LogReader(DrmLogReader):
    vendor = Vendor.AMD
    lines = (
        # amd/amdgpu/amdgpu_job.c
        Line("ring-timeout", r"ring \S+ timeout"),
        Line("reset-failed", r"GPU Recovery Failed", headline=False),
        # amd/amdgpu/amdgpu_device.c
        Line(INIT_FAILED, r"Fatal error during GPU init", headline=False),
        Line("reset", r"GPU reset begin!"),
        Line("reset-succeeded", r"GPU reset\(\d+\) succeeded", cures=Action.RESET),
        Line("reset-disabled", r"GPU recovery disabled"),
        Line("reset-failed", r"GPU reset\(\d+\) failed"),
        Line("reset-failed", r"ASIC reset failed with error|GPU reset end with ret = -", headline=False),
        Line("lost", r"device lost from bus", headline=False),
        # amd/amdgpu/amdgpu_ras.c, amdgpu_umc.c
        Line("ras-uncorrectable", rf"{_SOME_ERRORS} in \S+ block"),
        Line("ras-uncorrectable", rf"{_SOME_ERRORS} in total in ", headline=False),
        Line("ras-uncorrectable", _FATAL_INTERRUPT, headline=False),
        # amd/amdgpu/amdgpu_ras_eeprom.c
        Line("bad-page-threshold", r"Saved bad pages ?\(?\d+\)? reaches threshold"),
        Line("bad-page-threshold", r"RAS records:\d+ exceed threshold|This GPU is in BAD status", headline=False),
    )
