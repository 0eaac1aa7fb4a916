"""The pool's registry."""

from typing import Any

import sqlalchemy as sql
from alembic import op

revision = "0004"
down_revision = "0003"


def _required(kind: Any, *names: str) -> list[sql.Column[Any]]:
    return [sql.Column(name, kind, nullable=False) for name in names]


def upgrade() -> None:
    op.create_table(
        "pool_zones",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("name", sql.Text, nullable=False, unique=True),
        *_required(sql.Double, "created"),
        *_required(sql.Text, "targets"),
    )
    op.create_table(
        "pool_hosts",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("zone", sql.Text, sql.ForeignKey("pool_zones.id"), nullable=False),
        sql.Column("secret_digest", sql.Text, nullable=False, unique=True),
        *_required(sql.Text, "hostname", "enrolment", "endpoint", "gpus"),
        *_required(sql.Double, "seen"),
        *_required(sql.BigInteger, "revision"),
        sql.UniqueConstraint("zone", "hostname"),
    )
    op.create_table(
        "pool_enrolments",
        sql.Column("id", sql.Text, primary_key=True),
        *_required(sql.Text, "role"),
        *_required(sql.Double, "created", "expires"),
        *(sql.Column(name, sql.Double) for name in ("revoked", "redeemed")),
        *(sql.Column(name, sql.Text, unique=True) for name in ("token_digest", "client", "secret_digest")),
        *(sql.Column(name, sql.Text, index=True) for name in ("zone", "group_id")),
        *(sql.Column(name, sql.Text) for name in ("minted_by", "owner", "gpu_type", "name")),
        sql.Column("gpu_count", sql.Integer),
    )
    op.create_table(
        "pool_grants",
        sql.Column("enrolment", sql.Text, sql.ForeignKey("pool_enrolments.id"), primary_key=True),
        sql.Column("position", sql.Integer, primary_key=True),
        sql.Column("host", sql.Text, sql.ForeignKey("pool_hosts.id"), nullable=False, index=True),
        *_required(sql.Text, "gpu"),
    )
    op.create_table(
        "pool_loads",
        sql.Column("host", sql.Text, sql.ForeignKey("pool_hosts.id", ondelete="CASCADE"), primary_key=True),
        sql.Column("gpu_type", sql.Text, primary_key=True),
        *_required(sql.Integer, "offered", "idle", "used"),
    )
