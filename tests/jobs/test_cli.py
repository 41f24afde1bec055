import json
import os
import pty
import shutil
import subprocess
from contextlib import suppress

import pytest

from pipeline import InputError, Job
from pipeline.jobfile import read_settings
from tests.support import graphs
from tests.support.helpers import COMMAND, RTN, cli, digests, report_of, run


def test_flags_yaml_and_python_give_the_same_model(model, data, tmp_path):
    run(model, tmp_path / "python", data, bits=8, symmetric=True, samples=4, validate=False)
    flags = cli(
        "quantize",
        model,
        tmp_path / "flags",
        "--calibration",
        data,
        *["--bits", "8", "--symmetric", "--samples", "4", "--no-validate"],
    )
    settings = {
        "model": model,
        "output": tmp_path / "yaml",
        "calibration": data,
        "bits": 4,
        "symmetric": "yes",
        "samples": 4,
    }
    (tmp_path / "job.yaml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
    configured = cli("quantize", "--config", tmp_path / "job.yaml", "--bits", "8", "--no-validate")
    assert (flags.returncode, configured.returncode) == (0, 0)
    assert digests(tmp_path / "python") == digests(tmp_path / "flags") == digests(tmp_path / "yaml")


def test_a_log_gets_plain_lines_and_a_summary(model, out):
    result = cli("quantize", model, out, "--method", "rtn")
    assert "Quantizing: 4/4" in result.stderr
    assert "\x1b" not in result.stderr
    assert f"KL {report_of(out)['validation']['kl']:.4f}" in result.stdout
    assert str(out) in result.stdout
    assert str(model) not in (out / "report.json").read_text()


def test_a_terminal_gets_bars(model, out):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "quantize", model, out, "--method", "rtn"], stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    assert "━" in shown.decode()


def test_plan_needs_no_weights_and_predicts_the_output(model, data, tmp_path, out):
    graph_only = shutil.copytree(model, tmp_path / "graph", ignore=shutil.ignore_patterns("weights.bin"))
    plan = json.loads(cli("plan", graph_only, "--json").stdout)
    report = run(model, out, data, samples=2, validate=False)
    assert plan["output_bytes"] == pytest.approx(report.output_bytes, rel=0.03)
    assert [shard["weights"] for shard in plan["shards"] if shard["weights"]] == [
        shard.weights for shard in report.shards
    ]
    text = cli("plan", graph_only).stdout
    assert len(plan["float_weights"]) == 9
    assert all(weight["name"] in text and weight["reason"] in text for weight in plan["float_weights"])


def test_plan_sizes_a_fleet_for_a_70b_graph(tmp_path):
    graphs.llama_shapes(tmp_path, 80, 8192, 28672)
    one, eight, small = (
        json.loads(cli("plan", tmp_path, "--json", "--fleet", f"cores=16,gflops=50,{more}").stdout)
        for more in ("memory=64GiB", "memory=64GiB,nodes=8", "memory=11GiB")
    )
    assert one["source_bytes"] == pytest.approx(4 * 70.55e9, rel=0.001)
    assert len(one["shards"]) == 82 < len(small["shards"])
    assert small["peak_memory_bytes"] <= 11 * 2**30 < one["peak_memory_bytes"]
    assert 5 < one["seconds"] / eight["seconds"] <= 8
    assert cli("plan", tmp_path, "--fleet", "cores=16").returncode == 2


def test_clean_removes_the_checkpoints_and_nothing_else(model, tmp_path, out):
    run(model, out, work=tmp_path, **RTN)
    delivered = digests(out, "*")
    assert len(list(tmp_path.iterdir())) == 2
    assert cli("clean", out, "--work", tmp_path).returncode == 0
    assert list(tmp_path.iterdir()) == [out]
    assert digests(out, "*") == delivered


def loaded(tmp_path, content):
    (tmp_path / "job.yaml").write_bytes(content)
    return Job(**read_settings(str(tmp_path / "job.yaml")))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_file_may_be_saved_in_any_usual_way(tmp_path, encoding):
    text = (
        "# nightly\r\nModel: m\r\n\r\noutput: 2027\r\nblock-size: '64'\r\nmethod: RTN\r\nno-validate: true\r\nwork:\r\n"
    )
    assert loaded(tmp_path, text.encode(encoding)) == Job("m", "2027", block_size=64, **RTN)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("blok_size: 32", "did you mean 'block_size'"),
        ("bits: 4\nbits: 8", "line 4: bits is set twice"),
        ("bits: [4]", "one value"),
        ("bits: 4\n  : x: :", "not valid YAML"),
        ("max_kl: .nan", "--max-kl cannot be"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("#" * 70_000, "over 65536 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_job_file_is_explained(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, f"model: m\noutput: o\n{lines}".encode())
