"""What a kubeconfig means. Where it can, a test asks a real API server who gpufleet is, and who kubectl is."""

import asyncio
import base64
import json
import os
import ssl
import sys
import tempfile
import time

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography.hazmat.primitives import serialization

from gpufleet.api.errors import FleetError, InputError
from gpufleet.kube.client import ApiError, Client
from gpufleet.kube.credentials import load_credentials
from gpufleet.support.clock import SYSTEM_CLOCK
from gpufleet_lab.pki import Authority
from tests.support import kubectl

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
V1, V1BETA1 = "client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"
each_transport = pytest.mark.parametrize("brief", [False, True], ids=["session", "direct"])


def encoded(file):
    return base64.b64encode(file.read_bytes()).decode()


def write(file, cluster, user):
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
    }
    file.parent.mkdir(exist_ok=True)
    file.write_text(yaml.safe_dump(config))
    return file


def plugin(directory, status, version=V1, **settings):
    """A plugin that prints the file `status`, and adds what it was told to the file `calls`."""
    (directory / "status").write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))
    (directory / "plugin").write_text('#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> "$HERE/calls"\ncat "$HERE/$1"\n')
    (directory / "plugin").chmod(0o755)
    command = {"command": "./plugin", "args": ["status"], "env": [{"name": "HERE", "value": str(directory)}]}
    return {"exec": {"apiVersion": version, "interactiveMode": "IfAvailable", **command, **settings}}


def calls(directory):
    return [json.loads(line) for line in (directory / "calls").read_text().splitlines() if line]


def jwt(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.e30"


async def who(client):
    return json.loads(await client.request("POST", REVIEWS, body=REVIEW))["status"]["userInfo"]


async def who_with(file, brief=False):
    async with Client("tests", file, brief=brief) as client:
        return await who(client)


def who_for_kubectl(file):
    answer = kubectl(file, "create", "--raw", REVIEWS, "-f", "-", input=json.dumps(REVIEW))
    return json.loads(answer.stdout)["status"]["userInfo"]


@pytest.fixture(scope="module")
def tokens(control_plane):
    for name in ("first", "second"):
        kubectl(control_plane.kubeconfig, "-n", "kube-public", "create", "serviceaccount", name)
    return [
        kubectl(control_plane.kubeconfig, "-n", "kube-public", "create", "token", name).stdout.strip()
        for name in ("first", "second")
    ]


@pytest.fixture
def cluster(control_plane):
    return {"server": control_plane.server, "certificate-authority-data": encoded(control_plane.ca_file)}


@pytest.fixture
def users(control_plane, tokens, tmp_path):
    """By case: what makes the kubeconfig's user, and the end of the name that it signs in with."""
    ada = control_plane.authority.issue("ada", "ada", group="system:masters")
    certificate, key = ada.certificate.read_text(), ada.key.read_text()
    older_key = serialization.load_pem_private_key(key.encode(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (tmp_path / "both.pem").write_bytes(certificate.encode() + older_key)
    (tmp_path / "token").write_text(tokens[1] + "\n")
    inline = {"client-certificate-data": encoded(ada.certificate), "client-key-data": encoded(ada.key)}
    acting = {"as": "zoë", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"example.com/team": ["p", "q"]}}
    issued = {"clientCertificateData": certificate, "clientKeyData": key}
    return {
        "data": (lambda: inline, "ada"),
        "one relative file": (lambda: {"client-certificate": "both.pem", "client-key": "./both.pem"}, "ada"),
        "token": (lambda: {"token": tokens[0]}, "first"),
        "a token's file wins": (lambda: {"token": tokens[0], "tokenFile": "token"}, "second"),
        "impersonation": (lambda: inline | acting, "zoë"),
        "plugin's token": (lambda: plugin(tmp_path, {"token": tokens[0]}, V1BETA1), "first"),
        "plugin's certificate": (lambda: plugin(tmp_path, issued), "ada"),
        "a token wins over a plugin": (lambda: plugin(tmp_path, issued) | {"token": tokens[0]}, "first"),
    }


async def test_each_way_to_sign_in_gives_the_same_user_as_in_kubectl(cluster, users, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")  # No key may be written to a file.
    for case, (user, name) in users.items():
        file = write(tmp_path / "config", cluster, user())
        expected = who_for_kubectl(file)
        assert expected["username"].endswith(name), case
        assert [await who_with(file, brief) for brief in (False, True)] == [expected] * 2, case


@each_transport
async def test_the_server_is_checked_as_the_cluster_says(control_plane, cluster, tokens, tmp_path, brief):
    async def reach(settings):
        return await who_with(write(tmp_path / "config", settings, {"token": tokens[0]}), brief)

    server = {"server": control_plane.server + "/"}
    assert await reach(server | {"certificate-authority": os.path.relpath(control_plane.ca_file, tmp_path)})
    assert await reach(server | {"insecure-skip-tls-verify": True})
    assert await reach(cluster | {"tls-server-name": "kubernetes.default.svc"})
    stranger = {"certificate-authority": str(Authority(tmp_path / "other").certificate)}
    for settings in (server, server | stranger, cluster | {"tls-server-name": "other.example"}):
        with pytest.raises(ApiError, match="certificate verify failed"):
            await reach(settings)


@each_transport
async def test_a_proxy_url_is_used(tmp_path, brief):
    async def answer(request):
        return web.Response(text=request.raw_path)

    async with RawTestServer(answer) as proxy:
        file = write(tmp_path / "config", {"server": "http://127.0.0.1:1", "proxy-url": str(proxy.make_url(""))}, {})
        async with Client("tests", file, brief=brief) as client:
            assert await client.request("GET", "/version") == b"http://127.0.0.1:1/version"


async def test_in_a_list_of_files_the_first_wins_and_paths_start_from_their_own_file(tmp_path, monkeypatch):
    context = {"name": "2026-01-01", "context": {"cluster": "c", "user": "u", "namespace": "ml"}}
    (tmp_path / "first").write_text(
        yaml.safe_dump({"current-context": context["name"], "contexts": [context], "users": None}).replace("'", "")
    )
    (tmp_path / "empty").touch()
    write(tmp_path / "a/config", {"server": "https://a.example"}, {"tokenFile": "token", "exec": None})
    write(tmp_path / "b/config", {"server": "https://b.example"}, {"token": "b"})
    (tmp_path / "a/token").write_text("a")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "absent::empty:first:a/config:b/config")
    found = await load_credentials(None, None)
    assert (found.context, found.namespace) == ("2026-01-01", "ml")
    assert (found.server, found.authorization()) == ("https://a.example", "Bearer a")
    assert (await load_credentials(None, "c")).namespace == "default"
    (tmp_path / "a/token").write_text("renewed")
    assert found.authorization() == "Bearer renewed"
    (tmp_path / "a/token").write_text("")
    assert found.authorization() == "Bearer renewed"


async def test_a_plugin_is_told_what_kubectl_tells_it(cluster, tokens, tmp_path):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x", "tries": 2}}
    cluster |= {"extensions": [extension], "tls-server-name": "kubernetes"}
    for shares in (False, True):
        file = write(tmp_path / "config", cluster, plugin(tmp_path, {"token": tokens[0]}, provideClusterInfo=shares))
        who_for_kubectl(file)
        await who_with(file)
        theirs, ours = calls(tmp_path)[-2:]
        assert ours == theirs and ("cluster" in ours["spec"]) == shares


@each_transport
async def test_a_plugin_runs_again_only_when_its_token_expires(cluster, tokens, tmp_path, monkeypatch, brief):
    user = plugin(tmp_path, {"token": tokens[0], "expirationTimestamp": "2100-01-01T00:00:00Z"})
    async with Client("tests", write(tmp_path / "config", cluster, user), brief=brief) as client:
        plugin(tmp_path, {"token": tokens[1]})
        assert (await who(client))["username"].endswith("first")
        monkeypatch.setattr(SYSTEM_CLOCK, "time", lambda: 2**33)
        answers = await asyncio.gather(*(who(client) for _ in range(3)))
    assert all(answer["username"].endswith("second") for answer in answers) and len(calls(tmp_path)) == 2


async def test_an_oidc_token_is_renewed_only_when_it_has_expired(tmp_path):
    fresh, asked = jwt(exp=time.time() + 3600), []

    async def issuer(request):
        if request.path == "/realm/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})
        asked.append((request.headers.get("Authorization"), dict(await request.post())))
        return web.json_response({"id_token": fresh}) if len(asked) < 3 else web.Response(status=400, text="s3cret")

    authority = Authority(tmp_path / "pki")
    identity, tls = authority.issue("issuer", "issuer", hosts=["127.0.0.1"]), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(identity.certificate, identity.key)
    server = RawTestServer(issuer)
    await server.start_server(ssl=tls)

    async def sign_in(**more):
        settings = {
            "idp-issuer-url": str(server.make_url("/realm/")),
            "idp-certificate-authority-data": encoded(authority.certificate),
            "client-id": "me",
            "id-token": jwt(exp=1),
            "refresh-token": "s3cret",
        } | {key.replace("_", "-"): value for key, value in more.items()}
        user = {"auth-provider": {"name": "oidc", "config": settings}}
        file = write(tmp_path / "config", {"server": "https://127.0.0.1:1"}, user)
        return (await load_credentials(file, None)).authorization()

    try:
        assert await sign_in(id_token=fresh) == f"Bearer {fresh}" and not asked
        assert await sign_in() == await sign_in(client_secret="pw") == f"Bearer {fresh}"
        form = {"grant_type": "refresh_token", "refresh_token": "s3cret"}
        assert asked == [(None, form | {"client_id": "me"}), ("Basic bWU6cHc=", form)]
        with pytest.raises(FleetError, match=r"answered 400: sign in again$"):
            await sign_in()
        with pytest.raises(FleetError, match="is not trusted"):
            await sign_in(idp_certificate_authority_data="")
    finally:
        await server.close()


async def test_no_credentials_cross_a_network_in_clear_text(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUFLEET_ALLOW_CLEAR_TEXT", raising=False)
    for cluster, sent in (
        ({"server": "http://api.example"}, ""),
        ({"server": "http://me:pw@api.example"}, ""),
        ({"server": "localhost:8001", "proxy-url": "http://proxy.example"}, ""),
        ({"server": "localhost:8001"}, "Basic bWU6cHc="),
    ):
        file = write(tmp_path / "config", cluster, {"username": "me", "password": "pw"})
        assert (await load_credentials(file, None)).authorization() == sent


async def test_a_password_in_the_address_is_used_and_never_shown(tmp_path):
    found = await load_credentials(write(tmp_path / "config", {"server": "https://me:p%77@[::1]:1/a"}, {}), None)
    assert (found.server, found.authorization()) == ("https://[::1]:1/a", "Basic bWU6cHc=")


async def test_a_socks_proxy_is_refused_by_name(tmp_path):
    file = write(tmp_path / "config", {"server": "https://127.0.0.1:1", "proxy-url": "socks5://127.0.0.1:2"}, {})
    with pytest.raises(InputError, match="SOCKS"):
        await load_credentials(file, None)


@each_transport
async def test_a_plugin_that_fails_later_fails_only_that_request(tmp_path, brief):
    async def answer(request):
        return web.Response(text=request.headers["Authorization"])

    user = plugin(tmp_path, {"token": "old", "expirationTimestamp": "2000-01-01T00:00:00Z"})
    async with RawTestServer(answer) as server:
        file = write(tmp_path / "config", {"server": str(server.make_url(""))}, user)
        async with Client("tests", file, brief=brief) as client:
            (tmp_path / "status").unlink()
            with pytest.raises(ApiError, match=r"cannot sign in again: .* exit status 1"):
                await client.request("GET", "/")
            plugin(tmp_path, {"token": "new"})
            assert await client.request("GET", "/") == b"Bearer new"


def _python(code, **settings):
    return {"exec": {"apiVersion": V1, "command": sys.executable, "args": ["-Sc", code], **settings}}


def _printing(version, **status):
    return _python(f"print({json.dumps({'apiVersion': version, 'status': status})!r})")


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        ({"token": ["s3cret"]}, r"the user u is malformed: Expected `str`, got `array` - at `\$.token`"),
        ({"token": "s3cret\nHost: x"}, "Authorization has a control character"),
        ({"tokenFile": "/absent"}, "cannot read /absent"),
        ({"client-certificate-data": "s3cret"}, "client-certificate-data is not base64"),
        ({"client-certificate-data": "s3cretAA", "client-key-data": "s3cretAA"}, "not a PEM certificate"),
        ({"token": "s3cret", "as-groups": ["a"]}, "need a user in `as`"),
        ({"auth-provider": {"name": "gcp"}}, "gke-gcloud-auth-plugin"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": "s3cret"}}}, "not a JWT"),
        ({"auth-provider": {"name": "oidc"}}, "no refresh-token"),
        (_python("", command="/absent", installHint="Install it"), "plugin /absent: No such file.*\nInstall it"),
        (_python("raise SystemExit(3)"), "exit status 3"),
        (_python("print('s3cret')"), "did not print an ExecCredential"),
        (_python("", interactiveMode="Always"), "needs a terminal"),
        (_printing(V1BETA1, token="s3cret"), "the kubeconfig asks for"),
        (_printing(V1), "neither a token nor a certificate"),
    ],
)
async def test_a_bad_user_is_named_without_its_secrets(tmp_path, monkeypatch, user, cause):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(InputError, match=f"^cannot use kubeconfig {tmp_path}/config: .*{cause}") as error:
        await load_credentials(write(tmp_path / "config", {"server": "https://127.0.0.1:1"}, user), None)
    assert "s3cret" not in str(error.value)
