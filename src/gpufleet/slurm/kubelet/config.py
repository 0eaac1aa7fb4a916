"""Loads interLink's configuration file for a virtual kubelet, in its 2024 form or its current one."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field
from yarl import URL

from gpufleet.api.errors import InputError
from gpufleet.api.names import is_label_key, is_label_value
from gpufleet.kube.quantity import quantity
from gpufleet.slurm.config import CommonConfig, parse_settings
from gpufleet.support.documents import convert_strictly
from gpufleet.support.files import read_bytes


class Http(Struct, rename="pascal"):
    insecure: bool = False
    ca_cert: str = ""


class Accelerator(Struct, rename="pascal"):
    resource_type: str
    available: str
    model: str = ""


class Resources(Struct, rename="pascal"):
    cpu: str = field(default="", name="CPU")
    memory: str = ""
    pods: str = ""
    accelerators: tuple[Accelerator, ...] = ()


class Taint(Struct, rename="pascal"):
    key: str
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] = "NoSchedule"
    value: str = ""


class Config(CommonConfig):
    url: str = field(name="InterlinkURL")
    port: str = field(default="", name="InterlinkPort")
    token_file: str = field(default="", name="VKTokenFile")
    http: Http = field(default_factory=Http, name="HTTP")
    resources: Resources = field(default_factory=Resources)
    node_labels: tuple[str, ...] = ()
    node_taints: tuple[Taint, ...] = ()
    kubernetes_api_addr: str = ""
    kubernetes_api_port: str = ""
    kubernetes_api_ca_crt: str = ""
    disable_projected_volumes: bool = False
    job_script_url: str = field(default="", name="JobScriptBuilderURL")
    namespace: str = ""
    pod_ip: str = field(default="", name="PodIP")
    kubelet_http: Http = field(default_factory=Http, name="KubeletHTTP")
    kubelet_cert_file: str = ""
    kubelet_key_file: str = ""
    signer: str = field(default="", name="KubeletCSRSignerName")
    disable_csr: bool = field(default=False, name="DisableCSR")
    # These four are from the 2024 form of the file.
    cpu: str = field(default="", name="CPU")
    memory: str = ""
    pods: str = ""
    gpus: str = field(default="", name="nvidia.com/gpu")
    # These features are rejected if they are turned on.
    network: dict[str, Any] = {}
    pod_cidr: dict[str, Any] = field(default_factory=dict, name="PodCIDR")
    pprof: dict[str, Any] = {}
    # These are accepted, but have no effect.
    config_path: str = field(default="", name="VKConfigPath")
    service_account: str = ""
    skip_downward_api: bool = field(default=False, name="SkipDownwardAPIResolution")

    @property
    def socket(self) -> str:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else ""

    @property
    def base_url(self) -> str:
        if self.socket:
            return "http://unix"
        url = URL(self.url)
        return str(url.with_port(int(self.port)) if self.port else url).rstrip("/")

    @property
    def capacity(self) -> dict[str, str]:
        amounts = {
            "cpu": self.resources.cpu or self.cpu or "100",
            "memory": self.resources.memory or self.memory or "3000G",
            "pods": self.resources.pods or self.pods or "10000",
        }
        if self.gpus:
            amounts["nvidia.com/gpu"] = self.gpus
        return amounts | {item.resource_type.lower(): item.available for item in self.resources.accelerators}

    @property
    def labels(self) -> dict[str, str]:
        """NodeLabels, plus each accelerator's model under a name such as nvidia-gpu-type."""
        named = (accelerator for accelerator in self.resources.accelerators if accelerator.model)
        models = {re.sub(r"\..*/", "-", item.resource_type.lower()) + "-type": item.model for item in named}
        pairs = (label.partition("=") for label in self.node_labels)
        return models | {key.strip(): value.strip() for key, _, value in pairs}


def is_label(key: str, value: str = "") -> bool:
    return is_label_key(key) and is_label_value(value)


def load_config(file: Path, directory: Path = Path()) -> Config:
    """Loads and validates the file. Relative paths in it are resolved against `directory`."""
    config = convert_strictly(_numbers_as_text(parse_settings(read_bytes(file), str(file))), Config, str(file))
    try:
        _check_address(config)
        _check_features(config)
        _check_node(config)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    for section, names in (
        (config, ("token_file", "kubelet_cert_file", "kubelet_key_file")),
        (config.tls, ("cert_file", "key_file", "ca_file")),
        (config.http, ("ca_cert",)),
        (config.kubelet_http, ("ca_cert",)),
    ):
        for name in names:
            if path := getattr(section, name):
                setattr(section, name, str(directory / path))
    return config


def _numbers_as_text(value: Any) -> Any:
    """Turns numbers into strings. interLink's fields are all strings, and it accepts numbers without quotes."""
    if isinstance(value, dict):
        return {key: _numbers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_numbers_as_text(item) for item in value]
    return str(value) if type(value) in (int, float) else value


def _check_address(config: Config) -> None:
    if config.socket:
        return
    if config.port and not (re.fullmatch(r"[0-9]{1,5}", config.port) and 0 < int(config.port) < 65536):
        raise InputError(f"InterlinkPort must be a port's number, not {config.port!r}")
    try:
        url = URL(config.url)
    except ValueError as error:
        raise InputError(f"InterlinkURL is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password or url.query:
        raise InputError("InterlinkURL must be http://HOST, https://HOST or unix://PATH")
    if config.port and url.explicit_port not in (None, int(config.port)):
        raise InputError(f"InterlinkURL names port {url.explicit_port}, but InterlinkPort is {config.port}")
    if config.tls.enabled and url.scheme == "http":
        raise InputError("TLS.Enabled needs an InterlinkURL that starts with https://")


def _check_features(config: Config) -> None:
    unsupported = {
        "Network.EnableTunnel": config.network.get("EnableTunnel"),
        "Network.FullMesh": config.network.get("FullMesh"),
        "PodCIDR.Subnet": config.pod_cidr.get("Subnet"),
        "Pprof.Enabled": config.pprof.get("Enabled"),
    }
    if names := [name for name, value in unsupported.items() if value]:
        raise InputError(f"gpufleet does not support {', '.join(names)}")
    if bool(config.tls.cert_file) != bool(config.tls.key_file):
        raise InputError("TLS.CertFile and TLS.KeyFile go together: set both or neither")
    if bool(config.kubelet_cert_file) != bool(config.kubelet_key_file):
        raise InputError("KubeletCertFile and KubeletKeyFile go together: set both or neither")


def _check_node(config: Config) -> None:
    for name, amount in config.capacity.items():
        try:
            check_amount(name, amount)
        except InputError as error:
            raise InputError(f"Resources: {error}") from None
    for text in config.node_labels:
        if "=" not in text:
            raise InputError(f"NodeLabels: {text!r} must be KEY=VALUE")
    for key, value in [*config.labels.items(), *((taint.key, taint.value) for taint in config.node_taints)]:
        if not is_label(key, value):
            raise InputError(f"{key}={value} cannot be a node's label or taint")


def check_amount(name: str, amount: str) -> None:
    if not (name in ("cpu", "memory", "pods") or ("/" in name and is_label(name))):
        raise InputError(f"{name!r} is not a resource name such as nvidia.com/gpu")
    value = quantity(amount)
    if value != int(value) and name not in ("cpu", "memory"):
        raise InputError(f"{name} must be a whole number, not {amount}")


@dataclass(frozen=True)
class Settings:
    """The configuration file, together with the command-line options."""

    node: str
    config: Config
    namespaces: frozenset[str]
    # Where the API server reaches this process.
    address: str
    port: int
    poll_seconds: float = 5
    approve_certificate: bool = False
    long_lived_tokens: bool = False
