"""The saved model does not use its prompt, image or audio: another row's input serves it as well.

Why: if targets are shuffled, or off by one row, the loss still falls, because the model learns what targets look like.
`trainguard verify` computes the loss of each recorded target with its own input, and with the inputs of up to four
other rows. If the model ignores its input, the target's own input wins, with the lower loss, only half of the time.

The rule needs 8 rows, and a run of at least 16 updates (100 if it saw less than a quarter of an epoch). It warns in two
cases.

The own input wins no more often than chance: its share of wins is within 2.3 standard errors of 50%, and at least two
standard errors below 85% (75% if targets repeat, as labels do). For a classification or regression head, the run's
score decides, if it is clearly above chance or clearly at it. Otherwise that takes 16 rows, and either the share is two
standard errors below 62%, or another row's input raises the loss by less than 0.1.

Training has made the input matter less than it does for the base model. On held-out rows, another row's input raises
the trained model's loss by only a part of what it does for the base. The limit for that part depends on whether the
training rows' own inputs win for the base model. If they win by chance only, it is 80%. If they clearly win, the pairs
are right, and nothing is reported. In between, it is 25%.

If the run never evaluated, only training rows are recorded, and on those a memorized target looks like a learned one.
The rule gives a note if the own input wins for the trained model, but not for the pretrained base model.

Example:
    dataset = dataset.add_column("completion", answers[1:] + answers[:1])   # off by one row

Fix: print a few prepared rows, and correct the code that pairs inputs with targets.

Quiet for: continued pretraining; one prompt for all rows; targets that are nearly all the same; a few stock sentences
as answers (a note); noisy targets; preference and reinforcement learning; a shorter run.
"""

from math import sqrt
from statistics import fmean, stdev

from trainguard.checks.results.facts.examination import CLEAR, INPUT_USE_ERRORS, MIN_ROWS, InputUse, Swaps
from trainguard.checks.results.rules import _causes, _chance
from trainguard.checks.update.rules._causes import high_rate
from trainguard.core.findings import Finding, Severity
from trainguard.core.results.run_length import is_trial
from trainguard.core.results.wording import swapped_loss
from trainguard.core.rule import Findings, Rule, Setup

MIN_HEAD_ROWS = 16
USED, USED_WITH_LABELS, USED_BY_HEAD, NEAR_CHANCE = 0.85, 0.75, 0.62, 0.6
NEGLIGIBLE_LOSS = 0.1
# Training has hardly changed a model whose loss is within this share of the base model's.
UNCHANGED = 0.02
# As chances that two rows have the same target.
REPEATED, NEARLY_CONSTANT = 0.2, 0.75
MAX_LABEL_TOKENS = 8
KEPT, KEPT_WITHOUT_CAUSE = 0.8, 0.25

_FIX = "Print a few prepared {rows}, and correct the code that pairs each {noun} with its target"

RULE = Rule(__name__, __doc__, "warning", "note", commands=("verify",))


def judge(use: InputUse, setup: Setup) -> Findings:
    swaps, standing = use.trained, _standing_in_run(use, setup)
    if is_trial(use.results):
        yield RULE.not_applicable("the run was too short to have learned to use its inputs")
    elif standing in ("better", "hidden"):
        return
    elif swaps.alike > NEARLY_CONSTANT:
        yield RULE.not_applicable("nearly all recorded rows have the same target")
    elif len(swaps) < MIN_ROWS:
        yield RULE.not_applicable(f"it needs at least {MIN_ROWS} rows, and only {len(swaps)} could be tried")
    elif not swaps.shows_use(INPUT_USE_ERRORS) and (standing == "chance" or _is_use_ruled_out(use)):
        yield _ignored(use, setup)
    elif lost := _lost(use):
        yield lost
    elif not swaps.shows_use(INPUT_USE_ERRORS):
        yield RULE.not_applicable(
            f"{len(swaps)} rows show neither that the model uses its {use.noun} nor that it does not"
        )
    elif not use.held_out and use.results.pretrained and _is_chance(use.base):
        why = "evaluated on too few rows" if use.recorded and use.recorded.held_out else "did not evaluate"
        yield RULE.note(
            f"Could not check that the targets belong to their {_plural(use)}, as the run {why}. Training rows do not "
            "show that, since training lowers their loss even if the pairs are wrong",
            fix=f'Evaluate during training: set eval_strategy="epoch", with an eval_dataset of {MIN_ROWS} rows or '
            "more. `trainguard verify` then tests the model on those rows",
        )


def _standing_in_run(use: InputUse, setup: Setup) -> str:
    """A head that beats a constant uses its input. A language model can do so without."""
    if not use.has_head or use.recorded is None:
        return "unclear"
    return _chance.verdict_of(_chance.current(use.recorded), use.recorded, setup).standing


def _is_use_ruled_out(use: InputUse) -> bool:
    swaps = use.trained
    highest = swaps.share + 2 * swaps.error
    if not use.has_head:
        return highest < (USED_WITH_LABELS if swaps.alike > REPEATED else USED)
    hardly_moves = swaps.share < NEAR_CHANCE and swaps.gain + CLEAR * swaps.gain_error < NEGLIGIBLE_LOSS
    return len(swaps) >= MIN_HEAD_ROWS and (highest < USED_BY_HEAD or hardly_moves)


def _is_chance(swaps: Swaps | None) -> bool:
    if swaps is None or len(swaps) < MIN_ROWS or swaps.alike > NEARLY_CONSTANT:
        return False
    return not swaps.shows_use(INPUT_USE_ERRORS) and swaps.share + 2 * swaps.error < USED


def _is_clear(swaps: Swaps | None) -> bool:
    return swaps is not None and swaps.alike <= NEARLY_CONSTANT and swaps.shows_use()


def _ignored(use: InputUse, setup: Setup) -> Finding:
    swaps, noun, fix = use.trained, use.noun, _FIX.format(rows="rows", noun=use.noun)
    own, run = fmean(swaps.own), use.recorded or use.results
    figures = (
        f"on {_rows(use, swaps)}, {swapped_loss(use.results)} is {own:.3g} with each row's own {noun}, and "
        f"{own + swaps.gain:.3g} with another row's, a difference that may be noise"
    )
    message = f"The model ignores its {noun}: {figures}"
    severity: Severity = "warning"
    if _is_clear(use.base_on_training) and _is_chance(use.base):
        message += _mismatched(use, "held-out", fitting="training")
        fix = _FIX.format(rows="held-out rows", noun=noun)
    elif _is_clear(use.trained_on_training):
        message += f". A target's own {noun} lowers the loss on training rows only, so it has memorized those"
    elif _is_clear(use.base) and _is_clear(use.base_on_training):
        message += f". The base model uses the {noun} on training and held-out rows, so training has damaged the model"
        fix = "Lower the learning rate or the number of epochs"
        if known := high_rate(setup.hyperparameters):
            message, fix = f"{message}. Likely cause: {known.cause}", known.fix
    elif not use.has_head and swaps.alike > REPEATED and use.target_tokens > MAX_LABEL_TOKENS:
        message, severity = f"{message}. The targets are a few stock sentences, so that may be intended", "note"
        fix = f"If the answer should depend on the {noun}, p{fix[1:]}"
    elif known := _causes.plain_cause(run, setup) or _causes.low_rate(setup.hyperparameters, run.step):
        message, fix = f"{message}. Likely cause: {known.cause}", known.fix
    elif _is_unchanged(use):
        message = f"The model has not learned to use its {noun}: {figures}. It has hardly changed from the base model"
        fix = f"Raise the learning rate, or train for more steps. If that does not help, p{fix[1:]}"
    else:
        message += f". Likely cause: the targets do not belong to their {_plural(use)}"
        score = use.results.main and use.results.main.score
        is_untrained = score and score.is_loss_above_baseline
        if use.has_head or is_untrained or not (use.results.pretrained or _is_clear(use.base)):
            message += ", or the model has not learned to use them"
            fix += ". If they fit, train for more steps or with another learning rate"
    return RULE.finding(severity, message, fix=fix, evidence=_evidence(use))


def _is_unchanged(use: InputUse) -> bool:
    """It is also still worse than a constant, which even targets that belong to other rows would have mended."""
    score = use.results.main and use.results.main.score
    if not (use.base and score and score.is_loss_above_baseline):
        return False
    now, before = fmean(use.trained.own[: len(use.base)]), fmean(use.base.own[: len(use.trained)])
    return abs(now - before) < UNCHANGED * before


def _lost(use: InputUse) -> Finding | None:
    """The model keeps some of what its base could do, although training has taught it otherwise."""
    if use.has_head or not use.held_out or use.base is None or not _is_clear(use.base):
        return None
    now, before = use.trained.gains[: len(use.base)], use.base.gains[: len(use.trained)]
    changes = [old - new for old, new in zip(before, now, strict=True)]
    if len(changes) < MIN_ROWS or fmean(changes) <= CLEAR * stdev(changes) / sqrt(len(changes)):
        return None
    is_mismatched, kept = _is_chance(use.base_on_training), fmean(now) / fmean(before)
    if _is_clear(use.base_on_training) or kept > (KEPT if is_mismatched else KEPT_WITHOUT_CAUSE):
        return None
    message = (
        f"Training has taught the model to ignore its {use.noun}: on {len(changes)} held-out rows, another row's "
        f"{use.noun} raises {swapped_loss(use.results)} by only {fmean(now):.3g}, and by {fmean(before):.3g} for the "
        "base model"
    )
    if is_mismatched:
        message += _mismatched(use, "training", fitting="held-out")
    return RULE.warning(message, fix=_FIX.format(rows="training rows", noun=use.noun), evidence=_evidence(use))


def _mismatched(use: InputUse, split: str, *, fitting: str) -> str:
    return (
        f". Likely cause: the {split} targets do not belong to their {_plural(use)}. The {use.noun} helps the base "
        f"model to predict the target on {fitting} rows, but not on {split} rows"
    )


def _rows(use: InputUse, swaps: Swaps) -> str:
    return f"{len(swaps)} {'held-out' if use.held_out else 'training'} rows"


def _plural(use: InputUse) -> str:
    return use.noun if use.noun == "audio" else f"{use.noun}s"


def _evidence(use: InputUse) -> dict[str, float]:
    """How often a target's own input gave the lower loss."""
    names = "trained", "base", "trained_on_training", "base_on_training"
    shares = {f"own_input_wins_{name}": round(swaps.share, 3) for name in names if (swaps := getattr(use, name))}
    return {"rows": len(use.trained), **shares}
