"""`gpufleet approve`, and `gpufleet act`, which action Jobs run."""

import asyncio
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.api.errors import FleetError, InputError
from gpufleet.cli.output import Context, Kubeconfig, printable

if TYPE_CHECKING:
    from gpufleet.api.repair import GPURepair

commands = typer.Typer()


@commands.command()
def approve(
    repair: Annotated[str, typer.Argument(help="A GPURepair, as `kubectl get gpurepairs` lists them.")],
    action: Annotated[
        str | None,
        typer.Option(help="Run this in place of the next action, such as reset, reboot, power-cycle or replace-node."),
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Approve a repair's next attempt."""
    from gpufleet.api.repair import GPURepair
    from gpufleet.kube.client import Client
    from gpufleet.vendors.common.repair_actions import action_names

    if action is not None and action not in action_names():
        raise InputError(f"--action must be one of {', '.join(action_names())}, not {action!r}")
    if not repair:
        raise InputError("the repair's name is empty")

    async def run() -> None:
        async with Client("gpufleet-cli", kubeconfig, context) as client:
            found = await client.get(GPURepair, repair)
            if not found:
                raise FleetError(f"there is no GPURepair {repair}; `kubectl get gpurepairs` lists them")
            chosen = _approvable(found, action)
            approval = {"id": secrets.token_hex(4), "action": chosen}
            await client.patch(found, {"spec": {"approval": approval}}, if_unchanged=True)
            print(f"approved one {chosen} for GPU {found.spec.pci} of {found.spec.node}")

    asyncio.run(run())


def _approvable(repair: "GPURepair", asked: str | None) -> str:
    from gpufleet.vendors.common.repair_actions import find_action

    status = repair.status
    if repair.finished:
        raise FleetError(f"{repair.name} is over: {status.phase}")
    if status.attempt and asked in (None, status.attempt.action):
        raise FleetError(f"{repair.name} needs no approval: its {status.attempt.action} is under way")
    if asked and not find_action(asked, repair.spec.vendor):
        raise InputError(f"--action {asked} is not for {repair.spec.vendor} GPUs")
    if chosen := asked or status.action:
        return chosen
    raise FleetError(f"{repair.name} has no next action ({status.message}); --action names one to try")


@commands.command(hidden=True)
def act(
    action: Annotated[str, typer.Argument(help="reset-nvidia, reset-amd, reboot or stop-units.")],
    host_root: Annotated[Path, typer.Option(help="Where the node's root is mounted.")],
    boot_id: Annotated[str, typer.Option(help="Do nothing unless the node is still in this boot.")],
    pci: Annotated[str, typer.Option(help="The GPU to reset.")] = "",
    nvidia_driver_root: Annotated[str, typer.Option(help="The host's directory that holds NVIDIA's driver.")] = "",
    host_unit: Annotated[list[str] | None, typer.Option(help="A systemd service to stop during the action.")] = None,
    ready_file: Annotated[Path | None, typer.Option(help="For stop-units: created once they have stopped.")] = None,
    result_file: Annotated[Path | None, typer.Option(help="A file to write the end of the output to.")] = None,
    report: Annotated[str, typer.Option(metavar="VENDOR/UUID", help="First save a report on this GPU.")] = "",
    report_seconds: Annotated[int, typer.Option(min=1, help="The time that the report may take.")] = 60,
) -> None:
    """Reset a GPU, reboot the node, or keep its services stopped until SIGTERM. Repair's Jobs run this."""
    from gpufleet.api.nodehold import Scope
    from gpufleet.vendors.common.host_session import CANNOT_EXECUTE, CannotRunError, HostSession, wait_until_terminated
    from gpufleet.vendors.common.repair_actions import (
        HostAction,
        all_actions,
        checked_pci,
        checked_unit,
        checked_vendor,
    )
    from gpufleet.vendors.common.reports import report_before

    actions = {known.command: known for known in all_actions() if isinstance(known, HostAction)}
    if action == "stop-units":
        if not ready_file:
            raise InputError("stop-units needs --ready-file")
    elif action not in actions:
        raise InputError(f"the action must be one of {', '.join(actions)} or stop-units, not {action!r}")
    elif pci or actions[action].scope is Scope.DEVICES:
        checked_pci(pci)

    def run(host: HostSession) -> None:
        if action in actions:
            actions[action].run(host)
        elif ready_file:
            wait_until_terminated(ready_file)

    units = [checked_unit(unit) for unit in host_unit or ()]
    vendor, _, uuid = report.partition("/")
    first = report_before(action, checked_pci(pci), checked_vendor(vendor), uuid, report_seconds) if report else None
    try:
        HostSession(host_root.absolute(), pci, nvidia_driver_root).perform(run, boot_id, units, result_file, first)
    except CannotRunError as error:
        # A repair does not count an action that ends with this status against the GPU.
        print("gpufleet:", printable(str(error)), file=sys.stderr)
        raise typer.Exit(CANNOT_EXECUTE) from None
