"""Stacks, nodes and ways to look into what is rendered for them."""

import msgspec

from gpufleet.api.stack.labels import OPERAND
from gpufleet.api.stack.resource import GPUStack
from gpufleet.kube.types.core import Node
from gpufleet.support.documents import convert_strictly, parse_documents
from gpufleet.vendors.convert import convert
from tests.operator.stack.offline import render_offline
from tests.support import CORPUS

NVIDIA = CORPUS / "nvidia"
RHCOS = "Red Hat Enterprise Linux CoreOS 417.94.202501071621-0"


def node(name="a", os="Ubuntu 24.04.1 LTS", kernel="6.8.0-50-generic", runtime="containerd://1.7.24", labels=None):
    info = {"osImage": os, "kernelVersion": kernel, "containerRuntimeVersion": runtime, "architecture": "amd64"}
    return msgspec.convert({"metadata": {"name": name, "labels": labels or {}}, "status": {"nodeInfo": info}}, Node)


def stack(nvidia=None, *, name="gpus", **spec):
    spec = {"allocator": "devicePlugin", **spec, "nvidia": nvidia or {}}
    return convert_strictly({"metadata": {"name": name}, "spec": spec}, GPUStack, "the test")


def render(nvidia=None, nodes=None, openshift=None, **spec):
    return render_offline(stack(nvidia, **spec), nodes or [node()], openshift=openshift)


def import_files(*paths):
    return convert([(path.name, each) for path in paths for each in parse_documents(path.read_bytes(), path.name)])


def stacks_in(imported):
    return [convert_strictly(each, GPUStack, "import") for each in imported.resources if each["kind"] == "GPUStack"]


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def daemon_sets(objects, operand):
    return [each for each in of_kind(objects, "DaemonSet") if each["metadata"]["labels"][OPERAND] == operand]


def operands(objects):
    return {each["metadata"]["labels"][OPERAND] for each in of_kind(objects, "DaemonSet")}


def pod_of(daemon_set):
    return daemon_set["spec"]["template"]["spec"]


def pod(objects, operand):
    (only,) = daemon_sets(objects, operand)
    return pod_of(only)


def containers(pod):
    return {each["name"]: each for each in (*pod.get("initContainers", ()), *pod["containers"])}


def env(container):
    return {
        each["name"]: each["value"] if "value" in each else f"<{each['valueFrom']['fieldRef']['fieldPath']}>"
        for each in container.get("env", ())
    }


def main_env(pod):
    return env(pod["containers"][0])


def mounts(pod, container=None):
    """For each path in the container, the host's path or the volume."""
    volumes = {each["name"]: each for each in pod.get("volumes", ())}
    found = {each["mountPath"]: volumes[each["name"]] for each in (container or pod["containers"][0])["volumeMounts"]}
    return {at: volume["hostPath"]["path"] if "hostPath" in volume else volume for at, volume in found.items()}


# Between them, these turn on every operand and option.
EVERYTHING = {
    "driver": {
        "rdma": {"enabled": True, "useHostMofed": True},
        "gds": {"enabled": True},
        "gdrcopy": {"enabled": True},
        "repoConfigMap": "repos",
        "certConfigMap": "certs",
        "kernelModuleConfigMap": "modules",
        "topologyConfigMap": "topology",
        "licensing": {"secret": "licence"},
        "envSecret": "tokens",
        "livenessProbe": {},
        "readinessProbe": {"periodSeconds": 5},
    },
    "devicePlugin": {"config": {"data": {"any": "version: v1"}}, "defaultConfig": "any"},
    "draDriver": {
        "featureGates": {"MPSSupport": True, "PassthroughSupport": True},
        "computeDomains": {"enabled": True},
    },
    "dcgm": {"enabled": True},
    "dcgmExporter": {"metrics": {"configMap": "metrics"}, "podLabels": True, "jobMappingDir": "/jobs", "hostPid": True},
    "nodeStatusExporter": {"enabled": True},
    "sandbox": {"enabled": True, "vgpuManager": {"enabled": True, "image": "example.com/vgpu", "version": "580.65"}},
}
VARIATIONS = [
    (EVERYTHING | more, allocator)
    for more, allocator in (
        ({}, "gpufleet"),
        ({"injection": "NRI", "sandbox": {"enabled": True, "mode": "kata"}}, "devicePlugin"),
        ({"injection": "Legacy", "driver": {"precompiled": True}, "hostRoot": "/root/host"}, "devicePlugin"),
        ({"toolkit": {"enabled": False}}, "dra"),
    )
]
MIXED_FLEET = [
    node("a"),
    node("b", "Red Hat Enterprise Linux 9.4 (Plow)", "5.14.0-427.13.1.el9_4.x86_64", "docker://24.0.7"),
    node("c", "SUSE Linux Enterprise Server 15 SP6", "6.4.0-150600.23.25-default"),
    node("d", RHCOS, "5.14.0-427.50.1.el9_4.x86_64", "cri-o://1.30.8"),
]
