"""`gpufleet check`."""

import asyncio
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.api.errors import FleetError, InputError
from gpufleet.cli.output import Context, Format, Kubeconfig, Output, printable, report

if TYPE_CHECKING:
    from gpufleet.api.checks import GPUCheckRun

commands = typer.Typer()


@commands.command()
def check(
    node: Annotated[str, typer.Argument(help="The node's name.")],
    gpus: Annotated[
        list[str] | None,
        typer.Argument(help="Only these GPUs, by index, UUID or PCI address. Or more nodes, to test them in pairs."),
    ] = None,
    name: Annotated[str, typer.Option(help="Only this GPUCheck. Default: all that select the node.")] = "",
    wait: Annotated[bool, typer.Option(help="Wait for the results, and exit with 1 unless all passed.")] = True,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait. The runs go on after that.")] = 3600,
    results: Annotated[
        bool, typer.Option("--results", help="Run nothing, and show the cards' stored results.")
    ] = False,
    dismiss: Annotated[
        bool, typer.Option("--dismiss", help="Run nothing: cancel the node's runs, and return GPUs that failed.")
    ] = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run the active health checks on a node's GPUs. It waits for their pods to finish, and evicts none."""
    from gpufleet.api.checks import RunPhase
    from gpufleet.kube.client import Client
    from gpufleet.operator.checks import requests

    if sum((bool(gpus), results, dismiss)) > 1:
        raise InputError("--results and --dismiss are for the whole node: give one of them, and name no GPUs")

    async def run() -> "list[GPUCheckRun]":
        async with Client("gpufleet-cli", kubeconfig, context) as client:
            await requests.require_crds(client)
            devices, partners = await requests.resolve_targets(client, node, gpus or ())
            if results or dismiss:
                return await (requests.history if results else requests.dismiss)(client, node, name)
            if partners:
                runs = await requests.start_pairs(client, [node, *partners], name)
            else:
                runs = await requests.start_runs(client, node, devices, name)
            try:
                async with asyncio.timeout(timeout):
                    return [await requests.await_end(client, started, _tell) for started in runs] if wait else runs
            except TimeoutError:
                raise FleetError(f"no result in {timeout:g} s; see `gpufleet why check/{node}`") from None

    runs = asyncio.run(run())
    report([found.manifest() for found in runs], output, lambda: _print_runs(runs))
    if wait and not (results or dismiss) and any(found.status.phase is not RunPhase.PASSED for found in runs):
        raise typer.Exit(1)


def _print_runs(runs: "Sequence[GPUCheckRun]") -> None:
    lines = [] if runs else ["there are no such runs"]
    for run in runs:
        status = run.status
        ended = f" at {status.finished_at:%Y-%m-%d %H:%M} UTC" if status.finished_at else ""
        dismissed = " (dismissed)" if run.spec.dismissed else ""
        lines.append(f"{run.name}: {status.phase or 'Created'}{ended}{dismissed}. {status.message}".strip())
        for pair in filter(lambda pair: pair.phase, status.pairs):
            lines.append(f"  round {pair.round}  {pair.node} + {pair.partner}  {pair.phase}  {pair.message}")
        for gpu in filter(lambda gpu: gpu.tested, status.gpus):
            figures = " ".join(f"{figure}={value:g}" for figure, value in gpu.figures.items())
            lines.append(f"  {gpu.pci}  {gpu.serial or gpu.uuid}  {'failed' if gpu.failures else 'passed'}  {figures}")
        if not all(gpu.tested for gpu in status.gpus):
            lines += [f"  | {line}" for line in status.log.splitlines()]
    print(*(printable(line.rstrip()) for line in lines), sep="\n")


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
