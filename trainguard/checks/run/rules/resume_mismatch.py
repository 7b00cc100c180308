"""A resumed run does not continue the saved one.

Why: the Trainer restores the step count whatever else it finds. Without the optimizer's files the moments start at
zero and the schedule starts again; tensors that the checkpoint lacks keep their initial values; and the data is
skipped by steps, so another step size repeats some rows or never reads them. Loading only the weights of an unfinished
run, and training as many steps as it had planned, starts all else again.

Example:
    trainer.train(resume_from_checkpoint=True)  # the checkpoint was written with save_only_model=True

Fix: resume from a full checkpoint, with the same model and the same number of rows a step. To start a new run from
the weights alone, load them with `from_pretrained`.

Quiet for: more steps added; a batch size that accumulation makes up for; a deliberate `ignore_data_skip`.

Reports: https://github.com/huggingface/transformers/pull/43718, https://github.com/huggingface/transformers/pull/27568
"""

from trainguard.checks.run.facts.resuming import Restart, Resume, StepSize
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning")


def judge(resume: Resume, setup: Setup) -> Findings:
    if not resume.optimizer_restored:
        yield RULE.warning(
            f"{resume.folder} lacks the optimizer's or the scheduler's state, so at step {resume.step:,} "
            "the optimizer and the learning-rate schedule both start again",
            fix="resume from a checkpoint that was written with save_only_model=False",
            location="optimizer",
            evidence={"checkpoint": resume.folder},
        )
    if resume.unloaded:
        yield RULE.warning(
            f"{resume.folder} has nothing under the names of {len(resume.unloaded):,} trainable tensors, which keep "
            f"the values that the model was built with: {some(resume.unloaded)}",
            fix="build the model as the saved run did, or, if saving renamed them, with from_pretrained(checkpoint)",
            location="model",
            evidence={"checkpoint": resume.folder, "unloaded": list(resume.unloaded[:KEPT])},
        )
    if resume.skips_data and resume.saved is not None and resume.saved.rows != resume.now.rows:
        seen, skipped = resume.step * resume.saved.rows, resume.step * resume.now.rows
        yield RULE.warning(
            f"a step took {_rows(resume.saved)} in the saved run and takes {_rows(resume.now)} now, "
            f"so the data resumes after about {skipped:,} rows where {seen:,} were trained on",
            fix=f"keep batch size x accumulation x processes at {resume.saved.rows:,}, or set ignore_data_skip=True",
            location="args.per_device_train_batch_size",
            evidence={"checkpoint": resume.folder, "saved_rows": resume.saved.rows, "rows": resume.now.rows},
        )


def judge_restart(restart: Restart, setup: Setup) -> Findings:
    yield RULE.warning(
        f"the model has the weights of {restart.folder}, step {restart.step:,} of a run of {restart.planned:,}, "
        "but is not resumed, so the optimizer, the learning-rate schedule and the data start again",
        fix=f"call trainer.train(resume_from_checkpoint={restart.folder!r})",
        location="trainer.train",
        evidence={"checkpoint": restart.folder},
    )


def _rows(size: StepSize) -> str:
    return f"{size.rows:,} rows (batch {size.batch}, accumulation {size.accumulation}, processes {size.processes})"
