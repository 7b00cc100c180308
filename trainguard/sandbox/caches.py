"""The download caches: the only folders that a check really writes to."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from trainguard.sandbox import raw
from trainguard.sandbox.effects import CannotRedirect, Effect

_HUB_ENTRY = re.compile(r"\w+--.+|\..+|tmp\w*|blobs|CACHEDIR\.TAG|version\w*\.txt")
_DOWNLOADED = re.compile(r"/\w+--[^/]+$|/(blobs|snapshots)(/.*)?(?<!\.incomplete)(?<!\.lock)$")


@dataclass(frozen=True)
class Caches:
    folders: tuple[str, ...]
    started: float
    """Files that are older than this were there before the check."""

    def allow(self, path: str, effect: Effect) -> bool:
        """Whether the path is in a cache. A script may add to one, but may not delete earlier downloads."""
        if not any(raw.is_within(path, folder) for folder in self.folders):
            return False
        is_removed = effect is Effect.REMOVE and raw.mode_of(path)
        if is_removed and (
            path in self.folders or (_DOWNLOADED.search(path) and raw.lstat(path).st_ctime < self.started)
        ):
            raise CannotRedirect(f"deletes {path} from the download cache. Nothing was deleted")
        return True


def find(*, with_prepared_datasets: bool) -> tuple[str, ...]:
    """A cache that shares its folder with other files is left out, so it is private like the rest."""
    found = []
    for folder in _candidates(with_prepared_datasets):
        if folder.is_dir() and not Path.cwd().is_relative_to(folder.resolve()):
            found.append(str(folder.resolve()))
    return tuple(found)


def _candidates(with_prepared_datasets: bool) -> Iterator[Path]:
    user = _setting("XDG_CACHE_HOME", Path("~/.cache"))
    home = _setting("HF_HOME", user / "huggingface")
    hub = _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", home / "hub"))
    datasets = _setting("HF_DATASETS_CACHE", home / "datasets")
    needed = [home / "xet", home / "modules", datasets / "downloads"]
    with suppress(OSError):
        if all(_HUB_ENTRY.fullmatch(each.name) for each in hub.glob("*")):
            needed.append(hub)
        near_the_top = (each for each in chain(datasets.glob("*"), datasets.glob("*/*")) if each.is_file())
        if with_prepared_datasets and all(each.suffix == ".lock" or "downloads" in each.parts for each in near_the_top):
            needed.append(datasets)
    if find_spec("modelscope"):
        needed.append(Path("~/.cache/modelscope").expanduser())
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    for folder in needed:
        if not is_offline or folder == datasets:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        yield folder
    yield _setting("TORCH_HOME", user / "torch") / "hub"


def _setting(variable: str, default: Path) -> Path:
    return Path(os.path.expandvars(os.environ.get(variable) or default)).expanduser()
