"""`gpufleet operator`."""

import asyncio
import secrets
import socket
from typing import Annotated

import typer

from gpufleet.cli.output import Context, Kubeconfig
from gpufleet.cli.process_options import Level, Listen, LogLevel, WatchIdleSeconds

LEASE = "gpufleet-operator"


def operator(
    action_image: Annotated[str, typer.Option(help="gpufleet's own image, which action Jobs run.")],
    namespace: Annotated[
        str, typer.Option(envvar="POD_NAMESPACE", help="Where its Lease and action Jobs are.")
    ] = "gpufleet-system",
    host_root: Annotated[str, typer.Option(help="The path on each node that action Jobs treat as its root.")] = "/",
    image_pull_secret: Annotated[list[str] | None, typer.Option(help="For action Jobs. May be repeated.")] = None,
    lease_seconds: Annotated[int, typer.Option(min=2, help="How long a dead leader keeps the others waiting.")] = 15,
    identity: Annotated[
        str | None,
        typer.Option(envvar="POD_NAME", help="Its name in the Lease, which no other running operator may have."),
    ] = None,
    listen: Listen = "127.0.0.1:8080",
    log_level: LogLevel = Level.INFO,
    watch_idle_seconds: WatchIdleSeconds = 90,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run the controllers for holds, repair, firmware and stacks. One replica leads, and the others stand by."""
    from gpufleet.firmware import controller as firmware
    from gpufleet.holds import controller as holds
    from gpufleet.kube.election import Election
    from gpufleet.kube.process import Process, ProcessOptions, run_process
    from gpufleet.repair import controller as repair
    from gpufleet.rollout.settings import OperatorSettings
    from gpufleet.stack import controller as stack
    from gpufleet.usage.fleet import Fleet

    async def lead(process: Process) -> None:
        # Caches that are listed only now hold every write of the last leader.
        process.readiness = lambda: ["filling its caches"]
        fleet = Fleet.watch(process)
        holds.start(process, fleet, namespace)
        settings = OperatorSettings(namespace, action_image, tuple(image_pull_secret or ()), host_root)
        stack.start(process, fleet, settings)
        firmware.start(process, fleet, settings)
        await repair.start(
            process, fleet, namespace, action_image, host_root=host_root, pull_secrets=image_pull_secret or ()
        )
        process.readiness = list
        await asyncio.Future()

    async def main(process: Process) -> None:
        # A replica that stands by is ready, or a rolling update would never replace the leader.
        process.readiness = list
        name = identity or f"{socket.gethostname()}-{secrets.token_hex(4)}"
        await Election(process.client, namespace, LEASE, name, lease_seconds).lead(lambda: lead(process))

    run_process("gpufleet-operator", ProcessOptions(listen, log_level, watch_idle_seconds, kubeconfig, context), main)
