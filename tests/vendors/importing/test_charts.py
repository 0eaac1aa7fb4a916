"""Values of umbrella and standalone charts, and those in Flux's and Argo CD's resources."""

import base64

import pytest
import yaml

from gpufleet.api.errors import InputError
from gpufleet.vendors.convert import convert
from tests.operator.stack.nvidia.support import OPERAND, node, stacks_in
from tests.operator.stack.offline import render_offline

HOST_DRIVER = {"driver": {"enabled": False}, "devicePlugin": {"config": {"name": "shares", "default": "any"}}}
PLUGIN = {"runtimeClassName": "nvidia", "gfd": {"enabled": True}, "tolerations": [{"key": "a", "operator": "Exists"}]}
DRA = {"nvidiaDriverRoot": "/run/nvidia/driver", "resources": {"gpus": {"enabled": True}}}


def run(*documents, **options):
    return convert([("file", each) for each in documents], **options)


def spec_of(*documents, **options):
    [stack] = run(*documents, **options).resources
    return stack["spec"]


def flux(chart="gpu-operator", **spec):
    spec = {"chart": {"spec": {"chart": chart}}} | spec
    return {"apiVersion": "helm.toolkit.fluxcd.io/v2", "kind": "HelmRelease", "metadata": {"name": "r"}, "spec": spec}


def argo(where=None, **helm):
    sources = [{"ref": "values"}, (where or {"chart": "gpu-operator"}) | {"helm": helm}]
    return {"apiVersion": "argoproj.io/v1alpha1", "kind": "Application", "spec": {"sources": sources}}


def holder(kind, text):
    text = base64.b64encode(text.encode()).decode() if kind == "Secret" else text
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "v"}, "data": {"values.yaml": text}}


def values_from(kind, **more):
    return [{"kind": kind, "name": "v", **more}]


@pytest.mark.parametrize(
    "documents",
    [
        [{"gpu-operator": HOST_DRIVER | {"enabled": True}, "redis": {"replicas": 1}, "amd-gpu": {"enabled": False}}],
        [flux(values=HOST_DRIVER)],
        [flux("platform", values={"gpu-operator": HOST_DRIVER}), flux("redis", values={"driver": {"enabled": True}})],
        [holder("ConfigMap", yaml.dump(HOST_DRIVER)), flux(valuesFrom=values_from("ConfigMap"))],
        [flux(valuesFrom=values_from("Secret"), values=HOST_DRIVER), holder("Secret", "driver: {enabled: true}")],
        [
            flux(
                valuesFrom=values_from("Secret", targetPath="driver.enabled"),
                values=HOST_DRIVER | {"driver": {"enabled": True}},
            ),
            holder("Secret", "false"),
        ],
        [argo(values=yaml.dump(HOST_DRIVER))],
        [argo(valuesObject=HOST_DRIVER, values="toolkit: {enabled: false}")],
        [
            argo(
                valuesObject=HOST_DRIVER | {"driver": {"enabled": True}},
                parameters=[{"name": "driver.enabled", "value": "false"}],
            )
        ],
        [argo({"path": "apps/gpus"}, valuesObject={"gpu-operator": HOST_DRIVER})],
    ],
)
@pytest.mark.parametrize("vendor", [None, "nvidia"])
def test_nested_values_mean_what_they_mean_alone(documents, vendor):
    assert spec_of(*documents, vendor=vendor) == spec_of(HOST_DRIVER)


def test_what_is_around_the_values_is_named():
    remarks = "\n".join(run(flux("platform", postRenderers=["x"], values={"nvdp": PLUGIN, "redis": {"a": 1}})).remarks)
    assert "spec.postRenderers" in remarks and "redis.a" in remarks


@pytest.mark.parametrize("vendor", [None, "nvidia"])
@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"replicaCount": 1, "service": {"port": 80}, "ingress": {}}, "replicaCount, service, ingress"),
        ({"driver": {"name": "nfs.csi.k8s.io"}}, r"keys \(driver\) are not"),
        ({"driver": {"enabled": True}, "storageClass": {}, "node": {}}, "storageClass, node"),
        ({"gpus": HOST_DRIVER}, r"keys \(gpus\) are not"),
        ({"gpu-operator": {"nvidia": HOST_DRIVER}}, "none of the keys of the chart gpu-operator"),
        ({"gfd": {"enabled": True}}, "gpu-operator or nvidia-device-plugin"),
        (flux("redis"), "installs none of the charts"),
        (flux(valuesFrom=values_from("ConfigMap")), "give the ConfigMap v too"),
        (flux("platform", values={"gpu-operator": {"mig": {"strategy": "mixed"}}}), "driver.enabled: it is not set"),
        (argo({"path": "charts/gpu-operator"}), "driver.enabled: it is not set"),
        (argo(valueFiles=["$values/gpu.yaml"]), "valueFiles: import those files"),
        (argo(parameters=[{"name": "driver.env[0].name", "value": "A"}]), "sets a list"),
        ({"resources": {"gpus": {"enabled": False}}}, "only compute domains"),
    ],
)
def test_what_could_install_a_driver_by_accident_is_refused(document, cause, vendor):
    with pytest.raises(InputError, match=cause):
        run(document, vendor=vendor)


def test_values_that_fit_several_charts_go_by_the_option_or_by_the_other_files():
    patch = {"gfd": {"enabled": True}}
    assert spec_of(patch, chart="nvidia-device-plugin")["nvidia"]["driver"] == {"enabled": False}
    assert "driver" not in spec_of(patch, chart="gpu-operator")["nvidia"]
    assert spec_of(patch, {"migStrategy": "mixed"})["nvidia"]["featureDiscovery"] == {"enabled": True}


@pytest.mark.parametrize(
    ("documents", "operands"),
    [
        ([PLUGIN], {"device-plugin", "mps-control-daemon", "gpu-feature-discovery"}),
        ([{"version": "v1", "sharing": {"timeSlicing": {}}}], {"device-plugin", "mps-control-daemon"}),
        ([DRA], {"dra-driver"}),
        ([{"dcgm-exporter": {}, "nvdp": {}}], {"device-plugin", "mps-control-daemon", "dcgm-exporter"}),
    ],
)
def test_a_standalone_chart_runs_its_own_operands_and_no_driver(documents, operands):
    [stack] = stacks_in(run(*documents))
    objects = render_offline(stack, [node()])
    running = {each["metadata"]["labels"][OPERAND] for each in objects if each["kind"] == "DaemonSet"}
    assert running - {"operator-validator", "test-pod-template"} == operands


def test_the_device_plugins_settings_carry_over():
    files = {"default": "version: v1\nflags: {migStrategy: mixed}", "other": "version: v1"}
    spec = spec_of(
        {"config": {"map": files}, "deviceIDStrategy": "index", "image": {"tag": "v0.17.1"}, "nodeSelector": {"a": "b"}}
    )
    assert (spec["nodeSelector"], spec["nvidia"]["migStrategy"]) == ({"a": "b"}, "mixed")
    assert spec["nvidia"]["devicePlugin"] == {
        "enabled": True,
        "version": "v0.17.1",
        "env": [{"name": "DEVICE_ID_STRATEGY", "value": "index"}],
        "config": {"data": files},
        "defaultConfig": "default",
    }


def test_the_dra_driver_beside_the_operator_keeps_the_operators_driver():
    spec = spec_of({"driver": {"version": "580.95.05"}, "devicePlugin": {"enabled": False}}, DRA)
    assert (spec["allocator"], spec["nvidia"]["driver"]) == ("dra", {"version": "580.95.05"})


def test_amds_and_intels_device_plugins():
    amd = spec_of({"dp": {"image": {"tag": "1.31.0.9"}}, "labeller": {"enabled": True}})["amd"]
    assert amd == {
        "devicePlugin": {"version": "1.31.0.9"},
        "nodeLabeller": {"enabled": True},
        "metricsExporter": {"enabled": False},
    }
    intel = spec_of({"sharedDevNum": 4, "logLevel": 2, "allowIDs": "0xE20B,0x56c0"})["intel"]
    assert intel == {
        "devicePlugin": {"args": ["-shared-dev-num=4"], "logLevel": 2, "allowIDs": ["0xe20b", "0x56c0"]},
        "xpuManager": {"enabled": False},
    }
