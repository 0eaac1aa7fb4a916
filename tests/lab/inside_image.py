"""Run inside the image. It uses what is left of each library that the build trims, and prints the results."""

import asyncio
import importlib
import json
import os
import pkgutil
import platform
import sys
import zoneinfo
from datetime import UTC, datetime
from pathlib import Path

import zstandard
from aiobotocore.session import get_session

import gpufleet
from gpufleet.api.budgets import Window
from gpufleet.kube.credentials import load_credentials
from gpufleet.operator.disruption.windows import Schedule

ISSUED = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "plugin"}}
PRINT_ISSUED = ["-c", f"print({json.dumps(ISSUED)!r})"]
USERS = {
    "token": {"token": "static"},
    "plugin": {"exec": {"apiVersion": ISSUED["apiVersion"], "command": sys.executable, "args": PRINT_ISSUED}},
    # The token's payload is {}, so it never expires and no issuer is asked.
    "oidc": {"auth-provider": {"name": "oidc", "config": {"id-token": "e30.e30.e30"}}},
}


async def sign_in(user):
    cluster = {"server": "https://127.0.0.1:1", "proxy-url": "http://127.0.0.1:2"}
    settings = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    }
    (file := Path("/tmp/kubeconfig")).write_text(json.dumps(settings))
    credentials = await load_credentials(file, "lab")
    return [credentials.authorization(), credentials.proxy]


async def aws_service(name):
    dummy = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    async with get_session().create_client(name, endpoint_url="http://127.0.0.1:1", **dummy) as client:
        return client.meta.service_model.service_name


def next_window():
    """A base image need not have zone data, so only that of the Python environment is used."""
    zoneinfo.reset_tzpath([])
    now = datetime(2026, 7, 1, tzinfo=UTC)
    return Schedule(Window("0 22 * * *", 60, "Europe/Berlin"), now).span(now).start.isoformat()


async def main(run_plugin):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for module in pkgutil.walk_packages(gpufleet.__path__, "gpufleet."):
        if not module.name.endswith(("__main__", ".env")):  # those run when imported
            importlib.import_module(module.name)
    results = {
        "machine": platform.machine(),
        "sign-in": {name: await sign_in(user) for name, user in USERS.items() if run_plugin or name != "plugin"},
        "aws": [await aws_service(name) for name in ("sqs", "sts", "sso", "sso-oidc")],
        "window": next_window(),
        "zstd": zstandard.decompress(zstandard.compress(b"layer")).decode(),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(run_plugin="EMULATED" not in os.environ))
