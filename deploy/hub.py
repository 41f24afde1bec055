"""Make a branch of a Hub repository hold a set of files, in one commit or none."""

import hashlib
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import tenacity
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard, get_token, logging
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import ModelInfo, RepoSibling
from huggingface_hub.utils import disable_progress_bars, parse_ratelimit_headers, validate_repo_id

from deploy.card import CARD_FILE

ATTEMPTS = 5
FIRST_PAUSE = 1.0
CLIENT_ERRORS = (httpx2.HTTPError, OSError, RuntimeError, ValueError)
RATE_WINDOW = 300  # seconds over which the Hub counts requests
# 409 and 412 mean that another commit came first.
PASSING_STATUSES = (408, 409, 412, 429)
# The Hub hides a private repository from a stranger behind any of these.
ABSENT_STATUSES = (401, 403, 404)
# Sent in place of the repository's .gitignore, under which the client would drop files without a word.
IGNORE_NOTHING = "#\n"


class HubRefusal(Exception):
    """Trying again will not help: the name, the token or the request is wrong."""


class HubFailure(Exception):
    """The Hub could not be reached, or kept failing."""


@dataclass(frozen=True)
class LargeFile:
    size: int
    on_disk: Callable[[], AbstractContextManager[Path]]


@dataclass(frozen=True)
class Upload:
    """`manifest` names the small file that holds the large ones' digests, so those need not be read to be compared."""

    small: Mapping[str, bytes]
    large: Mapping[str, LargeFile]
    manifest: str
    listed_in: Callable[[bytes], Collection[str]]  # the files of an earlier manifest
    message: str


@dataclass(frozen=True)
class Outcome:
    url: str
    commit: str | None
    changed: bool
    public: bool


def check_name(repo_id: str) -> None:
    with suppress(HFValidationError):
        validate_repo_id(repo_id)
        if "/" in repo_id:
            return
    raise HubRefusal(
        f"{repo_id!r} is not a Hub repository's id. Write owner/name, in letters, digits, '-', '_' or '.'."
    )


class Repository:
    def __init__(self, repo_id: str, revision: str = "main") -> None:
        check_name(repo_id)
        token = get_token()
        if not token:
            raise HubRefusal("Publishing needs a Hub token with write access. Set HF_TOKEN, or run `hf auth login`.")
        if not (token.isascii() and token.isprintable()):
            raise HubRefusal("The Hub token holds characters that no token has. Check HF_TOKEN.")
        self._id, self._revision, self._token, self._api = repo_id, revision, token, HfApi(token=token)

    def check_token(self) -> None:
        """Refuse a token that cannot publish. A Hub that is down now may be back by the time it is needed."""
        try:
            token = (self._api.whoami().get("auth") or {}).get("accessToken") or {}
            if token.get("role") == "read":
                raise HubRefusal("The Hub token can only read. Set HF_TOKEN to one with write access.")
        except httpx2.HTTPError as error:
            if _status(error) == 401 and not self._may_write():  # a token for one repository names no user
                raise HubRefusal("The Hub rejects the token. Set a valid HF_TOKEN, or run `hf auth login`.") from None

    def card_of(self, repo_id: str) -> dict[str, Any] | None:
        """Another repository's metadata, or None if the Hub shows no such repository."""
        info = self._persist(lambda: self._info(repo_id, None))
        if info is None:
            return None
        return info.card_data.to_dict() if info.card_data else {}

    def update(self, upload: Upload, public: bool) -> Outcome:
        """Every attempt starts from what the Hub holds, so a commit whose answer was lost is not made twice."""
        heads: list[str | None] = []

        def attempt() -> Outcome:
            head = self._info(self._id, self._revision)
            if not _holds(_files(head), upload):
                _check_card(upload.small[CARD_FILE])
            head = head or self._create(public)
            parent, held = head.sha if head else None, _files(head)
            heads.append(parent)
            commit = parent if _holds(held, upload) else self._commit(upload, parent, held)
            return Outcome(
                f"{self._api.endpoint}/{self._id}", commit, commit != heads[0], not head.private if head else public
            )

        return self._persist(attempt)

    def _may_write(self) -> bool:
        with suppress(httpx2.HTTPError):
            self._api.auth_check(self._id, write=True)
            return True
        return False

    def _info(self, repo_id: str, revision: str | None) -> ModelInfo | None:
        try:
            return self._api.model_info(repo_id, revision=revision, files_metadata=True, timeout=60)
        except HfHubHTTPError as error:
            if _status(error) in ABSENT_STATUSES:
                return None
            raise

    def _create(self, public: bool) -> ModelInfo | None:
        self._api.create_repo(self._id, private=not public, exist_ok=True)
        if self._revision != "main":
            self._api.create_branch(self._id, branch=self._revision, exist_ok=True)
        return self._info(self._id, self._revision)

    def _commit(self, upload: Upload, parent: str | None, held: Collection[str]) -> str:
        earlier: Collection[str] = ()
        if upload.manifest in held:
            with tempfile.TemporaryDirectory(prefix="shardquant-") as cache:
                copy = self._api.hf_hub_download(self._id, upload.manifest, revision=parent, cache_dir=cache)
                earlier = upload.listed_in(Path(copy).read_bytes())
        stale = sorted({*earlier} & {*held} - {*upload.small, *upload.large})
        additions = [CommitOperationAdd(name, content) for name, content in upload.small.items()]
        self._send(additions)
        # One at a time, so that a model in object storage needs disk for only its largest file.
        for name, file in upload.large.items():
            with file.on_disk() as path:
                additions.append(addition := CommitOperationAdd(name, path))
                self._send([addition])
                if addition.path_or_fileobj:  # so small that it travels inside the commit
                    addition.path_or_fileobj = path.read_bytes()
        return self._api.create_commit(
            self._id,
            [*additions, *(CommitOperationDelete(name, is_folder=False) for name in stale)],
            commit_message=upload.message,
            revision=self._revision,
            parent_commit=parent,
        ).oid

    def _send(self, additions: list[CommitOperationAdd]) -> None:
        self._api.preupload_lfs_files(self._id, additions, revision=self._revision, gitignore_content=IGNORE_NOTHING)

    def _persist[Result](self, request: Callable[[], Result]) -> Result:
        stop, retry = tenacity.stop_after_attempt(ATTEMPTS), tenacity.retry_if_exception(_may_pass)
        try:
            with _quiet_client():
                return tenacity.Retrying(time.sleep, stop, _pause, retry, reraise=True)(request)
        except CLIENT_ERRORS as error:
            status = _status(error)
            cause = " ".join(str(error.__cause__ if type(error) is RuntimeError and status else error).split())
            cause = cause.replace(self._token, "***").rstrip(".")
            if status in (401, 403):
                remedy = "Check the token's rights, and that the account has storage left."  # also a 403
                raise HubRefusal(f"The token may not write to {self._id} ({cause}). {remedy}") from None
            if not _may_pass(error):
                raise HubRefusal(f"The Hub refused to update {self._id} ({cause}).") from None
        raise HubFailure(f"Publishing to {self._id} failed {ATTEMPTS} times ({cause}). Run the same command again.")


def _may_pass(error: BaseException) -> bool:
    status = _status(error)
    is_refusal = type(error) is ValueError or (400 <= status < 500 and status not in PASSING_STATUSES)
    return isinstance(error, CLIENT_ERRORS) and not is_refusal


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(FIRST_PAUSE * 2.0 ** (state.attempt_number - 1), _pause_asked(error))


def _response(error: BaseException | None) -> httpx2.Response | None:
    """The answer behind an error, which the client may have wrapped."""
    if error is None:
        return None
    return getattr(error, "response", None) or _response(error.__cause__)


def _status(error: BaseException) -> int:
    return getattr(_response(error), "status_code", 0)


def _pause_asked(error: BaseException | None) -> int:
    """Seconds until a rate limit ends. The client waits for that in uploads, but not in commits or other calls."""
    if (response := _response(error)) is None:
        return 0
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    if limit and not limit.remaining:
        return min(limit.reset_in_seconds, RATE_WINDOW) + 1
    return min(int(after), RATE_WINDOW) if after.isdecimal() else 0


def _check_card(card: bytes) -> None:
    """The commit does this too, but only after every data file has been sent."""
    try:
        with suppress(httpx2.HTTPError):
            RepoCard(card.decode()).validate()
    except ValueError as error:
        cause = textwrap.shorten(str(error), 200)  # it lists every licence
        remedy = "Give `shardquant publish` a --license and a --base-model that the Hub knows."
        raise HubRefusal(f"The Hub refuses the model card ({cause}). {remedy}") from None


def _files(head: ModelInfo | None) -> dict[str, RepoSibling]:
    return {file.rfilename: file for file in head.siblings or ()} if head else {}


def _holds(held: Mapping[str, RepoSibling], upload: Upload) -> bool:
    return all(name in held and _is_copy(held[name], content) for name, content in upload.small.items()) and all(
        name in held and held[name].size == file.size for name, file in upload.large.items()
    )


def _is_copy(held: RepoSibling, content: bytes) -> bool:
    if held.lfs:
        return held.lfs.sha256 == hashlib.sha256(content).hexdigest()
    blob = b"blob %d\0" % len(content) + content
    return held.blob_id in (hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest())


@contextmanager
def _quiet_client() -> Iterator[None]:
    """Its warnings about retries quote signed upload URLs, and its bars would litter a log."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            yield
    finally:
        logging.set_verbosity(level)
