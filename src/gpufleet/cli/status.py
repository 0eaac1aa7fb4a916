"""`gpufleet status`."""

import sys
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.dispatch import HubCa, TokenFile, _client
from gpufleet.cli.output import Context, Format, Kubeconfig, Output, age, print_gaps, print_table, printable, report

if TYPE_CHECKING:
    from gpufleet.explain.check_runs import CheckStatus
    from gpufleet.explain.remote_capacity import AskHub
    from gpufleet.explain.status import FleetStatus
    from gpufleet.fleet.capacity import Account, Capacity
    from gpufleet.fleet.model import GPUStatus, NodeStatus
    from gpufleet.kube.client import Client

commands = typer.Typer()

# Up to this many nodes, every GPU has a row. A script always gets them all.
MOST_LISTED = 16
MOST_ROWS = 50
MOST_NAMED = 5
WATCH_SECONDS = 1

OptionalHub = Annotated[str, typer.Option(envvar="GPUFLEET_HUB", help="Also count the clusters of this hub.")]


@commands.command()
def status(
    every: Annotated[bool, typer.Option("--all", "-a", help="List every GPU, however large the fleet.")] = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Print again at each change.")] = False,
    hub: OptionalHub = "",
    token_file: TokenFile = None,
    hub_ca: HubCa = None,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show the fleet's capacity, and its GPUs' health and state."""
    import gc

    if not watch:
        # The process is short, and collecting would walk a large fleet's objects again and again.
        gc.disable()
    import asyncio

    from gpufleet.explain.status import read_status
    from gpufleet.kube.client import Client

    most_listed = MOST_LISTED if watch or sys.stdout.isatty() else None
    limit = None if every or output is not Format.TABLE else most_listed

    async def show() -> None:
        ask_hub = hub_asker(hub, token_file, hub_ca)
        async with Client("gpufleet", kubeconfig, context, brief=not watch) as client:
            if watch:
                await _watch(client, ask_hub, output, limit)
            else:
                _print(await read_status(client, ask_hub, most_listed=limit), output, limit)

    asyncio.run(show())
    gc.freeze()


def hub_asker(url: str, token_file: Path | None, ca_file: Path | None) -> "AskHub | None":
    """Returns a function that asks the hub. It creates its client on each call, so a missing token is only a gap."""
    return (lambda: _client(url, token_file, ca_file).clusters()) if url else None


async def _watch(client: "Client", ask_hub: "AskHub | None", output: Format, limit: int | None) -> None:
    import asyncio

    from gpufleet.explain.live import LiveFleet

    live, shown = LiveFleet(client, ask_hub), None
    redraw = output is Format.TABLE and sys.stdout.isatty()
    async with live.running():
        while True:
            fleet = live.status()
            sources = fleet.capacity.sources
            facts = (
                fleet.nodes,
                fleet.stops,
                fleet.checks,
                fleet.failing,
                fleet.gaps,
                [(source.name, source.gpus, source.note) for source in sources],
            )
            # On a terminal the ages move too.
            ages = [_age(source.observed_at) for source in sources] if redraw else []
            if (facts, ages) != shown:
                if redraw:
                    print("\x1b[H\x1b[2J", end="")
                elif shown and output is not Format.JSON:
                    print("---" if output is Format.YAML else "", flush=True)
                _print(fleet, output, limit)
                shown = (facts, ages)
            await asyncio.sleep(WATCH_SECONDS)


def _print(fleet: "FleetStatus", output: Format, limit: int | None) -> None:
    report(fleet, output, lambda: _print_fleet(fleet, limit))
    sys.stdout.flush()
    print_gaps(fleet.gaps)


def _print_fleet(fleet: "FleetStatus", limit: int | None) -> None:
    for stop in fleet.stops:
        print(printable(f"No repair or drain starts, because {stop.message}."), end="\n\n")
    gpus = [gpu for node in fleet.nodes for gpu in node.gpus]
    own = sum(source.gpus.total for source in fleet.capacity.sources if not source.name)
    totals = f"Nodes: {fleet.node_count}, GPUs: {own}"
    if limit is None or (len(gpus) == own and sum(bool(node.gpus) for node in fleet.nodes) <= limit):
        rows = [_row(node.name, index, gpu) for node in fleet.nodes for index, gpu in enumerate(node.gpus)]
        totals += "".join(f", {state}: {n}" for state, n in Counter(gpu.state for gpu in gpus).most_common())
    else:
        # Faults come before holds, of which a rollout makes hundreds.
        rows = sorted((row for node in fleet.nodes for row in _troubles(node)), key=_urgency)
        cut = f" ({len(rows) - MOST_ROWS} more rows)" if rows[MOST_ROWS:] else ""
        totals += f", needing attention: {sum(gpu.needs_attention for gpu in gpus)}{cut}. --all lists every GPU."
        rows = rows[:MOST_ROWS]
    if rows:
        print_table(("NODE", "GPU", "PCI", "MODEL", "HEALTH", "STATE", "DETAIL"), rows)
    print(totals, end="\n\n")
    if lines := _failing(fleet) + _inspections(fleet.nodes) + _unknown_sources(fleet.nodes) + _checks(fleet.checks):
        print(*map(printable, lines), sep="\n", end="\n\n")
    _print_capacity(fleet.capacity)


def _urgency(row: tuple[object, ...]) -> tuple[bool, bool]:
    return "Unhealthy" not in row, "Degraded" not in row


def _failing(fleet: "FleetStatus") -> list[str]:
    """Names the cards and nodes that keep failing."""
    headings = {
        "Quarantined": "Keeps failing, and is quarantined until `gpufleet return`",
        "Listed": "Keeps failing, but takes work, as the FleetPolicy allows no more quarantines",
    }
    places = {state: [found.place for found in fleet.failing if found.state == state] for state in headings}
    return [f"{headings[state]}: {_first_few(found)}" for state, found in places.items() if found]


def _inspections(nodes: "list[NodeStatus]") -> list[str]:
    """Says which parts a person should look at. One fault on many nodes, as behind a failed switch, is one line."""
    parts: dict[str, dict[str, None]] = {}
    for node in nodes:
        for incident in (incident for gpu in node.gpus for incident in gpu.incidents if incident.action == "inspect"):
            if incident.source != "quarantine":
                parts.setdefault(incident.title, {})[f"{node.name} ({incident.where})"] = None
    return [f"Needs inspection, for {title}: {_first_few(list(found))}" for title, found in sorted(parts.items())]


def _unknown_sources(nodes: "list[NodeStatus]") -> list[str]:
    unknown: dict[str, list[str]] = {}
    for node in nodes:
        for source, cause in node.unknown_sources.items():
            unknown.setdefault(source, []).append(f"{node.name} ({cause})")
    return [f"Cannot read the health source {source}: {_first_few(found)}" for source, found in sorted(unknown.items())]


def _checks(checks: "list[CheckStatus]") -> list[str]:
    words = {"Running": "runs on", "Failed": "failed on", "CouldNotRun": "could not run on"}
    nodes: dict[tuple[str, str], dict[str, None]] = {}
    for run in checks:
        # The nodes of a check between pairs have not all failed.
        where = f"{run.nodes[0]} and its partners ({run.message})" if run.nodes[1:] else run.nodes[0]
        nodes.setdefault((run.check, words.get(run.phase, "waits on")), {})[where] = None
    return [f"The check {check} {state} {_first_few(list(found))}" for (check, state), found in sorted(nodes.items())]


def _first_few(items: list[str]) -> str:
    return ", ".join(items[:MOST_NAMED]) + (f" and {len(items) - MOST_NAMED} more" if items[MOST_NAMED:] else "")


def _row(node: str, index: int, gpu: "GPUStatus") -> tuple[object, ...]:
    detail = "; ".join(filter(None, [gpu.reason, *gpu.users]))
    return node, index, gpu.pci, gpu.model or "-", gpu.health, gpu.state, detail


def _troubles(node: "NodeStatus") -> list[tuple[object, ...]]:
    """Returns the rows of the GPUs that need attention, or one row if all of the node's have the same problem."""
    unwell = [(index, gpu) for index, gpu in enumerate(node.gpus) if gpu.needs_attention]
    alike = {(gpu.model or "-", gpu.health, gpu.state, gpu.reason) for gpu in node.gpus}
    if len(unwell) > 1 and len(alike) == 1:
        return [(node.name, "all", "-", *alike.pop())]
    return [_row(node.name, index, gpu) for index, gpu in unwell]


def _print_capacity(capacity: "Capacity") -> None:
    def parts(gpus: "Account") -> tuple[int, ...]:
        return gpus.total, gpus.free, gpus.in_use, gpus.fenced, gpus.held, gpus.unknown

    rows = [
        (f"{source.kind}/{source.name}".removesuffix("/"), *parts(source.gpus), _age(source.observed_at), source.note)
        for source in capacity.sources
    ]
    if len(rows) > 1 or not all(source.counted for source in capacity.sources):
        rows.append(("total", *parts(capacity.gpus), "", ""))
    notes = "NOTE" if any(source.note for source in capacity.sources) else ""
    print_table(("SOURCE", "GPUS", "FREE", "IN USE", "FENCED", "HELD", "UNKNOWN", "AGE", notes), rows)


def _age(time: datetime | None) -> str:
    return "unknown" if time is None else age(time, datetime.now(UTC))
