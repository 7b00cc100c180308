"""Trains a config of Transformers' or TRL's dialects under the guard, built in the same way as in `check`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from trainguard.checks.config.readers.keys import check_keys
from trainguard.checks.config.readers.read import read_config
from trainguard.checks.run.facts.resuming import UnusableCheckpoint
from trainguard.core.findings import Finding, TrainGuardError, record
from trainguard.engine.bad_input import BadInput, EmptySplit
from trainguard.engine.reporter import Reporter
from trainguard.preflight.dialects import DIALECTS, ConfigJob, Dialect
from trainguard.preflight.dialects.detect import choose
from trainguard.preflight.user_collator import import_collator
from trainguard.render.text import error_for, printable


def key_problems(job: ConfigJob) -> list[Finding]:
    """The run goes on, so an error becomes a warning."""
    reporter = Reporter()
    check_keys(job.config, job.schemas, reporter, reader="this script")
    return [each if each.severity == "note" else replace(each, severity="warning") for each in reporter.report.findings]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Train a model from a YAML or JSON config, under the guard.")
    parser.add_argument("config", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the config")
    parser.add_argument(
        "--collator", metavar="MODULE:NAME", help="a custom collator, imported from the working directory"
    )
    parser.add_argument("--dialect", choices=DIALECTS, help="the program that the config is for (default: detected)")
    options = parser.parse_args(arguments)

    try:
        config = read_config(options.config, options.set)
        collator = import_collator(options.collator) if options.collator else None
        if not isinstance(dialect := choose(config, options.dialect)[0], Dialect):
            raise config.error(f"this is a config for {dialect.title}; train it with `trainguard run`")
        job = dialect.build(config, collator=collator)
    except BadInput as problem:
        print(printable(f"error: {problem}"), file=sys.stderr)
        return 1 if isinstance(problem, EmptySplit) else 2

    # These import torch, so they come after the input is validated.
    from trainguard.compat.transformers_.resuming import planned_resume
    from trainguard.runtime.alerts.run_alerts import RunAlerts
    from trainguard.runtime.callback import attach_if_unguarded

    trainer = job.trainer
    guard = attach_if_unguarded(trainer)
    is_main_process = trainer.is_world_process_zero()
    if is_main_process:
        for finding in key_problems(job):
            record(guard.report, finding)  # So that the last line counts it.
            print(printable(f"{finding.severity}: {finding.location}: {finding.message}"), file=sys.stderr)
        for reason in job.unread:
            print(printable(f"warning: {reason}"), file=sys.stderr)
        print(f"training with world size {trainer.args.world_size} on {trainer.args.device.type}, as {dialect.name}")
    try:
        if isinstance(planned := planned_resume(trainer), UnusableCheckpoint):
            (reporter := Reporter()).emit(planned)
            if reporter.report.verdict == "fail":
                refusal = error_for(reporter.report.findings)
                alerts = RunAlerts(reporter.settings.webhook if is_main_process else None)
                alerts.name_run(trainer.args.run_name or trainer.args.output_dir)
                alerts.begin_training()
                for finding in refusal.findings:
                    alerts.post(finding)
                alerts.end_training(reporter.report, refusal, 0)
                raise refusal
        trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
        trainer.save_model()
        if trainer.args.do_eval and trainer.eval_dataset is not None:
            trainer.evaluate()
    except TrainGuardError as error:
        if is_main_process:
            print(f"trainguard stopped the run:\n{error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
