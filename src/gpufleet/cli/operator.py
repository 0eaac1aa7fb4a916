"""`gpufleet operator`."""

import secrets
import socket
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.output import Context, Kubeconfig
from gpufleet.cli.process_options import Level, Listen, LogLevel, Transport, WatchIdleSeconds

commands = typer.Typer()


@commands.command()
def operator(
    action_image: Annotated[str, typer.Option(help="gpufleet's own image, which action Jobs run.")],
    namespace: Annotated[
        str, typer.Option(envvar="POD_NAMESPACE", help="The namespace of its Lease and action Jobs.")
    ] = "gpufleet-system",
    host_root: Annotated[str, typer.Option(help="The path on each node that action Jobs treat as its root.")] = "/",
    image_pull_secret: Annotated[
        list[str] | None, typer.Option(help="A Secret that pulls the action image. May be repeated.")
    ] = None,
    lease_seconds: Annotated[
        int, typer.Option(min=2, help="Seconds before a standby replica replaces a dead leader.")
    ] = 15,
    identity: Annotated[
        str | None,
        typer.Option(envvar="POD_NAME", help="Its name in the Lease, which no other running operator may have."),
    ] = None,
    node_name: Annotated[
        str, typer.Option(envvar="NODE_NAME", help="The node that it runs on, which it never switches off.")
    ] = "",
    management_kubeconfig: Annotated[
        Path | None, typer.Option(help="The cluster that has Cluster API's Machines. Default: this one.")
    ] = None,
    pool_registry: Annotated[
        str, typer.Option(metavar="URL", help="The GPU pool's registry. With it, the pool is published here.")
    ] = "",
    pool_token_file: Annotated[Path | None, typer.Option(help="The operator's token for that registry.")] = None,
    pool_ca_file: Annotated[Path | None, typer.Option(help="The private CA of the registry and the gates.")] = None,
    pool_transport: Annotated[
        Transport, typer.Option(case_sensitive=False, help="The transport whose client runs in pooled pods.")
    ] = Transport.LUPINE,
    pool_install_url: Annotated[
        str, typer.Option(help="The URL of Thunder's installer for guests. Default: Thunder's.")
    ] = "",
    pool_zone_label: Annotated[
        str, typer.Option(help="The node label that names a node's zone.")
    ] = "topology.kubernetes.io/zone",
    pool_node_label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Only nodes with this label use the pool. May be repeated."),
    ] = None,
    pool_extended_resources: Annotated[bool, typer.Option(help="Let pods ask for pool.gpufleet.dev/TYPE.")] = True,
    pool_poll_seconds: Annotated[float, typer.Option(min=0.1, help="How often to read the registry.")] = 10,
    pool_orphan_grace_seconds: Annotated[
        float, typer.Option(min=1, help="How long a lease outlives its claim or node before it is revoked.")
    ] = 300,
    listen: Listen = "127.0.0.1:8080",
    log_level: LogLevel = Level.INFO,
    watch_idle_seconds: WatchIdleSeconds = 90,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run the controllers for holds, repair, firmware, stacks and the pool. One replica leads; others stand by."""
    from gpufleet.kube.process import ProcessOptions
    from gpufleet.operator.actions.settings import OperatorSettings
    from gpufleet.operator.run import Extension, run_operator
    from gpufleet.pool.operator import gate_upgrade

    # The pool is a layer above the operator, so its controllers are passed in.
    extensions: list[Extension] = [lambda process, fleet: gate_upgrade.start(process, fleet, namespace)]
    if bool(pool_registry) != bool(pool_token_file):
        raise InputError("--pool-registry and --pool-token-file go together")
    if pool_token_file:
        from gpufleet.pool.operator import run as pool
        from gpufleet.pool.operator.context import PoolSettings, node_labels
        from gpufleet.pool.registry import Registry
        from gpufleet.support.tls import ALTERED_CODE, refuse_clear_text

        refuse_clear_text(pool_install_url, "--pool-install-url", ALTERED_CODE)
        registry = Registry(pool_registry, pool_token_file, pool_ca_file)
        pool_settings = PoolSettings(
            zone_label=pool_zone_label,
            node_selector=node_labels(pool_node_label or ()),
            extended_resources=pool_extended_resources,
            poll_seconds=pool_poll_seconds,
            orphan_grace_seconds=pool_orphan_grace_seconds,
            thunder=pool_transport is Transport.THUNDER,
            install_url=pool_install_url,
            ca_file=pool_ca_file,
            namespace=namespace,
        )
        extensions.append(lambda process, fleet: process.spawn(pool.run(process, fleet.nodes, registry, pool_settings)))

    options = ProcessOptions(listen, log_level, watch_idle_seconds, kubeconfig, context)
    pull_secrets = tuple(image_pull_secret or ())
    settings = OperatorSettings(namespace, action_image, pull_secrets, host_root, node_name, management_kubeconfig)
    identity = identity or f"{socket.gethostname()}-{secrets.token_hex(4)}"
    run_operator(options, settings, identity, lease_seconds, extensions)
