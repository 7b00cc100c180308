"""`trainguard.verify`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as library_logging

from trainguard.checks.run.facts.saving import SavedCheckpoint
from trainguard.checks.saved.facts import Change, Inference
from trainguard.compat.transformers_ import checkpoint_files
from trainguard.core.findings import Report, Skipped, set_ended
from trainguard.core.settings import resolve
from trainguard.engine import accounting
from trainguard.engine.bad_input import BadInput
from trainguard.engine.reporter import Reporter
from trainguard.inspection.randomness import randomness_kept
from trainguard.inspection.setup import read_model, read_tokenizer
from trainguard.preflight.config import record_problem
from trainguard.records.record import Unreadable, load_examples
from trainguard.records.runs import checkpoint_of
from trainguard.records.sections import ModelInfo, TokenInfo
from trainguard.verification.coverage import describe, not_compared
from trainguard.verification.examination.device import named_device
from trainguard.verification.examination.judging import FACTS, judge_results
from trainguard.verification.examination.measuring import Subject
from trainguard.verification.folder import Consent, Folder, open_folder
from trainguard.verification.inference import (
    LoadedTokenizer,
    compare_processors,
    inference,
    saved_tokenizer,
    stand_in_tokenizer,
)
from trainguard.verification.loading import Loaded, library_class, load, nonfinite, wrapper_prefix
from trainguard.verification.saved_model import SavedModel
from trainguard.verification.search import Choice, Found, Search

_SEED = 0x7E51F1
"""With the run's seed, a head that was never saved could be initialized to the same values again."""


def verify(
    path: str | os.PathLike[str],
    *,
    run: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    device: str | int | torch.device | None = None,
    **settings: Any,
) -> Report:
    """Load a saved model, adapter or checkpoint, compare it with the model that was trained, and judge its results.

    `run` is the guarded run's `output_dir` or its folder in `.trainguard/`, if it is not found. `device` is where
    the recorded rows are run: by default an accelerator that has room, or else the CPU. Takes the callback's settings,
    and raises for no finding. A folder that cannot be examined, or that belongs to a run and cannot be compared with
    it, gives an incomplete report that says why.
    """
    reporter = Reporter(resolve(**settings))
    try:
        consent = Consent(trust_remote_code, allow_pickle)
        verify_into(reporter, Path(path), None if run is None else Path(run), consent, device)
    except BadInput as problem:
        record_problem(reporter.report, problem)
    return reporter.report


def verify_into(
    reporter: Reporter, path: Path, run: Path | None, consent: Consent, device: str | int | torch.device | None = None
) -> None:
    """Raises `BadInput` for a folder that cannot be examined."""
    reporter.report._data.examined = "nothing"
    try:
        with _library_logs_hidden(), randomness_kept(devices=False):
            torch.default_generator.manual_seed(_SEED)
            _examine(reporter, path, run, consent, named_device(device))
        set_ended(reporter.report)
    except BadInput:
        raise
    except OSError as error:
        raise BadInput("folder", f"cannot be read: {error.strerror or error}", str(error.filename or path)) from error
    except Exception as error:
        reporter.failed(error, "all")
    finally:
        accounting.settle_verification(reporter.report, reporter.settings)


def _examine(reporter: Reporter, asked: Path, run: Path | None, consent: Consent, device: torch.device | None) -> None:
    folder = open_folder(asked, consent)
    _check_checkpoint(reporter, folder)
    search, opened = Search(folder, asked, run, reporter.settings.report_dir), saved_tokenizer(folder, consent)
    size = 0 if opened.tokenizer is None else len(opened.tokenizer)
    loaded = load(folder, search.expected and search.expected[2].model, consent, size)
    fact, loaded.pad_row = loaded.fact, _unsaved_pad_row(loaded, opened.tokenizer)
    choice = Choice(why_none="") if fact.failure else search.choose(SavedModel(folder, loaded, consent))
    record, fact.comparison = (choice.found.model, choice.found.comparison) if choice.found else (None, None)
    if choice.found is not None:
        try:
            load_examples(choice.found.record, choice.found.path)
        except Unreadable as error:
            raise BadInput("record", str(error), str(choice.found.path)) from None
    fact.other_step, fact.holds_step, fact.stale = choice.other_step, choice.holds_step, choice.stale
    if (newer := folder.shadowed) is not None:
        fact.shadowed = folder.files[0].name, newer.name
    if fact.kind == "weights":
        if record is None:
            lack = "names no Transformers class" if "config" in folder.settings else "is missing"
            message = f"nothing to verify: config.json {lack}, so the model cannot be loaded, and there is no record"
            raise BadInput("model", f"{message} ({choice.why_none})", str(folder.path))
        _read_plain_weights(folder, loaded, record)
    _measure_embedding(loaded, record, opened)
    reporter.emit(fact)
    if not folder.has_tokenizer:
        opened = _stand_in(loaded, choice.found, consent) or opened
    compared = _check_inference(reporter, folder, loaded, choice.found, opened)
    describe(reporter, folder, loaded, choice, compared)
    with reporter.catch_internal(*FACTS):
        judge_results(reporter, Subject(folder, loaded, opened.tokenizer, consent), choice.found, device)


def _stand_in(loaded: Loaded, found: Found | None, consent: Consent) -> LoadedTokenizer | None:
    tokenizer = found and found.record.tokens and found.record.tokens.tokenizer
    of_run = (tokenizer.source, found.model.base, found.run.output) if found and tokenizer else ()
    sources = [str(source) for source in (loaded.fact.base, *of_run) if source]
    return stand_in_tokenizer(dict.fromkeys(sources), consent) if sources else None


def _check_checkpoint(reporter: Reporter, folder: Folder) -> None:
    """Checks that a checkpoint has the files for resuming, even if it has been renamed."""
    path = folder.path.resolve()
    if checkpoint := next(filter(checkpoint_files.is_checkpoint, (path, checkpoint_of(path) or path)), None):
        shown = str(folder.path if checkpoint == path else checkpoint)
        certain = checkpoint_files.has_training_state(checkpoint) or (checkpoint / checkpoint_files.STATE).exists()
        reporter.emit(SavedCheckpoint(shown, tuple(checkpoint_files.state_faults(checkpoint)), certain))


def _check_inference(
    reporter: Reporter, folder: Folder, loaded: Loaded, found: Found | None, opened: LoadedTokenizer
) -> list[str]:
    """Returns which of the tokenizer and the processor were compared with the run's."""
    record, compared = found.record if found else None, []
    tokens = (record and record.tokens) or TokenInfo()
    if not reporter.wants(Inference):
        return []
    use = inference(folder, loaded, record, opened)
    # For a custom model class, it is unknown which files belong next to the weights.
    is_needed = loaded.model is not None
    if tokens.tokenizer is not None and opened.tokenizer is not None:
        compared.append("the tokenizer" if opened.stand_in is None else f"the tokenizer of {opened.stand_in}")
    elif tokens.tokenizer is not None and opened.obstacle:
        not_compared(reporter, Inference, "tokenizer", opened.obstacle, is_needed=is_needed)
    elif record is not None and folder.has_tokenizer and (reason := opened.obstacle or tokens.no_tokenizer):
        reporter.emit(Skipped("tokenizer", reason))
    if use is not None and record is not None and tokens.processors:
        if obstacle := compare_processors(use, folder, loaded, record):
            not_compared(reporter, Inference, "processor", obstacle, is_needed=is_needed)
        else:
            compared.append("the processor")
    if use is not None:
        reporter.emit(use)
    elif opened.tokenizer is None and not folder.has_tokenizer and tokens.tokenizer is None:
        reporter.not_applicable("the folder has no tokenizer", Inference)
    elif opened.tokenizer is None or loaded.fact.failure:
        reporter.skip("the tokenizer or the model could not be loaded", Inference)
    else:
        reporter.not_applicable("the model does not generate, and no tokenizer was recorded", Inference)
    return compared


def _read_plain_weights(folder: Folder, loaded: Loaded, record: ModelInfo) -> None:
    tensors, fact = folder.tensors, loaded.fact
    # A buffer may be a mask of infinities.
    buffers = {name for name, weight in record.weights.items() if weight.role == "buffer"}
    fact.nonfinite = nonfinite({name: tensor for name, tensor in tensors.items() if name not in buffers})
    if (prefix := wrapper_prefix(tuple(tensors))) and wrapper_prefix(tuple(record.weights)) != prefix:
        fact.prefix = prefix
    is_library = library_class(record.model_class) is not None and record.own_code is None
    is_pretrained = is_library or record.outputs is not None
    names_own_class = bool(folder.settings.get("config", {}).get("architectures"))
    if is_pretrained and folder.has_standard_names and not (names_own_class or folder.is_accelerate_state):
        fact.lacks_config = record.model_class


def _unsaved_pad_row(loaded: Loaded, tokenizer: Any) -> int | None:
    rows, pad = loaded.base_rows, getattr(tokenizer, "pad_token_id", None)
    return pad if rows and pad == rows.before == rows.now - 1 and pad != tokenizer.eos_token_id else None


def _measure_embedding(loaded: Loaded, record: ModelInfo | None, opened: LoadedTokenizer) -> None:
    if loaded.model is None:
        return
    model, tokenizer = read_model(loaded.model), read_tokenizer(opened.tokenizer)
    if (rows := loaded.base_rows) is not None:
        needed = rows.now if record is None or rows.name not in record.weights else record.weights[rows.name].shape[0]
        if needed > rows.before + (loaded.pad_row is not None):
            loaded.fact.unsaved_rows = Change(rows.name, rows.before, needed)
    if model.tokens is not None and tokenizer is not None:
        beyond = set(range(model.tokens.rows, tokenizer.size)) - tokenizer.placeholder_ids - model.placeholder_ids
        if beyond:
            loaded.fact.beyond_embedding = Change(model.tokens.path, model.tokens.rows, tokenizer.size)


@contextmanager
def _library_logs_hidden() -> Iterator[None]:
    """The report covers whatever loading would log."""
    level, bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        library_logging.set_verbosity(library_logging.CRITICAL)
        library_logging.disable_progress_bar()
        try:
            yield
        finally:
            library_logging.set_verbosity(level)
            if bars:
                library_logging.enable_progress_bar()
