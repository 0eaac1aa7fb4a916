"""`gpufleet dashboard`."""

from typing import Annotated

import typer

from gpufleet.cli.dispatch import HubCa, TokenFile
from gpufleet.cli.output import Context, Kubeconfig
from gpufleet.cli.status import OptionalHub, hub_asker

commands = typer.Typer()


@commands.command()
def dashboard(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 takes a free one.")] = 0,
    hub: OptionalHub = "",
    token_file: TokenFile = None,
    hub_ca: HubCa = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Serve a live, read-only page of the fleet to this machine's browser."""
    import asyncio
    import signal

    from gpufleet.dashboard.server import serving
    from gpufleet.kube.client import Client

    async def serve() -> None:
        ask_hub = hub_asker(hub, token_file, hub_ca)
        async with Client("gpufleet", kubeconfig, context) as client, serving(client, ask_hub, port) as link:
            stopped = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
            print(f"Open {link}\nThe link holds this run's key, so keep it to yourself. Ctrl-C stops.", flush=True)
            await stopped.wait()

    asyncio.run(serve())
