"""What a model cache is filled by, read from a launch."""

import re
from dataclasses import dataclass

from gpufleet.api.errors import InputError
from gpufleet.api.meta import Manifest
from gpufleet.api.names import digest
from gpufleet.api.workload import WorkloadRequest
from gpufleet.dispatch.agent.credentials import pull_secrets, references
from gpufleet.dispatch.agent.labels import AGENT, TENANT
from gpufleet.dispatch.agent.launch import VISIBLE_DEVICES, Launch
from gpufleet.dispatch.agent.offers import tolerations
from gpufleet.dispatch.agent.placement import keep_tenants_apart
from gpufleet.dispatch.agent.settings import Settings
from gpufleet.dispatch.agent.storage import MODEL_MOUNTS, MODEL_VOLUME
from gpufleet.dispatch.agent.writes import manifest
from gpufleet.dispatch.messages import from_base64
from gpufleet.kube.quantity import amount_of

MIN_BYTES = 1 << 30


@dataclass(repr=False)
class Writer:
    name: str  # of the cache
    size: int
    container: Manifest
    variables: dict[str, str]
    logins: list[Manifest]


def writer_for(request: WorkloadRequest, launch: Launch) -> Writer | None:
    given = launch.message.launch_specification
    if len(launch.cache_artifacts) == 2:
        try:
            return _from_artifacts(request, launch)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise InputError("INIT_CACHE_JOB_SPEC or BD_CREATE_SPEC is malformed") from None
    if not (given.cache_artifacts and launch.init_image):
        return None
    name = _name(request, given.cache_handle or request.spec.version_id or request.spec.workload_id)
    return Writer(name, given.cache_size, {"image": launch.init_image}, launch.worker, pull_secrets(name, launch))


def _name(request: WorkloadRequest, handle: str) -> str:
    """With the tenant in it, so that none can read or poison another's cache by naming its handle."""
    return f"{re.sub(r'[^a-z0-9]+', '-', handle.lower())[:40]}-{digest(request.spec.tenant, handle)}".lstrip("-")


def _from_artifacts(request: WorkloadRequest, launch: Launch) -> Writer:
    """The Job runs among other tenants' Secrets, so only its image, its command and its own values are taken."""
    claim, job = launch.cache_artifacts["PersistentVolumeClaim"], launch.cache_artifacts["Job"]
    name = _name(request, claim["metadata"]["name"].removeprefix("rw-pvc-"))
    [container] = job["spec"]["template"]["spec"]["containers"]
    if container.get("envFrom") or any(
        "secretKeyRef" in (each.get("valueFrom") or ()) for each in container.get("env") or ()
    ):
        raise InputError("INIT_CACHE_JOB_SPEC may not take variables from Secrets")
    variables = {each["name"]: str(each.get("value", "")) for each in container.get("env") or ()}
    logins: list[Manifest] = []
    for secret in (each for each in launch.artifacts if each.get("type") == "kubernetes.io/dockerconfigjson"):
        text = (secret.get("stringData") or {}).get(".dockerconfigjson")
        data = {
            ".dockerconfigjson": text.encode()
            if text
            else from_base64(secret["data"][".dockerconfigjson"], "SECRET_SPEC")
        }
        logins.append(manifest("v1", "Secret", f"worker-{name}-regcred-{len(logins)}", type=secret["type"], data=data))
    kept = {key: container[key] for key in ("image", "command", "args") if key in container}
    return Writer(name, int(amount_of(claim["spec"]["resources"]["requests"]["storage"])), kept, variables, logins)


def writer_objects(writer: Writer, request: WorkloadRequest, settings: Settings) -> list[Manifest]:
    """Its Secrets, and then its Job."""
    assert settings.model_cache
    name = f"writer-job-{writer.name}"
    variables = {key: value for key, value in writer.variables.items() if key != VISIBLE_DEVICES}
    container = writer.container | {
        "name": "init",
        "env": [*references(name, "worker", variables), {"name": VISIBLE_DEVICES, "value": "void"}],
        "volumeMounts": [*MODEL_MOUNTS, {"name": "config-data", "mountPath": "/config/shared"}],
    }
    pod: Manifest = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": settings.node_selector,
        "tolerations": tolerations(settings),
        "runtimeClassName": settings.runtime_class_name or None,
        "securityContext": {"fsGroup": 65532},
        "imagePullSecrets": [{"name": each["metadata"]["name"]} for each in writer.logins],
        "containers": [container],
        "volumes": [
            {"name": MODEL_VOLUME, "persistentVolumeClaim": {"claimName": f"rw-pvc-{writer.name}"}},
            {"name": "config-data", "emptyDir": {}},
        ],
    }
    labels = {AGENT: settings.workload_namespace, TENANT: digest(request.spec.tenant)}
    if settings.one_tenant_per_host:
        keep_tenants_apart(pod, labels[TENANT])
    job = {
        "backoffLimit": 3,
        "activeDeadlineSeconds": max(1, int(settings.model_cache.writer_seconds)),
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    data = {f"worker.{at}": value.encode() for at, value in enumerate(variables.values())}
    return [*writer.logins, manifest("v1", "Secret", name, data=data), manifest("batch/v1", "Job", name, spec=job)]
