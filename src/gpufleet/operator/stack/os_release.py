"""Finds a node's OS, kernel and runtime, from Node Feature Discovery's labels or the kubelet's report. No I/O."""

import re
from functools import lru_cache

import msgspec

from gpufleet.api.meta import Model
from gpufleet.api.stack.labels import PREFIX
from gpufleet.kube.types.core import Node
from gpufleet.vendors.common.operands.system import System

RELEASE_ANNOTATION = PREFIX + "os-release"
NFD_RELEASE = "feature.node.kubernetes.io/system-os_release."

_VERSION = r"(\d+(?:\.\d+)?)"
# The kubelet reports os-release's PRETTY_NAME. These patterns give its ID and VERSION_ID.
_PRETTY_NAMES = {
    rf"Ubuntu {_VERSION}": "ubuntu",
    r"Debian GNU/Linux (\d+)": "debian",
    rf"Red Hat Enterprise Linux (?:Server )?{_VERSION}": "rhel",
    rf"Rocky Linux {_VERSION}": "rocky",
    rf"AlmaLinux {_VERSION}": "almalinux",
    rf"Oracle Linux Server {_VERSION}": "ol",
    r"CentOS (?:Linux|Stream) (\d+)": "centos",
    r"Amazon Linux (\d+)": "amzn",
    r"Fedora (?:Linux |CoreOS )?(\d+)": "fedora",
    r"SUSE Linux Enterprise Server (\d+(?: SP\d+|\.\d+)?)": "sles",
    rf"SUSE Linux Micro {_VERSION}": "sl-micro",
    r"Flatcar Container Linux by Kinvolk ([\d.]+)": "flatcar",
    r"Talos \((v[\d.]+)\)": "talos",
}


class Release(Model):
    """A node's os-release. It is stored in an annotation, so that it survives the loss of the labels."""

    version: int
    os_image: str
    id: str = ""
    version_id: str = ""
    ostree: str = ""
    from_labels: bool = False


def release_of(node: Node) -> Release:
    labels, image = node.metadata.labels, node.status.node_info.os_image
    known = stored_release(node)
    if known and image not in ("", known.os_image):
        known = None
    name, version = labels.get(NFD_RELEASE + "ID"), labels.get(NFD_RELEASE + "VERSION_ID")
    if not (name and version):
        return known or _parse(image)
    ostree = labels.get(NFD_RELEASE + "OSTREE_VERSION") or (known or _parse(image)).ostree
    # Labels that arrive late and only spell the version differently must not replace a working driver.
    if known and known.id == name and not known.from_labels:
        return msgspec.structs.replace(known, ostree=known.ostree or ostree)
    return Release(1, image, name, version, ostree, from_labels=True)


def system_of(node: Node, release: Release) -> System:
    info, labels = node.status.node_info, node.metadata.labels
    runtime = info.container_runtime_version.partition(":")[0].replace("cri-o", "crio")
    return System(
        release.id,
        release.version_id,
        info.kernel_version or labels.get("feature.node.kubernetes.io/kernel-version.full", ""),
        info.architecture or labels.get("kubernetes.io/arch", ""),
        # The kubelet reports Unknown while its runtime restarts, as it does when the toolkit configures it.
        runtime if runtime in ("containerd", "crio", "docker") else labels.get(PREFIX + "runtime", "containerd"),
        release.ostree,
    )


def stored_release(node: Node) -> Release | None:
    return _decode(node.metadata.annotations.get(RELEASE_ANNOTATION, ""))


@lru_cache(64)
def _decode(text: str) -> Release | None:
    try:
        return msgspec.json.decode(text, type=Release)
    except msgspec.DecodeError:
        return None


def _parse(image: str) -> Release:
    if found := re.match(r"Red Hat Enterprise Linux CoreOS ((\d+)\.(\d+)\.\S+)", image):
        ostree, first, second = found.groups()
        # 417.94.… is OpenShift 4.17's own. From 4.19 on it is RHEL's, as in 9.6.….
        if len(first) > 1 and first.startswith("4"):
            return Release(1, image, "rhcos", f"4.{first[1:]}", ostree)
        return Release(1, image, "rhel", f"{first}.{second}", ostree)
    for pattern, name in _PRETTY_NAMES.items():
        if found := re.match(pattern, image):
            return Release(1, image, name, found[1].replace(" SP", "."))
    return Release(1, image)
