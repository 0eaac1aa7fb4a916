"""How fast a burst of faults is drained, and how many API requests one repair takes. RUNS=0 only counts requests."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import burst, repair_requests
from benchmarks.report import Figure, print_figures

NODES = int(os.environ.get("NODES", "1000"))
RUNS = int(os.environ.get("RUNS", "3"))
MAX_RATIO, MAX_REQUESTS, NVSENTINEL_REQUESTS = 1.5, 20, 22


def main() -> None:
    figures, bursts = [], []
    with tempfile.TemporaryDirectory(prefix="gf") as directory:
        for case, requests in repair_requests.measure(Path(directory)).items():
            print(f"{case}: {'; '.join(map(' '.join, requests))}", file=sys.stderr)
            by_process = Counter(process for process, _ in requests)
            figures += [
                Figure(f"requests_{case}", len(requests), NVSENTINEL_REQUESTS, MAX_REQUESTS, absolute=True),
                Figure(f"operator_requests_{case}", by_process["operator"], NVSENTINEL_REQUESTS, None),
            ]
        for run in range(1, RUNS + 1):
            bursts.append(last := burst.measure(Path(directory, f"api-{run}"), NODES))
            times = f"{last.seconds:.1f} s, replay {last.replay_seconds:.1f} s"
            print(f"run {run}: {NODES // 2} of {NODES} nodes, {last.writes} writes, {times}", file=sys.stderr)
    if bursts:
        median = sorted(bursts, key=lambda each: each.seconds / each.replay_seconds)[len(bursts) // 2]
        figures.insert(0, Figure("all_holds_ready_seconds", median.seconds, median.replay_seconds, MAX_RATIO))
    print_figures(figures)
