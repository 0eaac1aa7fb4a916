"""Finds the node's RDMA NICs (InfiniBand, RoCE and EFA), and the GPUs beside each.

A port's state is a question to the NIC's firmware, which can be slow, so call these functions in a thread.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from gpufleet.vendors.common.host import Host
from gpufleet.vendors.common.pci_address import PATTERN

INFINIBAND, ETHERNET = "InfiniBand", "Ethernet"
PCI_DEVICES = "/sys/bus/pci/devices"
_CLASS = "/sys/class/infiniband"
# enum ib_port_state, in the kernel's rdma/ib_verbs.h: ACTIVE and ACTIVE_DEFER.
_ACTIVE = ("4", "5")
_IFF_UP = 1
# Hyper-V's bus. Azure takes an Ethernet function away to service its host, and a synthetic NIC carries on.
_ON_VMBUS = re.compile("/(VMBUS|MSFT1000):")
# A bridge on a VLAN on a bond is three deep.
_MOST_LAYERS = 4


class Link(Enum):
    UP = auto()
    DOWN = auto()
    # Its interface is administratively down, as a CNI plugin leaves it between two pods.
    SWITCHED_OFF = auto()
    UNREADABLE = auto()


class Port(Struct, frozen=True):
    number: int
    directory: str
    link_layer: str
    link: Link
    # The kernel's word for it, such as ACTIVE, INIT or DOWN.
    state: str


class Nic(Struct, frozen=True):
    # The RDMA device, such as mlx5_0. The names can shift at a reboot.
    name: str
    # Empty where sysfs does not give it.
    pci: str
    # The GPUs that are nearest on the PCIe tree. Empty if none is nearer than the others.
    gpus: tuple[str, ...]
    ports: tuple[Port, ...]
    interfaces: tuple[str, ...]
    # Whether a pod has taken its interfaces into its own network namespace, which leaves their directory empty.
    lent: bool
    # Equal for cards of one model.
    board: str
    # Whether an interface is in a bond or a bridge, which then has the address.
    bond_member: bool
    management: bool = False

    def speaks(self, link_layer: str) -> bool:
        return any(port.link_layer == link_layer for port in self.ports)


def scan(host: Host, gpus: Collection[str]) -> list[Nic]:
    """Returns the physical RDMA NICs. `gpus` are the addresses of the node's GPUs."""
    if not (names := host.names(_CLASS)):
        return []
    places = {gpu: _place(host, gpu) for gpu in gpus}
    nics = [nic for name in names if (nic := _read_nic(host, name, places))]
    if not any(nic.speaks(ETHERNET) for nic in nics):
        return nics
    routed = _under_default_route(host)
    gpu_numa_nodes = {host.text(f"{PCI_DEVICES}/{gpu}/numa_node") for gpu in gpus}
    mostly_infiniband = 2 * sum(nic.speaks(INFINIBAND) for nic in nics) > len(nics)

    def is_management(nic: Nic) -> bool:
        if routed.intersection(nic.interfaces) or _ON_VMBUS.search(host.link(f"{_CLASS}/{nic.name}")):
            return True
        numa_node = host.text(f"{_CLASS}/{nic.name}/device/numa_node")
        far_from_gpus = numa_node.isdecimal() and gpu_numa_nodes.isdisjoint((numa_node, "-1", ""))
        return not nic.gpus and (far_from_gpus or mostly_infiniband or any(other.gpus for other in nics))

    return [replace(nic, management=nic.speaks(ETHERNET) and is_management(nic)) for nic in nics]


def _read_nic(host: Host, name: str, gpu_places: Mapping[str, tuple[str, ...]]) -> Nic | None:
    """Returns None for a virtual function, a scalable function or a device that is made in software."""
    directory = f"{_CLASS}/{name}"
    pci = PurePosixPath(host.link(f"{directory}/device")).name
    if "/virtual/" in host.link(directory) or host.link(f"{directory}/device/physfn"):
        return None
    if pci and not re.fullmatch(PATTERN, pci):
        return None
    interfaces = tuple(host.names(f"{directory}/device/net"))
    numbers = filter(str.isdecimal, host.names(f"{directory}/ports"))
    ports = tuple(_read_port(host, directory, number, interfaces) for number in numbers)
    gpus = _nearest(_place(host, pci), gpu_places) if pci else ()
    lent = not interfaces and host.exists(f"{directory}/device/net")
    bond_member = any(host.link(f"{directory}/device/net/{interface}/master") for interface in interfaces)
    return Nic(name, pci, gpus, ports, interfaces, lent, host.text(f"{directory}/board_id"), bond_member)


def _read_port(host: Host, device: str, number: str, interfaces: tuple[str, ...]) -> Port:
    directory = f"{device}/ports/{number}"
    link_layer = host.text(f"{directory}/link_layer")
    code, _, state = host.text(f"{directory}/state").partition(": ")
    link = Link.UNREADABLE if not (code.isdecimal() and state) else Link.UP if code in _ACTIVE else Link.DOWN
    if link_layer != INFINIBAND and interfaces:
        # EFA's state is always ACTIVE.
        if link is Link.UP and all(host.text(f"{device}/device/net/{name}/carrier") == "0" for name in interfaces):
            link, state = Link.DOWN, "without a carrier"
        if link is Link.DOWN and all(_is_switched_off(host, f"{device}/device/net/{name}") for name in interfaces):
            link = Link.SWITCHED_OFF
    return Port(int(number), directory, link_layer, link, state)


def _is_switched_off(host: Host, interface: str) -> bool:
    with suppress(ValueError):
        return not int(host.text(f"{interface}/flags"), 16) & _IFF_UP
    return False


def _place(host: Host, pci: str) -> tuple[str, ...]:
    """Returns the root complex and the bridges that lead to a device."""
    parts = PurePosixPath(host.link(f"{PCI_DEVICES}/{pci}")).parent.parts
    return tuple(part for part in parts if re.fullmatch(rf"pci[0-9a-f]+:[0-9a-f]+|{PATTERN}", part))


def _nearest(place: tuple[str, ...], gpu_places: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    shared = {gpu: len(set(place).intersection(other)) for gpu, other in gpu_places.items()}
    most = max(shared.values(), default=0)
    nearest = tuple(sorted(gpu for gpu, length in shared.items() if length == most))
    # A virtual machine often has every device on one bus.
    return nearest if most > 1 or (most and (len(nearest) < len(shared) or len(shared) == 1)) else ()


def _under_default_route(host: Host) -> set[str]:
    """Returns the interface of the host's default route, and those below it, such as a bond's members."""
    routed = host.ask("interfaces of the default route", lambda: _default_route(Host(host.root)))
    return with_lower_interfaces(host, routed or ())


def with_lower_interfaces(host: Host, interfaces: Collection[str]) -> set[str]:
    """Returns these interfaces, and those on which the host has stacked them."""
    found = set(interfaces)
    for _ in range(_MOST_LAYERS):
        lower = (name for upper in found for name in host.names(f"/sys/class/net/{upper}", "lower_*"))
        found = found | {name.removeprefix("lower_") for name in lower}
    return found


def _default_route(unrecorded: Host) -> list[str]:
    """Reads the routes of process 1, since this pod has its own. They hold addresses, so no recording keeps them."""
    rows = [line.split() for line in unrecorded.text("/proc/1/net/route").splitlines()]
    routes = [(int(row[6]), row[0]) for row in rows if row[7:8] == ["00000000"]]
    if not routes:
        rows = [line.split() for line in unrecorded.text("/proc/1/net/ipv6_route").splitlines()]
        routes = [(int(row[5], 16), row[9]) for row in rows if row[9:] and row[1] == "00" and row[9] != "lo"]
    # Each rail of a RoCE fabric may have a default route too, with a higher metric.
    return [min(routes)[1]] if routes else []
