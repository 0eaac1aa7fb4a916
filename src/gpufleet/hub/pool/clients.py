"""Clients: a redeemed token, and the GPUs that it was given."""

import secrets
from collections import defaultdict

import jwt
import msgspec
import sqlalchemy as sql

from gpufleet.hub.database import Packed
from gpufleet.hub.pool import enrolments as tokens
from gpufleet.hub.pool import placement, zones
from gpufleet.hub.pool.tables import IS_LIVE_CLIENT, ORGANISATION, Row, enrolments, grants, hosts, moment
from gpufleet.hub.server import RefusedError
from gpufleet.pool import protocol
from gpufleet.pool.protocol import secret_digest


class _StoredGPU(protocol.Message, gc=False):
    """Without the checks of a HostGPU, which would be most of a placement's time in a large zone."""

    uuid: str
    gpu_type: str
    withheld: str = ""


_STORED_GPUS = sql.type_coerce(hosts.c.gpus, Packed(list[_StoredGPU]))


def redeem(db: sql.Connection, token: str, name: str, now: float) -> protocol.Enrolment:
    row = tokens.by_token(db, token, now)
    client_id, secret = row.client or f"client-{secrets.token_hex(8)}", tokens.derive(tokens.CLIENT_PREFIX, token)
    this = enrolments.update().where(enrolments.c.id == row.id)
    if not row.client:
        given = [
            {"enrolment": row.id, "position": position, "host": offer.host, "gpu": offer.uuid}
            for position, offer in enumerate(_place(db, row, now))
        ]
        db.execute(grants.insert(), given)
        db.execute(this.values(client=client_id, name=name, redeemed=now))
    # It differs on a second redemption only if the token was minted again with a new bearer token.
    if row.secret_digest != secret_digest(secret):
        db.execute(this.values(secret_digest=secret_digest(secret)))
        tokens.announce(db, [row.id], now)
    claims = msgspec.to_builtins(protocol.ClientClaims(ORGANISATION, client_id, row.gpu_type, row.gpu_count))
    return protocol.Enrolment(secret, jwt.encode(claims, secret), _servers(db, enrolments.c.id == row.id)[row.id])


def _place(db: sql.Connection, wanted: Row, now: float) -> list[placement.Offer]:
    zone = zones.find(db, wanted.zone)
    target, offers = zone.targets.get(wanted.gpu_type, 1), _offers(db, wanted.zone, wanted.gpu_type, now)
    if shared := _of_group(db, wanted):
        offered = {(offer.host, offer.uuid): offer for offer in offers}
        if all(each in offered for each in shared):
            return [offered[each] for each in shared]
        problem = "the GPUs that its claim already has take no new client"
    elif not (problem := placement.shortfall(offers, wanted.gpu_count, target)):
        return placement.choose(offers, wanted.gpu_count, target)
    raise RefusedError(409, f"no room yet among the {wanted.gpu_type} GPUs of zone {zone.name}: {problem}")


def _offers(db: sql.Connection, zone_id: str, gpu_type: str, now: float) -> list[placement.Offer]:
    counted = (
        sql.select(grants.c.host, grants.c.gpu, sql.func.count(enrolments.c.group_id.distinct()))
        .join(enrolments)
        .join(hosts)
        .where(hosts.c.zone == zone_id)
        .group_by(grants.c.host, grants.c.gpu)
    )
    users = {(host, gpu): count for host, gpu, count in db.execute(counted)}
    heard = sql.select(hosts.c.id, _STORED_GPUS).where(
        hosts.c.zone == zone_id, hosts.c.seen > now - protocol.SILENT_AFTER_SECONDS
    )
    return [
        placement.Offer(users.get((host, gpu.uuid), 0), host, gpu.uuid)
        for host, gpus in db.execute(heard)
        for gpu in gpus
        if gpu.gpu_type == gpu_type and not gpu.withheld
    ]


def _of_group(db: sql.Connection, wanted: Row) -> list[tuple[str, str]]:
    alike = (enrolments.c[name] == wanted._mapping[name] for name in ("group_id", "zone", "gpu_type", "gpu_count"))
    sibling = sql.select(enrolments.c.id).where(IS_LIVE_CLIENT, *alike).limit(1).scalar_subquery()
    rows = db.execute(sql.select(grants).where(grants.c.enrolment == sibling).order_by(grants.c.position))
    return [(row.host, row.gpu) for row in rows]


def _servers(db: sql.Connection, which: sql.ColumnElement[bool]) -> dict[str, tuple[protocol.Server, ...]]:
    """By enrolment."""
    query = sql.select(grants, hosts.c.hostname, hosts.c.endpoint).join(hosts).join(enrolments).where(which)
    found: dict[str, dict[tuple[str, str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in db.execute(query.order_by(grants.c.position)):
        found[row.enrolment][row.host, row.hostname, row.endpoint].append(row.gpu)
    return {
        enrolment: tuple(protocol.Server(*host, tuple(gpus)) for host, gpus in servers.items())
        for enrolment, servers in found.items()
    }


def _described(db: sql.Connection, which: sql.ColumnElement[bool]) -> list[protocol.Client]:
    servers = _servers(db, which)
    rows = db.execute(sql.select(enrolments).where(which, enrolments.c.client.is_not(None)).order_by("redeemed"))
    return [
        protocol.Client(
            client_id=row.client,
            zone_id=row.zone,
            display_name=row.name,
            gpu_type=row.gpu_type,
            gpu_count=row.gpu_count,
            created_at=moment(row.redeemed),
            updated_at=moment(row.revoked or row.redeemed),
            decommissioned_at=moment(row.revoked),
            servers=servers.get(row.id, ()),
        )
        for row in rows
    ]


def listed(db: sql.Connection, zone_id: str) -> protocol.Clients:
    return protocol.Clients(_described(db, enrolments.c.zone == zones.find(db, zone_id).id if zone_id else sql.true()))


def by_secret(db: sql.Connection, secret: str) -> protocol.Client:
    if found := _described(db, sql.and_(enrolments.c.secret_digest == secret_digest(secret), IS_LIVE_CLIENT)):
        return found[0]
    raise RefusedError(401, "the client is unknown or revoked")


def revoke(db: sql.Connection, client_id: str, now: float) -> protocol.RevokedClient:
    which = enrolments.c.client == client_id
    if not (row := db.execute(sql.select(enrolments.c.revoked).where(which)).first()):
        raise RefusedError(404, f"no client has the id {client_id}")
    tokens.revoke(db, which, now)
    return protocol.RevokedClient(client_id, moment(row.revoked or now))
