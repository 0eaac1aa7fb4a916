"""The image that ships: buildah builds the Containerfile, and real nodes run the result."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from importlib.util import cache_from_source
from pathlib import Path

import pytest

import gpufleet
from gpufleet.api.names import SAFE_TO_EVICT
from gpufleet_lab.images import containerfile, stock
from gpufleet_lab.images.environment import MACHINES, PREFIX, SITE_PACKAGES
from gpufleet_lab.images.registry import ARCHITECTURE
from gpufleet_lab.options import LabOptions
from gpufleet_lab.processes import wait_for
from gpufleet_lab.programs import debian
from gpufleet_lab.release import NAMESPACE
from tests.lab.probes import kubectl, read
from tests.support import ROOT, running_lab

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="buildah and real nodes need root")]

# The files of /opt/gpufleet as the first release's Containerfile installed them, for amd64.
FIRST_RELEASE_BYTES = 434_000_000
ELF_MACHINES = {"amd64": 62, "arm64": 183}
PROGRAMS = ("usr/local/bin/helm", "usr/local/bin/nats-server")


class Image:
    """A build of the Containerfile, unpacked at `root`."""

    def __init__(self, scratch, architecture):
        self.layout, self.root = containerfile.build(ROOT, scratch, architecture), scratch / "root"
        [descriptor] = json.loads((self.layout / "index.json").read_text())["manifests"]
        self.digest = descriptor["digest"]
        manifest = json.loads(self._blob(descriptor).read_text())
        self.settings = json.loads(self._blob(manifest["config"]).read_text())
        self.root.mkdir()
        for layer in manifest["layers"]:
            subprocess.run(["tar", "-xf", self._blob(layer), "-C", self.root], check=True)
        # A container runtime provides it, and a credential plugin gets it as its input.
        (null := self.root / "dev/null").parent.mkdir(exist_ok=True)
        null.touch()
        null.chmod(0o666)

    def _blob(self, descriptor):
        return self.layout / "blobs" / descriptor["digest"].replace(":", "/")

    def run(self, *command, input="", **variables):
        """Runs a command as the image's user, with no network."""
        config = self.settings["config"]
        enter = [shutil.which("unshare"), "--net", shutil.which("chroot"), f"--userspec={config['User']}", self.root]
        variables["HOME"] = "/"  # as a container runtime sets it for a user with no entry in /etc/passwd
        variables |= dict(each.split("=", 1) for each in config["Env"])
        done = subprocess.run([*enter, *command], env=variables, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def files(self):
        """The regular files of the Python environment."""
        return [path for path in (self.root / PREFIX).rglob("*") if not path.is_symlink() and path.is_file()]

    def use_libraries(self, *python, **variables):
        return json.loads(self.run(*python, "-", input=(ROOT / "tests/lab/inside_image.py").read_text(), **variables))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("image")
    yield Image(scratch, ARCHITECTURE)
    shutil.rmtree(scratch)


def test_it_gives_a_pod_a_gpu_fences_it_and_repairs_it_on_a_cluster_like_gke(image):
    options = LabOptions(nodes=1, simulated=False, stock=True, critical_pods_need_quota=True, image=str(image.layout))
    with running_lab(options, evict_bare_pods=False) as lab:
        pods = read(lab, "pods", f"--namespace={NAMESPACE}")["items"]
        running = {each["imageID"].partition("@")[2] for pod in pods for each in pod["status"]["containerStatuses"]}
        assert running == {image.digest}
        assert "system-node-critical" in {pod["spec"].get("priorityClassName") for pod in pods}
        kubelet = json.loads(kubectl(lab, "get", "--raw=/api/v1/nodes/n1/proxy/configz"))["kubeletconfig"]
        assert not kubelet.get("featureGates")
        assert "alpha" not in kubectl(lab, "api-versions").replace("gpufleet.dev/v1alpha1", "")

        def run_pod():
            kubectl(lab, "apply", "-f", str(ROOT / "examples/gpu-pod.yaml"))
            kubectl(lab, "wait", "--for=condition=Ready", "pod/gpu-pod", "--timeout=180s")
            wait_for("the pod's log", lambda: kubectl(lab, "logs", "gpu-pod"))
            return kubectl(lab, "logs", "gpu-pod").strip()

        given = run_pod()
        cards = lab.machine("n1").cards
        [gpu] = [index for index, card in enumerate(cards) if given.endswith(card.uuid)]
        kubectl(lab, "annotate", "pod/gpu-pod", f"{SAFE_TO_EVICT}=true")
        lab.machine("n1").fault(gpu, "xid")
        kubectl(lab, "wait", "--for=delete", "pod/gpu-pod", "--timeout=180s")
        assert run_pod() != given

        kubectl(lab, "apply", "-f", str(ROOT / "examples/recovery-plan.yaml"))
        wait_for("the repair", lambda: read(lab, "gpurepairs")["items"], timeout=60)
        kubectl(lab, "wait", "--for=jsonpath={.status.phase}=Succeeded", "gpurepairs", "--all", "--timeout=180s")
        [reset] = lab.machine("n1").actions()
        assert reset.startswith("reset ")
        created = read(lab, "events", f"--namespace={NAMESPACE}", "--field-selector=reason=SuccessfulCreate")["items"]
        assert "Job" in {event["involvedObject"]["kind"] for event in created}


def test_it_has_no_lab_and_half_the_size_of_the_first_release(image):
    installed = {path.name.lower() for path in (image.root / SITE_PACKAGES).iterdir()}
    assert "gpufleet" in installed
    assert not installed & {"gpufleet_lab", "rattler", "jinja2", "pip"}
    assert sum(file.stat().st_size for file in image.files()) <= FIRST_RELEASE_BYTES / 2


def test_its_programs_and_trimmed_libraries_work(image):
    assert gpufleet.__version__ in image.run("gpufleet", "--version")
    assert image.run("helm", "version", "--short").startswith("v4.")
    assert image.run("nats-server", "--version").startswith("nats-server: v2.")
    proxy = "http://127.0.0.1:2"
    tokens = {"token": "static", "plugin": "plugin", "oidc": "e30.e30.e30"}
    assert image.use_libraries("python3") == {
        "machine": MACHINES[ARCHITECTURE],
        "sign-in": {name: [f"Bearer {token}", proxy] for name, token in tokens.items()},
        "aws": ["sqs", "sts", "sso", "sso-oidc"],
        "window": "2026-07-01T20:00:00+00:00",
        "zstd": "layer",
    }


def test_every_module_has_bytecode(image):
    sources = [file for file in image.files() if file.suffix == ".py"]
    assert sources
    assert [file for file in sources if not Path(cache_from_source(file)).exists()] == []


def describe(name, link, read_content):
    # Bytecode is checked by time in one image and not in the other. An editable install has metadata of its own age.
    differs = name.endswith(".pyc") or re.search(r"/gpufleet-[^/]+\.dist-info/", name)
    return link or ("present" if differs else hashlib.sha256(read_content()).hexdigest())


def test_the_labs_quick_image_holds_the_same_files(image, tmp_path):
    quick = {}
    for layer in stock.quick_layers(tmp_path, dispatch=True):
        with io.BytesIO(layer.content) if isinstance(layer.content, bytes) else layer.content.open("rb") as stream:
            for entry in (archive := tarfile.TarFile(fileobj=stream)):
                if entry.name.startswith((PREFIX, *PROGRAMS)) and not entry.isdir():
                    quick[entry.name] = describe(entry.name, entry.linkname, lambda: archive.extractfile(entry).read())  # noqa: B023
    built = {}
    for path in (*(image.root / PREFIX).rglob("*"), *(image.root / name for name in PROGRAMS)):
        if path.is_symlink() or path.is_file():
            name = str(path.relative_to(image.root))
            built[name] = describe(name, path.is_symlink() and str(path.readlink()), path.read_bytes)
    assert f"{SITE_PACKAGES}/gpufleet/vendors/nvidia/faults.yaml" in built
    assert sorted({name for name, _ in quick.items() ^ built.items()}) == []
    config = image.settings["config"]
    assert (config["User"], config["Env"]) == (stock.USER, [f"PATH={stock.PATH}"])


@pytest.mark.thorough
def test_it_builds_for_the_other_architecture_and_runs_under_emulation(tmp_path):
    [other] = MACHINES.keys() - {ARCHITECTURE}
    image = Image(tmp_path, other)
    assert image.settings["architecture"] == other
    assert (image.root / "usr/local/bin/helm").read_text() == f"Helm for {other}"
    binaries = [file for file in image.files() if file.suffix == ".so"] + [image.root / "usr/local/bin/nats-server"]
    assert len(binaries) > 10
    assert {int.from_bytes(file.read_bytes()[18:20], "little") for file in binaries} == {ELF_MACHINES[other]}

    emulators = debian.packages("qemu", ["qemu-user-static"])
    shutil.copy(emulators / f"usr/bin/qemu-{MACHINES[other]}-static", image.root / "qemu")
    python = ("/qemu", f"/{PREFIX}/bin/python3")
    assert gpufleet.__version__ in image.run(*python, f"/{PREFIX}/bin/gpufleet", "--version")
    results = image.use_libraries(*python, EMULATED="true")
    assert (results["machine"], results["zstd"]) == (MACHINES[other], "layer")
    assert results["sign-in"]["token"][0] == "Bearer static"
