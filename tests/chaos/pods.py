"""The pods that a run keeps going."""

from gpufleet.api.names import DRIVER
from gpufleet.lab.layout import HOST_ROOT
from tests.chaos.api import NAMESPACE, manifest

BEATS = "/var/beats"
CLAIM_TEMPLATES = [
    {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "local", "namespace": NAMESPACE},
        "spec": {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}}},
    }
]
# It goes on for a while after SIGTERM, so whoever takes a sent deletion for a finished one is caught.
_BEAT = """
gpu=$(ls /dev/nvidia[0-9]*) && exec 3<$gpu || exit 1
read start </proc/sys/kernel/random/uuid
trap 'left=${left:-3}' TERM
set -f; IFS='"'
while [ "$left" != 0 ]; do
    read -r state </hardware/state.json
    set -- ${state##*'"actions":'}
    echo "$HOSTNAME $start $gpu $(($# / 2))" >>/beats/log
    [ -z "$left" ] || left=$((left - 1))
    sleep 0.5
done
"""
_IDLE = "trap exit TERM; sleep 86400 & wait"


def _pod(name, script, container=None, **spec):
    main = {"name": "main", "image": "busybox", "command": ["sh", "-c", script], **(container or {})}
    return manifest("Pod", name, {"containers": [main], **spec}, namespace=NAMESPACE)


def on_a_gpu(name):
    paths = {"beats": BEATS, "hardware": f"{HOST_ROOT}/var/lab"}
    mounts = [{"name": each, "mountPath": f"/{each}", "readOnly": each == "hardware"} for each in paths]
    return _pod(
        name,
        _BEAT,
        {"resources": {"claims": [{"name": "gpu"}]}, "volumeMounts": mounts},
        resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "local"}],
        volumes=[{"name": key, "hostPath": {"path": it, "type": "DirectoryOrCreate"}} for key, it in paths.items()],
    )


def bystander(name, node):
    return _pod(name, _IDLE, nodeSelector={"kubernetes.io/hostname": node})


def on_slurm(name, seconds=86400):
    return _pod(
        name,
        f"sleep {seconds}",
        restartPolicy="Never",
        nodeSelector={"kubernetes.io/hostname": "slurm"},
        tolerations=[{"key": "virtual-node.interlink/no-schedule", "operator": "Exists"}],
    )
