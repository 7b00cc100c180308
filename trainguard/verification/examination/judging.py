"""Decides what can be measured of a saved model, and gives the figures to the rules and the report."""

from dataclasses import replace
from math import hypot, log
from statistics import fmean

import torch

from trainguard.checks.results.facts.examination import (
    INPUT_USE_ERRORS,
    MIN_ANSWERS,
    MIN_ROWS,
    Answers,
    Generated,
    InputUse,
    Swaps,
)
from trainguard.checks.results.facts.outcome import Examined
from trainguard.checks.results.learned import did_it_learn, judged_instead
from trainguard.compat import models
from trainguard.core.facts.setup import Hyperparameters, Setup
from trainguard.core.masking import masked
from trainguard.core.report_data import Learned
from trainguard.core.results.log import TRAIN, Answer, Measurement, Results
from trainguard.core.results.run_length import is_trial
from trainguard.engine.reporter import Reporter
from trainguard.inspection.setup import read_model
from trainguard.records.record import Record
from trainguard.render.text import counted
from trainguard.verification.examination.measuring import Examination, Subject
from trainguard.verification.examination.rows import input_noun, kind_of
from trainguard.verification.examination.runner import CannotRun
from trainguard.verification.examination.scoring import measure
from trainguard.verification.examination.swapping import SWAPPED_TASKS
from trainguard.verification.search import Found

FACTS = (Examined, InputUse, Generated)
MAX_TEXT_CHARS = 2000
# As a share of the loss of a uniform guess, which is about that of a model with random weights.
_PRETRAINED_LOSS = 0.85
_DISAGREEMENT = 3.0
_MIN_PAIRS = 4
"""Both models are shown on the same rows. If the base got fewer, the saved model is shown alone, on all of its own."""
_NO_LABELS = "the run's loss was not computed from labels that the model's outputs can be compared with"
_NO_ROOM = "the recorded prompts leave too few of the model's positions for answers"


def judge_results(reporter: Reporter, subject: Subject, found: Found | None, device: torch.device | None) -> None:
    """It comes last, as it may free the loaded model. What it leaves out does not make the report incomplete."""
    if not reporter.wants(*FACTS):
        return
    if found is None:
        _leave_unmeasured(reporter, "without a record, there are no rows to run the model on")
        return
    if found.comparison.differs or reporter.report.verdict == "fail":
        _leave_unmeasured(reporter, "results are measured only for a folder without errors")
        return
    recorded, model, examples = found.record.results(), subject.loaded.model, found.record.examples
    if (
        model is None
        or found.comparison.part
        or type(models.without_adapters(model)).__name__ != found.model.model_class
    ):
        _leave_to_record(reporter, recorded, f"{found.model.model_class} cannot be built from the folder")
    elif examples is None or not (examples.held_out or examples.training):
        why = (examples and examples.why_none) or "record_examples was off, or an earlier trainguard wrote it"
        _leave_to_record(reporter, recorded, f"the record has no example rows ({why})")
    elif (kind := kind_of(model, read_model(model))) is None:
        _leave_to_record(reporter, recorded, "the saved model has no head that predicts labels", is_gap=False)
    else:
        results, examination = _new_results(found.record, recorded), Examination(subject, kind, examples)
        results.run_warned = bool(found.run.findings)
        facts = replace(examination.facts, library=False)  # The run may have had its own loss.
        reporter.setup = Setup(model=facts, hyperparameters=_hyperparameters(found.record))
        is_pairs = any(row.rejected for row in (*examples.held_out, *examples.training))
        from_labels = not is_pairs and (recorded is None or recorded.main is not None or kind == "ctc")
        try:
            swaps, answers = from_labels and reporter.wants(InputUse), reporter.wants(Generated)
            examination.run(found.model, device, swaps=swaps, answers=answers, doubts=not is_trial(results))
        except CannotRun as reason:
            _leave_to_record(reporter, recorded, f"the model cannot be run on the recorded rows: {reason}")
        else:
            _report(reporter, examination, results, recorded, examples.evaluation or "eval", from_labels=from_labels)


def _leave_unmeasured(reporter: Reporter, reason: str) -> None:
    reporter.skip(reason, *FACTS)
    reporter.report._data.learned = Learned("unknown", reason)


def _hyperparameters(record: Record) -> Hyperparameters:
    """Those that can explain a bad result."""
    used = record.run.optimizer if record.run else {}
    rate, has_adapter = used.get("learning_rate"), bool(record.model and record.model.adapters)
    return Hyperparameters(rate if isinstance(rate, float) else None, "adam_beta1" in used, adapter=has_adapter)


def _new_results(record: Record, recorded: Results | None) -> Results:
    results = Results(step=record.weights_step or (recorded.step if recorded else 0))
    results.names = tuple(record.tokens.label_names) if record.tokens else ()
    if recorded is not None:
        results.names, results.pretrained = results.names or recorded.names, recorded.pretrained
        results.epochs = recorded.epochs
    return results


def _leave_to_record(reporter: Reporter, recorded: Results | None, reason: str, *, is_gap: bool = True) -> None:
    """The folder has the run's weights, so the run's own counts still hold."""
    facts: tuple[type, ...] = FACTS
    reporter.report._data.learned = Learned("unknown", reason)
    if recorded is not None and recorded.main is not None:
        recorded.figures = {"examined": "the run's own batches, during training"}
        reporter.report._data.results, facts = recorded, (InputUse, Generated)
        reporter.emit(examined := Examined(recorded))
        reporter.report._data.learned = did_it_learn(examined, reporter.setup)
    (reporter.skip if is_gap else reporter.not_applicable)(reason, *facts)


def _report(
    reporter: Reporter,
    done: Examination,
    results: Results,
    recorded: Results | None,
    evaluation: str,
    *,
    from_labels: bool,
) -> None:
    if done.task is None:
        reason = _NO_LABELS if done.rows or not done.budget.ran_out else done.budget.shortage
        _leave_to_record(reporter, recorded, reason, is_gap=reason != _NO_LABELS)
        return
    split, paired = evaluation if done.held_out else TRAIN, len(done.base.scored)
    is_paired, no_base = paired >= min(_MIN_PAIRS, len(done.rows)), done.no_base
    if paired and not is_paired:
        no_base = f"there was time for only {counted(paired, 'row')}"
    known = recorded and (recorded.current(split) or recorded.main)
    details = done.task, split, results.step, known.counts if known else None, done.facts.pad_id or 0
    saved = measure(done.trained.scored[: paired if is_paired else None], *details)
    base = measure(done.base.scored, *details) if paired else None
    if known and _is_misread(saved, known):
        _leave_to_record(reporter, recorded, _NO_LABELS, is_gap=False)
        return
    reporter.report._data.results = results
    rows = counted(len(saved.losses), "held-out row" if done.held_out else "training row")
    results.figures |= {"examined": rows, "device": done.device} | ({"no_base": no_base} if no_base else {})
    if from_labels:
        results.add(saved)
        results.base = base if is_paired else None
    reporter.emit(examined := Examined(results, recorded))
    results.whole = judged_instead(examined)
    use = _report_swaps(reporter, done, results, recorded, from_labels=from_labels)
    is_pretrained = base is not None and (base.loss or 0) < _PRETRAINED_LOSS * log(done.facts.vocabulary or 1)
    generated = _report_answers(reporter, done, results, from_labels=from_labels, base_is_pretrained=is_pretrained)
    reporter.report._data.learned = did_it_learn(examined, reporter.setup, use, generated)


def _is_misread(saved: Measurement, known: Measurement) -> bool:
    """The model is the run's, so if it did far better there, the run's loss read its labels or outputs otherwise."""
    now, then = saved.score, known.score
    if now is None or then is None or now.task != then.task:
        return now is not None and then is not None
    if now.name == "loss" or known.split != saved.split or now.gain is None or then.gain is None:
        return False
    return then.gain - now.gain > _DISAGREEMENT * hypot(min(now.error, 0.25), then.noise)


def _report_swaps(
    reporter: Reporter, done: Examination, results: Results, recorded: Results | None, *, from_labels: bool
) -> InputUse | None:
    trained, base = done.trained, done.base
    if not from_labels:
        reporter.not_applicable(_NO_LABELS, InputUse)
    elif done.task not in SWAPPED_TASKS or done.kind == "masked":
        reporter.not_applicable("the targets are positions in a row, and do not fit another row's input", InputUse)
    elif done.budget.ran_out and len(trained.swaps or ()) < MIN_ROWS and not done.no_swaps:
        reporter.skip(done.budget.shortage, InputUse)
    elif trained.swaps is None:
        reporter.not_applicable(done.no_swaps or "too few rows have different targets", InputUse)
    else:
        results.figures |= _swap_figures("", trained.swaps) | _swap_figures("base_", base.swaps)
        results.input_matters = trained.swaps.shows_use(INPUT_USE_ERRORS)
        tokens = fmean(row.wanted.numel() for row in done.rows)
        about = input_noun(done.rows[0], done.kind), trained.swaps, done.held_out, done.kind == "head", tokens
        use = InputUse(results, *about, base.swaps, trained.swaps_on_training, base.swaps_on_training, recorded)
        reporter.emit(use)
        return use
    return None


def _swap_figures(prefix: str, swaps: Swaps | None) -> dict[str, float]:
    if swaps is None:
        return {}
    own = fmean(swaps.own)
    return {f"{prefix}loss_with_own_input": own, f"{prefix}loss_with_other_input": own + swaps.gain}


def _report_answers(
    reporter: Reporter, done: Examination, results: Results, *, from_labels: bool, base_is_pretrained: bool
) -> Generated | None:
    writer, trained, base = done.writer, done.trained.answers, done.base.answers
    if done.kind not in ("causal", "seq2seq", "ctc"):
        reporter.not_applicable("the model does not generate", Generated)
    elif writer is None:
        reporter.not_applicable("the folder has no tokenizer", Generated)
    elif done.failed_generation:
        reporter.skip(f"generate failed: {done.failed_generation}", Generated)
    elif trained is None and not done.budget.ran_out:
        reporter.not_applicable("no recorded prompt leaves room for an answer", Generated)
    elif trained is None:
        reporter.skip(done.budget.shortage, Generated)
    else:
        wanted = writer.wanted(len(trained))
        for place, question in enumerate(writer.questions[: len(trained)]):
            wanted_text = _text(wanted, place, generated=False)
            trained_text, base_text = (_text(each, place, generated=True) for each in (trained, base))
            prompt = masked(writer.prompt_text(question))[-MAX_TEXT_CHARS:]
            results.answers.append(Answer(prompt, wanted_text or "", trained_text or "", base_text))
        results.figures["generated"] = len(trained)
        if trained.are_cut:
            reporter.skip(done.budget.shortage if done.budget.ran_out else _NO_ROOM, Generated)
            return None
        base = None if base is None or base.are_cut else base
        results.figures |= _shares("", trained) | _shares("base_", base)
        results.figures |= {"max_new_tokens": writer.limit} if writer.limit else {}
        results.wanted_shares = _shares("", wanted)
        if done.budget.ran_out and len(trained) < MIN_ANSWERS:
            reporter.skip(done.budget.shortage, Generated)
            return None
        fact = Generated(results, trained, wanted, base, writer.limit, done.answer_loss() if from_labels else None)
        fact.base_is_pretrained, fact.continues_text = base_is_pretrained, writer.continues_text
        fact.wanted_ends, fact.unheeded_end = bool(writer.ending()), writer.unheeded_end(done.stops)
        reporter.emit(fact)
        return fact
    return None


def _text(answers: Answers | None, place: int, *, generated: bool) -> str | None:
    """Secrets are masked first, as a part of one would not be recognized."""
    if answers is None or place >= len(answers):
        return None
    answer = answers.each[place]
    goes_on = answer.is_cut or (generated and not answer.stopped)
    return masked(answer.text.strip())[:MAX_TEXT_CHARS] + "..." * goes_on


def _shares(prefix: str, answers: Answers | None) -> dict[str, float]:
    shares = (
        {defect: share for defect in answers.marks if (share := answers.share(defect)) is not None} if answers else {}
    )
    stops = {f"{prefix}share_stop": 1 - shares.pop("endless")} if "endless" in shares else {}
    return stops | {f"{prefix}share_{defect}": share for defect, share in shares.items()}
