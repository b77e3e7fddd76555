"""Fetching files from the Hugging Face hub into its cache. No call waits for ever."""

import logging
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from uuid import uuid4

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name

from longreach_engine.errors import StartupError
from longreach_engine.system.host import format_bytes

logger = logging.getLogger(__name__)

_UPDATE_CHECK_SECONDS = 3  # how long the hub may take to answer when the cache could serve
_PARALLEL_DOWNLOADS = 8
_MAX_TIMEOUT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Commit:
    repository: str
    sha: str  # also the name of its folder in the cache
    sizes: dict[str, int]  # of its files, in bytes, or 0 if a mirror does not say

    def download(self, names: Collection[str]) -> None:
        missing = [
            name
            for name in names
            if name in self.sizes and not _cached(self.repository, name, revision=self.sha)
        ]
        if not missing:
            return
        size = sum(self.sizes[name] for name in missing)
        amount = f" ({format_bytes(size)})" if size else ""
        logger.info("Downloading %d of the files of %s%s.", len(missing), self.repository, amount)
        download = partial(hub.hf_hub_download, self.repository, revision=self.sha)
        with _explain_errors(self.repository), ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            for name, _ in zip(missing, pool.map(download, missing), strict=True):
                if not name.endswith((".json", ".jinja")):
                    logger.info("Downloaded %s.", name)


def list_commit(repository: str, sha: str | None = None, timeout: float | None = None) -> Commit:
    """`snapshot_download` is not used here, because it lists a repository with no timeout."""
    _cap_timeouts()  # every download starts with a listing
    with _explain_errors(repository):
        timeout = timeout or hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        info = hub.model_info(repository, revision=sha, timeout=timeout, files_metadata=True)
    return Commit(repository, str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()})


def download_latest(repository: str, main_file: str, others: Collection[str]) -> Path:
    """The cache's folder for the newest commit, or for the cached one if the hub fails.

    An update leaves the earlier commit as the cached one, until `mark_complete`.
    """
    cached = _cached(repository, main_file)
    try:
        commit = list_commit(repository, timeout=_UPDATE_CHECK_SECONDS if cached else None)
        if main_file not in commit.sizes:
            raise missing_main_file(repository, main_file, commit.sizes)
        commit.download(others)
        # Asking for `main` moves the cache's ref, which is safe only if it points to nothing yet.
        revision = commit.sha if cached else None
        with _explain_errors(repository):
            return Path(hub.hf_hub_download(repository, main_file, revision=revision)).parent
    except StartupError as error:
        if not cached:
            raise
        _warn_of_cached(repository, error)
        return cached.parent


def download_chosen(repository: str, choose: Callable[[Collection[str]], list[str]]) -> Path:
    """The first of the files that `choose` picks from the newest commit, or from the cache if the hub fails.

    `choose` raises `StartupError` if the names lack what it needs.
    """
    cached = _cached_choice(repository, choose)
    try:
        commit = list_commit(repository, timeout=_UPDATE_CHECK_SECONDS if cached else None)
        commit.download(names := choose(commit.sizes))
        return _snapshots(repository) / commit.sha / names[0]
    except StartupError as error:
        if not cached:
            raise
        _warn_of_cached(repository, error)
        return cached


def _cached_choice(repository: str, choose: Callable[[Collection[str]], list[str]]) -> Path | None:
    """Each choice may have come from another commit, so the cache's `main` cannot say which one has it."""
    for folder in sorted(_snapshots(repository).glob("*"), key=lambda each: -each.stat().st_mtime):
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        with suppress(StartupError):
            return folder / choose(names)[0]
    return None


def _snapshots(repository: str) -> Path:
    with _explain_errors(repository):
        name = repo_folder_name(repo_id=repository, repo_type="model")
    return Path(hub.constants.HF_HUB_CACHE, name, "snapshots")


def _warn_of_cached(repository: str, error: StartupError) -> None:
    if not hub.is_offline_mode():
        cause = _first_line(error.__cause__ or error)
        logger.warning("Using the cached %s, since the hub did not supply it (%s).", repository, cause)


def mark_complete(folder: Path) -> None:
    """Point the cache's `main` to this commit's folder, so that a start with no hub uses it.

    The hub's library can move that ref only to the newest commit, which may have changed during the download.
    """
    ref = folder.parents[1] / "refs" / "main"
    staged = ref.with_name(f"main.{uuid4().hex}")
    try:
        if ref.read_text() != folder.name:
            staged.write_text(folder.name)
            staged.replace(ref)
    except OSError as error:
        logger.warning(
            "Cannot update the cache (%s), so an offline start will use the earlier commit.", error
        )


def missing_main_file(source: str, main_file: str, present: Collection[str]) -> StartupError:
    if "adapter_config.json" in present:
        return StartupError(f"{source} is an adapter. Serve its base model, with --adapter {source}.")
    if main_file == "config.json" and any(name.endswith(".gguf") for name in present):
        return StartupError(f"{source} holds GGUF files. Choose one, as in {source}:Q4_K_M.")
    return StartupError(f"{source} has no {main_file}. Check the name.")


def _cap_timeouts() -> None:
    """The environment sets these, and the hub's HTTP client overflows on one of over 24 days."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(hub.constants, name, min(getattr(hub.constants, name), _MAX_TIMEOUT_SECONDS))


def _cached(repository: str, name: str, revision: str | None = None) -> Path | None:
    with _explain_errors(repository):
        path = hub.try_to_load_from_cache(repository, name, revision=revision)
    return Path(path) if isinstance(path, str) else None


@contextmanager
def _explain_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise StartupError(f"{repository} is neither a folder nor a hub name such as owner/model.") from error
    except hub_errors.GatedRepoError as error:
        raise StartupError(
            f"{repository} is gated: accept its terms on the hub, and set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's library lets its HTTP client's errors through
        raise StartupError(
            f"{repository} is not a folder, and the hub did not supply it ({_first_line(error)}). "
            "Check the name and the network, and set HF_TOKEN if it is private."
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
