import contextlib
import io
from collections import Counter

from sweeps import hard_to_judge
from sweeps.cases import command
from sweeps.cases.outcome import RESULT_RULES, attempt
from sweeps.cases.run import Run
from sweeps.hard_to_judge import base, chat, classes, heads, images, language, loops, losses, schedules, scoring

MODULES = (classes, schedules, losses, heads, language, chat, images, loops)
CASES = command.by_name(case for module in MODULES for case in module.CASES)


def warm_up(run: Run) -> None:
    """Pays for the lazy imports once, and not in every forked process."""
    classes.classify(run, classes.topic, rows=64, held_out=8, max_steps=2)


def main() -> int:
    parser = command.parser("hard_to_judge", hard_to_judge.__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="SEED", help="default: 0 1 2")
    options, cases = command.choose(parser, CASES)
    guarded, seeds = not options.no_guard, list(dict.fromkeys(options.seeds))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        base.folder()
        attempt(warm_up, Run(0, guarded))

    jobs = [command.Job(f"{name} {seed}", case, Run(seed, guarded)) for name, case in cases.items() for seed in seeds]
    statuses: dict[str, list[str]] = {name: [] for name in cases}
    checked: Counter[str] = Counter()
    seconds = 0.0
    for job, outcome in command.outcomes(jobs, options.jobs, options.keep):
        print(scoring.describe(job.name, outcome), flush=True)
        statuses[job.name.split()[0]].append(scoring.status(outcome))
        checked.update(outcome.checked())
        seconds += outcome.seconds

    print(f"\n{scoring.summary(statuses)}; {seconds:.0f} CPU-seconds")
    if guarded:
        print("Runs in which each rule was checked:", ", ".join(f"{rule} {checked[rule]}" for rule in RESULT_RULES))
    return int(any(status in scoring.MISSES for found in statuses.values() for status in found))


if __name__ == "__main__":
    raise SystemExit(main())
