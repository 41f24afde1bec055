from contextlib import nullcontext

import pytest

from pipeline.checkpoints import opening
from tests.support import checkpoints


@pytest.fixture(autouse=True)
def builders_in_this_process(monkeypatch):
    """Which saves importing torch for each job. Commands still start a process for them."""
    from pipeline.checkpoints.building import build

    monkeypatch.setattr(opening, "isolated", lambda make, label: nullcontext(lambda work, order: work(build, order)))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small Llama that no test may change."""
    return checkpoints.llama(tmp_path_factory.mktemp("checkpoint"))
