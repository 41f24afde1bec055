"""Run a generator in a fresh process, whose memory is then its own, and is all given back.

`multiprocessing` would import the caller's script a second time.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pipeline.errors import JobError
from shards.errors import InputError

Item = TypeVar("Item")


def isolated(work: Callable[[], Iterator[Item]], label: str) -> Iterator[Item]:
    """What `work` yields or raises. It must be something that can be pickled."""
    command, environment = [sys.executable, "-P", "-m", __name__], {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
    ) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                pickle.dump(work, child.stdin)
            while not isinstance(item := pickle.load(child.stdout), StopIteration):
                if isinstance(item, Exception):
                    raise item
                yield item
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise JobError(
                f"The process that ran {label} ended with status {child.wait()}. It may have run out of memory."
            ) from None
        finally:
            child.kill()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    with os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)  # what a library prints must stay out of the channel

        def send(item: Any) -> None:
            pickle.dump(item, channel)
            channel.flush()

        try:
            for item in pickle.load(sys.stdin.buffer)():
                send(item)
        except InputError as error:
            send(error)
        except Exception as error:  # the runtime's own classes cannot be pickled
            send(JobError(f"{type(error).__name__}: {error}"))
        else:
            send(StopIteration())


if __name__ == "__main__":
    _serve()
