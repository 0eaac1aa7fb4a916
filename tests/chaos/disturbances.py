"""What is done to the cluster. Each returns a few words on what it hit."""

import asyncio
import re
import signal
import subprocess
import time
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from gpufleet.operator.run import LEASE
from gpufleet_lab import programs
from tests.chaos import collectors, processes
from tests.chaos.api import PATIENCE, until
from tests.chaos.evidence import dig

# A disturbance waits a moment for one of these to change, so that it hits its target in the middle of a step.
_CUES = {
    "operator": ("NodeHold", "Job", "GPURepair"),
    "node": ("ResourceClaim", "NodeHold", "GPULease"),
    "gate": ("GPULease", "NodeHold"),
    "hub": ("GPULease",),
}
_CUE_SECONDS = 2
# How long the kill of a node's process or its gate waits for a pod that it could disturb. An upgrade may come first.
USER_SECONDS = 90
# Kubernetes' own watches back off further at each failure, until two minutes pass without one. With closer restarts,
# the scheduler and the kubelets are blind for most of a run, and nodes that work turn NotReady.
_API_SERVER_SECONDS = 150
# Run in a pod's network. Only connections that have spoken since hear the API server, so requests work and the
# watches that were open fall silent. TCP delivers what they missed once the table has gone. The priorities
# lie outside kube-proxy's translation, for a pod in its node's network.
_STALL = """
table ip stall {
    set spoken { type inet_service; flags dynamic; }
    chain sent {
        type filter hook output priority -300;
        ip daddr 10.96.0.1 tcp flags & (syn | psh) != 0 add @spoken { tcp sport }
    }
    chain received {
        type filter hook input priority 200;
        ip saddr 10.96.0.1 tcp dport != @spoken counter drop
    }
}
"""


class Disturber:
    def __init__(self, cluster, user_seconds=USER_SECONDS):
        self._user_seconds = user_seconds
        self.packets_held = 0
        self._api_server_spared_until = 0
        self.has_stalled = asyncio.Event()
        self._lab, self._history, self._api = cluster.lab, cluster.history, cluster.api
        self._cluster, self._evidence = cluster, cluster.evidence
        self._turns = defaultdict(asyncio.Lock)

    async def do(self, step):
        # A kill may hit a process whose watches are stalled, but must not end a pause early.
        async with self._turns[step.target, step.verb == "stall"]:
            if step.target == "kubelet":
                return await self._restart_kubelet(step)
            if step.target == "api-server":
                return await self._restart_api_server(step)
            process = await self._aim(step)
            return await {"kill": self._kill, "stall": self._stall, "pause": self._pause}[step.verb](process, step)

    def _leader(self):
        return dig(self._history.get("Lease", LEASE), "spec.holderIdentity")

    async def _users(self, node):
        """The pods that have a GPU of this node, once there are any."""
        deadline = time.monotonic() + self._user_seconds
        while node in self._cluster.machines.keys() - self._cluster.hung and time.monotonic() < deadline:
            seen = len(collectors.beats(self._cluster, node))
            await asyncio.sleep(1)
            beating = {beat.pod for beat in collectors.beats(self._cluster, node)[seen:]}
            if users := sorted(filter(self._cluster.phase, beating)):
                return users
        return []

    def _excuse_the_gates_clients(self):
        latest = {beat.pod: beat.start for beat in collectors.beats(self._cluster, self._cluster.serving_node)}
        self._evidence.starts_of_killed_gates.update(latest.values())

    def _excuse_starting_pods(self, node):
        for pod in self._history.all("Pod"):
            if (dig(pod, "spec.nodeName"), dig(pod, "status.phase")) == (node, "Pending"):
                self._evidence.caught_starting.add(pod["metadata"]["name"])

    async def _find(self, what, matches, chosen=lambda process: True):
        deadline = time.monotonic() + PATIENCE
        while not (found := list(filter(chosen, await asyncio.to_thread(processes.find, self._lab, matches)))):
            assert time.monotonic() < deadline, f"no {what} runs"
            await asyncio.sleep(0.5)
        return sorted(found, key=_name)

    async def _aim(self, step):
        def chosen(process):
            return step.target != "operator" or _name(process) == self._leader()

        while True:
            found = await self._find(step.target, processes.runs("gpufleet", step.target), chosen)
            process = found[step.choice % len(found)]
            if step.verb == "pause":
                await self.until_an_operator_leads(unless=lambda process=process: process.ended)
            elif step.verb == "kill" and step.target in ("node", "gate"):
                users = await self._users(_name(process))
                print(f"{step}: {', '.join(users) or 'no pod'} had a GPU of {_name(process)}")
            await self._history.next_change(_CUES.get(step.target, ("Pod",)), _CUE_SECONDS)
            if chosen(process) and not process.ended:
                return process

    async def until_an_operator_leads(self, unless=lambda: False):
        """A process that was just started again has its name in the Lease before it leads."""
        since = datetime.now(UTC)

        def renewed():
            lease = self._history.get("Lease", LEASE)["spec"]
            return datetime.fromisoformat(lease["renewTime"]) > since or unless()

        for _ in range(2):  # by the second write it has seen the answer to its first
            await until("the Lease to be renewed", renewed)
            since = datetime.now(UTC)

    async def _kill(self, process, step):
        """A kubelet starts a pod's process again. For any other, this does."""
        in_a_pod = "KUBERNETES_SERVICE_HOST" in process.environment
        if not in_a_pod:
            [supervisor] = await self._find("supervisor", processes.runs("gpufleet_lab.supervisor"))
            start = process.starter(supervisor)
        process.signal(signal.SIGKILL)
        if step.target == "gate":
            self._excuse_the_gates_clients()
            await asyncio.sleep(1)  # for a first beat that was about to be written
            self._excuse_the_gates_clients()
        await until(f"{step.target} to end", lambda: process.ended)
        if not in_a_pod:
            await asyncio.sleep(step.seconds)
            start()
        return _name(process)

    async def _restart_kubelet(self, step):
        await self._history.next_change(_CUES["node"], _CUE_SECONDS)
        async with self._cluster.kubelets:
            nodes = [node for node in self._lab.options.node_names if node not in self._cluster.hung]
            node = nodes[step.choice % len(nodes)]
            self._excuse_starting_pods(node)
            await asyncio.to_thread(self._lab.restart_kubelet, node)
            self._excuse_starting_pods(node)
        return node

    async def _restart_api_server(self, step):
        if time.monotonic() < self._api_server_spared_until:
            return "skipped, as the last restart was too recent"
        self._api_server_spared_until = time.monotonic() + _API_SERVER_SECONDS
        [process] = await self._find("API server", lambda argv: Path(argv[0]).name == "kube-apiserver")
        await self._history.next_change(_CUES["operator"], _CUE_SECONDS)
        await self._kill(process, step)
        await self._api.call("GET", "/api/v1/namespaces/default")
        return "it answers again"

    async def _pause(self, process, step):
        """Until another replica leads. The one that wakes must give up."""
        process.signal(signal.SIGSTOP)
        try:
            # On a slow machine its liveness probe may end it first.
            await until("another leader", lambda: self._leader() not in (_name(process), "") or process.ended)
            await asyncio.sleep(step.seconds)
        finally:
            process.signal(signal.SIGCONT)
        await until("the former leader to exit", lambda: process.ended)
        return f"{_name(process)}, and {self._leader()} leads"

    async def _stall(self, process, step):
        try:
            network = (process.directory / "ns/net").open()
        except OSError:  # it has just been killed
            return await self._stall(await self._aim(step), step)

        def nft(script):
            argv = ["nsenter", f"--net=/proc/self/fd/{network.fileno()}", programs.path("nft"), "-f", "-"]
            done = subprocess.run(argv, input=script, capture_output=True, text=True, pass_fds=[network.fileno()])
            assert done.returncode == 0, done.stderr
            return done.stdout

        with network:
            if process.ended:  # then that may be another's network
                return await self._stall(await self._aim(step), step)
            await asyncio.to_thread(nft, _STALL)
            self.has_stalled.set()
            try:
                await asyncio.sleep(step.seconds)
                held = int(re.search(r"packets (\d+)", await asyncio.to_thread(nft, "list table ip stall"))[1])
            finally:
                await asyncio.to_thread(nft, "delete table ip stall")
        self.packets_held += held
        return f"{_name(process)}, {held} packets held"


def _name(process):
    """An operator goes by its pod's name, as in the Lease, and a node's process by its node's."""
    first = "POD_NAME" if "operator" in process.argv else "NODE_NAME"
    return process.environment.get(first) or process.environment.get("POD_NAME") or f"process {process.pid}"
