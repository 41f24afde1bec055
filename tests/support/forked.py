"""Run the command in a fork of a process that has already imported it, which saves a second each time."""

import multiprocessing
import os
import subprocess
import sys
import tempfile

PRELOADED = ["pipeline.cli", "pipeline.quantization", "pipeline.preview", "pipeline.data.tokens", "tests.support.warm"]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED)


def run_command(words, cwd=None, timeout=300):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        child = CONTEXT.Process(target=_main, args=(words, cwd, dict(os.environ), stdout.name, stderr.name))
        child.start()
        child.join(timeout)
        child.kill()
        return subprocess.CompletedProcess(words, child.exitcode, stdout.read(), stderr.read())


def _main(words, cwd, environment, *files):
    from pipeline.cli import main

    for descriptor, name in enumerate(files, 1):
        os.dup2(os.open(name, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    sys.argv[1:] = words
    main()
