import json
import shutil
import zipfile

import numpy as np
import pytest

from pipeline import GateError, InputError, package
from tests.support import graphs
from tests.support.helpers import RTN, cli, logits, report_of, run


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, model):
    home = tmp_path_factory.mktemp("outputs")
    for bits in (4, 8):
        run(model, home / f"q{bits}", method="rtn", bits=bits)
    run(model, home / "other/Q4", **RTN)
    return home / "q4", home / "q8", home / "other/Q4"


def test_the_zip_ranks_its_models_and_each_runs(outputs, tmp_path):
    result = cli("package", *outputs, tmp_path / "new/all.zip", "--allow-unvalidated")
    assert result.returncode == 0, result.stderr
    shutil.unpack_archive(tmp_path / "new/all.zip", tmp_path)
    listed = json.loads((tmp_path / "ranking.json").read_text())
    assert listed["comparable"]
    assert [(row["rank"], row["model"]) for row in listed["ranking"]] == [(1, "q8"), (2, "q4"), (None, "Q4-2")]
    assert listed["ranking"][0]["kl"] == report_of(outputs[1])["validation"]["kl"]
    table = [line for line in (tmp_path / "README.md").read_text().splitlines() if line.startswith("|")]
    assert [line.count("|") for line in table] == [9] * 5
    for output, name in zip(outputs, ("q4", "q8", "Q4-2"), strict=True):
        assert np.array_equal(logits(tmp_path / name, [5, 6]), logits(output, [5, 6]))
        assert (tmp_path / name / "report.html").read_bytes() == (output / "report.html").read_bytes()


def test_figures_from_another_float_model_are_marked_as_not_comparable(outputs, tmp_path, out):
    run(graphs.decoder(tmp_path / "m", layers=1, seed=1), out, method="rtn")
    assert not package([outputs[0], out], tmp_path / "a.zip")["comparable"]
    assert b"the order means little" in zipfile.ZipFile(tmp_path / "a.zip").read("README.md")


def test_a_refused_output_leaves_the_earlier_zip(outputs, tmp_path, out):
    archive = tmp_path / "zips/a.zip"
    package(outputs[:1], archive)
    earlier = archive.read_bytes()
    (data,) = shutil.copytree(outputs[0], out).glob("*.data")
    data.write_bytes(data.read_bytes()[::-1])
    for output, cause in ((out, "has changed"), (outputs[2], "--allow-unvalidated")):
        with pytest.raises(GateError, match=cause):
            package([outputs[1], output], archive)
    assert list(archive.parent.iterdir()) == [archive] and archive.read_bytes() == earlier
    package(outputs[:1], archive)
    assert archive.read_bytes() == earlier


def test_bad_arguments_are_named_and_harm_nothing(outputs, tmp_path, model):
    (tmp_path / "mine.zip").write_text("precious")
    for sources, archive, cause in (
        (outputs[:1], outputs[1], r"Name a \.zip"),
        (outputs[:1], tmp_path / "mine.zip", "not a shardquant package"),
        ([model], tmp_path / "a.zip", r"holds no report\.json"),
    ):
        with pytest.raises(InputError, match=cause):
            package(sources, archive)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
