"""The programs that a checked script starts: each Python records its writes, and ends where it would train."""

import os
import re
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from trainguard.compat.patcher import Patcher
from trainguard.preflight.harmless.journal import WriteJournal
from trainguard.preflight.harmless.no_training import forbid_training
from trainguard.runtime.after_import import after_import

_VARIABLE = "TRAINGUARD_CHECK_FOLDER"
_STARTUP = str(Path(__file__).with_name("startup"))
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

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in ("os.exec", "os.system", "subprocess.Popen") and patcher.is_on:
                self._before_start(event, args, refuse)

        sys.addaudithook(audit)
        before = {name: os.environ.get(name) for name in (_VARIABLE, "PYTHONPATH")}
        self._pass_on(os.environ)
        try:
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _pass_on(self, environment: MutableMapping[str, str]) -> None:
        others = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _STARTUP)]
        environment.update({_VARIABLE: str(self._journal.folder), "PYTHONPATH": os.pathsep.join([_STARTUP, *others])})

    def _before_start(self, event: str, args: tuple[Any, ...], refuse: Callable[[str], NoReturn]) -> None:
        given = args[0 if event == "os.system" else 1]
        command = " ".join(map(os.fsdecode, given if isinstance(given, list | tuple) else [given]))
        if event == "os.exec":
            refuse(f"replaces itself with `{command}`")
        if _SKIPS_STARTUP.search(command):
            refuse(f"runs `{command}`, which could not be kept from training")
        words = [word.strip("'\"") for word in re.split(r"[\s=;&|<>]+", command)]
        is_python = Path(words[0]).name.startswith("python")
        if not is_python and any(self._journal.holds_files(word.rstrip("*")) for word in words[1:] if word):
            refuse(f"runs `{command}`, which could change the output folder")
        self._pass_on(args[3] if event == "subprocess.Popen" and args[3] is not None else os.environ)


def start_child() -> None:
    if (folder := os.environ.get(_VARIABLE)) is None:
        return
    patcher, journal = Patcher(), WriteJournal(Path(folder))
    stop = Children(journal).end_this_one
    if not journal.folder.is_dir():
        stop()

    def protect(original: Callable[..., Any], args: Any) -> None:
        original(args)
        journal.protect(args.output_dir)

    journal.record(patcher)
    forbid_training(patcher, stop)
    after_import("transformers.trainer", lambda module: patcher.wrap(module.Trainer, "train", lambda *_, **__: stop()))
    after_import(
        "transformers.training_args", lambda module: patcher.wrap(module.TrainingArguments, "__post_init__", protect)
    )
