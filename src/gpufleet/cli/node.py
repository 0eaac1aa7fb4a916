"""`gpufleet node` and `gpufleet mps`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.api.names import Allocator
from gpufleet.cli.host_options import HostRoot, NvidiaDriverRoot, NvidiaToolkitDir, VendorTimeoutSeconds
from gpufleet.cli.output import Context, Kubeconfig
from gpufleet.cli.process_options import IdentityFile, Level, Listen, LogLevel, Transport, WatchIdleSeconds

if TYPE_CHECKING:
    from gpufleet.pool.driver.run import ClientSettings

commands = typer.Typer()


@commands.command()
def node(
    node_name: Annotated[str, typer.Option(envvar="NODE_NAME", help="This node's name in the cluster.")],
    host_root: HostRoot = Path("/"),
    kubelet_dir: Annotated[Path, typer.Option(help="The kubelet's directory, mounted at the same path.")] = Path(
        "/var/lib/kubelet"
    ),
    cdi_dir: Annotated[Path, typer.Option(help="Where the container runtime reads CDI specs.")] = Path("/run/cdi"),
    state_dir: Annotated[Path, typer.Option(help="Where prepared claims are recorded.")] = Path("/var/lib/gpufleet"),
    default_allocator: Annotated[
        Allocator, typer.Option(case_sensitive=False, help="Who hands out the GPUs if the node's label does not say.")
    ] = Allocator.VENDOR,
    catalogue: Annotated[Path | None, typer.Option(help="YAML to merge over the fault catalogue.")] = None,
    poll_seconds: Annotated[float, typer.Option(min=0.1, help="Time between readings of the GPUs.")] = 10,
    vendor_timeout_seconds: VendorTimeoutSeconds = 30,
    nvidia_driver_root: NvidiaDriverRoot = "",
    nvidia_toolkit_dir: NvidiaToolkitDir = "",
    pool_registry: Annotated[
        str, typer.Option(metavar="URL", help="The GPU pool's registry. With it, pods here can claim pooled GPUs.")
    ] = "",
    pool_token_file: Annotated[Path | None, typer.Option(help="The node's token for that registry.")] = None,
    pool_identity_file: IdentityFile = None,
    pool_ca_file: Annotated[Path | None, typer.Option(help="The private CA of the registry and the gates.")] = None,
    pool_transport: Annotated[
        Transport, typer.Option(case_sensitive=False, help="What carries CUDA calls to pooled GPUs.")
    ] = Transport.LUPINE,
    pool_client: Annotated[Path | None, typer.Option(help="Settings that name the transport's libraries.")] = None,
    listen: Listen = "127.0.0.1:8080",
    log_level: LogLevel = Level.INFO,
    watch_idle_seconds: WatchIdleSeconds = 90,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run on a node: publish its GPUs, watch their health, and hand them to pods."""
    from gpufleet.kube.process import Process, ProcessOptions, run_process
    from gpufleet.node.agent import NodeOptions, run_node
    from gpufleet.node.context import Settings
    from gpufleet.vendors.common.faults.catalogue import Catalogue

    pool = None
    if pool_registry:
        from gpufleet.pool.driver.run import PoolDriver

        if not pool_token_file:
            raise InputError("--pool-registry needs --pool-token-file")
        pool = PoolDriver(
            node=node_name,
            host_root=host_root.absolute(),
            kubelet_dir=kubelet_dir.absolute(),
            cdi_dir=cdi_dir,
            poll_seconds=poll_seconds,
            registry=pool_registry,
            token_file=pool_token_file,
            ca_file=pool_ca_file,
            transport=pool_transport,
            client=_client_settings(pool_client),
            identity_file=pool_identity_file,
        )
    elif pool_token_file or pool_identity_file or pool_ca_file or pool_client:
        raise InputError("the other --pool options need --pool-registry")
    options = NodeOptions(
        name=node_name,
        host_root=host_root.absolute(),
        kubelet_dir=kubelet_dir.absolute(),
        cdi_dir=cdi_dir,
        state_dir=state_dir,
        default_allocator=default_allocator,
        settings=Settings(
            nvidia_driver_root, nvidia_toolkit_dir, vendor_timeout_seconds, Catalogue.load(catalogue), poll_seconds
        ),
        other_problem=lambda: pool.problem() if pool else "",
    )

    async def start(process: Process) -> None:
        await run_node(process, options)
        if pool:
            process.spawn(pool.run(process))

    process_options = ProcessOptions(listen, log_level, watch_idle_seconds, kubeconfig, context)
    run_process("gpufleet-node", process_options, start)


@commands.command(hidden=True)
def mps(
    host_root: HostRoot = Path("/"),
    kubelet_dir: Annotated[Path, typer.Option(help="The kubelet's directory, mounted at the same path.")] = Path(
        "/var/lib/kubelet"
    ),
    shm_dir: Annotated[Path, typer.Option(help="A directory in the host's /dev/shm, at the same path.")] = Path(
        "/dev/shm/gpufleet-mps"
    ),
    nvidia_driver_root: NvidiaDriverRoot = "",
) -> None:
    """Run on a node: keep the MPS control daemons of its claims running."""
    import asyncio

    from gpufleet.kube.telemetry import configure_logs
    from gpufleet.node.mps.folders import Folders
    from gpufleet.node.mps.supervisor import Supervisor, supervise
    from gpufleet.vendors.common.host import Host

    configure_logs(Level.INFO)
    host, folders = Host(host_root.absolute()), Folders(kubelet_dir.absolute())
    asyncio.run(supervise(Supervisor(host, nvidia_driver_root, folders, shm_dir.absolute())))


def _client_settings(file: Path | None) -> "ClientSettings":
    from gpufleet.cli.files import read_documents
    from gpufleet.pool.driver.run import ClientSettings
    from gpufleet.support.documents import convert_strictly

    documents = read_documents(str(file), max_mib=1) if file else []
    if len(documents) > 1:
        raise InputError(f"{file} holds {len(documents)} documents, not one")
    return convert_strictly(documents[0] if documents else {}, ClientSettings, str(file))
