"""What a release stored must open in every later one. `stored/VERSION.tar.xz` was written by that release."""

import shutil
import tarfile

import numpy as np
import pytest

from pipeline import Job, Report
from pipeline.jobfile import read_settings
from shards import solving
from tests.support import recipes
from tests.support.helpers import ROOT, RTN, digests, run

OLDER_GPTQ = ("0.1.0", "0.2.0", "0.3.0")


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(folder := tmp_path / request.param.name.removesuffix(".tar.xz"), filter="data")
    return folder


def test_its_reports_and_job_file_open(stored):
    assert Report.model_validate_json((stored / "passed-report.json").read_bytes()).validation.passed
    assert Job(**read_settings(str(stored / "job.yaml"))).method == "gptq"


def test_its_finished_job_is_still_finished(stored):
    before = digests(stored / "rtn", "*")
    assert run(stored / "model", stored / "rtn", max_kl=1.0, **RTN).shardquant == stored.name
    assert digests(stored / "rtn", "*") == before


def test_its_solved_shards_are_stitched_and_validated(stored, monkeypatch):
    before = digests(stored / "rtn", "*.data")
    shutil.rmtree(stored / "rtn")
    monkeypatch.delattr(solving, "solve")
    assert run(stored / "model", stored / "rtn", method="rtn").status == "passed"
    assert digests(stored / "rtn", "*.data") == before


def test_its_gptq_shards_are_reused_unless_their_recipe_is_older(stored):
    shutil.rmtree(stored / "gptq")
    report = run(stored / "model", stored / "gptq", stored / "rows.parquet", validate=False)
    assert {shard.resumed for shard in report.shards} == {stored.name not in OLDER_GPTQ}


@pytest.mark.parametrize("job", recipes.JOBS)
def test_a_methods_bytes_change_only_with_its_recipe(tmp_path, job):
    recorded = np.load(recipes.RECORDED)
    assert recipes.key_of(job) in recorded, "The recipe is new. Record it with `python -m tests.support.recipes`."
    # Another processor rounds a few near ties the other way.
    same = np.isclose(recipes.sample_of(job, tmp_path), recorded[recipes.key_of(job)], rtol=1e-3, atol=0).mean(axis=1)
    assert same.min() >= 0.98, (
        "Raise the method's recipe in algorithms/methods/registry.py, or stored shards would be reused."
    )
