"""Gets the ID token of a kubeconfig's `oidc` auth-provider, and renews it if it has expired.

The kubeconfig is never written, so a renewed token lasts only for this process.
"""

import base64
from collections.abc import Mapping
from urllib.parse import quote_plus, urlencode

import msgspec

from gpufleet.api.errors import InputError
from gpufleet.kube.kubeconfig import data_or_file
from gpufleet.support.clock import SYSTEM_CLOCK
from gpufleet.support.tls import client_context_from_memory, refuse_clear_text

# A token that expires sooner than this might do so on its way to the API server.
_MARGIN_SECONDS = 10


class _Claims(msgspec.Struct):
    exp: float = float("inf")


class _Discovery(msgspec.Struct):
    token_endpoint: str


class _Renewed(msgspec.Struct):
    id_token: str


async def id_token(settings: Mapping[str, str]) -> tuple[str, float]:
    """Returns the token, and the time from which it must not be used, in seconds since 1970."""
    token = settings.get("id-token")
    if not token or _usable_until(token) <= SYSTEM_CLOCK.time():
        token = await _renew(settings)
    return token, _usable_until(token)


def _usable_until(token: str) -> float:
    try:
        _, payload, _ = token.split(".")
        return msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims).exp - _MARGIN_SECONDS
    except (ValueError, msgspec.DecodeError):
        raise InputError("its oidc id-token is not a JWT") from None


async def _renew(settings: Mapping[str, str]) -> str:
    from gpufleet.support.http import HttpClient  # Commands start faster without it.

    if missing := [key for key in ("refresh-token", "idp-issuer-url", "client-id") if not settings.get(key)]:
        raise InputError(f"it has no valid oidc id-token, and no {missing[0]} to renew one with: sign in again")
    issuer, field = settings["idp-issuer-url"], "idp-certificate-authority"
    tls = client_context_from_memory(data_or_file(field, settings.get(f"{field}-data", ""), settings.get(field, "")))
    refuse_clear_text(issuer, "its idp-issuer-url")
    async with HttpClient("the OIDC issuer", issuer, tls=tls) as server:
        endpoint = (await server.call(_Discovery, "GET", "/.well-known/openid-configuration")).token_endpoint
    refuse_clear_text(endpoint, "the OIDC issuer's token endpoint")
    form = {"grant_type": "refresh_token", "refresh_token": settings["refresh-token"]}
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    if secret := settings.get("client-secret"):
        login = f"{quote_plus(settings['client-id'])}:{quote_plus(secret)}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    else:
        form["client_id"] = settings["client-id"]
    # The body of a refusal may repeat the refresh token.
    async with HttpClient("the OIDC issuer", endpoint, tls=tls, explain=lambda _: "sign in again") as server:
        return (await server.call(_Renewed, "POST", "", urlencode(form).encode(), headers=headers)).id_token
