"""The programs that a checked script starts: each Python records its writes, and ends where it would train."""

import os
import re
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from trainguard.compat.patcher import Patcher
from trainguard.preflight.harmless.audit import listen
from trainguard.preflight.harmless.journal import WriteJournal
from trainguard.preflight.harmless.no_training import forbid_training
from trainguard.runtime import startup
from trainguard.runtime.after_import import after_import

_VARIABLE = "TRAINGUARD_CHECK_FOLDER"
_HARMLESS = ("cat", "df", "du", "echo", "grep", "head", "ls", "mkdir", "tail", "tree", "wc")
_SKIPS_STARTUP = re.compile(r"\bpython[\d.]*(\s+-\w+)*?\s+-[a-zA-Z]*[IES]\b|\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)")


class Children:
    def __init__(self, journal: WriteJournal) -> None:
        self._journal, self._note = journal, journal.folder / "trains"

    @property
    def one_that_trains(self) -> str | None:
        """The command line of a child that was ended at the start of its training."""
        return self._note.read_text(errors="replace") if self._note.exists() else None

    def end_this_one(self) -> NoReturn:
        with suppress(OSError):  # The check may be over.
            self._note.write_text(" ".join(sys.argv), errors="replace")
        os._exit(1)

    @contextmanager
    def watched(self, patcher: Patcher, refuse: Callable[[str], NoReturn]) -> Iterator[None]:
        """`refuse` is told what the script is about to do that could not be kept harmless."""
        listen(patcher, ("os.exec", "os.system", "subprocess.Popen"), partial(self._before_start, refuse))
        before = {name: os.environ.get(name) for name in (_VARIABLE, "PYTHONPATH")}
        self._pass_on(os.environ)
        try:
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _pass_on(self, environment: MutableMapping[str, str]) -> None:
        environment[_VARIABLE] = str(self._journal.folder)
        startup.put_on_path(environment)

    def _before_start(self, refuse: Callable[[str], NoReturn], event: str, args: tuple[Any, ...]) -> None:
        given = args[0 if event == "os.system" else 1]
        command = " ".join(map(os.fsdecode, given if isinstance(given, list | tuple) else [given]))
        if event == "os.exec":
            refuse(f"replaces itself with `{command}`")
        if _SKIPS_STARTUP.search(command):
            refuse(f"runs `{command}`, which could not be kept from training")
        if self._may_change_output(command, Path(os.fsdecode(args[2] or ".") if event == "subprocess.Popen" else ".")):
            refuse(f"runs `{command}`, which could change the output folder")
        self._pass_on(args[3] if event == "subprocess.Popen" and args[3] is not None else os.environ)

    def _may_change_output(self, command: str, folder: Path) -> bool:
        """Nothing that a program other than Python writes can be undone."""
        for part in re.split(r"[;&|\n]+", re.sub(r"^\S*sh -c ", "", command)):
            program, *words = [word.strip("'\"") for word in re.split(r"[\s=<>]+", part.strip())]
            paths = [folder / re.sub(r"[^/]*[*?].*", "", word) for word in words if word and not word.startswith("-")]
            name = Path(program).name
            if name in ("rm", "mv") and any(map(self._journal.may_be_output, paths)):
                return True
            is_harmless = (name.startswith("python") or name in _HARMLESS) and ">" not in part
            if not is_harmless and any(map(self._journal.holds_files, paths)):
                return True
        return False


def start_child() -> None:
    patcher, journal = Patcher(), WriteJournal(Path(os.environ[_VARIABLE]))
    stop = Children(journal).end_this_one
    if not journal.folder.is_dir():
        stop()

    def protect(original: Callable[..., Any], args: Any) -> None:
        original(args)
        journal.protect(args.output_dir)

    journal.record(patcher)
    forbid_training(patcher, ExitStack(), stop)
    after_import("transformers.trainer", lambda module: patcher.wrap(module.Trainer, "train", lambda *_, **__: stop()))
    after_import(
        "transformers.training_args", lambda module: patcher.wrap(module.TrainingArguments, "__post_init__", protect)
    )
