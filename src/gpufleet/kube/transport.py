"""What the client's two transports, `session` and `direct`, have in common: a request, and the ways that it fails."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from gpufleet.api.errors import FleetError
from gpufleet.api.meta import Model
from gpufleet.kube.credentials import Credentials, Headers

CONNECT_SECONDS = 10


class ApiError(FleetError):
    """The API server refused a request. The status is 0 when no answer came, so the request may have been applied."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Request(NamedTuple):
    method: str
    # Already percent-encoded.
    path: str
    query: Mapping[str, str] | None
    headers: Headers
    data: bytes | None
    # For the whole request, with its answer. None is no limit.
    seconds: float | None


class Refusal(NamedTuple):
    error: ApiError
    # The seconds that the server asks us to wait before we try again.
    retry_after: int | None


class _Cause(Model):
    message: str = ""


class _Details(Model):
    causes: tuple[_Cause, ...] = ()


class _Status(Model):
    message: str
    details: _Details | None = None

    def __str__(self) -> str:
        """Includes the causes, because only they name the PodDisruptionBudget that refused an eviction."""
        causes = (cause.message for cause in (self.details.causes if self.details else ()))
        return " ".join([self.message, *(cause for cause in causes if cause not in self.message)])


def refusal_of(request: Request, status: int, reason: str, retry_after: str, body: bytes) -> Refusal:
    try:
        message = str(msgspec.json.decode(body, type=_Status))
    except (msgspec.DecodeError, UnicodeDecodeError):
        message = f"{request.method} {request.path}: {status} {reason}"
    return Refusal(ApiError(status, message), int(retry_after) if retry_after.isdecimal() else None)


def no_answer(credentials: Credentials, cause: str) -> ApiError:
    return ApiError(0, f"no answer from the API server at {credentials.server}: {cause}")
