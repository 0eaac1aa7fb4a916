"""Every pod of the chart, of the operator's Jobs and of stacks, against OpenShift's rules."""

import pytest

from gpufleet.operator.actions.jobs import action_pod
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.firmware import script
from gpufleet.operator.stack.offline import DEFAULT_NAMESPACE
from gpufleet.vendors.common.operands.vendor import OpenShift
from gpufleet.vendors.common.repair_actions import act_program
from tests.chart import scc
from tests.chart.test_chart import EVERY_PART, rendered
from tests.chart.test_on_a_cluster import BOOT_ID
from tests.operator.firmware.builders import update
from tests.operator.repair.builders import intel_program
from tests.operator.stack.intel_and_amd import support as intel_and_amd
from tests.operator.stack.intel_and_amd.test_accepted import EVERYTHING
from tests.operator.stack.nvidia import support as nvidia

pytestmark = pytest.mark.cluster

OPENSHIFT = OpenShift("4.21", {"HTTP_PROXY": "http://proxy.example:3128"}, trusted_ca=True)


def pods_in(objects):
    workloads = (each for each in objects if each["kind"] in ("DaemonSet", "Deployment"))
    return {each["metadata"]["name"]: each["spec"]["template"]["spec"] for each in workloads}


def admitted_under(pod, objects):
    usable = scc.usable_by(pod.get("serviceAccountName", "default"), DEFAULT_NAMESPACE, objects)
    return [name for name, each in usable.items() if not scc.refusals(each, pod)]


def chart(*settings):
    return rendered(f"--namespace={DEFAULT_NAMESPACE}", *settings)


@pytest.mark.parametrize("transport", ["lupine", "thunder"])
def test_each_pod_of_the_chart_gets_the_least_scc_that_admits_it(transport):
    gate = "pool.gate.server.image=server,pool.gate.thunder.installUrl=https://thunder.example"
    objects = chart(*EVERY_PART, f"--set=policy.mode=Enforce,pool.transport={transport},{gate}")
    pods = pods_in(objects)
    assert {name.removeprefix("gpufleet-"): admitted_under(pod, objects) for name, pod in pods.items()} == {
        **{name: ["privileged"] for name in ("node", "mps", "gate" if transport == "lupine" else "thunder")},
        **{name: ["nonroot-v2"] for name in ("operator", "hub", "agent", "dashboard", "offload-slurm")},
    }
    assert [each for pod in pods.values() for each in scc.confined_host_mounts(pod)] == []


def test_the_default_scc_refuses_our_pods():
    pods = pods_in(chart(*EVERY_PART))
    restricted = scc.BUILT_IN["restricted-v2"]
    assert scc.refusals(restricted, pods["gpufleet-hub"]) == {"runAsUser", "fsGroup"}
    assert scc.refusals(restricted, pods["gpufleet-node"]) == {"runAsUser", "privileged", "hostPath"}


def test_the_operators_jobs_are_admitted_only_where_it_may_disrupt():
    settings = OperatorSettings(DEFAULT_NAMESPACE, "gpufleet")
    reboot = action_pod("n1", act_program("reboot", BOOT_ID), settings)
    reflash = action_pod("n1", intel_program("reflash"), settings)
    verified = update()
    verified.status.updater_image, verified.status.content_image = "xpu-smi", "firmware"
    flash = action_pod("n1", script.program(verified, []), settings)
    enforcing, observing = chart("--set=policy.mode=Enforce"), chart()
    for pod in (reboot, reflash, flash):
        assert (admitted_under(pod, enforcing), admitted_under(pod, observing)) == (["privileged"], [])
        assert scc.confined_host_mounts(pod) == []


def stacks():
    for settings, allocator in nvidia.VARIATIONS:
        yield nvidia.render(settings, nvidia.MIXED_FLEET, OPENSHIFT, allocator=allocator)
    for vendor, settings in EVERYTHING.items():
        for allocator in ("gpufleet", "devicePlugin", "dra"):
            stack = intel_and_amd.stack(allocator=allocator, **{vendor: settings})
            yield intel_and_amd.render(stack, openshift=OPENSHIFT)


def test_each_pod_of_a_stack_is_admitted_and_can_reach_its_host_paths():
    pods = [(name, pod, objects) for objects in stacks() for name, pod in pods_in(objects).items()]
    assert len(pods) > 50
    assert {name for name, pod, objects in pods if not admitted_under(pod, objects)} == set()
    assert {(name, *each) for name, pod, _ in pods for each in scc.confined_host_mounts(pod)} == set()
