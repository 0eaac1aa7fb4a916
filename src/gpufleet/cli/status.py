"""`gpufleet status`."""

import sys
from collections import Counter
from typing import TYPE_CHECKING

from gpufleet.cli.output import Context, Format, Kubeconfig, Output, print_table, printable, report

if TYPE_CHECKING:
    from gpufleet.insight.status import FleetStatus


def status(output: Output = Format.TABLE, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Show every GPU, its health and what it is doing."""
    import asyncio

    from gpufleet.insight.status import read_status
    from gpufleet.kube.client import Client

    async def read() -> "FleetStatus":
        async with Client("gpufleet", kubeconfig, context) as client:
            return await read_status(client)

    fleet = asyncio.run(read())
    report(fleet, output, lambda: _print_fleet(fleet))
    for gap in fleet.gaps:
        print(f"gpufleet: left out: {printable(gap)}", file=sys.stderr)


def _print_fleet(fleet: "FleetStatus") -> None:
    rows = [
        (
            node.name,
            index,
            gpu.pci,
            gpu.model or "-",
            gpu.health,
            gpu.state,
            "; ".join(filter(None, [gpu.reason, *gpu.pods])),
        )
        for node in fleet.nodes
        for index, gpu in enumerate(node.gpus)
    ]
    if rows:
        print_table(("NODE", "GPU", "PCI", "MODEL", "HEALTH", "STATE", "DETAIL"), rows)
    states = Counter(gpu.state for node in fleet.nodes for gpu in node.gpus)
    totals = [
        f"Nodes: {len(fleet.nodes)}",
        f"GPUs: {len(rows)}",
        *(f"{state}: {n}" for state, n in states.most_common()),
    ]
    print(", ".join(totals))
