"""Gives waiting instances the room that there is, oldest request first."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sql

from gpufleet.hub.dispatch import ledger, placement
from gpufleet.hub.dispatch.placement import Offer, Site
from gpufleet.hub.dispatch.tables import Refusal, Row, State, clusters, instances, requests, reservations

REFUSED = "refused"

_SITES = sql.select(
    *clusters.c["name", "region", "attributes", "registration", "heartbeat", "seen", "used_by_others"]
).order_by("name")
_RESERVED = sql.select(
    *reservations.c["cluster", "gpu", "node"], sql.func.sum(reservations.c.gpus).label("gpus")
).group_by(*reservations.c["cluster", "gpu", "node"])
_REQUESTS = sql.select(*requests.c["id", "kind", "is_chart", "needs", "refusals", "waiting_for"])
_WAITING = _REQUESTS.where(
    requests.c.id.in_(sql.select(instances.c.request).where(instances.c.state == State.QUEUED))
).order_by(requests.c.created)


def sites(db: sql.Connection) -> list[Site]:
    found = {row.name: Site(*row) for row in db.execute(_SITES)}
    for row in db.execute(_RESERVED):
        if row.cluster in found:
            found[row.cluster].reserved.setdefault(row.gpu, {})[row.node] = row.gpus
    return list(found.values())


def place_new(db: sql.Connection, request: str, known: Sequence[Site], now: float) -> None:
    _place(db, db.execute(_REQUESTS.where(requests.c.id == request)).one(), known, now)


def place_waiting(db: sql.Connection, now: float) -> None:
    waiting = db.execute(_WAITING).all()
    known = sites(db) if waiting else []
    # Room only shrinks in a pass, so what did not fit once need not be tried again.
    stuck: dict[bytes, str] = {}
    for request in waiting:
        alike = msgspec.json.encode((request.needs, request.is_chart, request.refusals))
        if alike in stuck:
            _explain(db, request, stuck[alike])
        elif reason := _place(db, request, known, now):
            stuck[alike] = reason


def _place(db: sql.Connection, request: Row, known: Sequence[Site], now: float) -> str:
    """Returns why some of its instances still wait, if any do."""
    rows = ledger.select(db, instances.c.request == request.id, instances.c.state == State.QUEUED)
    offers, reason = placement.offers(known, request.needs, is_chart=request.is_chart)
    refusals: dict[str, Refusal] = {
        cluster: each for cluster, each in request.refusals.items() if each.until is None or each.until > now
    }
    if offers and all(each.site.name in refusals and refusals[each.site.name].until is None for each in offers):
        ledger.end(db, rows, State.FAILED, now, cause=REFUSED, log=_obstacles(offers, refusals, now))
        return ""
    willing = [each for each in offers if each.site.name not in refusals and each.site.state(now) == "Ready"]
    for each in placement.place(willing, len(rows)):
        ledger.offer(db, request, rows[: len(each.seats)], each, now)
        rows = rows[len(each.seats) :]
    if rows:
        reason = reason or _obstacles(offers, refusals, now)
        _explain(db, request, reason)
    return reason


def _obstacles(offers: Sequence[Offer], refusals: dict[str, Refusal], now: float) -> str:
    def obstacle(site: Site) -> str:
        if site.name in refusals:
            return f"{site.name} refused: {refusals[site.name].reason}"
        state = site.state(now)
        return f"{site.name} has no room" if state == "Ready" else f"{site.name} is {state}"

    return "; ".join(list(dict.fromkeys(obstacle(each.site) for each in offers))[:10])


def _explain(db: sql.Connection, request: Row, reason: str) -> None:
    if reason != request.waiting_for:
        db.execute(requests.update().where(requests.c.id == request.id).values(waiting_for=reason))
