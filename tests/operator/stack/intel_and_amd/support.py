"""Stacks, nodes and imports for the tests of Intel's and AMD's operands."""

import contextlib

import msgspec
import yaml

from gpufleet.api.stack.resource import GPUStack
from gpufleet.kube.types.core import Node
from gpufleet.operator.stack.offline import offline_views
from gpufleet.support.documents import convert_strictly, parse_documents
from gpufleet.vendors.convert import convert
from gpufleet_lab.control_plane import ControlPlane
from tests.operator.stack.offline import render_offline
from tests.support import CORPUS, install_crds, kubectl

NAMESPACE = "gpufleet-system"
JAMMY, NOBLE = "Ubuntu 22.04.5 LTS", "Ubuntu 24.04.2 LTS"
KERNEL = "6.8.0-45-generic"
XE = {"kernelMappings": [{"regexp": r"^6\.8\.", "containerImage": "example.com/xe:1-${KERNEL_FULL_VERSION}"}]}
AMDGPU = {"version": "30.20.1", "image": "example.com/amdgpu"}


def stack(name="gpus", **spec):
    return {"apiVersion": "gpufleet.dev/v1alpha1", "kind": "GPUStack", "metadata": {"name": name}, "spec": spec}


def node(name="n1", os=JAMMY, kernel=KERNEL, labels=None, offers=None):
    present = {"intel.feature.node.kubernetes.io/gpu": "true", "feature.node.kubernetes.io/amd-gpu": "true"}
    amounts = {"cpu": "31500m", "memory": "64Gi"} | (offers or {})
    info = {"osImage": os, "kernelVersion": kernel, "architecture": "amd64"}
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/arch": "amd64"} | present | (labels or {})},
        "status": {
            "nodeInfo": info,
            "capacity": amounts,
            "allocatable": amounts,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def _typed(manifest, nodes):
    return convert_strictly(manifest, GPUStack, "the stack"), msgspec.convert(nodes or [node()], list[Node])


def render(manifest, *nodes, **options):
    return render_offline(*_typed(manifest, nodes), **options)


def view(manifest, one_node=None, **options):
    """The node as the controller sees it."""
    return offline_views(*_typed(manifest, one_node and [one_node]), **options)[1][0]


def of_kind(objects, kind, stem=""):
    return [each for each in objects if each["kind"] == kind and each["metadata"]["name"].startswith(stem)]


def one(objects, kind, stem=""):
    [found] = of_kind(objects, kind, stem)
    return found


def pod_of(objects, stem):
    return one(objects, "DaemonSet", stem)["spec"]["template"]["spec"]


def container_of(objects, stem):
    return pod_of(objects, stem)["containers"][0]


def loader_of(module):
    return module["spec"]["moduleLoader"]["container"]


def admits(pod, labels):
    """Whether a node with these labels meets the pod's node affinity."""
    affinity = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return any(
        all((each["key"] in labels) == (each["operator"] == "Exists") for each in term["matchExpressions"])
        for term in affinity["nodeSelectorTerms"]
    )


def imported(*inputs, vendor=None):
    """The stacks and the remarks for files of the corpus, or for documents."""
    texts = [(CORPUS / each).read_bytes() if isinstance(each, str) else yaml.dump(each).encode() for each in inputs]
    documents = [(f"file{at}", each) for at, text in enumerate(texts) for each in parse_documents(text, "input")]
    resources, remarks = convert(documents, vendor)
    return resources, "\n".join(remarks)


@contextlib.contextmanager
def cluster_with_third_party_crds(directory):
    crds = [f"--filename={CORPUS / vendor / 'third-party-crds'}" for vendor in ("intel", "nvidia")]
    with ControlPlane(directory, controllers=False) as plane:
        kubectl(plane.kubeconfig, "apply", "--server-side", *crds)
        install_crds(plane.kubeconfig)
        kubectl(plane.kubeconfig, "wait", "--for=condition=Established", "--timeout=60s", "crd", "--all")
        kubectl(plane.kubeconfig, "create", "namespace", NAMESPACE)
        yield plane
