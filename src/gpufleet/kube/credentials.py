"""Loads the API server's address and credentials, from a kubeconfig or the pod's service account."""

import base64
import math
import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from gpufleet.api.errors import InputError
from gpufleet.support.files import read_token
from gpufleet.support.proxies import proxy_for
from gpufleet.support.tls import (
    client_context,
    client_context_from_memory,
    host_of,
    load_identity_from_memory,
    needs_tls,
)

if TYPE_CHECKING:
    from gpufleet.kube.kubeconfig import ChosenContext, User

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

# Pairs, because a name may repeat.
Headers = list[tuple[str, str]]


@dataclass(frozen=True, repr=False)
class Credentials:
    server: str
    tls: ssl.SSLContext
    proxy: str | None
    # Returns the Authorization header, or "" for a client certificate.
    authorization: Callable[[], str]
    # The rest come from a kubeconfig.
    context: str | None = None
    namespace: str = "default"
    tls_server_name: str | None = None
    impersonation: tuple[tuple[str, str], ...] = ()
    # When they must be loaded again, in seconds since 1970.
    expires_at: float = math.inf

    def headers(self) -> Headers:
        authorization = self.authorization()
        return [*([("Authorization", authorization)] if authorization else []), *self.impersonation]


class _Login(NamedTuple):
    authorization: Callable[[], str] = lambda: ""
    certificate: bytes = b""
    key: bytes = b""
    expires_at: float = math.inf


async def load_credentials(kubeconfig: Path | None, context: str | None) -> Credentials:
    named = str(kubeconfig) if kubeconfig else os.environ.get("KUBECONFIG")
    if not named and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _of_service_account()
    # A process in a pod never loads this module, or YAML with it.
    from gpufleet.kube.kubeconfig import existing_files, read_context

    paths = named or "~/.kube/config"
    if not (files := existing_files(paths)):
        raise InputError(f"there is no kubeconfig at {paths}: pass --kubeconfig or set KUBECONFIG")
    try:
        return await _of_context(read_context(files, context))
    except InputError as error:
        raise InputError(f"cannot use kubeconfig {paths}: {error}") from None


def _of_service_account() -> Credentials:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    try:
        authorization = _bearer_from(SERVICE_ACCOUNT / "token")
        return Credentials(server, client_context(SERVICE_ACCOUNT / "ca.crt"), proxy_for(server), authorization)
    except InputError as error:
        raise InputError(f"cannot use the pod's service account: {error}") from None


async def _of_context(context: "ChosenContext") -> Credentials:
    cluster = context.cluster
    server = (cluster.server if "://" in cluster.server else f"http://{cluster.server}").rstrip("/")
    if not server.startswith(("https://", "http://")) or not host_of(server):
        raise InputError(f"the server of the context {context.name} is not an https:// address")
    # Errors and reports show the server, so a password must not stay in it.
    address = urlsplit(server)
    server = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()
    proxy = cluster.proxy_url or proxy_for(server)
    if proxy and proxy.lower().startswith("socks"):
        raise InputError("its server is behind a SOCKS proxy, which is not supported: use `kubectl proxy`")
    # Like kubectl, gpufleet sends no credentials across a network in clear text.
    exposed = server.startswith("http:") and any(needs_tls(host_of(url)) for url in (server, proxy) if url)
    login = _Login() if exposed else await _log_in(context)
    if address.username and not (exposed or login.authorization()):
        login = login._replace(authorization=_basic(unquote(address.username), unquote(address.password or "")))
    tls = client_context_from_memory(cluster.authority())
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if login.certificate:
        try:
            load_identity_from_memory(tls, login.certificate, login.key)
        except InputError as error:
            raise InputError(f"its client certificate and key cannot be loaded: {error}") from None
    credentials = Credentials(
        server,
        tls,
        proxy,
        login.authorization,
        context=context.name,
        namespace=context.namespace or "default",
        tls_server_name=cluster.tls_server_name or None,
        impersonation=_impersonation(context.user),
        expires_at=login.expires_at,
    )
    for name, value in credentials.headers():
        if not value.isprintable():
            raise InputError(f"what it gives for the header {name} has a control character")
    return credentials


async def _log_in(context: "ChosenContext") -> _Login:
    """Uses the first of the user's ways to sign in, in kubectl's order."""
    from gpufleet.kube.kubeconfig import data_or_file

    user = context.user
    certificate = data_or_file("client-certificate", user.client_certificate_data, user.client_certificate)
    key = data_or_file("client-key", user.client_key_data, user.client_key) if certificate else b""
    login = _Login(certificate=certificate, key=key)
    if user.token_file and (not user.token or os.access(user.token_file, os.R_OK)):
        return login._replace(authorization=_bearer_from(Path(user.token_file)))
    if user.token:
        return login._replace(authorization=_bearer(user.token))
    if user.username:
        return login._replace(authorization=_basic(user.username, user.password))
    if user.auth_provider:
        if user.auth_provider.name != "oidc":
            raise InputError(
                f"the auth-provider {user.auth_provider.name} is not supported, as in kubectl since 1.26. "
                "Use your cloud's credential plugin, such as gke-gcloud-auth-plugin or kubelogin"
            )
        from gpufleet.kube.oidc import id_token

        token, expires_at = await id_token(user.auth_provider.config)
        return login._replace(authorization=_bearer(token), expires_at=expires_at)
    if user.exec and not certificate:
        from gpufleet.kube.credential_plugin import run_plugin

        issued = await run_plugin(user.exec, context.cluster)
        expires_at = issued.expiration_timestamp.timestamp() if issued.expiration_timestamp else math.inf
        identity = issued.client_certificate_data.encode(), issued.client_key_data.encode()
        return _Login(_bearer(issued.token), *identity, expires_at)
    return login


def _basic(username: str, password: str) -> Callable[[], str]:
    return lambda: f"Basic {base64.b64encode(f'{username}:{password}'.encode()).decode()}"


def _bearer(token: str) -> Callable[[], str]:
    return lambda: f"Bearer {token.strip()}" if token else ""


def _bearer_from(file: Path) -> Callable[[], str]:
    """The file is checked now, and read for each request, because it is replaced before its token expires."""
    token = read_token(file)

    def authorization() -> str:
        nonlocal token
        # While the file is being rewritten, the last token is still valid.
        with suppress(InputError):
            token = read_token(file)
        return f"Bearer {token}"

    return authorization


def _impersonation(user: "User") -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-Uid", user.as_uid)] if user.as_uid else []
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    if headers and not user.as_user:
        raise InputError("its as-uid, as-groups and as-user-extra need a user in `as`")
    return (("Impersonate-User", user.as_user), *headers) if user.as_user else ()
