"""Stop one job at each step of its delivery in turn. Run it with `-m`, as `MODULE kill|full EARLIER JOB_JSON`.

Step N leaves `EARLIER-N`, which began as a copy of EARLIER. A job to kill is a fork, so imports and kernels load once.
"""

import errno
import gc
import json
import os
import shutil
import signal
import sys
from functools import partial
from itertools import count

from pipeline import Job, quantize

CHANGES = ("os.rename", "os.remove", "shutil.rmtree")


class Stopper:
    """Counts the changes inside one folder, and stops the job at one of them."""

    def __init__(self, how):
        self.how, self.output, self.steps_left = how, None, -1
        sys.addaudithook(self.hook)

    def hook(self, event, arguments):
        is_write = event == "open" and "w" in str(arguments[1])
        if (event in CHANGES or is_write) and any(f"{path}/".startswith(f"{self.output}/") for path in arguments[:2]):
            self.steps_left -= 1
            if self.steps_left == -1 and self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif self.steps_left == -1:
                raise OSError(errno.ENOSPC, "No space left on device")

    def status(self, job, step):
        """None if the job ends before that step."""
        self.output, self.steps_left = job.output, step
        try:
            quantize(job, quiet=True)
        except OSError as error:
            return error.errno
        return 0 if self.steps_left < 0 else None


def forked(work):
    if (child := os.fork()) == 0:
        try:
            os._exit(work() is not None)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) or None


def main(how, earlier, settings):
    """Prints each job's exit status, until one ends before the step that was to stop it."""
    stopper, settings = Stopper(how), json.loads(settings) | {"executor": "process"}
    quantize(Job(output=f"{earlier}-first", **settings), quiet=True)
    gc.freeze()  # or each fork's collector would copy every page
    for step in count():
        stopped = partial(stopper.status, Job(output=shutil.copytree(earlier, f"{earlier}-{step}"), **settings), step)
        if (status := forked(stopped) if how == "kill" else stopped()) is None:
            return
        print(status, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
