"""A run does not continue the one whose checkpoint or saved model it starts from.

Why: Trainer restores the step count even if the rest does not match. The run is compared with the record of the saved
run at its start, after a Trainer's resume, `accelerator.load_state`, or `from_pretrained` of a recorded run's model or
adapter. Without a record, a resume is compared with the checkpoint's files, and the report says what is left out.

- Weights: 16 values of each tensor are compared, allowing for a cast to 16 bits. The base model is wrong if a layer
  under the adapter, or more than half of the frozen tensors, differ by more than 0.01% (0.6% in 16 bits).
- Settings: the checkpoint's learning rate, weight decay, betas, and logging, evaluation and save steps replace those of
  the arguments. Without the optimizer files, the optimizer state and the learning rate schedule restart.
- Data: it is skipped by steps, so other rows, another effective batch size, or another seed in the middle of an epoch
  repeat some rows or never read them.
- Loading only the weights of an unfinished run, and training for the same number of steps as that run planned, restarts
  everything but the weights.

`check` compares a Trainer's settings and data, and assumes that the job has as many processes as the saved run.

Example:
    args.learning_rate = 1e-5                   # the saved run had 3e-3
    trainer.train(resume_from_checkpoint=True)  # trains at 3e-3

Fix: resume from a full checkpoint, with the same model, data and settings. To start a new run from the weights alone,
load them with `from_pretrained`.

Quiet for: a larger `max_steps`; a different batch size that gradient accumulation makes up for; a quantized base; other
data, other settings, a new adapter or a new head after `from_pretrained`. These are notes: a change to one row or to 2%
of them, other data with `ignore_data_skip`, another schedule that takes effect, and up to half of the layers
initialised anew after `from_pretrained`.

Reports: https://github.com/huggingface/transformers/pull/43718, https://github.com/huggingface/transformers/pull/27568,
https://github.com/tloen/alpaca-lora/issues/72
"""

from trainguard.checks.run.facts.continuing import ArrivedWeights, Override, ResumedData, ResumedSettings
from trainguard.checks.run.facts.resuming import Restart, Resume, StepSize
from trainguard.checks.run.rules._continued_weights import cause, faults
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning", "note", otherwise="the run does not resume or continue an earlier one")

_NEW_RUN = "load the weights with from_pretrained and start a new run"


def judge(resume: Resume, setup: Setup) -> Findings:
    if not resume.optimizer_restored:
        yield RULE.warning(
            f"The optimizer and the learning rate schedule restart at step {resume.step:,}: {resume.folder} lacks the "
            "optimizer or scheduler state",
            fix="Resume from a checkpoint that was written with save_only_model=False",
            location="optimizer",
            evidence={"checkpoint": resume.folder},
        )
    if resume.unloaded:
        lacks = "has an empty weights file, so it lacks" if resume.is_empty else "lacks"
        fix = "Build the model as the saved run did. If saving renamed the tensors, use from_pretrained(checkpoint)"
        yield RULE.warning(
            f"Some weights are not restored: {resume.folder} {lacks} {len(resume.unloaded):,} trainable tensors, which "
            f"keep their initial values: {some(resume.unloaded)}{cause(resume.custom)}",
            fix="Resume from another checkpoint, and correct the code that saves the model" if resume.is_empty else fix,
            location="model",
            evidence={"checkpoint": resume.folder, "unloaded": list(resume.unloaded[:KEPT])},
        )
    if resume.skips_data and resume.saved is not None and resume.saved.rows != resume.now.rows:
        seen, skipped = resume.step * resume.saved.rows, resume.step * resume.now.rows
        yield RULE.warning(
            f"The data resumes at the wrong row: the effective batch size changed from {_rows(resume.saved)} to "
            f"{_rows(resume.now)}, so Trainer skips about {skipped:,} rows although {seen:,} were trained on",
            fix=f"Keep batch size x accumulation x processes at {resume.saved.rows:,}, or set ignore_data_skip=True",
            location="args.per_device_train_batch_size",
            evidence={"checkpoint": resume.folder, "saved_rows": resume.saved.rows, "rows": resume.now.rows},
        )


def judge_restart(restart: Restart, setup: Setup) -> Findings:
    yield RULE.warning(
        f"Training restarts instead of resuming: the model has the weights of {restart.folder} (step {restart.step:,} "
        f"of {restart.planned:,}), but the optimizer, the learning rate schedule and the data start from step 0",
        fix=f"Call trainer.train(resume_from_checkpoint={restart.folder!r})",
        location="trainer.train",
        evidence={"checkpoint": restart.folder},
    )


def judge_weights(found: ArrivedWeights, setup: Setup) -> Findings:
    for fault in faults(found):
        evidence = {"checkpoint": found.folder, "tensors": list(fault.names[:KEPT])}
        yield RULE.finding(fault.severity, fault.message, fix=fault.fix, location=fault.location, evidence=evidence)


def judge_settings(found: ResumedSettings, setup: Setup) -> Findings:
    for override in found.overrides:
        name, asked, used = override.name, _values(override.asked), _values(override.used)
        yield RULE.finding(
            "warning" if override.certain else "note",
            f"{'The resume ignores' if override.certain else 'The resume replaces'} {name}={asked}: the run uses "
            f"{used}, which is restored from {found.folder}",
            fix=_fix(override, found),
            location=name if found.step is None else f"args.{name}",
            evidence={"key": name, "checkpoint": found.folder, "asked": [*override.asked], "used": [*override.used]},
        )
    if found.schedule:
        changes = ", ".join(f"{each.name} is {each.now} instead of {each.saved}" for each in found.schedule)
        yield RULE.note(
            f"The learning rate schedule changes with the resume: {changes}. The new schedule applies from step "
            f"{found.step:,}",
            fix="Restore these settings if the run should keep its schedule",
            location=f"args.{found.schedule[0].name}",
            evidence={"key": found.schedule[0].name, "checkpoint": found.folder},
        )
    if (seed := found.seed) is not None:
        yield RULE.warning(
            f"The rest of this epoch repeats some rows and misses others: {seed.name} changed from {seed.saved} to "
            f"{seed.now}, so the batches that Trainer skips are not those that {found.folder} was trained on",
            fix=f"Set {seed.name}={seed.saved}",
            location=f"args.{seed.name}",
            evidence={"key": seed.name, "checkpoint": found.folder},
        )


def judge_data(found: ResumedData, setup: Setup) -> Findings:
    if not found.changes:
        return
    message = f"The training data is not the data that {found.folder} was trained on: {'; '.join(found.changes)}"
    if found.skips_data:
        message += f". Trainer still skips the batches of {found.step:,} steps"
    is_meant = found.is_small or (found.step is not None and not found.skips_data)
    yield RULE.finding(
        "note" if is_meant else "warning",
        message,
        fix=f"Resume with the same data and preprocessing. To train on other data, {_NEW_RUN}"
        + (", or set ignore_data_skip=True" if found.skips_data else ""),
        location="train_dataset",
        evidence={"checkpoint": found.folder, "changes": list(found.changes)},
    )


def _fix(override: Override, found: ResumedSettings) -> str:
    keep = f"Set {override.name} back to {_values(override.used)}"
    if override.name in ("logging_steps", "eval_steps", "save_steps"):
        return f"{keep}, or change {override.name} in the checkpoint's trainer_state.json"
    return f"{keep}. To train with {_values(override.asked)}, {_NEW_RUN}"


def _values(values: tuple[float, ...]) -> str:
    return " and ".join(str(each) if isinstance(each, int) else f"{each:.6g}" for each in dict.fromkeys(values))


def _rows(size: StepSize) -> str:
    return f"{size.rows:,} rows (batch {size.batch}, accumulation {size.accumulation}, processes {size.processes})"
