"""Turns a model's name into a folder, downloading only the files that are needed."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from ..errors import CheckpointError
from .files import INDEX, SINGLE, shard_names

SIZES = ("tiny", "base", "small", "medium")
ALIASES = {
    **{size + en: f"openai/whisper-{size}{en}" for size in SIZES for en in ("", ".en")},
    **{size: f"openai/whisper-{size}" for size in ("large-v2", "large-v3", "large-v3-turbo")},
    "large-v1": "openai/whisper-large",
    "large": "openai/whisper-large-v3",
    "turbo": "openai/whisper-large-v3-turbo",
    "voxtral-mini": "mistralai/Voxtral-Mini-3B-2507",
    "voxtral-small": "mistralai/Voxtral-Small-24B-2507",
}
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "vocab.json", "tekken.json", INDEX]


def locate(name: str | os.PathLike[str], check: Callable[[Path], object], cache: str | None = None) -> Path:
    """`check` sees the folder before its weights are fetched, and may refuse it."""
    path = Path(os.path.expanduser(name))
    # A folder of outputs that happens to be called "base" must not hide the model of that name.
    if path.is_dir() and (name not in ALIASES or (path / "config.json").exists()):
        return path
    if path.is_file() and name not in ALIASES:
        raise CheckpointError(f"{name}: give the folder that holds config.json and the safetensors weights")
    repo = ALIASES.get(str(name), str(name))
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo):
        raise CheckpointError(
            f"{name}: no such folder or model; give a folder, a hub name such as openai/whisper-base, "
            f"or one of {', '.join(ALIASES)}"
        )
    return cached(repo, cache) or download(repo, check, cache)


def cached(repo: str, cache: str | None) -> Path | None:
    """A complete earlier download. Weights are fetched last, so they vouch for the small files.

    This follows the cache's documented layout, since importing the hub's client is a tenth of a short run.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(cache or HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    if not (root / "refs" / "main").is_file():
        return None
    folder = root / "snapshots" / (root / "refs" / "main").read_text().strip()
    return folder if all((folder / name).exists() for name in ["config.json", *shard_names(folder)]) else None


def fetch(repo: str, name: str, cache: str | None = None, revision: str | None = None) -> Path:
    """One file of a hub repo. A cached copy is used without asking the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    found = try_to_load_from_cache(repo, name, cache, revision)
    try:
        return Path(
            found
            if isinstance(found, str)
            else hf_hub_download(repo, name, revision=revision, cache_dir=cache)
        )
    except Exception as error:  # the hub's HTTP client has exceptions of its own
        raise CheckpointError(f"{repo}: {name} could not be downloaded") from error


def is_snapshot(folder: Path) -> bool:
    """The hub's cache adds and removes files, but never writes over one."""
    return folder.match("models--*/snapshots/*")


def download(repo: str, check: Callable[[Path], object], cache: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(repo, allow_patterns=SMALL_FILES, cache_dir=cache))
        check(folder)
        snapshot_download(repo, allow_patterns=shard_names(folder), cache_dir=cache)
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo}: this model is gated; accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{repo}: no such folder, and no such public model on the hub") from error
    except CheckpointError:
        raise
    except Exception as error:  # the hub's HTTP client has exceptions of its own, which change with it
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(f"{repo}: no such folder, and the download failed: {cause}") from error
    if not (folder / shard_names(folder)[0]).exists():
        raise CheckpointError(f"{repo}: it has no {SINGLE}, and pickled weights are never loaded")
    return folder
