"""`gpufleet hold`, `gpufleet release` and `gpufleet freeze`."""

import asyncio
import getpass
import sys
from enum import StrEnum
from typing import Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.output import Context, Format, Kubeconfig, Output, printable, report

commands = typer.Typer()

_MANAGER = "gpufleet-cli"


# These repeat the API's enums so that `--help` need not load its types.
class ScopeChoice(StrEnum):
    CLOSE = "Close"
    DEVICES = "Devices"
    GPUS = "GPUs"
    NODE = "Node"


class After(StrEnum):
    NONE = "none"
    RESET = "reset"
    REFLASH = "reflash"


@commands.command()
def hold(
    node: Annotated[str, typer.Argument(help="The node's name.")],
    gpus: Annotated[list[str] | None, typer.Argument(help="Only these GPUs, by index, UUID or PCI address.")] = None,
    scope: Annotated[
        ScopeChoice | None,
        typer.Option(
            case_sensitive=False,
            help="Close evicts nothing, Devices the users of the named GPUs, GPUs every GPU user, and Node every pod. "
            "Default: Devices if GPUs are named, otherwise GPUs.",
        ),
    ] = None,
    reason: Annotated[str, typer.Option(help="Why the node is held. `status` and `why` show it.")] = "",
    owner: Annotated[str | None, typer.Option(help="Who places the hold. Default: your login name.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also evict pods that no controller would create again.")
    ] = False,
    delete_emptydir_data: Annotated[
        bool, typer.Option("--delete-emptydir-data", help="Also evict pods with an emptyDir, whose data is lost.")
    ] = False,
    ignore_do_not_disrupt: Annotated[
        bool, typer.Option("--ignore-do-not-disrupt", help="Also evict pods whose annotations refuse eviction.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when the hold is Ready.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds that --wait waits. The hold stays after that.")] = 1800,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Take a node, or some of its GPUs, out of service, within the fleet's budget."""
    from gpufleet.api.fleetpolicy import POLICY_NAME, AllowEviction, FleetPolicy, halt
    from gpufleet.api.nodehold import NodeHold, NodeHoldSpec, Scope
    from gpufleet.kube.client import Client
    from gpufleet.operator.disruption import requests

    chosen = Scope(scope or (Scope.DEVICES if gpus else Scope.GPUS))
    if bool(gpus) != (chosen is Scope.DEVICES):
        raise InputError(f"--scope {chosen} takes no GPUs" if gpus else "--scope Devices needs at least one GPU")

    async def run() -> NodeHold:
        async with Client(_MANAGER, kubeconfig, context, brief=not wait) as client:
            devices = await requests.resolve_gpus(client, node, gpus or ())
            allowed = AllowEviction(force, delete_emptydir_data, ignore_do_not_disrupt)
            spec = NodeHoldSpec(node, owner or _login(), chosen, reason, devices, allow_eviction=allowed)
            placed = await requests.place_hold(client, spec)
            if wait:
                return await requests.await_ready(client, placed, timeout, lambda text: _tell(f"waiting for {text}"))
            if not placed.ready and (stopped := halt(await client.get(FleetPolicy, POLICY_NAME))):
                _tell(f"the hold will wait: {stopped.message}")
            return placed

    placed = asyncio.run(run())
    state = "is Ready" if placed.ready else f"is placed; follow it with `kubectl get nodehold {placed.name}`"
    report(placed.manifest(), output, lambda: print(f"{placed.name} {state}"))


@commands.command()
def release(
    name: Annotated[str, typer.Argument(help="A hold's name, or a node's name to release all its manual holds.")],
    check: Annotated[
        bool, typer.Option("--check", help="Have the node check the GPUs first, and release only if they pass.")
    ] = False,
    after: Annotated[
        After,
        typer.Option(
            case_sensitive=False, help="For --check: what you did to the GPUs, which decides the faults that clear."
        ),
    ] = After.RESET,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the check.")] = 180,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Put a held node or GPU back in service. A cordon stays as it is."""
    from gpufleet.api.nodehold import Treatment
    from gpufleet.kube.client import Client
    from gpufleet.operator.disruption import requests

    async def run() -> None:
        async with Client(_MANAGER, kubeconfig, context, brief=not check) as client:
            holds = await requests.holds_named(client, name)
            if check:
                message = await requests.check_gpus(client, holds, Treatment(after), timeout)
                print(printable(f"the check passed: {message}"))
            for held in holds:
                await client.delete(held)
                lingers = f"; it stays until {held.spec.owner} has finished" if held.metadata.finalizers else ""
                print(printable(f"released {held.name}{lingers}"))

    asyncio.run(run())


@commands.command()
def freeze(
    off: Annotated[bool, typer.Option("--off", help="End the freeze.")] = False,
    reset_breaker: Annotated[
        bool, typer.Option("--reset-breaker", help="Reset the circuit breaker, without freezing the fleet.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Stop new disruptive steps across the fleet. Running ones finish, and nodes still return."""
    from gpufleet.kube.client import Client
    from gpufleet.operator.disruption import requests

    async def run() -> None:
        async with Client(_MANAGER, kubeconfig, context, brief=True) as client:
            policy = await requests.read_policy(client)
            tripped_at = policy.status.breaker.tripped_at
            if reset_breaker:
                if tripped_at:
                    await client.patch(policy, {"spec": {"breaker": {"acknowledged": tripped_at}}})
                print("the breaker is reset" if tripped_at else "the breaker has not tripped")
            if off or not reset_breaker:
                await client.patch(policy, {"spec": {"frozen": not off}})
                print("the fleet is not frozen" if off else "the fleet is frozen; end it with `gpufleet freeze --off`")
            if off and tripped_at and not reset_breaker:
                _tell("the breaker has tripped, and still stops disruption: `gpufleet freeze --reset-breaker`")

    asyncio.run(run())


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "cli"


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
