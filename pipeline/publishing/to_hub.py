"""Publish an output to the Hub, with its model card."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import quote

from pydantic import ValidationError

from deploy import hub
from deploy.card import CARD_FILE, Feed, Usage, model_card
from pipeline import units
from pipeline.errors import JobError
from pipeline.job import Job
from pipeline.models.feeders import token_feeder_of
from pipeline.models.origin import Origin, recorded_origin, well_formed
from pipeline.models.source import Source
from pipeline.progress import Progress
from pipeline.publishing.release import Release
from pipeline.redaction import redacted
from pipeline.report import REPORT_FILE, Report
from shards.errors import InputError
from shards.graph import onnx_graph


@dataclass(frozen=True)
class Publication:
    files: dict[str, int]  # each one's size
    card: str
    url: str | None = None  # None after a dry run, as `commit` is
    commit: str | None = None
    changed: bool = False


def check_publishing(job: Job) -> None:
    """Refuse now what would otherwise be refused after hours of work."""
    if not job.validate:
        raise InputError(
            "--publish needs validation, which --no-validate turns off. Leave one out, "
            "or run `shardquant publish --allow-unvalidated` afterwards."
        )
    with _own_errors():
        hub.Repository(job.publish or "").check_token()


def publish(
    output: str | os.PathLike[str],
    repo_id: str,
    *,
    revision: str = "main",
    public: bool = False,
    base_model: str | None = None,
    license: str | None = None,
    allow_unvalidated: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> Publication:
    """Make the Hub repository `repo_id` hold the model in `output` and its card, in one commit or none.

    Raises `GateError` if the model failed validation, had none or has changed since, `InputError` for an unusable
    name or token, and `JobError` if storage or the Hub keep failing.
    """
    release, progress = Release(os.fspath(output), allow_unvalidated), Progress(quiet)
    release.check_data()
    given = _given(base_model, license)
    if not re.fullmatch(r"\w[\w./-]*", revision) or ".." in revision:
        raise InputError(f"--revision cannot be {revision!r}. Give a branch's name.")
    with _own_errors():
        hub.check_name(repo_id)
        repository = None if dry_run else hub.Repository(repo_id, revision)
        origin = _linked(_origin(release, given, repository), release, repo_id, revision)
        card = model_card(release.report.model_dump(), origin, _usage(release, repo_id, revision), units.size)
        small = release.small | {CARD_FILE: card.encode()}
        publication = Publication({name: len(content) for name, content in small.items()} | release.data, card)
        if repository is None:
            return publication
        large = {name: hub.LargeFile(size, partial(release.on_disk, name)) for name, size in release.data.items()}
        upload = hub.Upload(small, large, REPORT_FILE, _listed_in, _commit_message(release.report))
        progress.say(
            f"Updating {repo_id}: {len(publication.files)} files, {units.size(sum(publication.files.values()))}"
        )
        outcome = repository.update(upload, public)
    where = f"{redacted(outcome.url)} ({'public' if outcome.public else 'private'}, {revision})"
    progress.say(f"Published to {where}" if outcome.changed else f"Nothing to publish: {where} holds this model")
    if outcome.changed and (unknown := [key for key in ("base_model", "license") if key not in origin]):
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in unknown)
        progress.say(f"The card is incomplete: `shardquant publish` can fill it in with {flags}")
    return replace(publication, url=outcome.url, commit=outcome.commit, changed=outcome.changed)


def _given(base_model: str | None, license: str | None) -> Origin:
    given = well_formed({"base_model": base_model, "license": license and license.lower()})
    if base_model is not None and "base_model" not in given:
        raise InputError(f"--base-model cannot be {base_model!r}. Give its Hub id, as owner/name.")
    if license is not None and "license" not in given:
        raise InputError(f"--license cannot be {license!r}. Give one of the Hub's identifiers, such as apache-2.0.")
    return given


def _origin(release: Release, given: Origin, repository: hub.Repository | None) -> Origin:
    recorded = recorded_origin(release.folder)
    origin = {key: value for key, value in recorded.items() if key == "base_model" or "license" not in given} | given
    # Only the Hub can tell the id in a config from a relative path.
    base_model = origin.get("base_model") or well_formed({"base_model": release.named_source()}).get("base_model")
    complete = {"base_model", "license"} <= origin.keys()
    if repository and base_model and not complete and (card := repository.card_of(base_model)) is not None:
        origin = ({} if "license" in origin else well_formed(card)) | origin | {"base_model": base_model}
    text = next((name for name in sorted(release.small) if name.lower().startswith("license")), None)
    if text and origin.get("license", "other") == "other":
        origin = well_formed({"license": "other", "license_name": "see-license-file", "license_link": text}) | origin
    return well_formed(origin)


def _linked(origin: Origin, release: Release, repo_id: str, revision: str) -> Origin:
    """A card can name only LICENSE or LICENSE.md, of its own repository. Any other link must be a URL."""
    link = origin.get("license_link")
    if not link or link.startswith("https://") or (link in ("LICENSE", "LICENSE.md") and link in release.small):
        return origin
    home, branch = (repo_id, revision) if link in release.small else (origin.get("base_model"), "main")
    if not home:
        return {key: value for key, value in origin.items() if key != "license_link"}
    return origin | {"license_link": f"https://huggingface.co/{home}/blob/{quote(branch, safe='')}/{link}"}


def _usage(release: Release, repo_id: str, revision: str) -> Usage:
    usage = Usage(repo_id, revision, sorted(release.small), release.graphs, [], "")
    with suppress(InputError):  # the model takes no token ids
        model = onnx_graph.load(release.small[release.graphs[0]], release.graphs[0])
        feeder = token_feeder_of(model, Source(release.folder, {}, {}, release.small))
        feeds = [Feed(spec.name, spec.role, spec.dtype.name, spec.empty_shape) for spec in feeder.inputs]
        is_plain = not feeder.named("given", "kept", "adapter") and not any(spec.axes for spec in feeder.inputs)
        derived = is_plain and all(feed.dtype != "bfloat16" for feed in feeds)
        if derived and len(release.graphs) == 1 and not feeder.fixed_length:
            return replace(usage, feeds=feeds, output=feeder.output)
    return usage


def _listed_in(earlier_report: bytes) -> list[str]:
    with suppress(ValidationError):
        return list(Report.model_validate_json(earlier_report).files)
    return []


def _commit_message(report: Report) -> str:
    quality = "not validated"
    if gate := report.validation:
        quality = f"SNR {gate.outputs.snr_db:.1f} dB" if gate.outputs else f"KL {gate.kl:.3g}"
    return f"Quantize with shardquant ({report.settings['method']}, {quality})"


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except hub.HubRefusal as error:
        raise InputError(redacted(str(error))) from None
    except hub.HubFailure as error:
        raise JobError(redacted(str(error))) from None
