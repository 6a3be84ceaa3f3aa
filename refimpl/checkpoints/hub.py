"""Turns a model's name into a folder, downloading only the files that are needed."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import CheckpointError, RefimplError
from .files import ADAPTER, ADAPTER_CONFIG, INDEX, SINGLE, TOKENIZERS, refuse_other_formats, shard_names

CONFIGS = ["config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"]
SMALL_FILES = [*CONFIGS, ADAPTER_CONFIG, *TOKENIZERS, "added_tokens.json", "tekken.json", INDEX]
WANTED = [*SMALL_FILES, SINGLE, ADAPTER]
Check = Callable[[Path], object]


def locate(
    name: str | os.PathLike[str],
    aliases: Mapping[str, str],
    check: Check,
    cache: str | None,
    revision: str = "main",
) -> Path:
    """`check` sees the folder before its weights are fetched, and may refuse it."""
    path, repo = Path(os.path.expanduser(name)), aliases.get(str(name), str(name))
    # A folder of outputs that happens to be called "base" must not hide the model of that name.
    if path.exists() and (name not in aliases or any(path.glob("*config.json"))):
        refuse_other_formats(name, os.listdir(path) if path.is_dir() else [path.name])
        if not path.is_dir():
            raise CheckpointError(
                f"{name}: give the folder that holds config.json and the safetensors weights"
            )
        return path
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo):
        raise CheckpointError(
            f"{name}: no such folder or model; give a folder, a hub name such as openai/whisper-base"
            + f", or one of {', '.join(aliases)}" * bool(aliases)
        )
    return snapshot(repo, check, cache, revision)


def is_snapshot(folder: Path) -> bool:
    """The hub's cache adds and removes files, but never writes over one."""
    return folder.match("models--*/snapshots/*")


def cached(repo: str, cache: str | None, revision: str) -> Path:
    """Where the hub's cache has this revision, if at all. Importing the client to ask would take 0.15 s."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(cache or HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    branch = root / "refs" / revision
    return root / "snapshots" / (branch.read_text() if branch.is_file() else revision)


def absent(folder: Path) -> Path:
    """Holds an empty file for each name that a snapshot's repo is known not to have."""
    return folder.parents[1] / ".no_exist" / folder.name


def snapshot(repo: str, check: Check, cache: str | None, revision: str) -> Path:
    """The cached revision, completed if another library fetched only part of it; or else the newest."""
    import huggingface_hub as hub

    folder, names = cached(repo, cache, revision), []
    has_weights = all((folder / name).exists() for name in shard_names(folder) or [ADAPTER])
    unknown = [name for name in WANTED if not ((folder / name).exists() or (absent(folder) / name).exists())]
    if has_weights and not unknown:
        return folder
    try:
        revision = folder.name if has_weights else revision
        names = [file.rfilename for file in hub.model_info(repo, revision=revision, timeout=5).siblings or ()]
        return download(repo, names, check, cache, revision)
    except RefimplError:
        raise
    except Exception as error:  # the hub's HTTP client has exceptions of its own, which change with it
        if not has_weights:
            raise hub_error(repo, error) from error
        if names or "generation_config.json" in unknown:
            warnings.warn(f"the cached copy may lack files: {hub_error(repo, error)}", stacklevel=2)
        return folder


def download(repo: str, names: list[str], check: Check, cache: str | None, revision: str) -> Path:
    """One file at a time and in this thread, so that each has a bar of bytes and Ctrl-C stops it."""
    import huggingface_hub as hub

    refuse_other_formats(repo, names)
    if "config.json" not in names and ADAPTER_CONFIG not in names:
        raise CheckpointError(f"{repo}: it has no config.json, so it is not in transformers' format")
    for name in (name for name in SMALL_FILES if name in names):
        folder = Path(hub.hf_hub_download(repo, name, revision=revision, cache_dir=cache)).parent
        revision = folder.name  # the commit, so that every file comes from the same one
    if "config.json" in names:
        check(folder)
    for name in ([SINGLE] if SINGLE in names else shard_names(folder)) + [ADAPTER] * (ADAPTER in names):
        hub.hf_hub_download(repo, name, revision=revision, cache_dir=cache)
    with suppress(OSError):  # the client leaves these markers after a 404 from the hub, but not from a mirror
        absent(folder).mkdir(parents=True, exist_ok=True)
        for name in set(WANTED) - set(names):
            (absent(folder) / name).touch()
    return folder


def fetch(repo: str, name: str, cache: str | None = None, revision: str = "main") -> Path:
    """One file of a hub repo. A cached copy is used without asking the network."""
    import huggingface_hub as hub

    if (path := cached(repo, cache, revision) / name).is_file():
        return path
    try:
        hub.model_info(repo, revision=revision, timeout=5)  # offline it fails at once; a download retries
        return Path(hub.hf_hub_download(repo, name, revision=revision, cache_dir=cache))
    except Exception as error:
        raise hub_error(f"{repo}/{name}", error) from error


def hub_error(name: str, error: Exception) -> CheckpointError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        cause = "this model is gated; accept its terms on huggingface.co, then run `hf auth login`"
    elif isinstance(error, RepositoryNotFoundError):
        cause = "no such folder, and no such public model on the hub"
    else:
        cause = "the download failed: " + str(error.__cause__ or error).strip().partition("\n")[0]
    return CheckpointError(f"{name}: {cause}")
