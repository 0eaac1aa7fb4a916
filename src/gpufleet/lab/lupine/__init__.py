"""Stand-ins for Lupine's server and client. They shake hands as the real ones do, and make no CUDA call."""

import sys
from pathlib import Path


def server_command(on_host: bool) -> list[str]:
    """What the gate is to run: in the lab's image, or else on the host, where a server may not see this package."""
    if not on_host:
        return ["/usr/local/bin/python3", "-m", "gpufleet.lab.lupine.server"]
    return [str(Path(sys.executable).resolve()), "-I", "-S", "-c", Path(__file__).with_name("server.py").read_text()]
