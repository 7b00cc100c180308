"""The download caches: the only folders that a check really writes to.

A script that would delete or overwrite an earlier download is stopped. A cache folder that also holds other files stays
private. So does the `datasets` cache for a script, whose `map` may store values that the check made up.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from trainguard.sandbox import raw
from trainguard.sandbox.effects import CannotRedirect, Effect

_CACHE_ENTRY = re.compile(
    r"(models|datasets|spaces|kernels)--.+|\..+|.+\.lock|tmp\w{8}|blobs|downloads|CACHEDIR\.TAG|version\w*\.txt"
)
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_DOWNLOADED = re.compile(
    r"/\w+--[^/]+$|/(blobs|snapshots|refs|downloads|checkpoints)(/.*)?(?<!\.incomplete)(?<!\.lock)$"
)


@dataclass(frozen=True)
class Caches:
    folders: tuple[str, ...]
    started: float
    """When the check started. Older files existed before it."""

    def allow(self, path: str, effect: Effect) -> bool:
        """Whether the path is in a cache. A script may add to one, but may not delete or change earlier downloads."""
        if not (holding := [folder for folder in self.folders if raw.is_within(path, folder)]):
            return False
        inner = path[len(os.path.dirname(min(holding)).rstrip(os.sep)) :].replace(os.sep, "/")
        is_removed = effect is Effect.REMOVE
        is_rewritten = effect in (Effect.WRITE, Effect.OVERWRITE) and "/blobs/" in inner
        if (is_removed or is_rewritten) and raw.mode_of(path):
            is_earlier = _DOWNLOADED.search(inner) and raw.lstat(path).st_ctime < self.started
            if is_earlier or path in self.folders:
                raise CannotRedirect(f"would {'delete' if is_removed else 'overwrite'} {path} in the download cache")
        return True


def find(*, with_prepared_datasets: bool, chosen: str | None = None) -> tuple[str, ...]:
    """`chosen` is a config's `cache_dir`. A cache that shares its folder with other files is left out."""
    user = _setting("XDG_CACHE_HOME", Path("~/.cache"))
    home = _setting("HF_HOME", user / "huggingface")
    hub = _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", home / "hub"))
    datasets = _setting("HF_DATASETS_CACHE", home / "datasets")
    movable = [hub] if hub != datasets else []
    if with_prepared_datasets:
        movable += [datasets, *([Path(chosen).expanduser()] if chosen else [])]
    needed = [home / "xet", home / "modules", datasets / "downloads"]
    needed += [folder for folder in movable if _is_only_a_cache(folder, with_prepared_datasets)]
    if find_spec("modelscope"):
        needed.append(Path("~/.cache/modelscope").expanduser())
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    for folder in needed:
        if not is_offline or folder == datasets:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
    found = [
        each.resolve() for each in (*needed, _setting("TORCH_HOME", user / "torch") / "hub") if os.path.isdir(each)
    ]
    return tuple(str(folder) for folder in found if not Path.cwd().is_relative_to(folder))


def _is_only_a_cache(folder: Path, with_prepared_datasets: bool) -> bool:
    def is_prepared_dataset(entry: Path) -> bool:
        """`datasets` keeps one in NAME/CONFIG/VERSION."""
        is_laid_out = all(each.is_dir() for each in entry.glob("*")) and entry.is_dir()
        return is_laid_out and all(_VERSION.fullmatch(each.name) for each in entry.glob("*/*"))

    try:
        others = [each for each in folder.glob("*") if not _CACHE_ENTRY.fullmatch(each.name)]
        return all(with_prepared_datasets and is_prepared_dataset(each) for each in others)
    except OSError:
        return False


def _setting(variable: str, default: Path) -> Path:
    return Path(os.path.expandvars(os.environ.get(variable) or default)).expanduser()
