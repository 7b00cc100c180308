import shutil
from collections import Counter

from sweeps import checkpoints
from sweeps.cases import command
from sweeps.cases.outcome import verify_by_command
from sweeps.cases.run import Run
from sweeps.checkpoints import scoring, speech, text, vision

CASES = command.by_name(
    [
        text.smollm_chat,
        text.distilbert_classes,
        text.distilbert_tags,
        text.t5_small,
        speech.whisper_tiny,
        vision.vit_base,
    ]
)
TARGETS = ("healthy", "shuffled")


def main() -> int:
    parser = command.parser("checkpoints", checkpoints.__doc__)
    parser.add_argument("--targets", choices=TARGETS, help="run only this one of each pair")
    parser.add_argument("--seed", type=int, default=0)
    options, cases = command.choose(parser, CASES)
    if speech.whisper_tiny in cases.values() and not shutil.which(speech.SYNTHESIZER):
        parser.error(f"whisper-tiny needs the program {speech.SYNTHESIZER}: install it, or choose others with --only")

    kinds = [options.targets] if options.targets else TARGETS[:1] if options.no_guard else TARGETS
    jobs = [
        command.Job(
            f"{name} {kind}", case, Run(options.seed, not options.no_guard, kind == "shuffled"), verify_by_command
        )
        for name, case in cases.items()
        for kind in kinds
    ]
    statuses: Counter[str] = Counter()
    seconds = 0.0
    for job, outcome in command.outcomes(jobs, options.jobs, options.keep):
        print(scoring.describe(job.name, outcome, job.run.shuffled), flush=True)
        statuses[scoring.status(outcome, job.run.shuffled)] += 1
        seconds += outcome.seconds

    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    print(f"\nOf {len(jobs)} runs: {counts}; {seconds:.0f} CPU-seconds")
    return int(any(status in scoring.MISSES for status in statuses))


if __name__ == "__main__":
    raise SystemExit(main())
