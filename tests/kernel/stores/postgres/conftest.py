import pytest

from foldline.kernel.stores.postgres import client
from support.postgres import Cluster, scratch_database, server_programs


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture(scope="session")
def private_servers(postgres_url):
    if not server_programs():
        pytest.skip("PostgreSQL's server programs are not installed")


@pytest.fixture(scope="session")
def cluster(private_servers):
    """A server that tests may restart, and give roles to."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def url(cluster):
    with scratch_database(cluster.url) as url:
        yield url


@pytest.fixture
def impatient(monkeypatch):
    """Stores give up on a server after a second."""
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 1.0)
