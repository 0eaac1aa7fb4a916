"""Finds the processes of one lab, and signals them. No other process can be reached from here."""

import os
import select
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from tests.lab.probes import lab_id, processes_of


class Process:
    """Holds a pidfd, so a signal never reaches a later process that has the same number."""

    def __init__(self, pid):
        self._handle = os.fdopen(os.pidfd_open(pid))
        self.pid = pid
        self.directory = Path(f"/proc/{pid}")
        self.parent = int((self.directory / "stat").read_text().rpartition(")")[2].split()[1])
        self.argv = _words(self.directory / "cmdline")
        self.environment = dict(each.partition("=")[::2] for each in _words(self.directory / "environ"))

    def signal(self, number):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._handle.fileno(), number)

    @property
    def ended(self):
        return bool(select.select([self._handle], [], [], 0)[0])

    def starter(self, supervisor):
        """A function that starts this program again, as systemd would. It ends with the lab, as the first did."""
        directory, log = (self.directory / "cwd").readlink(), (self.directory / "fd/1").readlink()
        enter = ["nsenter", f"--target={supervisor.pid}", "--net", "--pid", "--mount", f"--wdns={directory}"]

        def start():
            with log.open("ab") as output:
                child = subprocess.Popen(
                    [*enter, "--", *self.argv],
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            threading.Thread(target=child.wait, daemon=True).start()

        return start


def find(lab, matches):
    """The lab's processes whose command line `matches`."""
    found = []
    for pid in sorted(processes_of(lab_id(lab))):
        with suppress(OSError):
            if (argv := _words(Path(f"/proc/{pid}/cmdline"))) and matches(argv):
                found.append(Process(pid))
    # A number may have changed hands before its pidfd was opened.
    members = processes_of(lab_id(lab))
    found = [each for each in found if each.pid in members and each.argv and matches(each.argv) and not each.ended]
    # A child has its parent's command line until it has started its own program.
    return [each for each in found if each.parent not in {other.pid for other in found}]


def runs(*words):
    """Matches Python running `gpufleet WORDS` or `-m WORDS`, and not the programs that wrap it."""

    def matches(argv):
        names = [Path(word).name for word in argv[1:5] if not word.startswith("-")]
        return Path(argv[0]).name.startswith("python") and tuple(names[: len(words)]) == words

    return matches


def _words(file):
    return file.read_bytes().decode(errors="replace").split("\0")[:-1]
