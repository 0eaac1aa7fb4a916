"""A real API server takes what is imported and rendered."""

import json

import pytest

from gpufleet.operator.stack.offline import DEFAULT_NAMESPACE
from gpufleet.vendors.common.operands.vendor import OpenShift
from tests.operator.stack.nvidia import support
from tests.operator.stack.nvidia.support import NVIDIA, node, of_kind
from tests.operator.stack.offline import render_offline
from tests.support import ROOT, kubectl

pytestmark = pytest.mark.corpus
_PATTERNS = ("v*/values.yaml", "v*/alm-examples.json", "v*/v1_*", "v*/nvidia_v1*", "observed/*.policy.yaml")
_POLICIES = (*_PATTERNS, "docs-examples/nvd-*", "docs-examples/*-values.yaml", "v*/plugin-config.yaml")


@pytest.fixture(scope="module")
def accept(stock_control_plane):
    kubeconfig, crds = stock_control_plane.kubeconfig, NVIDIA / "third-party-crds"
    kubectl(kubeconfig, "apply", "--server-side", "-f", crds)
    kubectl(kubeconfig, "wait", "--for=condition=Established", "--timeout=120s", "-f", crds)
    kubectl(kubeconfig, "create", "namespace", DEFAULT_NAMESPACE)
    # The controller sets it for a stack that has such claims.
    kubectl(kubeconfig, "label", "namespace", DEFAULT_NAMESPACE, "resource.kubernetes.io/admin-access=true")

    def accept(objects):
        distinct = list({json.dumps(each): each for each in objects}.values())
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": distinct})
        done = kubectl(kubeconfig, "apply", "--server-side", "--dry-run=server", "-f", "-", input=listing)
        assert len(done.stdout.splitlines()) == len(distinct)
        assert done.stderr == ""

    return accept


def test_every_policy_and_values_file_in_the_corpus(accept):
    files = [path for pattern in _POLICIES for path in sorted(NVIDIA.glob(pattern))]
    assert len(files) >= 22
    objects = []
    for path in files:
        imported = support.import_files(path)
        objects += imported.resources
        for stack in support.stacks_in(imported):
            # One name for all, so that what they have in common is sent once.
            stack.metadata.name = "gpus"
            rendered = render_offline(stack, [node(labels=stack.spec.node_selector)])
            assert "operator-validator" in support.operands(rendered), path
            objects += rendered
    accept(objects)


def test_every_option_on_a_mixed_fleet_and_on_openshift(accept):
    cluster = OpenShift("4.17", {"HTTP_PROXY": "http://proxy.example:3128"}, trusted_ca=True)
    objects = [
        each
        for number, (nvidia, allocator) in enumerate(support.VARIATIONS)
        for each in support.render(nvidia, support.MIXED_FLEET, None if number else cluster, allocator=allocator)
    ]
    for kind in ("SecurityContextConstraints", "ServiceMonitor", "Deployment", "ValidatingAdmissionPolicy"):
        assert of_kind(objects, kind)
    accept(objects)


def test_the_example_and_the_manual(accept):
    manual = (ROOT / "docs/reference/stack-nvidia.md").read_text().split("```yaml\n")[1:]
    for text in ((ROOT / "examples/gpu-stack.yaml").read_text(), *(each.split("```")[0] for each in manual)):
        (document,) = support.parse_documents(text.encode(), "example")
        stack = support.convert_strictly(document, support.GPUStack, "example")
        accept([document, *render_offline(stack, [node(labels=stack.spec.node_selector)])])
