"""Saves what a failure leaves, since the lab is about to go."""

import json
import shutil
from dataclasses import replace
from pprint import pformat

from tests.chaos.api import KINDS
from tests.support import kubectl

_LOGS = ("logs/*.log", "control-plane/*.log", "slurm/site/*.log", "n*/var/log/pods/*/*/*.log")


def save(cluster, directory):
    lab = cluster.lab
    with (directory / "changes.jsonl").open("w") as file:
        file.writelines(json.dumps(each._asdict()) + "\n" for each in cluster.evidence.of(*KINDS))
    for log in (each for pattern in _LOGS for each in lab.directory.glob(pattern)):
        shutil.copy(log, directory / str(log.relative_to(lab.directory)).replace("/", "_"))
    (directory / "records.txt").write_text(pformat(replace(cluster.evidence, changes=[])))
    (directory / "events.txt").write_text(kubectl(lab.kubeconfig, "events", "-A", check=False).stdout)
    print(
        kubectl(
            lab.kubeconfig, "get", "pods,nodeholds,gpurepairs,gpustacks,gpuleases", "-A", "-owide", check=False
        ).stdout
    )
    print(f"The history and the logs are in {directory}")
