"""`gpufleet diagnose`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.output import Format, Output, print_table, report

if TYPE_CHECKING:
    from gpufleet.node.health.kernel.diagnosis import Incident

commands = typer.Typer()


@commands.command()
def diagnose(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Text from dmesg, journalctl, syslog or /dev/kmsg; - is stdin.")
    ],
    catalogue: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="YAML to merge over the fault catalogue.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Name the GPU faults in a saved kernel log."""
    from gpufleet.node.health.kernel import diagnosis
    from gpufleet.support.files import display_name
    from gpufleet.vendors.common.faults.catalogue import Catalogue

    if file == "/dev/kmsg":
        raise InputError("/dev/kmsg never ends; use `dmesg -r | gpufleet diagnose -`")
    found = diagnosis.diagnose(diagnosis.read_file(file), Catalogue.load(catalogue))
    if not found.is_kernel_log:
        raise InputError(
            f"{display_name(file)} holds no kernel log. Save one as root, with `dmesg -r` or `journalctl -k`"
        )

    report({"incidents": found.incidents}, output, lambda: _print_incidents(found.incidents))
    if found.quotations:
        _warn(f"ignored {found.quotations} fault line(s) that a program wrote or that have an unknown prefix")
    if found.out_of_order:
        _warn("the lines are not in order of time, so a fault may be counted twice, or be over and not shown as such")
    if found.left_out:
        _warn(f"only the first {diagnosis.INCIDENT_LIMIT} incidents are shown; {found.left_out} fault line(s) are not")


def _print_incidents(incidents: "list[Incident]") -> None:
    if not incidents:
        print("No GPU faults found.")
        return
    first_column = 0 if incidents[0].host else 1
    header = ("HOST", "PCI", "SOURCE", "CODE", "ACTION", "COUNT", "RECOVERED", "SUMMARY")
    print_table(header[first_column:], (_row(incident)[first_column:] for incident in incidents))


def _row(incident: "Incident") -> tuple[object, ...]:
    action = f"{incident.action} (degraded)" if incident.degraded and incident.action.fences else incident.action
    fault = (incident.pci or ("node" if incident.subject == "Node" else "-"), incident.source, incident.code, action)
    return (incident.host, *fault, incident.count, "yes" if incident.recovered else "no", incident.summary)


def _warn(message: str) -> None:
    print(f"gpufleet: {message}", file=sys.stderr)
