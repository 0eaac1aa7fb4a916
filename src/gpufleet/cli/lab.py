"""`gpufleet lab`, whose commands are in the package gpufleet_lab and need the extra `lab`."""

from importlib.util import find_spec

import typer

from gpufleet.api.errors import FleetError

commands = typer.Typer()


def _not_installed() -> None:
    """A real cluster on this machine. It needs the extra `lab`."""
    raise FleetError(
        "the lab is not installed. Install gpufleet again with the extra lab: pip install '.[lab]' in its source "
        "directory, or 'FILE.whl[lab]', or 'gpufleet[lab] @ git+URL'"
    )


if find_spec("gpufleet_lab") and find_spec("rattler"):
    from gpufleet_lab.cli import app as lab

    commands.add_typer(lab, name="lab")
else:
    _any_arguments = {"allow_extra_args": True, "ignore_unknown_options": True}
    commands.command("lab", context_settings=_any_arguments, add_help_option=False)(_not_installed)
