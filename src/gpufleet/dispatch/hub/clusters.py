"""The clusters that an admin has added: their settings, their heartbeats, and how they authenticate."""

import re
from collections.abc import Sequence

import jwt
import sqlalchemy as sql

from gpufleet.api.errors import InputError
from gpufleet.api.names import DNS_LABEL
from gpufleet.dispatch import protocol
from gpufleet.dispatch.hub import ledger
from gpufleet.dispatch.hub.tables import RESERVING, STARTED, State, clusters, instances, reservations
from gpufleet.dispatch.protocol import Heartbeat, Registration
from gpufleet.support.webapi import tokens
from gpufleet.support.webapi.server import RefusedError
from gpufleet.support.webapi.service_accounts import check_key_set, signing_keys, verified_claims
from gpufleet.support.webapi.tokens import Caller

RETURN_SECONDS = 300  # the longest between two heartbeats of NVCF's agent
CLUSTER_SCOPE = "cluster"


def add(db: sql.Connection, name: str) -> None:
    if not re.fullmatch(DNS_LABEL, name):
        raise InputError(f"a cluster's name is up to 63 small letters, digits and dashes, not {name!r}")
    if _matches(db, name):
        raise InputError(f"cluster {name} exists; change it with `gpufleet hub cluster set`")
    db.execute(clusters.insert().values(name=name, region="", attributes=(), nvcf_agent=False))


def configure(
    db: sql.Connection,
    name: str,
    *,
    region: str | None = None,
    attributes: Sequence[str] | None = None,
    nvcf_agent: bool | None = None,
    jwks: str | None = None,
    service_account: str | None = None,
) -> None:
    """Changes the settings that are given, and leaves the others."""
    for word in (region or "", *(attributes or ())):
        if len(word) > 253 or " " in word or not word.isprintable():
            raise InputError(f"a region or an attribute is one word of up to 253 characters, not {word!r}")
    if jwks is not None:
        check_key_set(jwks)
    subject = None
    if service_account is not None:
        if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9.-]+", service_account):
            raise InputError(f"a service account is given as NAMESPACE/NAME, not {service_account!r}")
        subject = f"system:serviceaccount:{service_account.replace('/', ':')}"
    attributes = None if attributes is None else tuple(filter(None, attributes))
    given = {"region": region, "attributes": attributes, "nvcf_agent": nvcf_agent, "jwks": jwks, "subject": subject}
    _update(db, name, **{key: value for key, value in given.items() if value is not None})
    keys, subject = db.execute(sql.select(*clusters.c["jwks", "subject"]).where(clusters.c.name == name)).one()
    if bool(keys) != bool(subject):
        raise InputError("to sign in by service account, a cluster needs both --jwks and --service-account")


def remove(db: sql.Connection, name: str, now: float, *, force: bool) -> None:
    _update(db, name)
    held = (instances.c.cluster == name, instances.c.state.in_(RESERVING))
    if not force and (rows := ledger.select(db, *held)):
        raise InputError(f"cluster {name} has {len(rows)} instances. Drain it, or use --force if it is gone for good.")
    ledger.take_back(db, ledger.select_unstarted(db, name), now)
    ledger.lose(db, ledger.select(db, *held, instances.c.state.in_(STARTED)), now)
    for row in ledger.select(db, *held):
        ledger.end(db, [row], State.REPLACED if row.state == State.LOST else State.TERMINATED, now)
    tokens.revoke_all(db, Caller(name, CLUSTER_SCOPE))
    db.execute(clusters.delete().where(clusters.c.name == name))


def register(db: sql.Connection, name: str, registration: Registration) -> None:
    _update(db, name, registration=registration)


def record_heartbeat(db: sql.Connection, name: str, heartbeat: Heartbeat, now: float) -> None:
    if heartbeat.nodes and not all(node.name for node in heartbeat.nodes):
        raise InputError("the body: a node has no name")
    others = _used_by_others(db, name, heartbeat) if heartbeat.nodes is None else {}
    given_up = clusters.c.given_up.is_not(None)
    if _matches(db, name, given_up):
        # The outage may have been the hub's own, so the other silent clusters get time to return too.
        db.execute(clusters.update().where(given_up).values(given_up=now + RETURN_SECONDS))
    if _matches(db, name, given_up | (clusters.c.seen < now - RETURN_SECONDS)):
        # It gets the whole time again to report what it took before it fell silent.
        taken = ledger.select(db, instances.c.cluster == name, instances.c.state == State.ACCEPTED)
        ledger.update(db, taken, since=now)
    _update(db, name, heartbeat=heartbeat, seen=now, given_up=None, used_by_others=others)


def _used_by_others(db: sql.Connection, name: str, heartbeat: Heartbeat) -> dict[str, int]:
    """Returns the GPUs that other workloads use. A cluster's total includes ours, which are reserved already."""
    taken = (
        sql.select(reservations.c.gpu, sql.func.sum(reservations.c.gpus).label("gpus"))
        .join(instances)
        .where(reservations.c.cluster == name, instances.c.state != State.OFFERED)
        .group_by(reservations.c.gpu)
    )
    ours = {row.gpu: row.gpus for row in db.execute(taken)}
    return {gpu: max(0, (use.allocated or 0) - ours.get(gpu, 0)) for gpu, use in (heartbeat.gpu_usage or {}).items()}


def replace_keys(db: sql.Connection, name: str, jwks: str) -> None:
    """Replaces a cluster's JWKS. One that uses a hub token is refused, as the keys would outlive its revocation."""
    check_key_set(jwks)
    if not db.execute(
        clusters.update().where(clusters.c.name == name, clusters.c.subject.is_not(None)).values(jwks=jwks)
    ).rowcount:
        raise RefusedError(404, "this cluster does not sign in by service account")


def _matches(db: sql.Connection, name: str, *conditions: sql.ColumnElement[bool]) -> bool:
    return db.execute(sql.select(clusters.c.name).where(clusters.c.name == name, *conditions)).first() is not None


def _update(db: sql.Connection, name: str, /, **values: object) -> None:
    if not db.execute(clusters.update().where(clusters.c.name == name).values(values or {"name": name})).rowcount:
        raise RefusedError(404, f"there is no cluster {name}; add it with `gpufleet hub cluster add`")


def caller_of(db: sql.Connection, token: str) -> Caller:
    """Authenticates a hub token or a cluster's service-account token."""
    if token.count(".") == 2 and token.isascii():
        try:
            return _service_account(db, token)
        except (jwt.PyJWTError, RecursionError) as error:
            raise RefusedError(401, f"the service-account token is not valid: {error}") from None
    if caller := tokens.bearer_of(db, token):
        return caller
    raise RefusedError(401, "the token is unknown, revoked or expired")


def _service_account(db: sql.Connection, token: str) -> Caller:
    audience = jwt.decode(token, options={"verify_signature": False}).get("aud")
    if not (claimed := re.search(protocol.audience("([a-z0-9-]{1,63})"), str(audience))):
        raise jwt.InvalidTokenError(f"its audience must be {protocol.audience('CLUSTER')}")
    name = claimed[1]
    row = db.execute(sql.select(*clusters.c["jwks", "subject"]).where(clusters.c.name == name)).first()
    if not (row and row.jwks and (keys := signing_keys(token, row.jwks))):
        raise jwt.InvalidTokenError("the hub has no such key for that cluster")
    verified_claims(token, keys[0], protocol.audience(name), row.subject)
    return Caller(name, CLUSTER_SCOPE)
