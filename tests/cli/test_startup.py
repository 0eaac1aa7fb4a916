"""Commands start quickly because of what they do not import. `make bench NAME=status` measures the time."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest
import typer
from typer.main import get_group
from typer.testing import CliRunner

from gpufleet import cli
from gpufleet.cli.main import MODULES, app
from tests.support import kubectl, unique
from tools.commands import commands

HEAVY = {
    *("aiohttp", "celpy", "cryptography", "grpc", "kubernetes", "opentelemetry", "prometheus_client", "pydantic"),
    *("requests", "rich", "structlog", "gpufleet_lab", "gpufleet.kube.informer", "gpufleet.kube.process"),
    "urllib.request",
}
RUN_AND_LIST_MODULES = """
import atexit, sys
atexit.register(lambda: print(*filter(sys.modules.get, list(sys.modules)), file=sys.stderr))
from gpufleet.cli.main import main
main()
"""


@pytest.mark.cluster
def test_status_why_and_hold_load_nothing_heavy(control_plane):
    name = unique("quick")
    selector = {"cel": {"expression": 'device.driver == "gpu.gpufleet.dev"'}}
    request = {"name": "gpu", "exactly": {"deviceClassName": name}}
    pod = {"containers": [{"name": "a", "image": "a"}], "resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}
    objects = [
        ("v1", "Node", {}),
        ("resource.k8s.io/v1", "DeviceClass", {"selectors": [selector]}),
        ("resource.k8s.io/v1", "ResourceClaim", {"devices": {"requests": [request]}}),
        ("v1", "Pod", pod),
    ]
    items = [{"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec} for api, kind, spec in objects]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    # Where a proxy is set for HTTPS, `requests` reads the variables.
    variables = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    variables |= {"NO_PROXY": "example.com", "HTTP_PROXY": "http://127.0.0.1:1"}
    kubectl(control_plane.kubeconfig, "create", "-f", "-", input=manifest)
    try:
        for words, printed in (
            (["status"], "SOURCE"),
            (["hold", name], "is placed"),
            (["why", f"node/{name}"], name),
            (["why", f"pod/{name}"], f"of class {name}"),
            (["release", name], "released"),
        ):
            command = [sys.executable, "-c", RUN_AND_LIST_MODULES, *words, f"--kubeconfig={control_plane.kubeconfig}"]
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            assert done.returncode == 0 and printed in done.stdout, done
            loaded = set(done.stderr.splitlines()[-1].split())
            assert "gpufleet.kube.client" in loaded and loaded & HEAVY == set(), words
            assert words[0] == "why" or "gpufleet.api.stack.resource" not in loaded, words
    finally:
        kubectl(control_plane.kubeconfig, "delete", "-f", "-", input=manifest)


def test_the_table_names_every_command_of_every_module():
    found = {}
    for module in pkgutil.iter_modules(cli.__path__):
        if own := getattr(import_module(f"gpufleet.cli.{module.name}"), "commands", None):
            (parent := typer.Typer()).add_typer(own)
            found[module.name] = tuple(get_group(parent).commands)
    assert found == MODULES


def test_a_misspelt_command_gets_a_suggestion():
    done = CliRunner().invoke(app, ["stauts"])
    assert done.exit_code == 2 and "Did you mean 'status'" in done.output


def test_no_range_lets_nan_pass():
    ranges = [
        (command, parameter)
        for _, command in commands()
        for parameter in command.params
        if isinstance(getattr(parameter.type, "min", None), int | float) and "float" in parameter.type.name
    ]
    assert len(ranges) > 10
    for command, parameter in ranges:
        with pytest.raises(typer.BadParameter, match="nan is not a number"):
            command.make_context(command.name, [parameter.opts[0], "nan"])
