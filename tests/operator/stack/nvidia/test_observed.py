"""What we render, against a record of what NVIDIA's operator created for the same policies and nodes."""

from fnmatch import fnmatchcase
from functools import cache

import pytest

from gpufleet.operator.stack.offline import read_nodes
from gpufleet.support.documents import parse_documents
from tests.operator.stack.nvidia.support import NVIDIA, env, import_files, of_kind, pod_of, stacks_in
from tests.operator.stack.offline import render_offline

pytestmark = pytest.mark.corpus
POLICIES = ("default", "tuned", "sandbox")
ABSENT = "(absent)"

# A pattern for `DaemonSet|field|...`, NVIDIA's value, ours, and why. * is any value.
INTENDED = [
    ("*|nodeSelector|stack.gpufleet.dev/*", ABSENT, "*", "a stack runs only on its own nodes, group by group"),
    ("*|podLabels|stack.gpufleet.dev/*", ABSENT, "*", "several stacks and groups share a namespace"),
    ("*|podLabels|helm.sh/chart", ABSENT, "*", "the policy asks for it, and the record leaves it out"),
    (
        "nvidia-driver-daemonset|nodeSelector|feature.node.kubernetes.io/kernel-version.full",
        "6.8.0-50-generic",
        ABSENT,
        "a restart of Node Feature Discovery must not take the driver away",
    ),
    ("nvidia-driver-daemonset|*|env|DRIVER_CONFIG_DIGEST", "*", "*", "it is our digest of our settings"),
    ("nvidia-driver-daemonset|init|*|env|ENABLE_GPU_POD_EVICTION", "true", "false", "only holds evict"),
    (
        "*|init|driver-validation|argv",
        "*'nvidia-validator']",
        "*'<script>']",
        "NVIDIA's validator waits only for driver pods that NVIDIA's operator owns, so a script waits first",
    ),
    ("*|containers|nvidia-fs-ctr|argv", "*", "*", "our own script waits for the driver, and passes arguments on"),
    ("*|containers|nvidia-gdrcopy-ctr|argv", "*", "*", "the same"),
    ("*|env|DCGM_REMOTE_HOSTENGINE_INFO", "nvidia-dcgm:5555", "nvidia-dcgm-*:5555", "each stack has its own Service"),
    ("nvidia-vfio-manager|updateStrategy", "RollingUpdate", "OnDelete", "a restart takes GPUs from virtual machines"),
    ("nvidia-vgpu-manager-daemonset|updateStrategy", "RollingUpdate", "OnDelete", "the same"),
    (
        "nvidia-vgpu-device-manager|init|*|mounts|/vgpu-config",
        ABSENT,
        "configMap",
        "we ship no vGPU layouts, so the gate says when the user has given none",
    ),
    ("(test pod's template)|*", ABSENT, "*", "NVIDIA's validator reads a DaemonSet of a fixed name; it runs nowhere"),
]


def described(container, volumes):
    def mounted(mount):
        volume = volumes[mount["name"]]
        source = volume["hostPath"]["path"] if "hostPath" in volume else next(key for key in volume if key != "name")
        return " ".join(filter(None, (source, mount.get("readOnly") and "ro", mount.get("mountPropagation"))))

    argv = [*container.get("command", ()), *container.get("args", ())]
    return {
        "image": container["image"],
        "argv": ["<script>" if " " in each else each for each in argv],
        "privileged": container.get("securityContext", {}).get("privileged"),
        "env": env(container),
        "mounts": {each["mountPath"]: mounted(each) for each in container.get("volumeMounts", ())},
    }


def as_recorded(daemon_set):
    pod = pod_of(daemon_set)
    volumes = {each["name"]: each for each in pod.get("volumes", ())}
    settings = "nodeSelector hostPID hostIPC hostNetwork shareProcessNamespace runtimeClassName priorityClassName"
    return {
        **{key: pod.get(key) for key in settings.split()},
        "updateStrategy": daemon_set["spec"]["updateStrategy"]["type"],
        "podLabels": daemon_set["spec"]["template"]["metadata"]["labels"],
        "init": {each["name"]: described(each, volumes) for each in pod.get("initContainers", ())},
        "containers": {each["name"]: described(each, volumes) for each in pod["containers"]},
    }


def flat(value, path):
    if isinstance(value, dict):
        return {key: leaf for name, item in value.items() for key, leaf in flat(item, f"{path}|{name}").items()}
    return {} if value in (None, []) else {path: str(value)}


def by_app(records):
    """Names differ, and the label by which NVIDIA's programs know a pod does not."""
    found = {}
    for each in records:
        name = each["podLabels"].get("app") or each["podLabels"].get("name") or "(test pod's template)"
        assert name not in found
        found[name] = each
    return found


@cache
def both(policy):
    def read(name):
        return parse_documents((NVIDIA / "observed" / name).read_bytes(), name)

    (stack,) = stacks_in(import_files(NVIDIA / f"observed/{policy}.policy.yaml"))
    rendered = render_offline(stack, read_nodes(read("nodes.json"), "nodes.json"))
    ours = map(as_recorded, of_kind(rendered, "DaemonSet"))
    return by_app(read(f"{policy}.operands.yaml")[0].values()), by_app(ours)


def differences(policy):
    theirs, ours = ({k: v for name, each in side.items() for k, v in flat(each, name).items()} for side in both(policy))
    pairs = ((key, theirs.get(key, ABSENT), ours.get(key, ABSENT)) for key in sorted(theirs.keys() | ours.keys()))
    return [each for each in pairs if each[1] != each[2]]


def excuses(intended, difference):
    if intended[1:3] == ("*", "*") and ABSENT in difference:
        return False
    return all(map(fnmatchcase, difference, intended))


@pytest.mark.parametrize("policy", POLICIES)
def test_we_differ_only_where_we_mean_to(policy):
    assert [each for each in differences(policy) if not any(excuses(intended, each) for intended in INTENDED)] == []


@pytest.mark.parametrize("policy", POLICIES)
def test_containers_start_in_the_same_order(policy):
    theirs, ours = both(policy)
    for name, record in theirs.items():
        for part in ("init", "containers"):
            assert list(ours[name][part]) == list(record[part])


def test_every_intended_difference_is_one():
    found = [each for policy in POLICIES for each in differences(policy)]
    assert [intended for intended in INTENDED if not any(excuses(intended, each) for each in found)] == []
