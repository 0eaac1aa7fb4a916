"""The `gpufleet` command. It imports only the module of the subcommand that is run."""

import io
import math
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

from gpufleet import __version__
from gpufleet.api.errors import FleetError, InputError
from gpufleet.cli.output import printable

# Each module of this package that has `commands`, and their names, in the order of `--help`.
MODULES = {
    "status": ("status",),
    "diagnose": ("diagnose",),
    "inspect": ("inspect",),
    "node": ("node", "mps"),
    "operator": ("operator",),
    "holds": ("hold", "release", "freeze"),
    "check": ("check",),
    "repair": ("approve", "act"),
    "report": ("report",),
    "history": ("history", "quarantine", "return", "bundle", "export-reports"),
    "why": ("why",),
    "plan": ("plan",),
    "doctor": ("doctor",),
    "incidents": ("incidents",),
    "dashboard": ("dashboard",),
    "stack": ("render",),
    "importer": ("import",),
    "image": ("verify-image",),
    "pool": ("pool",),
    "gate": ("gate",),
    "offload": ("offload",),
    "site": ("site",),
    "hub": ("hub",),
    "dispatch": ("run", "instances", "terminate", "clusters"),
    "agent": ("agent", "agent-mode", "render-message"),
    "lab": ("lab",),
}


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in MODULES.values() for name in names]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands:
            # For a misspelt name all are loaded, so that the error can suggest one.
            for module in [module for module, names in MODULES.items() if cmd_name in names] or MODULES:
                parent = typer.Typer(rich_markup_mode=None)
                parent.add_typer(import_module(f"gpufleet.cli.{module}").commands)
                for command in get_group(parent).commands.values():
                    _refuse_nan(command)
                    self.add_command(command)
        return self.commands.get(cmd_name)


def _refuse_nan(command: Any) -> None:
    """Typer lets `nan` pass any range."""

    def checked(_context: object, _parameter: object, value: float) -> float:
        if math.isnan(value):
            raise typer.BadParameter("nan is not a number")
        return value

    for parameter in command.params:
        if parameter.type.name == "float range":
            parameter.callback = checked


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpufleet {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One control plane for every GPU that a Kubernetes team can reach."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # structlog loads rich if it can, for a renderer that is never used here. That is 5 MiB on every node.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    try:
        app()
    except FleetError as error:
        print("gpufleet:", *(printable(line) + "\n" for line in str(error).splitlines()), end="", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
