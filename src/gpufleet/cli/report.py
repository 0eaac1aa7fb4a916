"""`gpufleet report`."""

import sys
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.dispatch import parse_duration
from gpufleet.cli.output import Context, Format, Kubeconfig, print_table
from gpufleet.cli.output import report as print_result

if TYPE_CHECKING:
    from gpufleet.explain.report.result import Report

commands = typer.Typer()

LONGEST_DAYS = 400

Match = Annotated[
    list[str] | None, typer.Option(help="LABEL=VALUE, to choose one cluster in a store that has several.")
]


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    HTML = "html"


@commands.command()
def report(
    since: Annotated[str, typer.Option(help=f"The period, which ends now. At most {LONGEST_DAYS}d.")] = "30d",
    by: Annotated[str, typer.Option(help="One of namespace, model, node and label:KEY (of pods).")] = "namespace",
    output: Annotated[
        ReportFormat, typer.Option("--output", "-o", case_sensitive=False, help="html is one page with charts.")
    ] = ReportFormat.TABLE,
    prometheus: Annotated[
        str,
        typer.Option(
            envvar="GPUFLEET_PROMETHEUS", help="A URL, or NAMESPACE/SERVICE:PORT. Default: the one in the cluster."
        ),
    ] = "",
    token_file: Annotated[Path | None, typer.Option(help="A file with a bearer token for that URL.")] = None,
    ca_file: Annotated[Path | None, typer.Option(help="The CA of that URL. Default: the system's.")] = None,
    match: Match = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show where the fleet's GPU-hours went, and what failed. It reads your Prometheus."""
    import asyncio

    from gpufleet.explain.report.hours import Grouping
    from gpufleet.explain.report.page import page
    from gpufleet.explain.report.prometheus import Source, parse_match
    from gpufleet.explain.report.result import read_report

    if (seconds := parse_duration(since, "--since")) > LONGEST_DAYS * 86400:
        raise InputError(f"--since can be at most {LONGEST_DAYS}d")
    source = Source(prometheus.strip(), token_file, ca_file, parse_match(match or ()), kubeconfig, context)
    found = asyncio.run(read_report(source, Grouping.parse(by), seconds, datetime.now(UTC)))
    if output in (ReportFormat.CSV, ReportFormat.HTML):
        sys.stdout.buffer.write((found.csv() if output is ReportFormat.CSV else page(found)).encode())
    else:
        print_result(found, Format(output), lambda: _print(found))


def _print(found: "Report") -> None:
    from gpufleet.explain.report.result import duration_text, durations_text

    total, faults = found.total, found.faults
    rows = [(row.name, *map(found.hours_text, (row.total, *row.by_state.values()))) for row in (*found.groups, total)]
    rows.append(("", "", *map(found.share, total.by_state.values())))
    print(f"GPU-hours from {found.period}\n")
    print_table((found.by.upper(), "TOTAL", *map(str.upper, total.by_state)), rows)
    print(f"\nFaults: {faults.count}, of which {faults.still_open} are still open.")
    for title, durations in (("detect", faults.time_to_detect), ("repair", faults.time_to_repair)):
        if durations:
            print(f"Time to {title}: {durations_text(durations)}.")
    for title, tallies in (("CAUSE", faults.causes), ("CARD", faults.cards), ("NODE", faults.nodes)):
        if tallies:
            print()
            cells = [(tally.name, tally.faults, duration_text(tally.hours * 3600), tally.node) for tally in tallies]
            columns = 3 if title == "NODE" else 4
            print_table((title, "FAULTS", "OPEN FOR", "LAST ON")[:columns], [row[:columns] for row in cells])
