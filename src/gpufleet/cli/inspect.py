"""`gpufleet inspect`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.host_options import HostRoot, NvidiaDriverRoot, NvidiaToolkitDir, VendorTimeoutSeconds
from gpufleet.cli.output import Format, Output, print_table, printable, report

if TYPE_CHECKING:
    from gpufleet.node.inspection import InspectedIncident, NvidiaSoftware, Report

commands = typer.Typer()


@commands.command()
def inspect(
    host_root: HostRoot = Path("/"),
    nvidia_driver_root: NvidiaDriverRoot = "",
    nvidia_toolkit_dir: NvidiaToolkitDir = "",
    catalogue: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="YAML to merge over the fault catalogue.")
    ] = None,
    vendor_timeout_seconds: VendorTimeoutSeconds = 30,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also save every answer, with serial numbers and UUIDs replaced."),
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Examine a recording in place of this machine.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Show this machine's GPUs as a node would see them. It needs no cluster and changes nothing."""
    import asyncio

    from gpufleet.node import inspection, recording
    from gpufleet.node.context import Settings
    from gpufleet.node.probe import InProcessProbe, Probe
    from gpufleet.vendors.common.faults.catalogue import Catalogue
    from gpufleet.vendors.common.host import Host, RecordingHost

    if replay and (record or host_root != Path("/")):
        raise InputError("--replay examines a recording, so it takes neither --record nor --host-root")
    host = (RecordingHost if record else Host)(host_root.resolve())
    if replay:
        host, nvidia_driver_root, nvidia_toolkit_dir = recording.load(replay)
    probe = (InProcessProbe if replay else Probe)(host, vendor_timeout_seconds)
    places = (nvidia_driver_root, nvidia_toolkit_dir)
    settings = Settings(*places, vendor_timeout_seconds, Catalogue.load(catalogue))
    found, _ = asyncio.run(inspection.inspect(host, probe, settings))
    report(found, output, lambda: _print(found))
    if record and isinstance(host, RecordingHost):
        recording.save(record, host, *places)
        print(f"gpufleet: wrote {record}. It is plain JSON: read it before you send it.", file=sys.stderr)


def _print(found: "Report") -> None:
    if not found.gpus:
        print("The PCI bus has no NVIDIA, AMD or Intel GPU.")
    else:
        print_table(
            ("PCI", "MODEL", "UUID", "DRIVER", "HEALTH", "OFFERED"),
            (
                (
                    gpu.pci,
                    gpu.model or gpu.vendor,
                    gpu.uuid,
                    f"{gpu.driver or 'none'} {gpu.driver_version}",
                    gpu.health,
                    "yes" if gpu.allocatable else "no",
                )
                for gpu in found.gpus
            ),
        )
    remarks: dict[str, list[str]] = {}
    for gpu in found.gpus:
        for remark in filter(None, (gpu.reason, *gpu.notes)):
            remarks.setdefault(remark, []).append(gpu.pci)
    _paragraph([f"{', '.join(addresses)}: {remark}" for remark, addresses in remarks.items()])
    _paragraph(_software_lines(found.nvidia) if found.nvidia else [])
    if found.incidents:
        print("\nOpen faults:")
        print_table(
            ("PCI", "SUBJECT", "SOURCE", "CODE", "ACTION", "COUNT", "MESSAGE"),
            map(_fault_row, found.incidents),
        )
    _paragraph([f"Problem: {text}" for text in found.problems if not any(text in remark for remark in remarks)])


def _fault_row(fault: "InspectedIncident") -> tuple[object, ...]:
    subject = f"{fault.subject} {fault.part}".rstrip()
    action = f"{fault.action} (degraded)" if fault.degraded and fault.action.fences else fault.action
    return fault.pci or "-", subject, fault.source, fault.code, action, fault.count, fault.message


def _software_lines(nvidia: "NvidiaSoftware") -> list[str]:
    driver = f"{nvidia.driver_version} below {nvidia.driver_root} ({nvidia.library})" if nvidia.library else "not found"
    return [
        f"NVIDIA driver:  {driver}",
        f"NVIDIA toolkit: {f'{nvidia.toolkit} {nvidia.toolkit_version}'.strip() or 'not found'}",
        f"CDI spec:       {', '.join(nvidia.cdi_specs) or 'none'}",
    ]


def _paragraph(lines: list[str]) -> None:
    if lines:
        print("", *map(printable, lines), sep="\n")
