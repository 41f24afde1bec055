"""One job with model, data, work store and output on a local S3 server, and the same job on disk."""

import argparse
import os
import tempfile
from pathlib import Path

import psutil

from benchmarks.measure import GIB, LIKE_FOR_LIKE, SHARDQUANT, fresh, measure
from tests.support.helpers import digests
from tests.support.proxy import proxy_for
from tests.support.services import s3_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--direct", action="store_true", help="without the proxy that counts the bytes read")
    options = parser.parse_args()
    output = fresh(options.model.with_name("benchmark-output"))
    local = measure(
        [*SHARDQUANT, "quantize", options.model, output, "--calibration", options.calibration, *LIKE_FOR_LIKE]
    )
    print(f"disk: {local.seconds:.1f} s, {local.largest_process / GIB:.2f} GiB, {local.whole_job / GIB:.2f} GiB in all")
    expected = digests(output)
    with (
        tempfile.TemporaryDirectory(dir=output.parent) as folder,
        s3_server(Path(folder)) as s3,
        proxy_for(s3) as proxy,
    ):
        url = s3.folder(model=options.model, data=options.calibration)
        os.sync()  # or the upload would still be going to disk during the run
        (server,) = psutil.Process().children()
        before = sum(server.cpu_times()[:2])
        os.environ.update(s3.environment if options.direct else proxy.environment)
        run = measure(
            [*SHARDQUANT, "quantize", f"{url}/model", f"{url}/out", "--calibration", f"{url}/data", *LIKE_FOR_LIKE]
        )
        print(f"S3: {run.seconds:.1f} s ({run.seconds / local.seconds - 1:+.1%}), {run.largest_process / GIB:.2f} GiB")
        print(f"the server took {sum(server.cpu_times()[:2]) - before:.0f} core-seconds of the same machine")
        print("same bytes:", s3.digests(f"{url}/out") == expected)
        if not options.direct:
            size = sum(path.stat().st_size for path in options.model.glob("model.onnx*"))
            print(f"source bytes read: {proxy.read_under(f'{url}/model') / size:.3f} times the model")


if __name__ == "__main__":
    main()
