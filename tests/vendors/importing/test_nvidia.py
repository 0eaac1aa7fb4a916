import itertools

import pytest

from gpufleet.api.errors import InputError
from gpufleet.api.nodehold import Scope
from gpufleet.operator.stack.membership import selects
from gpufleet.operator.stack.upgrade import hold_for
from gpufleet.support.documents import parse_documents
from gpufleet.vendors.convert import convert
from tests.operator.stack.nvidia import support
from tests.operator.stack.nvidia.support import NVIDIA, import_files, node, stacks_in, variables
from tests.operator.stack.offline import render_offline


def resource(kind, name, **spec):
    return {"apiVersion": "nvidia.com/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def policy(**spec):
    return resource("ClusterPolicy", "policy", **spec)


def driver(name, selector, **spec):
    return resource("NVIDIADriver", name, nodeSelector=selector, **{"version": name} | spec)


def run(*documents):
    return convert([("file", each) for each in documents])


def spec_of(*documents):
    (only,) = run(*documents).resources
    return only["spec"]


def remarks(*documents):
    return "\n".join(run(*documents).remarks)


def read(name):
    return parse_documents((NVIDIA / name).read_bytes(), name)


MAIN_CONTAINERS = {
    "driver": "nvidia-driver-ctr",
    "toolkit": "nvidia-container-toolkit-ctr",
    "devicePlugin": "nvidia-device-plugin",
    "dcgm": "nvidia-dcgm-ctr",
    "dcgmExporter": "nvidia-dcgm-exporter",
    "gfd": "gpu-feature-discovery",
    "migManager": "nvidia-mig-manager",
    "nodeStatusExporter": "nvidia-node-status-exporter",
}


def rendered_containers(*documents):
    (stack,) = stacks_in(run(*documents))
    pods = map(support.pod_of, support.of_kind(render_offline(stack, [node()]), "DaemonSet"))
    return {name: container for pod in pods for name, container in support.containers(pod).items()}


@pytest.mark.corpus
@pytest.mark.parametrize("release", ["v1.11.1", "v22.9.2", "v24.9.2", "v26.7.0-main"])
def test_versions_env_and_switches_of_each_release_reach_the_pods(release):
    (values,) = read(f"{release}/values.yaml")
    found = rendered_containers(values)
    for key, name in MAIN_CONTAINERS.items():
        part = values[key]
        assert (name in found) == part.get("enabled", True)
        if name in found:
            suffix = "-ubuntu24.04" if key == "driver" else ""
            assert found[name]["image"] == f"{part['repository']}/{part['image']}:{part['version']}{suffix}"
            assert support.env(found[name]).items() >= {(each["name"], each["value"]) for each in part["env"]}
    assert found["k8s-driver-manager"]["image"].endswith(values["driver"]["manager"]["version"])
    assert ("CDI_ENABLED" in support.env(found["nvidia-container-toolkit-ctr"])) == (release == "v26.7.0-main")
    for each in values["validator"]["plugin"]["env"]:
        assert support.env(found["plugin-validation"])[each["name"]] == each["value"]
    assert "no such setting" not in remarks(values)


def filled(schema, key=""):
    """A value for every field of a CRD."""
    if key in ("resources", "podSecurityContext", "relabelings", "nodeAffinity", "tolerations"):
        return None
    if "properties" in schema:
        return {name: filled(each, name) for name, each in schema["properties"].items()}
    if "enum" in schema:
        return schema["enum"][0]
    by_key = {"imagePullPolicy": "Always", "type": "NodePort", "internalTrafficPolicy": "Local", "interval": "1s"}
    by_key |= {"scrapeTimeout": "1s", "featureGates": {"Gate": True}}
    if key.endswith(("Dir", "directory", "rootFS", "root")) and schema.get("type") == "string":
        return "/path"
    if schema.get("type") == "array":
        return [filled(schema["items"])]
    return by_key.get(key) or {"boolean": True, "integer": 1, "object": {"a": "b"}}.get(schema.get("type"), "1")


@pytest.mark.corpus
@pytest.mark.parametrize(
    "name",
    [
        "v1.11.1/nvidia.com_clusterpolicies",
        *(f"v26.7.0-main/nvidia.com_{kind}" for kind in ("clusterpolicies", "nvidiadrivers", "gpuclusters")),
    ],
)
def test_every_field_of_nvidias_kinds_is_carried_over_or_has_a_reason_of_its_own(name):
    (crd,) = read(f"{name}.yaml")
    spec = filled(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])
    if "useNvidiaDriverCRD" in spec.get("driver", ()):
        spec["driver"]["useNvidiaDriverCRD"] = False
    said = run(resource(crd["spec"]["names"]["kind"], "all", **spec)).remarks
    assert [each for each in said if "no such setting" in each] == []


def test_a_field_that_nobody_knows_is_named():
    assert "spec.driver.verison, spec.tolkit.enabled: gpufleet has no such" in remarks(
        policy(driver={"verison": "1"}, tolkit={"enabled": False})
    )


@pytest.mark.parametrize(
    ("settings", "allowed", "left_behind"),
    [
        ({"podDeletion": {"force": False, "deleteEmptyDir": False}, "drain": {"force": False}}, None, False),
        ({"podDeletion": {"deleteEmptyDir": True}}, {"emptyDir": True}, False),
        ({"gpuPodDeletion": {"force": True}}, {"unmanaged": True}, False),
        (
            {"drain": {"enable": True, "force": True, "deleteEmptyDir": True}},
            {"unmanaged": True, "emptyDir": True},
            False,
        ),
        ({"drain": {"enable": True, "force": False}, "podDeletion": {"force": True}}, None, True),
        ({"drain": {"deleteEmptyDir": True}}, None, True),
    ],
)
def test_an_upgrade_may_evict_no_more_than_nvidias_did(settings, allowed, left_behind):
    document = policy(driver={"upgradePolicy": {"autoUpgrade": True, **settings}})
    [stack] = stacks_in(run(document))
    assert hold_for(stack, "n1", Scope.GPUS).manifest()["spec"].get("allowEviction", {}) == (allowed or {})
    assert ("not carried over" in remarks(document)) == left_behind


def test_without_automatic_upgrades_the_driver_managers_variables_say_what_may_be_evicted():
    document = policy(
        driver={"manager": {"env": variables(DRAIN_USE_FORCE="false", DRAIN_DELETE_EMPTYDIR_DATA="true")}}
    )
    assert spec_of(document)["upgrade"]["allowEviction"] == {"emptyDir": True}
    assert "not carried over" not in remarks(document)


def test_eviction_settings_are_named_and_left_behind():
    manager = {"env": variables(ENABLE_AUTO_DRAIN="true", OTHER="1")}
    document = policy(driver={"manager": manager, "upgradePolicy": {"autoUpgrade": True, "drain": {"force": True}}})
    assert spec_of(document)["nvidia"]["driverManager"] == {"env": variables(OTHER="1")}
    assert "ENABLE_AUTO_DRAIN: only a NodeHold evicts" in remarks(document)
    assert "upgradePolicy.drain.force: an upgrade has one drain" in remarks(document)


@pytest.mark.parametrize(
    ("given", "upgrade"),
    [
        ({}, {"paused": True, "maxParallel": 1}),
        (
            {"autoUpgrade": True, "maxParallelUpgrades": 0, "drain": {"enable": True}},
            {"maxParallel": "100%", "drain": "Node"},
        ),
        ({"autoUpgrade": True, "drain": {"enable": True, "podSelector": "a=b"}}, {"maxParallel": 1}),
        (
            {"autoUpgrade": True, "waitForCompletion": {"podSelector": "app=train", "timeoutSeconds": 60}},
            {"maxParallel": 1, "waitForJobs": {"podSelector": "app=train", "timeoutSeconds": 60}},
        ),
    ],
)
def test_upgrades_disrupt_no_more_than_before(given, upgrade):
    assert spec_of(policy(driver={"upgradePolicy": given}))["upgrade"] == upgrade


@pytest.mark.parametrize("key", ["psp", "psa"])
def test_pod_security_becomes_labels(key):
    assert spec_of(policy(**{key: {"enabled": True}}))["podSecurityLabels"] is True
    assert "podSecurityLabels" not in spec_of(policy(**{key: {"enabled": False}}))


def test_a_policy_and_the_chart_assume_different_things():
    assert "nvidia-dcgm-ctr" in rendered_containers(policy())
    assert "nvidia-dcgm-ctr" not in rendered_containers({"mig": {"strategy": "mixed"}})
    sandbox = {"sandboxWorkloads": {"enabled": True}}
    assert "nvidia-vfio-manager" not in rendered_containers(policy(**sandbox))
    assert "nvidia-vfio-manager" in rendered_containers(sandbox)


@pytest.mark.parametrize(
    ("given", "image"),
    [
        ({"repository": "mirror.example:5000/nv/"}, "mirror.example:5000/nv/driver:595.91.07-ubuntu24.04"),
        ({"version": 580}, "nvcr.io/nvidia/driver:580-ubuntu24.04"),
        ({"image": "vgpu-guest", "version": "1"}, "nvcr.io/nvidia/vgpu-guest:1-ubuntu24.04"),
        ({"image": "example.com/own:2"}, "example.com/own:2-ubuntu24.04"),
        ({"image": "example.com/own@sha256:" + "0" * 64}, "example.com/own@sha256:" + "0" * 64),
    ],
)
def test_partial_values_get_the_rest_of_an_image_from_the_chart(given, image):
    assert rendered_containers({"driver": given})["nvidia-driver-ctr"]["image"] == image


def test_later_values_win():
    first, second = {"driver": {"version": "1", "repository": "example.com"}}, {"driver": {"version": "2"}}
    assert spec_of(first, second)["nvidia"]["driver"] == {"image": "example.com/driver", "version": "2"}


@pytest.mark.parametrize(
    ("document", "named"),
    [
        (policy(driver={"repository": "Example.com/NV"}), "spec.driver.repository"),
        (policy(toolkit={"version": "v1 .2"}), "spec.toolkit.version"),
        (policy(mig={"strategy": "both"}), "spec.mig.strategy"),
        (policy(dcgm={"enabled": "perhaps"}), "spec.dcgm.enabled"),
        (policy(gfd={"env": [{"value": "1"}]}), r"spec.gfd.env\[0\].name"),
    ],
)
def test_bad_input_is_refused_by_name(document, named):
    with pytest.raises(InputError, match=named):
        run(document)


def test_only_the_oldest_policy_is_imported():
    new, old = resource("ClusterPolicy", "new", mig={"strategy": "none"}), resource("ClusterPolicy", "old")
    new["metadata"]["creationTimestamp"], old["metadata"]["creationTimestamp"] = (
        "2025-01-01T00:00:00Z",
        "2024-01-01T00:00:00Z",
    )
    assert [each.name for each in stacks_in(run(new, old))] == ["old"]
    assert "spec.mig.strategy: NVIDIA's operator obeys one policy" in remarks(new, old)


def test_drivers_and_a_policy_give_every_node_exactly_one_stack():
    selectors = {
        "gold": {"tier": "gold"},
        "silver": {"tier": "silver"},
        "fast": {"tier": "gold", "net": "ib"},
        "lab": {"site": "lab", "os": "new"},
    }
    base = policy(driver={"useNvidiaDriverCRD": True}, toolkit={"version": "v9.0.0"})
    stacks = stacks_in(run(base, *(driver(name, selector) for name, selector in selectors.items())))
    assert {each.spec.nvidia.toolkit.version for each in stacks} == {"v9.0.0"}
    choices = {"tier": ("gold", "silver", "iron"), "net": ("ib",), "site": ("lab",), "os": ("new",)}
    for values in itertools.product(*((None, *each) for each in choices.values())):
        labels = {key: value for key, value in zip(choices, values, strict=True) if value}
        (stack,) = (each for each in stacks if selects(each, node(labels=labels)))
        matching = {name for name, selector in selectors.items() if selector.items() <= labels.items()}
        if matching == {"gold", "fast"}:
            assert stack.spec.nvidia.driver.version == "fast"
        elif matching:
            assert stack.spec.nvidia.driver.version in matching
        else:
            assert stack.spec.nvidia.driver.enabled is False


def test_the_default_driver_takes_the_nodes_that_are_left():
    rest, gold = stacks_in(run(driver("rest", {}, default=True), driver("gold", {"tier": "gold"})))
    assert [selects(each, node(labels={"tier": "gold"})) for each in (rest, gold)] == [False, True]
    assert [selects(each, node()) for each in (rest, gold)] == [True, False]


def test_drivers_with_one_selector_are_refused():
    with pytest.raises(InputError, match="a and b overlap"):
        run(driver("a", {"x": "y"}), driver("b", {"x": "y"}))


def test_a_driver_that_nvidias_operator_ignores_is_named():
    documents = (policy(driver={"version": "1"}), driver("other", {}))
    assert spec_of(*documents)["nvidia"]["driver"]["version"] == "1"
    assert "does not leave drivers to NVIDIADrivers" in remarks(*documents)


def test_a_vgpu_host_driver_becomes_a_sandbox():
    found = rendered_containers(
        driver("580", {}, driverType="vgpu-host-manager", repository="example.com", image="host")
    )
    assert found["nvidia-vgpu-manager-ctr"]["image"] == "example.com/host:580-ubuntu24.04"
    assert "nvidia-driver-ctr" not in found


def test_a_gpu_cluster_runs_the_dra_driver_and_no_toolkit():
    gpus = {"kubeletPlugin": {"env": variables(A="1"), "healthcheck": {"enabled": False}}}
    dra = {"version": "v0.4.0", "featureGates": {"MPSSupport": True}, "gpus": gpus}
    for document in (resource("GPUCluster", "c", draDriver=dra), {"gpuCluster": {"deployCR": True}, "draDriver": dra}):
        found = rendered_containers(document)
        assert found["gpus"]["image"] == "nvcr.io/nvidia/dra-driver-nvidia-gpu:v0.4.0"
        wanted = {"A": "1", "FEATURE_GATES": "MPSSupport=true", "HEALTHCHECK_PORT": "-1"}
        assert support.env(found["gpus"]).items() >= wanted.items()
        assert "compute-domains" in found
        assert not {"nvidia-container-toolkit-ctr", "nvidia-device-plugin"} & set(found)


@pytest.mark.corpus
def test_config_maps_that_a_policy_names_become_part_of_the_stack():
    (slicing,), (layouts,) = (
        read("docs-examples/time-slicing-config-fine.yaml"),
        read("docs-examples/custom-mig-config.yaml"),
    )
    named = policy(devicePlugin={"config": {"name": "time-slicing-config-fine", "default": "tesla-t4"}})
    stack, left = run(named, slicing, layouts).resources
    assert stack["spec"]["nvidia"]["devicePlugin"] == {"config": {"data": slicing["data"]}, "defaultConfig": "tesla-t4"}
    assert left == layouts
    assert "must be in gpufleet's namespace: time-slicing-config-fine" in remarks(named)


@pytest.mark.corpus
def test_nvidias_own_config_maps_are_taken_when_given():
    names = ("values", "mig-parted-configmap", "gpu-clients-configmap", "vgpu-devices-configmap")
    (stack,) = import_files(*(NVIDIA / f"v26.7.0-main/{name}.yaml" for name in names)).resources
    nvidia = stack["spec"]["nvidia"]
    assert "all-balanced" in nvidia["migManager"]["config"]["data"]["config.yaml"]
    assert "nvsm" in nvidia["migManager"]["gpuClients"]["data"]["clients.yaml"]
    assert "vgpu-configs" in nvidia["sandbox"]["vgpuDeviceManager"]["config"]["data"]["config.yaml"]


def test_files_in_values_become_part_of_the_stack():
    values = {"dcgmExporter": {"config": {"name": "own", "create": True, "data": "DCGM_FI_DEV_SM_CLOCK, gauge"}}}
    assert spec_of(values)["nvidia"]["dcgmExporter"]["metrics"] == {
        "data": {"dcgm-metrics.csv": "DCGM_FI_DEV_SM_CLOCK, gauge"}
    }


@pytest.mark.parametrize(("version", "told"), [("v1.11.0-ubuntu20.04", True), ("v1.12.0-ubuntu20.04", False)])
def test_an_old_toolkit_is_told_its_directory_as_an_argument(version, told):
    found = rendered_containers({"toolkit": {"version": version, "installDir": "/opt/nvidia"}})
    assert found["nvidia-container-toolkit-ctr"]["args"][2:] == ["/opt/nvidia"] * told


@pytest.mark.parametrize(
    ("cdi", "own", "mode", "as_default"),
    [({}, {}, "auto", "true"), ({"default": True}, {"CONTAINERD_SET_AS_DEFAULT": "false"}, "cdi", "false")],
)
def test_cdi_of_an_old_release_still_gives_gpus_to_pods_without_a_runtime_class(cdi, own, mode, as_default):
    found = rendered_containers(
        policy(
            cdi={"enabled": True} | cdi,
            toolkit={"version": "v1.17.4-ubuntu20.04", "env": variables(**own)},
            devicePlugin={"env": variables(DEVICE_LIST_STRATEGY="envvar")},
        )
    )
    wanted = {"CDI_ENABLED": "true", "NVIDIA_CONTAINER_RUNTIME_MODE": mode, "NVIDIA_RUNTIME_SET_AS_DEFAULT": as_default}
    assert support.env(found["nvidia-container-toolkit-ctr"]).items() >= wanted.items()
    assert support.env(found["nvidia-device-plugin"])["DEVICE_LIST_STRATEGY"] == "envvar,cdi-annotations"


@pytest.mark.corpus
def test_custom_metrics_win_over_the_variable_that_old_charts_always_set():
    found = rendered_containers(*read("v24.9.2/values.yaml"), {"dcgmExporter": {"config": {"name": "own"}}})
    assert support.env(found["nvidia-dcgm-exporter"])["DCGM_EXPORTER_COLLECTORS"].endswith("/dcgm-metrics.csv")


@pytest.mark.parametrize(
    ("said", "lacking", "whole"),
    [
        (
            "finds no layouts",
            {"migManager": {"version": "v0.10.0-ubuntu20.04"}},
            {"migManager": {"version": "v0.14.0"}},
        ),
        ("names no driver version", {"driver": {"enabled": True}}, {"driver": {"version": "550.144.03"}}),
    ],
)
def test_what_nvidias_operator_supplied_and_the_file_lacks_is_named(said, lacking, whole):
    assert said in remarks(policy(**lacking))
    assert said not in remarks(policy(**whole))
