"""What a cluster that reports only totals has given to others."""

import sqlalchemy as sql
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("clusters", sql.Column("used_by_others", sql.Text))
