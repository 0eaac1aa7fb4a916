"""Each kind of file that users hand us, as editors and shells really save it."""

import asyncio
import io
import json
import ssl

import pytest
import yaml

from gpufleet.api.errors import InputError
from gpufleet.api.images import Reference
from gpufleet.cli.files import read_documents
from gpufleet.dispatch import submission_files
from gpufleet.dispatch.agent import settings as agent
from gpufleet.kube.credentials import load_credentials
from gpufleet.node.health.kernel.diagnosis import diagnose, read_lines
from gpufleet.operator.stack import offline
from gpufleet.slurm.kubelet import config as offload
from gpufleet.slurm.site import config as site
from gpufleet.slurm.site.server import Tokens
from gpufleet.support.files import read_bytes, read_text, read_token
from gpufleet.support.oci.credentials import stored_logins
from gpufleet.support.tls import client_context
from gpufleet.vendors.common.faults.catalogue import Catalogue
from gpufleet.vendors.convert import convert
from gpufleet_lab.pki import Authority
from tests.support import ROOT

LOG = "[1.0] eth0: up\n[2.0] NVRM: Xid (PCI:0000:9b:00): 79, GPU has fallen off the bus.\n"
NODES = {"kind": "List", "items": [{"kind": "Node", "metadata": {"name": "n1"}}]}
DOCKER = json.dumps({"auths": {"registry.example": {"username": "u", "password": "p"}}}, indent=2)
KUBECONFIG = {
    "current-context": "c",
    "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
    "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
    "users": [{"name": "u", "user": {"token": "t"}}],
}


def example(name):
    return (ROOT / "examples" / name).read_text()


async def signed_in(file):
    credentials = await load_credentials(file, None)
    return credentials.server, credentials.authorization()


# By kind: a clean file, and what reads it.
KINDS = {
    "kernel log": (LOG, lambda file: diagnose(read_lines(io.BytesIO(file.read_bytes()), "log"), Catalogue.load())),
    "fault catalogue": ("xid:\n  13: reset\n", lambda file: Catalogue.load(file).lookup("xid", "13")),
    "stack": (example("gpu-stack.yaml"), lambda file: offline.read_stacks(read_documents(file), "stack")),
    "nodes": (json.dumps(NODES, indent=2), lambda file: offline.read_nodes(read_documents(file), "nodes")),
    "vendor's values": (
        "driver:\n  version: 580.10.1\ndcgmExporter:\n  enabled: false\n",
        lambda file: convert([("values", each) for each in read_documents(file)]),
    ),
    "site's settings": (example("config/site.yaml"), lambda file: site.load_config([file], {})),
    "site's tokens": (
        f"# Ada's\n{'1' * 16}\n{'2' * 16}\n",
        lambda file: [Tokens(str(file)).admit(f"Bearer {each}") for each in ("1" * 16, "")],
    ),
    "virtual node's settings": ("InterlinkURL: https://login.example\nInterlinkPort: 3000\n", offload.load_config),
    "agent's settings": ("hubUrl: https://hub.example\nclusterId: east\n", agent.load_settings),
    "request": (example("hub-request.yaml"), lambda file: submission_files.submission(read_text(file), "request", {})),
    "chart values": ("image: a\nreplicas: 2\n", lambda file: submission_files.chart_values(read_text(file), "values")),
    "logins for the hub": (DOCKER, lambda file: submission_files.credentials(read_text(file), "logins")),
    "logins for a check": (DOCKER, lambda file: stored_logins(file.read_bytes(), "", Reference("registry.example/a"))),
    "token": ("# for east\ngpufleet_0a_B-c  # until May\n", read_token),
    "kubeconfig": (yaml.safe_dump(KUBECONFIG), lambda file: asyncio.run(signed_in(file))),
}
SPELLINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "Notepad": lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
}
# Letter case means nothing in these. In the others it is as strict as for kubectl.
RECASED = {
    "kernel log": ("9b", "9B"),
    "fault catalogue": ("xid:\n  13: reset", "XID:\n  13: Reset"),
    "vendor's values": ("dcgmExporter", "DCGMExporter"),
    "site's settings": ("Runtime: apptainer", "Runtime: Apptainer"),
}
REFUSED_WITH_A_HINT = {
    "stack": ("driver:", "Driver:"),
    "site's settings": ("InterlinkPort", "interlinkport"),
    "virtual node's settings": ("InterlinkPort", "interlinkPort"),
    "agent's settings": ("clusterId", "clusterID"),
    "request": ("count", "Count"),
}


@pytest.fixture
def read(tmp_path):
    def saved_and_read(kind, data):
        (tmp_path / "file").write_bytes(data)
        return KINDS[kind][1](tmp_path / "file")

    return saved_and_read


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_means_what_the_clean_file_means(read, kind, spelling):
    text = KINDS[kind][0]
    clean = read(kind, text.encode())
    assert clean and read(kind, SPELLINGS[spelling](text)) == clean


@pytest.mark.parametrize("kind", KINDS)
def test_utf_16_means_the_same_or_is_named(read, kind):
    text = KINDS[kind][0]
    try:
        assert read(kind, text.encode("utf-16")) == read(kind, text.encode())
    except InputError as error:
        assert "utf" in str(error).lower()


@pytest.mark.parametrize("kind", RECASED)
def test_other_letter_case_means_the_same(read, kind):
    text, (usual, other) = KINDS[kind][0], RECASED[kind]
    found, clean = (repr(read(kind, each.encode())).lower() for each in (text.replace(usual, other), text))
    assert usual in text and found == clean


@pytest.mark.parametrize("kind", REFUSED_WITH_A_HINT)
def test_a_strict_key_in_other_letter_case_is_refused_with_its_spelling(read, kind):
    usual, other = REFUSED_WITH_A_HINT[kind]
    with pytest.raises(InputError, match=rf"is it {usual.rstrip(':')}\?"):
        read(kind, KINDS[kind][0].replace(usual, other).encode())


@pytest.mark.parametrize("spelling", ["byte-order mark", "CRLF", "trailing spaces", "no last newline"])
def test_a_certificate_is_trusted(tmp_path, spelling):
    file = Authority(tmp_path).certificate
    wanted = ssl.PEM_cert_to_DER_cert(file.read_text())
    file.write_bytes(SPELLINGS[spelling](f"{file.read_text()}# Főtanúsítvány\n"))
    for context in (agent.Options("", file, file).tls_context(), client_context(file)):
        assert wanted in context.get_ca_certs(binary_form=True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "alone"),
        (b"#one\n", "alone"),
        (b"one\ntwo", "alone"),
        (b"one\xe9\xe9", "UTF-8"),
        (b"o" * 2**21, "1 MiB"),
    ],
    ids=["empty", "a comment", "two lines", "Latin-1", "large"],
)
def test_a_bad_token_file_is_named_and_not_shown(tmp_path, data, cause):
    (tmp_path / "token").write_bytes(data)
    with pytest.raises(InputError, match=f"/token .*{cause}") as refusal:
        read_token(tmp_path / "token")
    assert "one\n" not in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent: No such file"):
        read_bytes(tmp_path / "absent")
