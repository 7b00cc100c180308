"""Results in words, for findings and reports."""

from trainguard.core.results.log import TRAIN, Measurement, Results
from trainguard.core.results.scores import Score


def figure(name: str, value: float) -> str:
    if name == "accuracy":
        return f"{value:.1%}"
    if name == "loss":
        return f"{value:#.3g}".removesuffix(".")
    return f"{value:.3g}" if abs(value) >= 100 else f"{round(value, 2) + 0.0:.2f}"


def named(score: Score) -> str:
    return f"{score.name} {figure(score.name, score.value)}"


def rows_of(measurement: Measurement, *, eval_as: str = "eval") -> str:
    rows = measurement.score.rows if measurement.score else 0
    if measurement.split == TRAIN and not measurement.losses:  # The run's own count, which may have a row twice.
        return f"{rows:,} row{'' if rows == 1 else 's'} of recent training batches"
    kind = {TRAIN: "training", "eval": eval_as}.get(measurement.split, measurement.split)
    return f"{rows:,} {kind} row{'' if rows == 1 else 's'}"


def swapped_loss(results: Results) -> str:
    """The name of the loss that `verify` measures with other rows' inputs. It is not the loss of the main result."""
    score = main.score if (main := results.main) else None
    return "the wanted answers' loss" if score and score.task == "language modeling" else "the targets' loss"


def baseline_of(score: Score) -> str:
    """What `score.constant` is the score of."""
    return {
        "tagging": "tagging nothing",
        "multi-label": "the best fixed set of labels",
        "spans": "the best fixed answer position",
        "regression": "predicting the mean",
        "language modeling": "guessing tokens by their frequency",
    }.get(score.task, "always predicting the most common class")
