"""`gpufleet node`."""

from pathlib import Path
from typing import Annotated

import typer

from gpufleet.api.names import Allocator
from gpufleet.cli.output import Context, Kubeconfig
from gpufleet.cli.process_options import Level, Listen, LogLevel, WatchIdleSeconds


def node(
    node_name: Annotated[str, typer.Option(envvar="NODE_NAME", help="This node's name in the cluster.")],
    host_root: Annotated[Path, typer.Option(help="Where the host's root directory is mounted.")] = Path("/"),
    kubelet_dir: Annotated[Path, typer.Option(help="The kubelet's directory, at the host's own path.")] = Path(
        "/var/lib/kubelet"
    ),
    cdi_dir: Annotated[Path, typer.Option(help="Where the container runtime reads CDI specs.")] = Path("/run/cdi"),
    state_dir: Annotated[Path, typer.Option(help="Where prepared claims are recorded.")] = Path("/var/lib/gpufleet"),
    default_allocator: Annotated[
        Allocator, typer.Option(case_sensitive=False, help="Who hands out the GPUs if the node's label does not say.")
    ] = Allocator.GPUFLEET,
    catalogue: Annotated[Path | None, typer.Option(help="Overrides for the fault catalogue.")] = None,
    poll_seconds: Annotated[float, typer.Option(min=0.1, help="Time between readings of the GPUs.")] = 10,
    vendor_timeout_seconds: Annotated[
        float, typer.Option(min=0.1, help="A GPU that takes longer to answer is Unknown.")
    ] = 30,
    listen: Listen = "127.0.0.1:8080",
    log_level: LogLevel = Level.INFO,
    watch_idle_seconds: WatchIdleSeconds = 90,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run on a node: publish its GPUs, watch their health, and hand them to pods."""
    from gpufleet.devices.faults.catalogue import Catalogue
    from gpufleet.kube.process import ProcessOptions, run_process
    from gpufleet.node.agent import NodeOptions, run_node

    options = NodeOptions(
        name=node_name,
        host_root=host_root.absolute(),
        kubelet_dir=kubelet_dir.absolute(),
        cdi_dir=cdi_dir,
        state_dir=state_dir,
        default_allocator=default_allocator,
        catalogue=Catalogue.load(catalogue),
        poll_seconds=poll_seconds,
        vendor_timeout_seconds=vendor_timeout_seconds,
    )
    process_options = ProcessOptions(listen, log_level, watch_idle_seconds, kubeconfig, context)
    run_process("gpufleet-node", process_options, lambda process: run_node(process, options))
