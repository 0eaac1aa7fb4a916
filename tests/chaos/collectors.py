"""Reads evidence from the hardware, the nodes' disks, Slurm and the API server."""

import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from gpufleet.api.names import DRIVER, GROUP
from gpufleet.api.pool import POOL_DRIVER
from tests.chaos import processes
from tests.chaos.evidence import Beat, Remains, SlurmJob
from tests.support import kubectl

_LEFT_BY_WORK = (
    "nodes,nodeholds,gpuleases,gpurepairs,gpucheckruns,jobs,pods,resourceclaims,resourceslices,devicetaintrules"
)


async def gather(cluster):
    """Brings the evidence up to date. Slurm forgets a job five minutes after its end, so call it more often."""
    evidence = cluster.evidence
    evidence.slurm_jobs |= await asyncio.to_thread(slurm_jobs, cluster.lab, "--states=all")
    evidence.beats = {node: beats(cluster, node) for node in cluster.machines}
    evidence.cuts = set(_lines(cluster.beats_folders[cluster.serving_node] / "cuts"))
    evidence.actions = {node: machine.actions() for node, machine in cluster.machines.items()}
    evidence.power_orders = {node: cluster.power_orders(node) for node in cluster.machines}


def beats(cluster, node):
    addresses = {card.device_files[0]: card.pci for card in cluster.machines[node].cards}
    lines = _lines(cluster.beats_folders[node] / "log")
    return [
        Beat(pod, start, addresses[file], int(actions), float(time), part)
        for pod, start, file, actions, time, part in map(str.split, lines)
    ]


def _lines(log):
    return log.read_text().split("\n")[:-1] if log.exists() else []


def slurm_jobs(lab, *options):
    argv = ["squeue", "--noheader", "--Format=JobID:|,State:|,RestartCnt:|,StdOut:|", *options]
    rows = (line.split("|") for line in lab.run(argv, capture_output=True, text=True, check=True).stdout.splitlines())
    return {
        int(number): SlurmJob(Path(output).parent.name[-36:], state, int(restarts))
        for number, state, restarts, output, _ in rows
    }


def remains(lab, kinds=_LEFT_BY_WORK):
    files = list((lab.directory / "slurm/site/jobs").glob("*-*"))
    for node in lab.options.node_names:
        files += lab.node_path(node, "/run/cdi").glob(f"*{GROUP}-claim-*")
        files += lab.node_path(node, "/var/lib/gpufleet/claims").glob("*")
        files += lab.node_path(node, f"/var/lib/kubelet/plugins/{POOL_DRIVER}/claims").glob("*")
        files += lab.node_path(node, f"/var/lib/kubelet/plugins/{DRIVER}/mps").glob("*/")
    objects = json.loads(kubectl(lab.kubeconfig, "get", kinds, "--all-namespaces", "-ojson").stdout)["items"]
    names = [str(each.relative_to(lab.directory)) for each in files]
    return Remains(objects, names, slurm_jobs(lab), _tokens(lab), list(on_gpus(lab)))


def on_gpus(lab):
    for daemon in processes.find(lab, lambda argv: any(word.endswith("/nvidia-cuda-mps-control") for word in argv)):
        yield f"MPS daemon for {daemon.environment.get('CUDA_VISIBLE_DEVICES')}"
    for node in lab.options.node_names:
        for card in lab.machine(node).cards:
            yield from (f"MIG instance {each.profile} on {card.pci} of {node}" for each in card.gpu_instances)
            if card.mig_profiles is not None:
                yield f"MIG mode on {card.pci} of {node}"


def _tokens(lab):
    """From the hub's database, since its API does not list a token that was never redeemed."""
    with closing(sqlite3.connect(f"file:{lab.directory}/hub/hub.db?mode=ro", uri=True, timeout=60)) as database:
        rows = database.execute("SELECT id FROM pool_enrolments WHERE role = 'client' AND revoked IS NULL")
        return [token for (token,) in rows]


def every_kind(lab):
    """But for those that Kubernetes itself lets expire, and one that it has given up."""
    left_out = ("events", "certificatesigningrequests", "componentstatuses")
    names = kubectl(lab.kubeconfig, "api-resources", "--verbs=list", "-oname").stdout.split()
    return ",".join(name for name in names if name.partition(".")[0] not in left_out)
