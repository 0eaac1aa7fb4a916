"""`gpufleet diagnose`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.output import Format, Output, print_table, report

if TYPE_CHECKING:
    from gpufleet.devices.faults.diagnosis import Incident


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
    from gpufleet.devices.faults import diagnosis
    from gpufleet.devices.faults.catalogue import Catalogue
    from gpufleet.devices.faults.saved_log import read_lines

    if file == "/dev/kmsg":
        raise InputError("/dev/kmsg never ends; use `dmesg -r | gpufleet diagnose -`")
    name = "standard input" if file == "-" else file
    entries = Catalogue.load(catalogue)
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            found = diagnosis.diagnose(read_lines(stream, name), entries)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error

    report({"incidents": found.incidents}, output, lambda: _print_incidents(found.incidents))
    if found.quotations:
        _warn(f"ignored {found.quotations} fault line(s) that a program wrote or that have an unknown prefix")
    if found.left_out:
        _warn(f"only the first {diagnosis.INCIDENT_LIMIT} incidents are shown; {found.left_out} fault line(s) are not")


def _print_incidents(incidents: "list[Incident]") -> None:
    if not incidents:
        print("No GPU faults found.")
        return
    print_table(
        ("PCI", "SOURCE", "CODE", "ACTION", "COUNT", "RECOVERED", "SUMMARY"),
        (
            (each.pci, each.source, each.code, each.action, each.count, "yes" if each.recovered else "no", each.summary)
            for each in incidents
        ),
    )


def _warn(message: str) -> None:
    print(f"gpufleet: {message}", file=sys.stderr)
