"""The GPUs on the PCI bus. The kernel answers these reads from memory, so a broken GPU cannot hang them."""

import contextlib
from pathlib import Path

from msgspec import Struct

from gpufleet.api.names import Vendor

_VENDORS = {"0x10de": Vendor.NVIDIA, "0x8086": Vendor.INTEL, "0x1002": Vendor.AMD}
_DISPLAY_CLASSES = ("0x0300", "0x0302", "0x0380")
_ACCELERATOR_CLASS = "0x1200"
_DRIVERS = {Vendor.NVIDIA: ("nvidia",), Vendor.INTEL: ("xe", "i915"), Vendor.AMD: ("amdgpu",)}


class PciDevice(Struct, frozen=True):
    address: str
    vendor: Vendor
    device_id: str
    driver: str = ""
    numa_node: int | None = None
    root: str = ""
    virtual_function: bool = False

    @property
    def driven(self) -> bool:
        """Whether the vendor's compute driver is bound, as opposed to none, nouveau or vfio-pci."""
        return self.driver in _DRIVERS[self.vendor]


def device_directory(host: Path, address: str) -> Path:
    return host / "sys/bus/pci/devices" / address


def read_attribute(path: Path) -> str:
    """A sysfs file that not every kernel or card has."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def scan(host: Path) -> list[PciDevice]:
    found = []
    for directory in sorted(host.glob("sys/bus/pci/devices/*")):
        # A device may be removed while it is read.
        with contextlib.suppress(OSError):
            if vendor := _gpu_vendor(directory):
                found.append(_describe(directory, vendor))
    return found


def _gpu_vendor(directory: Path) -> Vendor | None:
    pci_class = (directory / "class").read_bytes().decode()[:6]
    if pci_class not in (*_DISPLAY_CLASSES, _ACCELERATOR_CLASS):
        return None
    vendor = _VENDORS.get((directory / "vendor").read_text().strip())
    return vendor if pci_class != _ACCELERATOR_CLASS or vendor is Vendor.AMD else None


def _describe(directory: Path, vendor: Vendor) -> PciDevice:
    driver = directory / "driver"
    numa_node = read_attribute(directory / "numa_node")
    return PciDevice(
        address=directory.name,
        vendor=vendor,
        device_id=(directory / "device").read_text().strip(),
        driver=driver.readlink().name if driver.is_symlink() else "",
        numa_node=int(numa_node) if numa_node.isdecimal() else None,
        root=next((part for part in directory.readlink().parts if part.startswith("pci") and ":" in part), ""),
        virtual_function=(directory / "physfn").is_symlink(),
    )


def drm_files(directory: Path) -> tuple[str, ...]:
    """A GPU's card and render nodes. Their numbers can change at any boot."""
    names = (entry.name for entry in directory.glob("drm/*"))
    return tuple(sorted(f"/dev/dri/{name}" for name in names if name.startswith(("card", "renderD"))))
