"""Thunder Compute's client, which finds its servers through their registry."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from gpufleet.pool.protocol import Enrolment
from gpufleet.pool.registry import claims_of
from gpufleet.pool.transports import Staging

_NVIDIA_FILES = (
    "/usr/lib/x86_64-linux-gnu/libcuda.so.1",
    "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1",
    "/usr/bin/nvidia-smi",
)


@dataclass
class Thunder:
    registry_url: str
    telemetry_url: str
    ca_bundle: bytes
    directory: str = "/etc/thunder"
    main_library: str = "libthunder.so"
    repeatable: bool = False

    def stage(self, enrolment: Enrolment, libraries: Sequence[str]) -> Staging:
        client = claims_of(enrolment)
        config = {
            "deviceId": client.client_id,
            **msgspec.to_builtins(client),
            "centralApiUrl": self.registry_url,
            "authToken": enrolment.auth_token,
            "claims": enrolment.jwt,
            "enableGrpcTls": False,
            "thunderdDiscoveryEnabled": True,
            "telemetryCollector": self.telemetry_url,
        }
        variables = {
            "LD_PRELOAD": ":".join(f"{self.directory}/{name}" for name in libraries),
            "THUNDER_GPU_TYPE": client.gpu_type,
            "THUNDER_GPU_COUNT": str(client.gpu_count),
        }
        files = {"config.json": msgspec.json.encode(config), "ca.crt": self.ca_bundle}
        return Staging(files, {"/etc/ssl/certs/ca-certificates.crt": "ca.crt"}, variables, _NVIDIA_FILES)
