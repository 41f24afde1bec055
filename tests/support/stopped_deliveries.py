"""Stop one job at each step of its delivery in turn. Run it with `-m`, as `MODULE kill|full EARLIER JOB_JSON`.

Step N leaves `EARLIER-N`, which began as a copy of EARLIER. Each job is a fork, so imports and kernels load once.
"""

import errno
import json
import os
import shutil
import signal
import sys
from itertools import count

from pipeline import Job, quantize

CHANGES = ("os.rename", "os.remove", "shutil.rmtree")


def stop_at(step, how, output):
    steps = count()

    def hook(event, arguments):
        is_write = event == "open" and "w" in str(arguments[1])
        is_inside = any(f"{argument}/".startswith(f"{output}/") for argument in arguments[:2])
        if (event in CHANGES or is_write) and is_inside and next(steps) == step:
            os.close(os.open(f"{output}.hit", os.O_CREAT))
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(hook)


def main(how, earlier, settings):
    """Prints each job's exit status, until one ends before the step that was to stop it."""
    quantize(Job(output=f"{earlier}-first", executor="process", **json.loads(settings)), quiet=True)
    for step in count():
        output = shutil.copytree(earlier, f"{earlier}-{step}")
        if (child := os.fork()) == 0:
            stop_at(step, how, output)
            try:
                quantize(Job(output=output, executor="process", **json.loads(settings)), quiet=True)
            except OSError as error:
                os._exit(error.errno)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if not os.path.exists(f"{output}.hit"):  # noqa: PTH110
            sys.exit(status)
        print(status, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
