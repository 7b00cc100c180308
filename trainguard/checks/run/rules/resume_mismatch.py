"""A resumed run does not continue the saved one.

Why: Trainer restores the step count even if the rest does not match. Without the optimizer files, the optimizer state
and the learning rate schedule restart. Tensors that the checkpoint lacks keep their initial values. Data is skipped by
steps, so a different effective batch size repeats some rows or never reads them. Loading only the weights of an
unfinished run, and training for the same number of steps as that run planned, restarts everything but the weights.
`check` assumes that the job has as many processes as the saved run.

Example:
    trainer.train(resume_from_checkpoint=True)  # the checkpoint was written with save_only_model=True

Fix: resume from a full checkpoint, with the same model and the same effective batch size. To start a new run from
the weights alone, load them with `from_pretrained`.

Quiet for: a larger `max_steps`; a different batch size that gradient accumulation makes up for; `ignore_data_skip`.

Reports: https://github.com/huggingface/transformers/pull/43718, https://github.com/huggingface/transformers/pull/27568
"""

from trainguard.checks.run.facts.resuming import Restart, Resume, StepSize
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning", otherwise="no Trainer resumes a checkpoint in this process")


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
        yield RULE.warning(
            f"Some weights are not restored: {resume.folder} lacks {len(resume.unloaded):,} trainable tensors, which "
            f"keep their initial values: {some(resume.unloaded)}",
            fix="Build the model as the saved run did. If saving renamed the tensors, use from_pretrained(checkpoint)",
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


def _rows(size: StepSize) -> str:
    return f"{size.rows:,} rows (batch {size.batch}, accumulation {size.accumulation}, processes {size.processes})"
