"""`gpufleet dashboard`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.dispatch import HubCa, TokenFile
from gpufleet.cli.output import Context, Kubeconfig
from gpufleet.cli.report import Match
from gpufleet.cli.status import OptionalHub, hub_asker
from gpufleet.cli.why import _flags

commands = typer.Typer()


@commands.command()
def dashboard(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 takes a free one.")] = 0,
    prometheus: Annotated[
        str,
        typer.Option(envvar="GPUFLEET_PROMETHEUS", help="A URL, or NAMESPACE/SERVICE:PORT, to show idle GPUs from."),
    ] = "",
    prometheus_token_file: Annotated[Path | None, typer.Option(help="A file with a bearer token for that URL.")] = None,
    prometheus_ca_file: Annotated[Path | None, typer.Option(help="The CA of that URL. Default: the system's.")] = None,
    match: Match = None,
    behind_proxy: Annotated[
        str,
        typer.Option(
            metavar="URL",
            help="The address at which your sign-in proxy publishes the page. No key is needed then, so whoever can "
            "reach the port sees everything.",
        ),
    ] = "",
    probes: Annotated[str, typer.Option(help="HOST:PORT for /healthz, which serves nothing else.")] = "",
    name: Annotated[str, typer.Option(help="The cluster's name in the page's header. Default: the context.")] = "",
    hub: OptionalHub = "",
    token_file: TokenFile = None,
    hub_ca: HubCa = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Serve a live, read-only page of the fleet to this machine's browser, or to a sign-in proxy."""
    import asyncio
    import signal
    from contextlib import AsyncExitStack

    from gpufleet.explain.dashboard.board import Board
    from gpufleet.explain.dashboard.proxy import Proxy
    from gpufleet.explain.dashboard.server import answering_probes, serving
    from gpufleet.explain.report.prometheus import Source, connect, parse_match
    from gpufleet.kube.client import Client

    proxy, labels = Proxy.parse(behind_proxy) if behind_proxy else None, parse_match(match or ())
    if proxy and not port:
        raise InputError("--behind-proxy needs --port, to which the proxy sends its requests")
    if not prometheus and (labels or prometheus_token_file or prometheus_ca_file):
        raise InputError("--match, --prometheus-token-file and --prometheus-ca-file need --prometheus")

    async def serve() -> None:
        ask_hub = hub_asker(hub, token_file, hub_ca)
        async with Client("gpufleet", kubeconfig, context) as client, AsyncExitStack() as running:
            # A copied command may be pasted in another directory, or after the current context has changed.
            flags = {
                "cluster": _flags({"kubeconfig": _kubeconfig_file(kubeconfig), "context": client.context}),
                "hub": _flags({"hub": hub, "token-file": _absolute(token_file), "hub-ca": _absolute(hub_ca)}),
            }
            files = prometheus_token_file, prometheus_ca_file
            source = Source(prometheus, *files, labels, kubeconfig, client.context, "--prometheus-token-file")
            metrics = await running.enter_async_context(connect(source)) if prometheus else None
            # Behind a proxy, the viewers have kubeconfigs of their own.
            board = Board(client, ask_hub, {} if proxy else flags, metrics, name)
            link = await running.enter_async_context(serving(client, board, port, proxy))
            if probes:
                await running.enter_async_context(answering_probes(probes))
            stopped = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
            advice = "The link holds this run's key, so keep it to yourself. Ctrl-C stops."
            print(f"Open {link}\n{f'The proxy must forward to 127.0.0.1:{port}.' if proxy else advice}", flush=True)
            await stopped.wait()

    asyncio.run(serve())


def _kubeconfig_file(kubeconfig: Path | None) -> Path | None:
    """Returns the file that the flag or $KUBECONFIG names. None for a list of files, which kubectl's flag refuses."""
    named = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    files = [Path(name) for name in named.split(os.pathsep) if name]
    return _absolute(files[0]) if len(files) == 1 else None


def _absolute(path: Path | None) -> Path | None:
    return path.expanduser().absolute() if path else None
