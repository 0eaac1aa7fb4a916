"""The checks that need no cluster."""

import pytest

from gpufleet.api.gpunode import GPUNode
from gpufleet.api.names import Vendor
from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.doctor.kubernetes import cdi_support, check_kubernetes, check_nodes
from gpufleet.explain.doctor.managers import Survey, conflicts_of, managers_of
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import SlimSlice
from gpufleet.operator.stack.membership import Rival
from tests.operator.disruption import objects


@pytest.mark.parametrize(
    ("runtime", "level"),
    [
        ("containerd://2.0.4-k3s2", "ok"),
        ("containerd://1.7.27+bottlerocket", "unknown"),
        ("containerd://1.7.1", "blocker"),
        ("containerd://1.6.33", "blocker"),
        ("cri-o://1.34.1-2.rhaos4.21.el9", "ok"),
        ("cri-o://1.27.0", "blocker"),
        ("docker://24.0.7", "blocker"),
        ("docker://28.2.0", "unknown"),
        ("containerd://Unknown", "unknown"),
        ("", "unknown"),
    ],
)
def test_cdi_by_runtime(runtime, level):
    found, _, fix = cdi_support(runtime)
    assert (found, bool(fix)) == (level, level != "ok")


async def test_an_old_kubernetes_is_a_blocker():
    assert [each.level for each in await check_kubernetes(None, "v1.33.5-eks-113cf36")] == ["blocker"]


def machine(name, capacity=None, labels=None, **info):
    node = objects.node(name, capacity=capacity, labels=labels)
    defaults = {
        "osImage": "Ubuntu 24.04 LTS",
        "containerRuntimeVersion": "containerd://2.1.0",
        "kubeletVersion": "v1.34.1",
    }
    node["status"]["nodeInfo"] = defaults | info
    return objects.typed(Node, node)


def test_only_nodes_that_may_have_gpus_can_block():
    nodes = [machine("gpu", osImage="Own OS"), machine("old", kubeletVersion="v1.33.2")]

    def troubles(gpu_nodes):
        return {
            each.check: each.nodes for each in check_nodes(nodes, gpu_nodes) if each.level in ("warning", "blocker")
        }

    assert troubles({"gpu"}) == {"os": ["gpu"]}
    assert troubles(set()) == {"os": ["gpu"], "kubelet": ["old"]}


def test_conflicts_are_between_managers_of_the_same_gpus():
    plugin = {"nvidia.com/gpu": "8"}
    nodes = [machine(name, plugin) for name in ("plugin-and-dra", "mixed-vendors", "plugin-and-ours", "vetoed")]
    nodes += [
        machine("stopped", {"nvidia.com/gpu": "0"}),
        machine("thunder", labels={"thundercompute.com/node": "true"}),
    ]
    offers = {"plugin-and-dra": "gpu.nvidia.com", "mixed-vendors": "gpu.intel.com", "": "thundercompute.com"}
    slices = [objects.typed(SlimSlice, objects.vendor_slice(node, driver=driver)) for node, driver in offers.items()]
    vetoed = objects.typed(GPUNode, {"metadata": {"name": "vetoed"}, "status": {"allocator": "gpufleet"}})
    stack = objects.typed(GPUStack, {"metadata": {"name": "cards"}, "spec": {"intel": {}}})
    rivals = [Rival(Vendor.INTEL, "ClusterPolicy a of intel.com", {})]
    survey = Survey(nodes, {"vetoed": vetoed}, slices, [stack], rivals, {"plugin-and-ours", "stopped", "thunder"})
    assert [(each.level, each.nodes) for each in conflicts_of(survey)] == [
        ("blocker", ["plugin-and-dra"]),
        ("blocker", ["plugin-and-ours"]),
        ("warning", ["vetoed"]),
        ("warning", ["thunder"]),
        ("warning", ["mixed-vendors"]),
    ]
    assert {"thundercompute.com", "Thunder Compute's daemon", "nvidia.com/gpu"} < {x.name for x in managers_of(survey)}
