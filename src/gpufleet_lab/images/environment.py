"""Builds /opt/gpufleet, the image's Python environment.

The Containerfile runs this file in gpufleet's source directory, with the target's architecture as its argument, so it
imports only the standard library. The lab's quick image uses the same rules, and therefore holds the same files.
"""

import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PREFIX = "opt/gpufleet"
SITE_PACKAGES = f"{PREFIX}/lib/python{sysconfig.get_python_version()}/site-packages"
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
# Paths under site-packages that the image leaves out.
UNUSED = re.compile(
    r"""
      gpufleet_lab/
    # The agent uses SQS, and AWS's credential chain uses the other services.
    | botocore/data/(?!(sqs|sts|sso|sso-oidc|signin)/)[^/]+/
    # cel-python imports pendulum, and never formats a time in another language.
    | pendulum/locales/(?!en/)[^/]+/
    # sushy needs pbr only to read its own version, which takes no setuptools. These packages ship their tests.
    | setuptools[-/] | pkg_resources/ | _distutils_hack/ | distutils-precedence\.pth | (sushy|pbr|stevedore)/tests/
    # This backend is for PyPy.
    | zstandard/(_cffi|backend_cffi)
    # The libraries' own commands, and pip's notes on how it installed them.
    | bin/ | include/ | [^/]+\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json)$
    """,
    re.VERBOSE,
)


def wheel_options(architecture: str) -> list[str]:
    """pip's options to choose wheels for that architecture, and for a C library as new as this system's."""
    machine, newest = MACHINES[architecture], int(platform.libc_ver()[1].split(".")[1])
    tags = [f"manylinux_2_{minor}" for minor in range(newest, 16, -1)] + ["manylinux2014"]
    return ["--only-binary=:all:", *(f"--platform={tag}_{machine}" for tag in tags)]


def write_commands(root: Path, python: Path) -> None:
    """Makes the prefix under `root` a virtual environment of `python`, with gpufleet's commands."""
    commands = root / PREFIX / "bin"
    commands.mkdir(parents=True)
    (root / PREFIX / "pyvenv.cfg").write_text(f"home = {python.parent}\ninclude-system-site-packages = false\n")
    for name in ("python", "python3"):
        (commands / name).symlink_to(python)
    for name in ("gpufleet", "kubectl-gpufleet"):
        (commands / name).write_text(
            f"#!/{PREFIX}/bin/python3\n"
            "from gpufleet.cli.main import main\n\n"
            'if __name__ == "__main__":\n'
            "    raise SystemExit(main())\n"
        )
        (commands / name).chmod(0o755)


def compile_sources(root: Path, directory: str, *options: str) -> None:
    """Writes bytecode, which a pod with a read-only root file system would otherwise compile at each start."""
    command = [sys.executable, "-m", "compileall", "-qq", "-j0", "-s", str(root), "-p", "/", *options]
    # A library may ship a file that does not compile, such as a template; pip ignores those too.
    subprocess.run([*command, root / directory], check=False)


def build(architecture: str) -> None:
    if architecture not in MACHINES:
        sys.exit(f"The image cannot be built for {architecture!r}. Pass --platform linux/amd64 or linux/arm64.")
    root = Path("/")
    site_packages = root / SITE_PACKAGES
    # These variables, unlike pip's options, also pin the build backend.
    pinned = os.environ | dict.fromkeys(("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"), str(Path.cwd() / "constraints.txt"))
    pip = [sys.executable, "-m", "pip", "--no-cache-dir", "--disable-pip-version-check"]
    with tempfile.TemporaryDirectory() as wheels:
        subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={wheels}", "."], env=pinned, check=True)
        [wheel] = Path(wheels).iterdir()
        options = ["--no-compile", f"--target={site_packages}", *wheel_options(architecture)]
        subprocess.run([*pip, "install", *options, f"{wheel}[dispatch]"], env=pinned, check=True)
    for path in sorted(site_packages.rglob("*"), reverse=True):  # a directory comes after its files
        if path.is_dir():
            if not any(path.iterdir()):
                path.rmdir()
        elif UNUSED.match(str(path.relative_to(site_packages))):
            path.unlink()
    write_commands(root, Path(sys.executable))
    # This bytecode stays valid when a builder resets the files' times.
    compile_sources(root, SITE_PACKAGES, "--invalidation-mode=unchecked-hash")


if __name__ == "__main__":
    build(sys.argv[1])
