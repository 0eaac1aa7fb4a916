import pytest

from tests.oci.registries import running_registry


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="session")
def locked_registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry"), password=True) as running:
        yield running
