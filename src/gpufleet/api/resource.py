"""The kinds of dynamic resource allocation."""

import builtins

from msgspec import field

from gpufleet.api.meta import Kind, Model, Object


class Attribute(Model):
    string: str | None = None
    version: str | None = None
    int: builtins.int | None = None
    bool: builtins.bool | None = None


class Capacity(Model):
    value: str


class Taint(Model):
    key: str
    effect: str
    value: str = ""


class Toleration(Model):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.effect in ("", taint.effect)
            and (self.operator == "Exists" or self.value == taint.value)
        )


class Device(Model):
    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    taints: tuple[Taint, ...] = ()


class Pool(Model):
    name: str
    generation: int
    resource_slice_count: int


class ResourceSliceSpec(Model):
    driver: str
    pool: Pool
    node_name: str = ""
    devices: tuple[Device, ...] = ()


class ResourceSlice(Object, kw_only=True):
    KIND = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
    spec: ResourceSliceSpec


class AllocatedDevice(Model):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()


class AllocatedDevices(Model):
    results: tuple[AllocatedDevice, ...] = ()


class Allocation(Model):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)


class Consumer(Model):
    resource: str
    name: str
    uid: str


class ResourceClaimStatus(Model):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(Object, kw_only=True):
    KIND = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
    status: ResourceClaimStatus = field(default_factory=ResourceClaimStatus)

    @property
    def devices(self) -> tuple[AllocatedDevice, ...]:
        return self.status.allocation.devices.results if self.status.allocation else ()
