import os

import pytest

from tests import graphs
from tests.helpers import write_rows

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)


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
