import gc
import os

import pytest
from threadpoolctl import threadpool_limits

from pipeline.data import builtin, samples
from pipeline.planning import costs
from pipeline.workers.resources import Cost
from shards.inference.chained_model import ChainSession
from tests.support import graphs, services
from tests.support.helpers import SHORT, digests, run, write_rows

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command that a test runs would compile the product again
threadpool_limits(1)  # the other cores have tests of their own
gc.set_threshold(50_000)  # as the command does
SHARED_SERVERS = {"s3", "cluster", "server", "browser"}  # their fixtures


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A small decoder that no test may change."""
    return graphs.decoder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.parquet", graphs.token_rows(96, 128))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with services.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, s3):
    """A head with no cores, and two nodes of one core each."""
    with services.ray_cluster(tmp_path_factory.mktemp("cluster"), s3.environment) as running:
        running.add_node()
        running.add_node()
        yield running


@pytest.fixture(scope="session")
def clean_digests(tmp_path_factory, model, data):
    """Of a run with `SHORT` settings that nothing disturbed."""
    output = tmp_path_factory.mktemp("clean") / "out"
    run(model, output, data, **SHORT)
    return digests(output)


@pytest.fixture
def short_gate(monkeypatch):
    """For tests of other things than the gate, whose rows would be three quarters of a small job's work."""
    for module in (builtin, samples):
        monkeypatch.setattr(module, "GATE_TOKENS", 1024)


@pytest.fixture
def no_room(monkeypatch):
    """No worker can load a model whole, and a shard is one weight. Gives the sizes of the shards that are run."""
    sizes, advance = [], ChainSession._advance

    def recorded(self, program, runs):
        sizes.append(sum(tensor.nbytes for tensor in program.tensors))
        advance(self, program, runs)

    monkeypatch.setattr(costs, "whole_model_cost", lambda size: Cost(2**60))
    monkeypatch.setattr(costs, "chained_shard_bytes", lambda worker_bytes: 1)
    monkeypatch.setattr(ChainSession, "_advance", recorded)
    return sizes


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server run in one process, in their order, and the others beside them."""
    for item in items:
        if SHARED_SERVERS & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("servers"))
        if {"hub", *SHARED_SERVERS} & set(item.fixturenames):
            item.add_marker(pytest.mark.servers)


def pytest_addoption(parser):
    parser.addoption("--trials", type=int, default=3, help="how many seeded kill trials to run")
