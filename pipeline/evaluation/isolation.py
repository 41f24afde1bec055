"""Keep an object in a fresh process, whose memory is then its own, and is all given back.

`multiprocessing` would import the caller's script a second time.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.errors import JobError
from shards.errors import InputError


@contextmanager
def isolated(make: Callable[[], Any], label: str) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives `ask(work, *arguments)`, which yields or raises what `work(make(), *arguments)` does. All are pickled."""
    command, environment = [sys.executable, "-P", "-m", __name__], {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment)

    def ask(work: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
        assert child.stdin and child.stdout
        try:
            pickle.dump((make, work, arguments), child.stdin)
            child.stdin.flush()
            while not isinstance(item := pickle.load(child.stdout), StopIteration):
                if isinstance(item, Exception):
                    raise item
                yield item
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            raise JobError(
                f"The process that ran {label} ended with status {child.wait()}. It may have run out of memory."
            ) from None

    try:
        yield ask
    finally:
        child.kill()
        child.communicate()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    with os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)  # what a library prints must stay out of the channel

        def send(item: Any) -> None:
            pickle.dump(item, channel)
            channel.flush()

        try:
            subject = None
            while True:  # until the parent ends it
                make, work, arguments = pickle.load(sys.stdin.buffer)
                subject = subject or make()
                for item in work(subject, *arguments):
                    send(item)
                send(StopIteration())
        except InputError as error:
            send(error)
        except Exception as error:  # the runtime's own classes cannot be pickled
            send(JobError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve()
