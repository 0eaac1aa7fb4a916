"""The operator and the controller manager, as seen from outside: by the kernel, their metrics and the audit log."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

import aiohttp

from benchmarks.fleet import OPERATOR_USER, STACK, start_operator
from gpufleet.api.meta import Manifest, is_true
from gpufleet.api.stack.resource import GPUStack
from gpufleet.kube.client import Client
from gpufleet_lab import programs
from gpufleet_lab.control_plane import FEATURE_GATES, ControlPlane
from gpufleet_lab.processes import Child, lasting_ports


class Cost(NamedTuple):
    cpu_seconds: float
    seconds: float
    peak_mebibytes: float


def cpu_seconds(process: Child) -> float:
    """Of all its threads, to the nanosecond. The clock's id is the one that clock_getcpuclockid gives."""
    return time.clock_gettime(~process.pid << 3 | 2)


def _mebibytes(process: Child, field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def peak_mebibytes(process: Child) -> float:
    return _mebibytes(process, "VmHWM")


def resident_mebibytes(process: Child) -> float:
    return _mebibytes(process, "VmRSS")


async def until(condition: Callable[[], Awaitable[object]], process: Child, pause: float = 0.1) -> None:
    """The caller sets the deadline."""
    while not await condition():
        process.check()
        await asyncio.sleep(pause)


class Request(NamedTuple):
    verb: str
    resource: str
    namespace: str
    labels: str

    @classmethod
    def of(cls, event: Manifest) -> Self:
        target, query = event.get("objectRef", {}), dict(parse_qsl(urlsplit(event["requestURI"]).query))
        return cls(
            event["verb"], target.get("resource", ""), target.get("namespace", ""), query.get("labelSelector", "")
        )


class Audit:
    """The requests of these users, as the API server records them."""

    def __init__(self, directory: Path, users: Sequence[str] = (OPERATOR_USER,)) -> None:
        policy, self._log = directory / "audit.json", directory / "audit.log"
        rule = {"level": "Metadata", "users": users, "omitStages": ["RequestReceived"]}
        policy.write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
        self.flags = (f"--audit-policy-file={policy}", f"--audit-log-path={self._log}")
        self._start = 0

    def begin(self) -> None:
        self._start = self._log.read_bytes().rfind(b"\n") + 1

    def events(self) -> list[Manifest]:
        return [json.loads(line) for line in self._log.read_bytes()[self._start :].split(b"\n")[:-1]]

    def requests(self) -> list[Request]:
        return list(map(Request.of, self.events()))

    def writes(self) -> list[Request]:
        """Refused ones count too. Those of its Lease do not."""
        return [
            each for each in self.requests() if each.verb not in ("get", "list", "watch") and each.resource != "leases"
        ]


class Progress(NamedTuple):
    # By the one that has done fewer, of the two controllers that look at every node.
    reconciles: float
    queued: float


class Operator:
    def __init__(self, plane: ControlPlane, client: Client) -> None:
        self._client = client
        self._address = f"127.0.0.1:{lasting_ports(1)[0]}"
        self._started = time.monotonic()
        # It must still lead after the API server has been down.
        self.process = start_operator(plane, self._address, "--lease-seconds=450")

    async def shows(self, nodes: int, validated: int) -> None:
        async def is_shown() -> bool:
            status = (await self._client.get(GPUStack, STACK)).status
            ready = is_true(status.conditions, "Ready")
            return (status.nodes, status.validated, ready) == (nodes, validated, nodes == validated)

        await until(is_shown, self.process, 0.05)

    async def first_pass(self, nodes: int) -> Cost:
        """Over when the stack is Ready on all nodes, repair and stack have reconciled each, and no queue has work."""
        await self.shows(nodes, nodes)
        await self.reconciled(nodes)
        return Cost(cpu_seconds(self.process), time.monotonic() - self._started, peak_mebibytes(self.process))

    async def reconciled(self, times: float) -> None:
        async def is_done() -> bool:
            progress = await self.progress()
            return progress.reconciles >= times and not progress.queued

        # Each look costs the operator CPU, which counts against it.
        await until(is_done, self.process, 1)

    async def progress(self) -> Progress:
        try:
            async with aiohttp.request("GET", f"http://{self._address}/metrics") as response:
                text = await response.text()
        except aiohttp.ClientConnectionError:
            return Progress(0, 0)
        counts = dict(re.findall(r'^gpufleet_reconcile_seconds_count{controller="(.*)"} (.*)$', text, re.MULTILINE))
        depths = re.findall(r"^gpufleet_queue_depth{.*} (.*)$", text, re.MULTILINE)
        return Progress(min(float(counts.get(each, 0)) for each in ("repair", "stack-nodes")), sum(map(float, depths)))


async def controller_manager(plane: ControlPlane, client: Client) -> Cost:
    """It may read Nodes, Pods and ResourceSlices and nothing else, so it fills those three caches and does no work."""
    rbac, name = "/apis/rbac.authorization.k8s.io/v1", "baseline"
    rule = {"apiGroups": ["*"], "resources": ["nodes", "pods", "resourceslices"], "verbs": ["list", "watch"]}
    await client.request("POST", f"{rbac}/clusterroles", body={"metadata": {"name": name}, "rules": [rule]})
    binding = {"roleRef": {"kind": "ClusterRole", "name": name}, "subjects": [{"kind": "User", "name": name}]}
    await client.request("POST", f"{rbac}/clusterrolebindings", body={"metadata": {"name": name}} | binding)
    command = [
        programs.path("kube-controller-manager"),
        f"--kubeconfig={plane.kubeconfig_for(name, name)}",
        "--controllers=pod-garbage-collector-controller,device-taint-eviction-controller",
        "--feature-gates=" + ",".join(f"{gate}=true" for gate in FEATURE_GATES),
        *("--secure-port=0", "--leader-elect=false", "--v=2"),
    ]
    started, process = time.monotonic(), Child(command, plane.directory / "baseline.log", env={"GOGC": "100"})

    async def is_filled() -> bool:
        log = process.log.read_text()
        return all(f'"Caches populated" type="*v1.{kind}"' in log for kind in ("Node", "Pod", "ResourceSlice"))

    async def is_idle() -> bool:
        """That line is logged when a list is queued for its cache."""
        before = cpu_seconds(process)
        await asyncio.sleep(0.5)
        return cpu_seconds(process) - before < 0.01

    try:
        await until(is_filled, process)
        await until(is_idle, process)
        return Cost(cpu_seconds(process), time.monotonic() - started, peak_mebibytes(process))
    finally:
        process.stop()
