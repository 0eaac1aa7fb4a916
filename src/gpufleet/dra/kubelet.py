"""What the kubelet's own files say of a claim."""

import contextlib
from pathlib import Path

from gpufleet.dra.checkpoint import PreparedClaim


def kubelet_has(kubelet_dir: Path, claim: PreparedClaim) -> bool:
    """Whether containers may still use the claim. The API cannot tell, as a pod deleted by force leaves it at once."""
    if any((kubelet_dir / "pods" / uid).exists() for uid in claim.pod_uids):
        return True
    # A pod that joins a shared claim later is known only here. The format is private, so only the UID is looked for.
    with contextlib.suppress(FileNotFoundError):
        return claim.uid.encode() in (kubelet_dir / "dra_manager_state").read_bytes()
    return False
