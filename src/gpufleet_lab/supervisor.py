"""The process that a lab's programs live under: `python -m gpufleet_lab.supervisor DIRECTORY`.

It has no orderly exit. `down` kills it and everything that it started.
"""

import asyncio
import json
import sys
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

from gpufleet.api.errors import FleetError
from gpufleet_lab import addons, programs
from gpufleet_lab.control_plane import ControlPlane
from gpufleet_lab.hardware import recovery
from gpufleet_lab.hardware.machine import Machine
from gpufleet_lab.images.registry import start_registry
from gpufleet_lab.layout import Layout
from gpufleet_lab.processes import reserve_port
from gpufleet_lab.real import cgroups, network


class Node(Protocol):
    async def start(self) -> None: ...
    async def stop(self) -> None: ...
    async def restart_kubelet(self) -> None: ...


class Supervisor:
    def __init__(self, layout: Layout, nodes: Mapping[str, Node], registries: dict[str, str]) -> None:
        self._layout = layout
        self._nodes = nodes
        self._registries = registries
        self._machines = {name: Machine(layout.machine_root(name)) for name in nodes}
        self._busy = {name: asyncio.Lock() for name in nodes}
        # Nothing runs on a node that is hung. One that is off is hung too.
        self._hung: set[str] = set()
        self._off: set[str] = set()

    async def run(self) -> None:
        await asyncio.gather(*(node.start() for node in self._nodes.values()))
        async with await asyncio.start_unix_server(self._answer, self._layout.control_socket):
            await asyncio.gather(*map(self._obey_reboot_requests, self._nodes))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            try:
                reply = {"result": await self._perform(json.loads(await reader.readline()))}
            except Exception as error:
                traceback.print_exc()
                reply = {"error": str(error)}
            writer.write(json.dumps(reply).encode())

    async def _perform(self, request: list[str]) -> str:
        match request:
            case ["registry", seen_from]:
                return self._registries[seen_from]
            case ["reboot", name]:
                await self._reboot(name)
            case ["hang" | "power-off" as order, name]:
                async with self._busy[name]:
                    await self._stop(name)
                    self._hung.add(name)
                    if order == "power-off":
                        self._off.add(name)
            case ["power-on", name] if name in self._off:
                await self._reboot(name)
            case ["power", name]:
                return "off" if name in self._off else "on"
            case ["restart-kubelet", name] if name in self._hung:
                raise FleetError(f"{name} is hung. `gpufleet lab reboot {name}` brings it back.")
            case ["restart-kubelet", name]:
                async with self._busy[name]:
                    await self._nodes[name].restart_kubelet()
        return ""

    async def _obey_reboot_requests(self, name: str) -> None:
        while True:
            if self._machines[name].reboot_request.exists() and not self._busy[name].locked():
                await self._reboot(name)
            await asyncio.sleep(0.2)

    async def _stop(self, name: str) -> None:
        if name not in self._hung:
            await self._nodes[name].stop()

    async def _reboot(self, name: str) -> None:
        async with self._busy[name]:
            await self._stop(name)
            self._hung.discard(name)
            self._off.discard(name)
            self._machines[name].reboot_request.unlink(missing_ok=True)
            self._machines[name].boot()
            await self._nodes[name].start()


def _start_registry(layout: Layout, address: str, port: int) -> None:
    start_registry(layout.directory / "registry", layout.log("registry"), address, port)


def _control_plane(layout: Layout, address: str | None = None, port: int | None = None) -> ControlPlane:
    options = layout.read_record().options
    return ControlPlane(
        layout.control_plane,
        feature_gates=not options.stock,
        critical_pods_need_quota=options.critical_pods_need_quota,
        address=address,
        port=port,
        api_flags=options.api_flags,
    )


async def _run_real(layout: Layout, names: list[str], stack: ExitStack) -> None:
    from gpufleet_lab.real.node import RealNode

    listeners = [network.host_listener(), network.host_listener()]
    api_port, registry_port = (listener.getsockname()[1] for listener in listeners)
    listeners += map(network.host_listener, layout.read_offered().ports)
    network.leave_host_network(programs.path("ip"), len(names))
    for group in map(Path, layout.cgroups_file.read_text().splitlines()):
        cgroups.create(group)
        cgroups.delegate(group)
    _serve_kernel_logs(layout, names, stack)
    _start_registry(layout, "0.0.0.0", registry_port)
    control_plane = stack.enter_context(_control_plane(layout, network.HUB_ADDRESS, api_port))
    for listener in listeners:
        stack.callback((await network.forward(listener)).close)
    await _serve_addons(layout, network.HUB_ADDRESS, stack)
    nodes = {name: RealNode(layout, name, control_plane, registry_port) for name in names}
    registries = {"host": f"127.0.0.1:{registry_port}", "pods": f"{network.HUB_ADDRESS}:{registry_port}"}
    await Supervisor(layout, nodes, registries).run()


async def _run_simulated(layout: Layout, names: list[str], stack: ExitStack) -> None:
    from gpufleet_lab.simulated.node import SimulatedNode

    registry_port = stack.enter_context(reserve_port()).getsockname()[1]
    _serve_kernel_logs(layout, names, stack)
    _start_registry(layout, "127.0.0.1", registry_port)
    control_plane = stack.enter_context(_control_plane(layout))
    await _serve_addons(layout, "127.0.0.1", stack)
    async with asyncio.TaskGroup() as tasks:
        nodes = {name: SimulatedNode(layout, name, control_plane, tasks) for name in names}
        for node in nodes.values():
            await node.connect()
        await Supervisor(layout, nodes, dict.fromkeys(("host", "pods"), f"127.0.0.1:{registry_port}")).run()


async def _serve_addons(layout: Layout, address: str, stack: ExitStack) -> None:
    options = layout.read_record().options
    for addon in addons.chosen(options):
        await addon.serve(layout, options, address, stack)


def _serve_kernel_logs(layout: Layout, names: list[str], stack: ExitStack) -> None:
    for name in names:
        stack.enter_context(Machine(layout.machine_root(name)).kernel_log.serving())
        stack.enter_context(recovery.serving(Machine(layout.machine_root(name))))


def main(directory: str) -> None:
    layout = Layout(Path(directory))
    options = layout.read_record().options
    run = _run_simulated if options.simulated else _run_real
    try:
        with ExitStack() as stack:
            asyncio.run(run(layout, options.node_names, stack))
    except (FleetError, PermissionError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1])
