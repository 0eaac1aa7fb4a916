"""The labels of the objects that the agent creates. A label only finds an object: its owner's UID proves it ours."""

import re

from gpufleet.api.names import FUNCTION_LABEL, GROUP, INSTANCE_LABEL, digest, is_label_value
from gpufleet.api.workload import WorkloadRequest, WorkloadType
from gpufleet.dispatch.messages import Creation, instance_ids

AGENT = f"{GROUP}/agent"  # its value is the agent's workload namespace
REQUEST = f"{GROUP}/request"
INSTANCE = INSTANCE_LABEL
TENANT = f"{GROUP}/tenant"
GPUS = f"{GROUP}/gpus"
FINALIZER = f"{GROUP}/instances"
SIDECARS = f"{GROUP}/sidecars"  # on a pod: its containers that go on running when its work is done
GXCACHE = "nvca.nvcf.nvidia.io/gxcache-client-inject"
INSTANCE_TYPE = "nvca.nvcf.nvidia.io/instance-type"

_TRACE_HEADERS = ("traceparent", "tracestate")
_TRACE_PARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_TRACE_STATE = 512


def label_value(text: str) -> str:
    """Returns the text if it is a valid label value, and otherwise a similar one that is still unique."""
    if is_label_value(text):
        return text
    return f"{re.sub(r'[^-_.A-Za-z0-9]', '-', text)[:52]}-{digest(text)}".lstrip("-_.")


def labels_of(request: WorkloadRequest) -> dict[str, str]:
    spec = request.spec
    labels = {
        AGENT: request.metadata.labels[AGENT],
        REQUEST: request.name,
        TENANT: digest(spec.tenant),
        "icms-request-id": spec.request_id,
        "nvcf.nvidia.io/message-batch-id": spec.message_batch_id,
        "nca-id": f"nca-{spec.tenant}-nca",
        "gpu-name": spec.gpu,
    }
    if spec.type is WorkloadType.TASK:
        labels["task-id"] = spec.workload_id
    else:
        labels |= {FUNCTION_LABEL: spec.workload_id, "function-version-id": spec.version_id}
    return {key: label_value(value) for key, value in labels.items()}


def trace_annotations(message: Creation) -> dict[str, str]:
    """Returns the annotations that keep a message's trace context on its WorkloadRequest. A bad one is left out."""
    if not _TRACE_PARENT.fullmatch(message.trace_parent):
        return {}
    state = ",".join(f"{key}={value}" for key, value in message.trace_state.items())
    values = (message.trace_parent, state if len(state) <= _MAX_TRACE_STATE else "")
    return {f"{GROUP}/{header}": value for header, value in zip(_TRACE_HEADERS, values, strict=True) if value}


def trace_of(request: WorkloadRequest) -> dict[str, str]:
    annotations = request.metadata.annotations
    return {header: annotations[f"{GROUP}/{header}"] for header in _TRACE_HEADERS if f"{GROUP}/{header}" in annotations}


def ids_of(request: WorkloadRequest) -> list[str]:
    """Returns the ids of a request's instances, whether or not they exist yet."""
    return instance_ids(request.name, request.spec.instance_count)


def request_of(instance_id: str) -> str:
    return instance_id.partition("-")[2]
