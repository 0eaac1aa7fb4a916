"""A hub and its NATS beside the control plane, and an agent in the cluster."""

import json
import subprocess
from contextlib import ExitStack
from typing import Any

import msgspec

from gpufleet.api.errors import FleetError
from gpufleet.lab import programs
from gpufleet.lab.api_reader import ApiReader
from gpufleet.lab.control import ask
from gpufleet.lab.dispatch import LocalHub
from gpufleet.lab.layout import Layout
from gpufleet.lab.options import LabOptions
from gpufleet.lab.pki import write_private
from gpufleet.lab.processes import clean_environment
from gpufleet.lab.real.network import HUB_ADDRESS
from gpufleet.lab.release import NAMESPACE
from gpufleet.lab.servers import nats_program

CLUSTER = "lab"
_CREDENTIALS = "lab-hub"


def hub_of(layout: Layout) -> LocalHub:
    return LocalHub(layout.directory / "hub")


def prepare(layout: Layout, options: LabOptions) -> None:
    nats_program()
    hub = LocalHub.create(layout.directory / "hub", [HUB_ADDRESS])
    write_private(hub.directory / "agent.token", hub.manage("cluster", "add", CLUSTER, "--region=local"))
    offered = layout.read_offered()
    offered.ports += [hub.port, hub.nats_port]
    offered.environment |= {
        "GPUFLEET_HUB": hub.url,
        "GPUFLEET_HUB_CA": str(hub.ca_file),
        "GPUFLEET_HUB_STATE": str(hub.directory),
        "GPUFLEET_HUB_DATABASE": "",
        "GPUFLEET_TOKEN": hub.manage("token", "create", "lab", "--scope=admin"),
    }
    write_private(layout.offered_file, msgspec.json.encode(offered).decode())


async def serve(layout: Layout, options: LabOptions, address: str, stack: ExitStack) -> None:
    # With real nodes, every address is one of the lab's private network.
    hub = hub_of(layout)
    process = hub.start(host=address if options.simulated else "0.0.0.0", log=layout.log("hub"))
    stack.callback(process.stop)
    hub.wait_until_ready(process)


def values(layout: Layout, options: LabOptions) -> dict[str, Any]:
    hub = hub_of(layout)
    named = {"metadata": {"name": _CREDENTIALS, "namespace": NAMESPACE}}
    objects = [
        {"kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {"kind": "Secret", **named, "stringData": {"credential": (hub.directory / "agent.token").read_text()}},
        {"kind": "ConfigMap", **named, "data": {"ca.crt": hub.ca_file.read_text()}},
    ]
    done = subprocess.run(
        [programs.path("kubectl"), f"--kubeconfig={layout.kubeconfig}", "apply", "--server-side", "-f", "-"],
        input="\n".join(json.dumps({"apiVersion": "v1", **each}) for each in objects),
        env=clean_environment() | {"HOME": str(layout.directory)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise FleetError(f"cannot create the agent's Secret:\n{done.stderr.strip()}")
    registry = ask(layout, "registry", "pods")
    config = {
        "hubUrl": f"https://{registry.partition(':')[0]}:{hub.port}",
        "clusterId": CLUSTER,
        "charts": {"allowedPrefixes": [f"http://{registry}/"]},
    }
    # A simulated pod is a process of the host, and has no image to find Helm in.
    env = [{"name": "GPUFLEET_HELM", "value": str(programs.path("helm"))}] if options.simulated else []
    credentials = {"signIn": "apiKey", "credentialSecret": _CREDENTIALS, "caConfigMap": _CREDENTIALS}
    return {"agent": {"enabled": True, "env": env, "config": config, **credentials}}


def obstacles(layout: Layout, api: ApiReader) -> list[str]:
    if not layout.read_record().options.gpus:
        return []
    state = hub_of(layout).cluster_state(CLUSTER, layout.read_offered().environment["GPUFLEET_TOKEN"])
    return [] if state == "Ready" else [f"the hub says that cluster {CLUSTER} is {state}; see {layout.log('hub')}"]
