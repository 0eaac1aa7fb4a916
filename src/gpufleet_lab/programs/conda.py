"""Packages from conda-forge. Needs no root and no conda installation."""

import asyncio
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpufleet.api.errors import FleetError
from gpufleet_lab.programs.cache import announce, cache_directory, cached

CHANNEL = "conda-forge"
# Every package that the lab asks for. The libraries that these depend on are left to the solver.
VERSIONS = {
    "apptainer": "1.4.5",
    "cni-plugins": "1.3.0",
    "crane": "0.21.6",
    "etcd": "3.4.16",
    "kubernetes-client": "1.34.3",
    "kubernetes-helm": "4.2.0",
    "kubernetes-node": "1.34.3",
    "kubernetes-server": "1.34.3",
    "libstdcxx": "15.2.0",
    "oauth2-proxy": "7.15.1",
    "postgresql": "17.9",
    "runc": "1.4.1",
}
_PYTHON_VERSIONS = {"3.11": "3.11.15", "3.12": "3.12.13", "3.13": "3.13.13", "3.14": "3.14.4"}
_SUBDIRECTORIES = {"amd64": "linux-64", "arm64": "linux-aarch64"}


def environment(
    name: str,
    packages: Sequence[str],
    programs: Sequence[str],
    *,
    runs_at: str | None = None,
    architecture: str | None = None,
) -> Path:
    """A prefix holding `packages`, whose `bin/` has been checked to hold `programs`.

    For an image, `runs_at` is the path that the prefix will have there, and `architecture` is the image's.
    """
    specs = [_pinned(package) for package in packages]

    def fill(prefix: Path) -> None:
        # On a thread, because the caller may already be running an event loop.
        thread = ThreadPoolExecutor(1)
        try:
            thread.submit(asyncio.run, _install(specs, prefix, runs_at, architecture)).result()
        except Exception as error:  # rattler's errors have no narrower base class
            raise FleetError(
                f"cannot fetch {', '.join(specs)} from {CHANNEL}: {str(error).strip()}\n"
                "The first run needs to reach that channel. Behind a proxy, set HTTPS_PROXY, and SSL_CERT_FILE for "
                "a private CA."
            ) from error
        finally:
            thread.shutdown(wait=False)
        if missing := [program for program in programs if not (prefix / "bin" / program).is_file()]:
            raise FleetError(f"{', '.join(specs)} from {CHANNEL} came without {', '.join(missing)}.")

    return cached(name, [*specs, runs_at or "", architecture or "host"], fill)


def _pinned(package: str) -> str:
    if package == "python":
        # It must match this interpreter, whose libraries go into the image. A newer one than we know cannot be pinned.
        minor = sysconfig.get_python_version()
        return f"python=={_PYTHON_VERSIONS[minor]}" if minor in _PYTHON_VERSIONS else f"python={minor}"
    return f"{package}=={VERSIONS[package]}"


async def _install(specs: Sequence[str], prefix: Path, runs_at: str | None, architecture: str | None) -> None:
    import rattler

    downloads = cache_directory() / "conda"
    announce(f"Fetching {', '.join(specs)} from {CHANNEL} (once)")
    subdirectory = rattler.Platform(_SUBDIRECTORIES[architecture]) if architecture else rattler.Platform.current()
    records = await rattler.solve(
        [CHANNEL],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        platforms=[subdirectory, "noarch"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    announce(f"  {len(records)} packages, {sum(record.size or 0 for record in records) >> 20} MiB")
    await rattler.install(
        records, prefix, platform=subdirectory, cache_dir=downloads / "packages", alternative_target_prefix=runs_at
    )
