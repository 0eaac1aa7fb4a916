"""Runs a kubeconfig's exec credential plugin, such as `aws eks get-token`, `gke-gcloud-auth-plugin` or `kubelogin`."""

import asyncio
import os
from subprocess import DEVNULL, PIPE

import msgspec

from gpufleet.api.errors import InputError
from gpufleet.api.meta import Manifest, Model, Time
from gpufleet.kube.kubeconfig import Cluster, Plugin
from gpufleet.support.subprocesses import kill

# A person may have to sign in with a browser meanwhile.
PLUGIN_SECONDS = 600

_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class Issued(Model):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Time | None = None


class _Answer(Model):
    api_version: str
    status: Issued


async def run_plugin(plugin: Plugin, cluster: Cluster) -> Issued:
    """Returns a token, a certificate with its key, or both. The plugin's prompts and errors go to standard error."""
    name = f"the credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise InputError(f"{name} needs a terminal, and standard input is not one")
    spec = {"interactive": interactive} | ({"cluster": _described(cluster)} if plugin.provide_cluster_info else {})
    request = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    variables = {variable.name: variable.value for variable in plugin.env} | {"KUBERNETES_EXEC_INFO": request.decode()}
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env=os.environ | variables,
            stdin=None if interactive else DEVNULL,
            stdout=PIPE,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot run {name}: {getattr(error, 'strerror', error)}\n{plugin.install_hint}") from None
    try:
        async with asyncio.timeout(PLUGIN_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        raise InputError(f"{name} did not finish in {PLUGIN_SECONDS} s") from None
    finally:
        await kill(process)
    if process.returncode:
        raise InputError(f"{name} failed with exit status {process.returncode}")
    return _parse(output, plugin.api_version, name)


def _described(cluster: Cluster) -> Manifest:
    fields = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": cluster.authority(),
        "proxy-url": cluster.proxy_url,
        "config": next((item.extension for item in cluster.extensions if item.name == _CLUSTER_EXTENSION), None),
    }
    return {key: value for key, value in fields.items() if value}


def _parse(output: bytes, api_version: str, name: str) -> Issued:
    try:
        answer = msgspec.json.decode(output, type=_Answer)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{name} did not print an ExecCredential: {error}") from None
    if answer.api_version != api_version:
        raise InputError(f"{name} answered in {answer.api_version}, but the kubeconfig asks for {api_version}")
    issued = answer.status
    if not (issued.token or issued.client_certificate_data):
        raise InputError(f"{name} printed neither a token nor a certificate")
    return issued
