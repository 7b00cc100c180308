"""Redirects the library functions that open a file from native code to a tree.

An entry for a library that is not installed, or for a function that a release lacks, does nothing.
"""

import inspect
import os
import re
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce, wraps
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from trainguard.compat.after_import import after_import
from trainguard.sandbox import raw
from trainguard.sandbox.effects import Effect
from trainguard.sandbox.redirect import locate, refusing
from trainguard.sandbox.replacing import Replacements, rebind
from trainguard.sandbox.tree import Tree

READ, WRITE, OVERWRITE = Effect.READ, Effect.WRITE, Effect.OVERWRITE


class Opener(NamedTuple):
    name: str
    position: int
    keyword: str
    effect: Effect | Callable[[tuple[Any, ...], dict[str, Any]], Effect]
    has_companions: bool = False
    """It also writes files whose names start with the given one, such as a database's journal."""


def _by_mode(position: int, keyword: str = "mode") -> Callable[[tuple[Any, ...], dict[str, Any]], Effect]:
    def effect(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
        mode = str(args[position] if position < len(args) else kwargs.get(keyword, "r"))
        return READ if mode in ("r", "rb") else OVERWRITE if mode in ("w", "wb") else WRITE

    return effect


def _by_flag(position: int, keyword: str, if_set: Effect, otherwise: Effect) -> Callable[..., Effect]:
    def effect(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
        return if_set if (args[position] if position < len(args) else kwargs.get(keyword)) else otherwise

    return effect


OPENERS: dict[str, list[Opener]] = {
    "sqlite3": [Opener("connect", 0, "database", WRITE, has_companions=True)],
    "dbm.gnu": [Opener("open", 0, "filename", _by_mode(1, "flags"), has_companions=True)],
    "dbm.ndbm": [Opener("open", 0, "filename", _by_mode(1, "flags"), has_companions=True)],
    "ctypes": [Opener("CDLL.__init__", 1, "name", READ)],
    "torch": [
        Opener("serialization._open_zipfile_writer", 0, "name_or_buffer", OVERWRITE),
        Opener("UntypedStorage.from_file", 0, "filename", _by_flag(1, "shared", WRITE, READ)),
        Opener("jit.load", 0, "f", READ),
        Opener("jit.RecursiveScriptModule.save", 1, "f", OVERWRITE),
    ],
    "safetensors": [Opener("serialize_file", 1, "filename", OVERWRITE), Opener("safe_open", 0, "filename", READ)],
    "tokenizers": [
        Opener("Tokenizer.save", 1, "path", OVERWRITE),
        Opener("Tokenizer.from_file", 0, "path", READ),
        Opener("Tokenizer.train", 1, "files", READ),
        Opener("models.Model.save", 1, "folder", WRITE),
        *(
            Opener(f"models.{kind}.{name}", 0, "vocab", READ)
            for kind in ("BPE", "WordPiece", "WordLevel")
            for name in ("read_file", "from_file")
        ),
        *(Opener(f"models.BPE.{name}", 1, "merges", READ) for name in ("read_file", "from_file")),
    ],
    "sentencepiece": [Opener("SentencePieceProcessor.LoadFromFile", 1, "arg", READ)],
    "pyarrow": [
        Opener("OSFile", 0, "path", _by_mode(1)),
        Opener("memory_map", 0, "path", _by_mode(1)),
        Opener("create_memory_map", 0, "path", OVERWRITE),
        Opener("input_stream", 0, "source", READ),
        Opener("output_stream", 0, "source", OVERWRITE),
        *(Opener(f"RecordBatch{kind}Writer.__init__", 1, "sink", OVERWRITE) for kind in ("Stream", "File")),
        *(Opener(f"RecordBatch{kind}Reader.__init__", 1, "source", READ) for kind in ("Stream", "File")),
    ],
    "pyarrow.parquet": [
        Opener("ParquetWriter.__init__", 1, "where", OVERWRITE),
        Opener("ParquetFile.__init__", 1, "source", READ),
        Opener("ParquetDataset.__init__", 1, "path_or_paths", READ),
    ],
    "pyarrow.dataset": [Opener("dataset", 0, "source", READ), Opener("write_dataset", 1, "base_dir", WRITE)],
    "pyarrow.feather": [Opener("write_feather", 1, "dest", OVERWRITE), Opener("read_table", 0, "source", READ)],
    "pyarrow.csv": [Opener("write_csv", 1, "output_file", OVERWRITE), Opener("read_csv", 0, "input_file", READ)],
    "pyarrow.json": [Opener("read_json", 0, "input_file", READ)],
    "h5py": [Opener("File.__init__", 1, "name", _by_mode(2))],
    "lmdb": [Opener("open", 0, "path", _by_flag(3, "readonly", READ, WRITE), has_companions=True)],
    "cv2": [Opener("imwrite", 0, "filename", OVERWRITE), Opener("imread", 0, "filename", READ)],
    "soundfile": [Opener("SoundFile.__init__", 1, "file", _by_mode(2))],
}
if raw.IS_WINDOWS:
    OPENERS["filelock"] = [Opener("BaseFileLock.__init__", 1, "lock_file", WRITE)]


def replacements(tree: Tree) -> Replacements:
    """For the libraries that are loaded. The others are redirected as they are imported."""

    def redirect(openers: list[Opener], module: Any) -> None:
        if functions := _module_replacements(tree, openers, module):
            rebind(functions)

    found: Replacements = {}
    for name, openers in OPENERS.items():
        if name in sys.modules:
            found |= _module_replacements(tree, openers, sys.modules[name])
        else:
            after_import(name, partial(redirect, openers))
    return found


def _module_replacements(tree: Tree, openers: list[Opener], module: Any) -> Replacements:
    """Methods are replaced at once, as they have only one name."""
    functions: Replacements = {}
    for opener in openers:
        *parents, name = opener.name.split(".")
        with suppress(AttributeError):
            owner, instead = reduce(getattr, parents, module), partial(_call, tree, opener)
            if isinstance(owner, type):
                _wrap_method(owner, name, instead)
            else:
                functions[getattr(owner, name)] = instead
    return functions


def _wrap_method(owner: type, name: str, instead: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    wrapper = wraps(original)(lambda *args, **kwargs: instead(original, *args, **kwargs))
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def _call(tree: Tree, opener: Opener, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    effect = opener.effect if isinstance(opener.effect, Effect) else opener.effect(args, kwargs)
    move = partial(_actual, tree, effect, opener.has_companions)
    if type(kwargs.get("filesystem")).__name__ not in ("NoneType", "LocalFileSystem"):
        return original(*args, **kwargs)
    if opener.position < len(args):
        args = (*args[: opener.position], move(args[opener.position]), *args[opener.position + 1 :])
    elif opener.keyword in kwargs:
        kwargs[opener.keyword] = move(kwargs[opener.keyword])
    return original(*args, **kwargs)


def _actual(tree: Tree, effect: Effect, has_companions: bool, given: Any) -> Any:
    if isinstance(given, list):
        return [_actual(tree, effect, has_companions, each) for each in given]
    if not isinstance(given, str | os.PathLike) or (path := os.fsdecode(given)) in ("", ":memory:"):
        return given
    if path.startswith("file:"):
        address = urlsplit(path)
        effect = READ if "mode=ro" in address.query or "immutable=1" in address.query else effect
        file = (
            given if "mode=memory" in address.query else _actual(tree, effect, has_companions, _path_in(address.path))
        )
        return given if file in (given, ":memory:", "") else f"file:{quote(str(file))}?{address.query}"
    if "://" in path:
        return given
    if effect is READ:  # A relative name that is not a file may be a shared library, which the system looks for.
        with refusing():
            actual = tree.for_native_reading(path) if os.path.isabs(path) or os.path.exists(path) else path
        return given if actual == path else actual
    try:
        found = locate(tree, path, effect)
    except NotADirectoryError:  # The library raises its own exception for another path that leads through a file.
        return os.path.join(os.devnull, os.path.basename(path))
    folder, name = os.path.split(found.path)
    for companion in os.listdir(folder) if has_companions and os.path.isdir(folder) else ():
        if companion.startswith((f"{name}-", f"{name}.")) and os.path.isfile(f"{folder}/{companion}"):
            locate(tree, f"{folder}/{companion}", Effect.MODIFY)
    if stat.S_ISDIR(raw.mode_of(found.actual)) and not tree.is_shared(found.path):
        for top, _, names in os.walk(found.path):
            for each in (".", *names):
                locate(tree, f"{top}/{each}", Effect.MODIFY)
    return found.actual


def _path_in(address: str) -> str:
    return re.sub(r"^/(?=[a-zA-Z]:)", "", unquote(address)) if raw.IS_WINDOWS else unquote(address)
