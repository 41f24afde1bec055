"""Join a Ray cluster, or start a private Ray that listens on loopback and calls no outside address."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipeline.fleet import Node
from pipeline.storage import redacted
from shards.errors import InputError

OBJECT_STORE_BYTES = 100 * 2**20  # only descriptions of tasks pass through it
EMBEDDED_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on 127.0.0.1
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def joined() -> Iterator[None]:
    """The cluster that `RAY_ADDRESS` names, or the one that the caller is already on."""
    import ray

    if ray.is_initialized():
        yield
        return
    address = redacted(os.environ["RAY_ADDRESS"])
    if address.startswith("http"):
        raise InputError(
            f"RAY_ADDRESS is {address}, a dashboard. Use `ray job submit`, or give the head's HOST:6379 on a node."
        )
    with _connection():
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            cause = redacted(str(error).strip().partition("\n")[0])
            raise InputError(f"Ray at {address} cannot be joined ({cause}). Check RAY_ADDRESS and the token.") from None
        yield


@contextmanager
def embedded(node: Node) -> Iterator[None]:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sq-", ignore_cleanup_errors=True)))
        # Without this file, the head asks every cloud's metadata address which cloud it is on.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        stack.enter_context(_environment(EMBEDDED_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        import ray

        stack.enter_context(_settings_reread())
        stack.enter_context(_connection())
        homes = {name: str(Path.home()) for name in ("HOME", "USERPROFILE")}
        with _environment(dict.fromkeys(homes, str(home))):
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
                # A socket's path has a length limit, and Ray's own folder is used where ours would pass it.
                _temp_dir=str(home) if len(str(home)) < 40 else None,
            )
        yield


@contextmanager
def _connection() -> Iterator[None]:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        ray.shutdown()
        if on_terminate and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)


@contextmanager
def _settings_reread() -> Iterator[None]:
    """Ray reads two of the settings only once, which is too early if the caller has imported or used it."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    before = ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = before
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
