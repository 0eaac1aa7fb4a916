"""Debian's Prometheus and Alertmanager, and their tools."""

import os
import subprocess
from contextlib import contextmanager

import requests
import yaml

from gpufleet_lab import programs
from gpufleet_lab.processes import Child, wait_for
from gpufleet_lab.programs import debian
from gpufleet_lab.servers import listens
from tests.support import CHART, free_port

REPORT_RULES = CHART / "monitoring/report.yaml"


def _program(name):
    packages = ["prometheus", "promtool", "prometheus-alertmanager"]
    return debian.packages("prometheus", [], recent=packages) / "usr/bin" / name


def promtool(directory, *arguments):
    done = subprocess.run([_program("promtool"), *arguments], cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def amtool(*arguments):
    subprocess.run([_program("amtool"), *arguments], check=True)


@contextmanager
def alertmanager(directory, config):
    """Takes the text of its configuration, and yields its HOST:PORT."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    (directory / "alertmanager.yaml").write_text(config)
    flags = ["--config.file=alertmanager.yaml", "--storage.path=alerts", "--cluster.listen-address="]
    flags += [f"--web.listen-address={address}", f"--web.external-url=http://{address}"]
    # Debian's build reads its templates from /usr/share, so it gets a view in which that is the package's.
    private = [programs.path("unshare"), "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    shell = ["sh", "-c", 'mount --bind "${0%/bin/*}/share" /usr/share && exec "$0" "$@"']
    command = [*private, *shell, _program("prometheus-alertmanager"), *flags]
    server = Child(command, directory / "alertmanager.log", cwd=directory)
    try:
        wait_for("Alertmanager", lambda: listens(port), needs=[server])
        yield address
    finally:
        server.stop()


@contextmanager
def prometheus(directory, config=None):
    """Yields its URL. Its samples are in `data`, below `directory`."""
    port = free_port()
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config or {}))
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    server = Child([_program("prometheus"), *flags], directory / "prometheus.log", cwd=directory)
    url = f"http://127.0.0.1:{port}"
    try:
        wait_for("Prometheus", lambda: listens(port) and requests.get(f"{url}/-/ready", timeout=5).ok, needs=[server])
        yield url
    finally:
        server.stop()
