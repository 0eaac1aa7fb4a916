import pytest

from tests.chaos import cluster
from tests.chaos.schedule import ROUND_SECONDS, is_long
from tests.support import running_lab


def pytest_addoption(parser):
    parser.addoption("--chaos-seed", type=int, default=57, help="Decides the disturbances' schedule and the work.")
    parser.addoption("--chaos-seconds", type=int, default=ROUND_SECONDS, help="How long the disturbances go on.")


@pytest.fixture(scope="module")
def lab(pytestconfig):
    options = cluster.LONG_OPTIONS if is_long(pytestconfig.getoption("chaos_seconds")) else cluster.OPTIONS
    with running_lab(options) as lab:
        cluster.furnish(lab)
        yield lab
