"""The source of the release that users run, from this repository's history."""

import io
import shutil
import subprocess
import sysconfig
import tarfile
import venv
from pathlib import Path

RELEASE = "d3b7d8a"


def extract_release(repository, directory):
    """Unpacks the release in `directory`. Returns a Python that has its gpufleet, and today's libraries.

    PYTHONPATH would not do: a subprocess that is given an environment of its own would run today's code.
    """
    done = subprocess.run(["git", "archive", RELEASE], cwd=repository, capture_output=True)
    assert not done.returncode, f"this needs a clone whose history has {RELEASE}: {done.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)
    environment = directory / ".venv"
    venv.create(environment, symlinks=True)
    [site_packages] = environment.glob("lib/python*/site-packages")
    (site_packages / "release.pth").write_text(f"{directory / 'src'}\n{sysconfig.get_path('purelib')}\n")
    # The release's lab builds its image from these requirements, and it needs one that gpufleet no longer has.
    [installed] = Path(sysconfig.get_path("purelib")).glob("gpufleet-*.dist-info")
    metadata = shutil.copytree(installed, site_packages / installed.name) / "METADATA"
    metadata.write_text(metadata.read_text().replace("Requires-Dist:", "Requires-Dist: kubernetes\nRequires-Dist:", 1))
    return environment / "bin/python"
