"""shardquant's command line with every sum in fp32, as on a processor without VNNI. Pass `--executor process`."""

from unittest.mock import patch

from pipeline.cli import main

if __name__ == "__main__":
    with patch("pipeline.workers.process_pool.byte_product", lambda: None):
        main()
