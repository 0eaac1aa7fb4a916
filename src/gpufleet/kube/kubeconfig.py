"""Reads and merges kubeconfig files by kubectl's rules, and returns one context's cluster and user.

The first file that has a name, or a current context, wins. A relative path starts from the file that holds it.
No error quotes a value, because it may be a secret.
"""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from gpufleet.api.errors import InputError
from gpufleet.support.files import read_bytes

T = TypeVar("T")

_MAX_MIB = 64


class Named(msgspec.Struct):
    """An item of one of a kubeconfig's lists. It has one field beside its name, which is checked only if it is used."""

    name: str = ""
    cluster: Any = {}
    user: Any = {}
    context: Any = {}
    extension: Any = {}


class Cluster(msgspec.Struct, rename="kebab"):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    extensions: tuple[Named, ...] = ()

    def authority(self) -> bytes:
        return data_or_file("certificate-authority", self.certificate_authority_data, self.certificate_authority)


class Variable(msgspec.Struct):
    name: str
    value: str = ""


class Plugin(msgspec.Struct, rename="camel"):
    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class AuthProvider(msgspec.Struct):
    name: str
    config: dict[str, str] = {}


class User(msgspec.Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: AuthProvider | None = None
    exec: Plugin | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _File(msgspec.Struct, rename="kebab"):
    current_context: str = ""
    clusters: tuple[Named, ...] = ()
    users: tuple[Named, ...] = ()
    contexts: tuple[Named, ...] = ()


@dataclass(frozen=True, repr=False)
class ChosenContext:
    name: str
    namespace: str
    cluster: Cluster
    user: User


class _Loader(yaml.CSafeLoader):
    """A YAML loader that follows kubectl: a date stays text, and a field that is null counts as absent."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def existing_files(paths: str) -> list[Path]:
    """Splits a list such as $KUBECONFIG. Files that do not exist are skipped."""
    files = (Path(path).expanduser().absolute() for path in paths.split(os.pathsep) if path)
    return [file for file in files if os.access(file, os.F_OK)]


def read_context(files: list[Path], name: str | None) -> ChosenContext:
    """Returns the named context, or else the current one."""
    contents = {file: _read(file) for file in files}
    if not any(content.contexts for content in contents.values()):
        raise InputError("it lacks the clusters, contexts and users of a kubeconfig")
    name = name or next((content.current_context for content in contents.values() if content.current_context), "")
    if not name:
        raise InputError("it has no current context: pass --context, or run `kubectl config use-context`")

    def find(kind: str, wanted: str, shape: type[T]) -> tuple[T, Path] | None:
        for file, content in contents.items():
            for item in getattr(content, f"{kind}s"):
                if item.name == wanted:
                    return _convert(getattr(item, kind), shape, f"the {kind} {wanted}"), file.parent
        return None

    if not (found_context := find("context", name, _Context)):
        raise InputError(f"it has no context with the name {name}")
    context, _ = found_context
    if not (found_cluster := find("cluster", context.cluster, Cluster)) or not found_cluster[0].server:
        raise InputError(f"it has no server for the cluster {context.cluster!r} of the context {name}")
    cluster, directory = found_cluster
    _resolve(cluster, directory, "certificate_authority")
    user, directory = find("user", context.user, User) or (User(), directory)
    _resolve(user, directory, "client_certificate", "client_key", "token_file")
    if user.exec and os.sep in user.exec.command:
        _resolve(user.exec, directory, "command")
    return ChosenContext(name, context.namespace, cluster, user)


def data_or_file(field: str, data: str, file: str) -> bytes:
    """Returns what FIELD-data holds, or else the contents of the file that FIELD names. Empty if neither is set."""
    if not data:
        return read_bytes(file) if file else b""
    try:
        return base64.b64decode(data)
    except ValueError:
        raise InputError(f"its {field}-data is not base64") from None


def _read(file: Path) -> _File:
    try:
        document = next(yaml.load_all(read_bytes(file, _MAX_MIB), _Loader), None)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{file} is not valid YAML at line {line}") from None
    except (yaml.YAMLError, LookupError, ValueError):
        raise InputError(f"{file} is not YAML in UTF-8") from None
    return _convert(document or {}, _File, str(file))


def _convert(value: object, shape: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{what} is malformed: {error}") from None


def _resolve(item: msgspec.Struct, directory: Path, *fields: str) -> None:
    for field in fields:
        if path := getattr(item, field):
            setattr(item, field, os.path.normpath(directory / path))
