"""The pods that a run keeps going."""

from pathlib import Path

from gpufleet.api.names import DRIVER
from gpufleet.api.pool import POOL_DRIVER
from gpufleet.api.sharing import Sharing
from gpufleet_lab.images.stock import STAND_INS_IMAGE
from gpufleet_lab.layout import HOST_ROOT
from tests.chaos.api import NAMESPACE, manifest

BEATS = "/var/beats"
_HARDWARE = f"{HOST_ROOT}/var/lab"
# The claims that a node's way of sharing can meet. Some go together on one GPU, and some do not.
SHARES = {
    Sharing.MEMORY: {f"share-{size}": {"capacity": {"requests": {"memory": f"{size}Gi"}}} for size in (20, 35, 50)},
    Sharing.MIG: {
        f"mig-{name}": {"selectors": [{"cel": {"expression": f'device.attributes["{DRIVER}"].profile == "{name}"'}}]}
        for name in ("1g.10gb", "3g.40gb", "4g.40gb")
    },
}


def _claim_template(name, device_class, **asked):
    request = {"name": "gpu", "exactly": {"deviceClassName": device_class, **asked}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }


CLAIM_TEMPLATES = [
    _claim_template("local", DRIVER),
    _claim_template("pooled", POOL_DRIVER),
    *(_claim_template(name, way.device_class, **asked) for way in SHARES for name, asked in SHARES[way].items()),
]
# Sets `state` and `actions` from the hardware's state on its input. It starts no program, as it runs so often.
COUNT_ACTIONS = """
count_actions() {
    read -r state
    rest=${state##*'"actions":'}
    set -f; IFS='"'; set -- ${rest%%']'*}
    actions=$(($# / 2))
}
"""
# It goes on for a while after SIGTERM, so whoever takes a sent deletion for a finished one is caught.
_BEAT = """
gpu=$(ls /dev/nvidia[0-9]*) && exec 3<$gpu || exit 1
read start </proc/sys/kernel/random/uuid
mig=$(env | sed -n 's/^GPUFLEET_.*=MIG-/MIG-/p')
part=${mig:-${CUDA_MPS_PINNED_DEVICE_MEM_LIMIT:-whole}}
trap 'left=${left:-3}' TERM
while [ "$left" != 0 ]; do
    count_actions </hardware/state.json
    case $state in *"$mig"*) ;; *) part=destroyed ;; esac
    read -r now </proc/uptime
    echo "$HOSTNAME $start $gpu $actions ${now% *} ${part#0=}" >>/beats/log
    [ -z "$left" ] || left=$((left - 1))
    sleep 0.5
done
"""
_IDLE = "trap exit TERM; sleep 86400 & wait"
# Otherwise Kubernetes itself deletes the pods of a node that has hung for five minutes.
_STAYS = [{"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"}]


def _pod(name, script, container=None, **spec):
    main = {"name": "main", "image": "busybox", "command": ["sh", "-c", script], **(container or {})}
    return manifest("Pod", name, {"containers": [main], "tolerations": _STAYS, **spec}, namespace=NAMESPACE)


def _on_a_gpu(name, template, beats, hardware, **container):
    paths = {"beats": str(beats), "hardware": str(hardware)}
    mounts = [{"name": each, "mountPath": f"/{each}", "readOnly": each == "hardware"} for each in paths]
    return _pod(
        name,
        COUNT_ACTIONS + _BEAT,
        {"resources": {"claims": [{"name": "gpu"}]}, "volumeMounts": mounts, **container},
        resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": template}],
        volumes=[{"name": key, "hostPath": {"path": it, "type": "DirectoryOrCreate"}} for key, it in paths.items()],
    )


def on_a_gpu(name, template="local"):
    return _on_a_gpu(name, template, BEATS, _HARDWARE)


def on_the_pool(name, lab, serving_node):
    """Every node sees the lab's directory, so wherever it runs it writes to the serving node's log."""
    paths = (lab.node_path(serving_node, each) for each in (BEATS, _HARDWARE))
    program = Path(__file__).with_name("pooled_pod.py").read_text()
    return _on_a_gpu(
        name,
        "pooled",
        *paths,
        image=STAND_INS_IMAGE,
        command=["python3", "-c", program],
        securityContext={"runAsUser": 0},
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
