"""Runs in a pod: appends a beat to the log for as long as the gate lets it reach its GPU."""

import json
import os
import signal
import socket
import time
import uuid
from pathlib import Path

from gpufleet_lab.lupine.client import Connection, Refused


def append(file, line):
    with Path("/beats", file).open("a") as log:
        log.write(f"{line}\n")


def beat_until_cut():
    with Connection(os.environ["LUPINE_SERVER"], os.environ["LUPINE_SESSION"]) as server:
        [device], start = server.seen["devices"], uuid.uuid4()
        try:
            while True:
                actions = len(json.loads(Path("/hardware/state.json").read_text())["actions"])
                server.echo(b"still mine?")
                now = time.clock_gettime(time.CLOCK_BOOTTIME)
                append("log", f"{socket.gethostname()} {start} {device} {actions} {now:.2f} whole")
                time.sleep(0.5)
        finally:
            # If it is never let in again, nothing else would show the loss.
            append("cuts", start)


if __name__ == "__main__":
    # It goes on for a while after SIGTERM, as the local pods do.
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(1))
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    while True:
        try:
            beat_until_cut()
        except (Refused, OSError) as error:
            print(error, flush=True)
            time.sleep(0.5)
