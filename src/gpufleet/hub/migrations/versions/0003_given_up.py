"""From when a silent cluster's instances are replaced."""

import sqlalchemy as sql
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("clusters", sql.Column("given_up", sql.Double))
