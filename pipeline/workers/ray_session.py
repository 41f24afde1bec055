"""Join a Ray cluster, or start a private Ray that listens on loopback and calls no outside address."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from pipeline.redaction import redacted
from pipeline.version import build
from pipeline.workers.resources import Node
from shards.errors import InputError

OBJECT_STORE_BYTES = 100 * 2**20  # only descriptions of tasks pass through it
SHORT_FOLDERS, LONGEST_PARENT = ("/tmp", "/var/tmp", "/dev/shm"), 26
DRIVER_SETTINGS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would answer SIGTERM with a stack dump
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
EMBEDDED_SETTINGS = DRIVER_SETTINGS | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on 127.0.0.1
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine
    # Nothing reads these without a dashboard, and they take time from the workers.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@contextmanager
def joined() -> Iterator[None]:
    """The cluster that `RAY_ADDRESS` names, or the one that the caller is already on."""
    with _environment(DRIVER_SETTINGS):
        import ray

        # Nodes that share a disk each unpack the job's folder again as it connects, so our code is read before that.
        import pipeline.workers.ray_pool  # noqa: F401

        build()
        if ray.is_initialized():
            yield
            return
        address = redacted(os.environ["RAY_ADDRESS"])
        if address.startswith("http"):
            raise InputError(f"RAY_ADDRESS is a dashboard, {address}. Use `ray job submit`, or the head's HOST:6379.")
        try:
            with patch("ray._private.utils.set_sigterm_handler"):
                ray.init(logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            cause = redacted(str(error).strip().partition("\n")[0])
            raise InputError(f"Ray at {address} cannot be joined ({cause}). Check RAY_ADDRESS and the token.") from None
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def embedded(node: Node) -> Iterator[None]:
    with ExitStack() as stack:
        home = Path(stack.enter_context(_short_folder()))
        # Without this file, the head asks every cloud's metadata address which cloud it is on.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        stack.enter_context(_environment(EMBEDDED_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        import ray

        stack.enter_context(_settings_reread())
        stack.callback(_interrupts_deferred()(ray.shutdown))
        homes = {name: os.environ.get(name, os.environ.get("HOME", str(home))) for name in ("HOME", "USERPROFILE")}
        with _environment(dict.fromkeys(homes, str(home))), _interrupts_deferred():
            ray.init(
                address="local",
                num_cpus=node.cores,
                num_gpus=node.gpus,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env={"env_vars": homes},
                logging_level=logging.ERROR,
                log_to_driver=False,
                _memory=node.memory,
                _temp_dir=str(home),
            )
        yield


def _short_folder() -> tempfile.TemporaryDirectory[str]:
    """Ray keeps its sockets there, and a socket's path has a length limit."""
    for parent in (os.environ.get("RAY_TMPDIR"), tempfile.gettempdir(), *SHORT_FOLDERS):
        if parent and len(os.fsencode(parent)) <= LONGEST_PARENT:
            with suppress(OSError):
                return tempfile.TemporaryDirectory(prefix="sq-", dir=parent, ignore_cleanup_errors=True)
    raise InputError(
        f"Ray needs a folder that it can write to, with a path of at most {LONGEST_PARENT} characters. "
        "Set RAY_TMPDIR to one, or pass --executor process."
    )


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A Ray that is half started or half stopped cannot be shut down, and would leave processes behind."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM) * in_main_thread
    }
    try:
        with patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _settings_reread() -> Iterator[None]:
    """Ray reads some of the settings only once, which is too early if the caller has imported or used it."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    with patch.multiple("ray._private.ray_constants", ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False):
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
