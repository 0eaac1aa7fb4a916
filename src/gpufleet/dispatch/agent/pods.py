"""The pods that the agent writes itself, before they are placed."""

from gpufleet.api.meta import Manifest
from gpufleet.api.workload import WorkloadRequest, WorkloadType
from gpufleet.dispatch.agent.credentials import references
from gpufleet.dispatch.agent.launch import Launch
from gpufleet.dispatch.agent.storage import MODEL_MOUNTS, MODEL_VOLUME, TASK_DIRECTORY
from gpufleet.dispatch.agent.writes import manifest

ANY_GPU = "nvidia.com/gpu"  # placing replaces it with what the cluster has

_CONFIG = {"name": "config-data", "mountPath": "/config/shared"}
_INFERENCE = {"name": "inference-data", "mountPath": "/var/inf"}
_TASK = {"name": "task-data", "mountPath": TASK_DIRECTORY}
_SHARED_MEMORY = {"name": "dshm", "mountPath": "/dev/shm"}


def literal(text: str) -> str:
    """Kubernetes would expand $(NAME) in it, and make one $ of two."""
    return text.replace("$", "$$")


def identity(request: WorkloadRequest, instance_id: str) -> list[Manifest]:
    spec = request.spec
    if spec.type is WorkloadType.TASK:
        own = {"NVCT_INSTANCE_ID": instance_id, "NVCT_TASK_ID": spec.workload_id, "NVCT_NCA_ID": spec.tenant}
        own |= {"NVCT_RESULTS_DIR": f"{TASK_DIRECTORY}/results"}
    else:
        own = {"NVCF_INSTANCE_ID": instance_id, "NVCF_FUNCTION_ID": spec.workload_id, "NVCF_NCA_ID": spec.tenant}
        own |= {"NVCF_FUNCTION_VERSION_ID": spec.version_id}
    own |= {"INSTANCE_ID": instance_id, "GPU_NAME": spec.gpu, "ATTACHED_GPU_COUNT": str(spec.gpus)}
    return [{"name": name, "value": literal(value)} for name, value in own.items()]


def container_pod(request: WorkloadRequest, launch: Launch, instance_id: str) -> Manifest:
    task = request.spec.type is WorkloadType.TASK
    main: Manifest = {
        "name": "task" if task else "inference",
        "image": launch.image,
        "args": [literal(each) for each in launch.args],
        "env": references(request.name, "workload", launch.workload),
        "resources": {"limits": {ANY_GPU: request.spec.gpus}},
        "volumeMounts": [*MODEL_MOUNTS, _TASK if task else _INFERENCE, _SHARED_MEMORY],
    }
    if launch.port and not task:
        path = launch.worker.get("INFERENCE_HEALTH_ENDPOINT")
        probe = {"httpGet": {"path": path, "port": launch.port}} if path else {"tcpSocket": {"port": launch.port}}
        main |= {
            "ports": [{"containerPort": launch.port}],
            "readinessProbe": probe | {"periodSeconds": 2, "timeoutSeconds": 5},
        }
    return _pod(instance_id, request, launch, [main])


def utils_pod(request: WorkloadRequest, launch: Launch) -> Manifest:
    return _pod("utils", request, launch, [])


def init_container(secret: str, launch: Launch) -> Manifest:
    environment = references(secret, "worker", launch.worker)
    return {"name": "init", "image": launch.init_image, "env": environment, "volumeMounts": [*MODEL_MOUNTS]}


def _pod(name: str, request: WorkloadRequest, launch: Launch, containers: list[Manifest]) -> Manifest:
    task = request.spec.type is WorkloadType.TASK
    if launch.utils_image:
        utils = {
            "name": "utils",
            "image": launch.utils_image,
            "env": references(request.name, "worker", launch.worker),
            "readinessProbe": {"httpGet": {"path": "/v1/health/ready", "port": 8080}},
            "volumeMounts": [_CONFIG, *([_TASK if task else _INFERENCE] if containers else [])],
        }
        containers = [*containers, utils]
    inits = [init_container(request.name, launch)] if launch.init_image else []
    for each in inits:
        each["volumeMounts"].append(_CONFIG)
    mounted = {mount["name"] for each in (*inits, *containers) for mount in each["volumeMounts"]} | {MODEL_VOLUME}
    spec = {
        "restartPolicy": "Never" if task else "Always",
        "terminationGracePeriodSeconds": launch.grace_seconds,
        "enableServiceLinks": False,
        "initContainers": inits,
        "containers": containers,
        "volumes": [
            {"name": each, "emptyDir": {"medium": "Memory"} if each == "dshm" else {}} for each in sorted(mounted)
        ],
    }
    return manifest("v1", "Pod", name, spec=spec)
