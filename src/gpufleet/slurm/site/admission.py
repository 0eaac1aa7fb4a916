"""Reads a create request, and rejects what the site cannot run or does not allow, naming the field."""

import os
import re
from collections.abc import Iterator, Sequence
from ipaddress import ip_address

from msgspec import field

from gpufleet.api.errors import InputError
from gpufleet.api.meta import Metadata
from gpufleet.api.names import DNS_LABEL
from gpufleet.slurm.pod import Container, HostAlias, Pod, expand
from gpufleet.slurm.protocol import ContainerData, CreateRequest, decode
from gpufleet.slurm.site.config import Config

ANNOTATIONS = "slurm-job.vk.io/"
GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "intel.com/gpu")
MAX_CONTAINERS = 100
MAX_EXPANSION = 1 << 18
MAX_HOST_NAMES = 1000

# In the order in which they run, before the containers.
SHELL_BEFORE = ("interlink.eu/wstunnel-client-commands", f"{ANNOTATIONS}pre-exec")
_SHELL = (
    *SHELL_BEFORE,
    *(f"{ANNOTATIONS}{runtime}-{part}" for runtime in ("singularity", "enroot") for part in ("options", "mounts")),
    f"{ANNOTATIONS}mpi-flags",
)
_KNOWN = {*_SHELL, *(ANNOTATIONS + name for name in ("flags", "flavor", "image-root"))}
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# runAsUser and runAsNonRoot are checked with the job's user. A job has no more rights than its user, who owns its
# volumes, so the others hold or make no difference.
_SECURITY_FIELDS = {
    *("runAsUser", "runAsNonRoot", "fsGroup", "fsGroupChangePolicy", "allowPrivilegeEscalation"),
    *("readOnlyRootFilesystem", "capabilities", "runAsGroup", "seccompProfile"),
}


class Submission(CreateRequest):
    """A create request. A virtual kubelet sends objects at the top level, and interLink's API server by container."""

    containers: tuple[ContainerData, ...] = field(default=(), name="container")
    job_script: str = field(default="", name="jobScript")


def read_submission(body: bytes, config: Config) -> Submission:
    """Decodes and checks a create request in any of its forms, and moves all its objects to the top level."""
    if body.lstrip().startswith(b"["):
        submissions = decode(body, list[Submission])
        if len(submissions) != 1:
            raise InputError(f"a create is for one pod, not {len(submissions)}")
        submission = submissions[0]
    else:
        submission = decode(body, Submission)
    check_identity(submission.pod.metadata)
    check_shell(submission.pod, submission.job_script, config)
    if submission.job_script_url:
        raise InputError("jobscriptURL is not supported: the site fetches no scripts")
    submission.config_maps += tuple(item for data in submission.containers for item in data.config_maps)
    submission.secrets += tuple(item for data in submission.containers for item in data.secrets)
    submission.projected += tuple(item for data in submission.containers for item in data.projected)
    return submission


def check_identity(metadata: Metadata) -> None:
    """Validates the pod's namespace and UID, which become the name of the job's folder."""
    check_label(metadata.namespace, "metadata.namespace")
    check_label(metadata.uid, "metadata.uid")


def check_label(text: str, what: str) -> None:
    if not re.fullmatch(DNS_LABEL, text):
        raise InputError(f"{what} {text[:80]!r} must be up to 63 lower-case letters, digits and hyphens")


def with_variables(words: Sequence[str], container: Container) -> list[str]:
    """Replaces `$(NAME)`, up to a limit: a small pod could otherwise repeat it until memory ran out."""
    variables = {variable.name: variable.value for variable in container.env}
    names = (name for word in words for name in re.findall(r"\$\((\w+)\)", word))
    if sum(len(variables.get(name, "")) for name in names) > MAX_EXPANSION:
        raise InputError(f"references to variables add more than {MAX_EXPANSION >> 10} KiB to a command or path")
    return [expand(word, variables) for word in words]


def check_shell(pod: Pod, job_script: str, config: Config) -> None:
    for key in _SHELL:
        if pod.metadata.annotations.get(key, "").strip() and not config.allow_shell_annotations:
            raise InputError(f"{key} is shell on the host, and the site does not set AllowShellAnnotations")
    if job_script and not config.allow_job_scripts:
        raise InputError("jobScript is shell on the host, and the site does not set AllowJobScripts")


def check_pod(pod: Pod, config: Config) -> None:
    containers = pod.spec.all_containers
    if not pod.spec.containers or len(containers) > MAX_CONTAINERS:
        raise InputError(f"a pod has 1 to {MAX_CONTAINERS} containers")
    for kind, items in (("container", containers), ("volume", pod.spec.volumes)):
        for item in items:
            check_label(item.name, f"the {kind} name")
        if len({item.name for item in items}) < len(items):
            raise InputError(f"two {kind}s have the same name")
    problems = list(_pod_problems(pod))
    for container in containers:
        found = _container_problems(container, config, is_sidecar=container.name in pod.spec.sidecar_names)
        problems += [f"container {container.name}: {text}" for text in found]
    if problems:
        raise InputError("; ".join(problems[:10]))


def _pod_problems(pod: Pod) -> Iterator[str]:
    for key in pod.metadata.annotations:
        if key.startswith(ANNOTATIONS) and key not in _KNOWN:
            yield f"the annotation {key} is unknown"
    if pod.spec.resource_claims:
        yield "resourceClaims are not supported; ask for GPUs under resources.limits"
    if pod.spec.dns_config.nameservers or pod.spec.dns_config.searches:
        yield "dnsConfig is not supported, as a job uses its node's resolver; hostAliases can add names"
    if pod.spec.share_process_namespace:
        yield "shareProcessNamespace is not supported"
    if pod.spec.host_pid:
        yield "hostPID is not supported"
    if not pod.spec.host_users:
        yield "hostUsers: false is not supported"
    yield from _alias_problems(pod.spec.host_aliases)
    yield from _security_problems(pod.spec.security_context)


def _alias_problems(aliases: Sequence[HostAlias]) -> Iterator[str]:
    if sum(len(alias.hostnames) or 1 for alias in aliases) > MAX_HOST_NAMES:
        yield f"hostAliases have more than {MAX_HOST_NAMES} names"
        return
    for alias in aliases:
        if not _is_address(alias.ip):
            yield f"hostAliases: {alias.ip[:80]!r} is not an IP address"
        for name in alias.hostnames:
            if not _HOST_NAME.fullmatch(name):
                yield f"hostAliases: {name[:80]!r} is not a host name"


def _is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return "%" not in text  # Python takes any text for an IPv6 zone


def _container_problems(container: Container, config: Config, *, is_sidecar: bool) -> Iterator[str]:
    if container.restart_policy not in ("", "Never") and not is_sidecar:
        yield f"restartPolicy {container.restart_policy[:80]} is not supported; only sidecars are restarted"
    if container.restart_policy_rules:
        yield "restartPolicyRules are not supported"
    if container.lifecycle.stop_signal not in ("", "SIGTERM"):
        yield "lifecycle.stopSignal is not supported"
    for port in container.ports:
        if port.host_port not in (0, port.container_port):
            yield f"hostPort {port.host_port} must equal its containerPort, as a job uses its node's network"
    for name in ("stdin", "tty"):
        if getattr(container, name):
            yield f"{name} is not supported"
    if container.volume_devices:
        yield "volumeDevices are not supported"
    if container.env_from:
        yield "envFrom was not resolved by the virtual kubelet"
    for variable in container.env:
        if variable.value_from and not variable.value:
            yield f"valueFrom of {variable.name} was not resolved by the virtual kubelet"
        if not _VARIABLE.fullmatch(variable.name):
            yield f"the variable {variable.name[:80]!r} needs a name of letters, digits and underscores"
    known = {"cpu", "memory", "ephemeral-storage", *GPU_RESOURCES, config.gpu_resource}
    for name, amount in (container.resources.requests | container.resources.limits).items():
        if name not in known and amount != "0":
            yield f"the resource {name} is not offered"
    if not config.enable_probes and container.probes:
        yield "it has probes, and the site sets EnableProbes to false"
    yield from _security_problems(container.security_context)


def _security_problems(context: dict[str, object]) -> Iterator[str]:
    for name, value in context.items():
        match name, value:
            case "capabilities", {"add": [_, *_]}:
                yield "securityContext.capabilities.add is not supported"
            case "seccompProfile", {"type": "Localhost"}:
                yield "a Localhost securityContext.seccompProfile is not supported"
            case "runAsGroup", _ if value != os.getegid():
                yield f"securityContext.runAsGroup is {value}, but the site's group is {os.getegid()}"
            case _ if value and name not in _SECURITY_FIELDS:
                yield f"securityContext.{name} is not supported"
