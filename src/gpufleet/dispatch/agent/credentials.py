"""The Secrets of a request, and the Job that exchanges registry credentials for ones that can pull."""

import msgspec

from gpufleet.api.meta import Manifest
from gpufleet.dispatch.agent.labels import AGENT, REQUEST
from gpufleet.dispatch.agent.launch import WORKER_CREDENTIAL, WORKLOAD_CREDENTIALS, Auths, Launch
from gpufleet.dispatch.agent.settings import Settings
from gpufleet.dispatch.agent.writes import manifest
from gpufleet.dispatch.messages import to_base64

HELPER_ACCOUNT = "gpufleet-credentials"


def variables_secret(name: str, launch: Launch, message: bytes = b"") -> Manifest:
    """Any variable may be a credential, so pods get them all by reference."""
    groups = {"workload": launch.workload, "worker": launch.worker if launch.init_image or launch.utils_image else {}}
    data = {f"{group}.{at}": value.encode() for group, each in groups.items() for at, value in enumerate(each.values())}
    return manifest("v1", "Secret", name, data=data | ({"message": message} if message else {}))


def references(secret: str, group: str, variables: dict[str, str]) -> list[Manifest]:
    return [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": f"{group}.{at}"}}}
        for at, name in enumerate(variables)
    ]


def pull_secrets(name: str, launch: Launch) -> list[Manifest]:
    """Named as NVCF's image-credential-helper expects them."""
    return [
        manifest(
            "v1",
            "Secret",
            f"{group}-{name}-regcred-{at}",
            type="kubernetes.io/dockerconfigjson",
            data={".dockerconfigjson": msgspec.json.encode(auths)},
        )
        for group, listed in (("workload", launch.workload_auths), ("worker", launch.worker_auths))
        for at, auths in enumerate(listed)
    ]


def registry_secrets(name: str, launch: Launch, settings: Settings) -> list[Manifest]:
    secrets = pull_secrets(name, launch)
    if secrets and settings.credential_helper:
        lasting = {
            WORKLOAD_CREDENTIALS: {"k8sSecrets": launch.workload_auths},
            WORKER_CREDENTIAL: launch.worker_auths[0] if launch.worker_auths else Auths(),
        }
        data = {key: to_base64(msgspec.json.encode(value)).encode() for key, value in lasting.items()}
        secrets.append(manifest("v1", "Secret", f"{name}-image-creds", data=data))
    return secrets


def helper_job(name: str, request: str, namespace: str, image: str) -> Manifest:
    arguments = ["-global", f"-target-namespace={namespace}", f"-secret-label-selector={REQUEST}={request}"]
    return manifest("batch/v1", "Job", name, spec=_helper(image, arguments))


def helper_cron_job(settings: Settings) -> Manifest:
    assert settings.credential_helper
    own = f"{AGENT}={settings.workload_namespace}"
    scopes = (f"-target-namespace={settings.workload_namespace}", f"-namespace-label-selector={own},{REQUEST}")
    job = _helper(
        settings.credential_helper.image, *(["-global", each, f"-secret-label-selector={own}"] for each in scopes)
    )
    spec = {
        "schedule": settings.credential_helper.schedule,
        "concurrencyPolicy": "Forbid",
        "jobTemplate": {"spec": job},
    }
    return manifest("batch/v1", "CronJob", HELPER_ACCOUNT, spec=spec)


def _helper(image: str, *runs: list[str]) -> Manifest:
    containers = [{"name": f"renew-{at}", "image": image, "args": arguments} for at, arguments in enumerate(runs)]
    pod = {"serviceAccountName": HELPER_ACCOUNT, "restartPolicy": "Never", "containers": containers}
    return {"backoffLimit": 3, "activeDeadlineSeconds": 600, "ttlSecondsAfterFinished": 600, "template": {"spec": pod}}
