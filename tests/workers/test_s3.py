import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import graphs
from tests.support.helpers import SHORT_FLAGS, cli, digests, initializer
from tests.support.proxy import FAULTS, proxy_for

# The product's own retries are under test, so the client's are off, and it gives up on a stall quickly.
IMPATIENT = {"AWS_MAX_ATTEMPTS": "1", "FSSPEC_S3": json.dumps({"config_kwargs": {"read_timeout": 1.5}})}


@pytest.fixture
def url(s3, model, data):
    return s3.folder(model=model, data=data)


@pytest.fixture
def proxy(s3):
    with proxy_for(s3) as running:
        yield running


def quantize(url, environment, *flags):
    return cli(
        "quantize", f"{url}/model", f"{url}/out", "--calibration", f"{url}/data", *SHORT_FLAGS, *flags, env=environment
    )


def test_all_on_s3_gives_the_same_bytes_and_reruns_as_a_no_op(s3, url, clean_digests):
    assert quantize(url, s3.environment).returncode == 0
    assert s3.digests(f"{url}/out") == clean_digests
    assert "Nothing to do" in quantize(url, s3.environment).stderr
    assert s3.client.du(f"{url}/out.work")
    assert cli("clean", f"{url}/out", env=s3.environment).returncode == 0
    assert not s3.client.du(f"{url}/out.work")


def test_disk_and_s3_can_be_mixed(s3, url, model, out, tmp_path, clean_digests):
    flags = ["--calibration", f"{url}/data/*.parquet", *SHORT_FLAGS]
    assert cli("quantize", model, out, "--work", f"{url}/work", *flags, env=s3.environment).returncode == 0
    assert cli("quantize", model, f"{url}/out", "--work", tmp_path, *flags, env=s3.environment).returncode == 0
    assert digests(out) == s3.digests(f"{url}/out") == clean_digests


def test_weights_are_read_once_and_data_only_as_needed(s3, proxy, tmp_path):
    model = graphs.decoder(tmp_path / "m", inner=2048)
    noise = [np.random.default_rng(row).bytes(2000) for row in range(4000)]
    pq.write_table(pa.table({"noise": noise, "input_ids": graphs.token_rows(4000, 512)}), tmp_path / "d.parquet", 100)
    url = s3.folder(model=model, data=tmp_path / "d.parquet")
    assert quantize(url, proxy.environment).returncode == 0
    # The tied table is also read by the head's shard, which calibrates it.
    once = (model / "weights.bin").stat().st_size + initializer(model, "head").nbytes
    assert 1 <= proxy.read_under(f"{url}/model/weights") / once < 1.05
    assert 0 < proxy.read_under(f"{url}/data/") < (tmp_path / "d.parquet").stat().st_size / 25


def test_errors_cuts_and_stalls_are_retried(s3, url, proxy, clean_digests):
    proxy.misbehave(share=0.1, seed=0)
    result = quantize(url, proxy.environment | IMPATIENT)
    assert result.returncode == 0, result.stderr
    assert all(proxy.faults[fault] for fault in FAULTS)
    assert s3.digests(f"{url}/out") == clean_digests


def test_an_outage_is_a_clear_failure_that_resumes(s3, url, proxy, clean_digests):
    proxy.choose_fault = lambda method, path: 503 if method == "PUT" and "/9-13." in path else None
    failed = quantize(url, proxy.environment | IMPATIENT)
    assert failed.returncode == 1
    assert "failed 6 times" in failed.stderr.splitlines()[-1]
    assert "Traceback" not in failed.stderr
    assert not s3.client.find(f"{url}/out/")
    assert "Resuming: 3 of 4" in quantize(url, s3.environment).stderr
    assert s3.digests(f"{url}/out") == clean_digests


@pytest.mark.parametrize("fault", ["wrong key", "no key", "missing bucket", "read-only"])
def test_unusable_storage_exits_2_before_the_work(s3, url, proxy, fault):
    keys = {
        "wrong key": {"AWS_SECRET_ACCESS_KEY": "wrong"},
        "no key": {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
    }
    if fault == "read-only":
        proxy.choose_fault = lambda method, path: 403 if method == "PUT" else None
    output = "s3://absent/out" if fault == "missing bucket" else f"{url}/out"
    result = cli("quantize", f"{url}/model", output, "--method", "rtn", env=proxy.environment | keys.get(fault, {}))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert ("does not exist" if fault == "missing bucket" else "credentials") in line
    assert not proxy.read_under(f"{url}/model")
    assert not s3.client.exists("absent")


@pytest.mark.parametrize(
    "location",
    [
        "s3://key:hunter2@bucket/m",
        "http://user:hunter2@{}/m.onnx",
        "http://hunter2@{}/m.onnx",
        "http://{}/m.onnx?sig=hunter2",
    ],
)
def test_a_secret_in_a_url_is_not_printed(s3, out, location):
    result = cli(
        "quantize", location.format(f"127.0.0.1:{s3.port}"), out, "--method", "rtn", env=s3.environment | IMPATIENT
    )
    assert result.returncode == 2
    assert re.search("has credentials in it|was refused", result.stderr)
    assert "hunter2" not in result.stdout + result.stderr


def test_a_presigned_link_is_read_and_not_shown(s3, url, model, out, clean_digests):
    link = s3.client.url(f"{url}/data/rows.parquet")
    result = cli("quantize", model, out, "--calibration", link, *SHORT_FLAGS)
    assert result.returncode == 0, result.stderr
    assert digests(out) == clean_digests
    assert link.partition("?")[2] not in result.stderr + (out / "report.json").read_text()


def test_a_text_file_is_streamed_in_growing_requests(s3, proxy, model, tmp_path, out, clean_digests):
    lines = (json.dumps({"input_ids": row, "note": "x" * 100_000}) for row in graphs.token_rows(96, 128))
    (tmp_path / "d.jsonl").write_text("\n".join(lines))
    url = s3.folder(data=tmp_path / "d.jsonl")
    assert (
        cli("quantize", model, out, "--calibration", f"{url}/data", *SHORT_FLAGS, env=proxy.environment).returncode == 0
    )
    assert digests(out) == clean_digests
    assert proxy.faults[None] < 30
    assert proxy.read_under(url) < 0.9 * (tmp_path / "d.jsonl").stat().st_size
