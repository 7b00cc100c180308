"""What has been measured of one model. The rules, the report, the record and `verify` all read this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any, Literal

from trainguard.core.results.counts import Counts
from trainguard.core.results.scores import Score, score_of

TRAIN = "train"
MAX_MEASUREMENTS, MAX_SPLITS, MAX_METRICS, MAX_LOSSES = 64, 16, 32, 128


@dataclass(frozen=True)
class Measurement:
    """One evaluation, or the sampled training batches of the latest steps."""

    split: str
    """`train`, or the prefix of the evaluation's metrics, such as `eval` or `eval_news`."""
    step: int
    """How many updates the weights have had, also where they were loaded from an earlier checkpoint."""
    counts: Counts | None = None
    """None if the loss is not computed from labels, as in DPO, and once the log has dropped them."""
    loss: float | None = None
    """The mean of the run's own loss."""
    losses: tuple[float, ...] = ()
    """The mean loss of each of the first batches or rows. Two measurements of a split are paired by position."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The user's, without the prefix, the loss and the speeds."""
    inputs: Literal["", "constant", "masked"] = ""
    """Whether all rows have the same input, or the attention mask hides nearly all of it."""
    score: Score | None = None
    """Filled in from `counts`."""

    def __post_init__(self) -> None:
        if self.score is None and self.counts is not None:
            object.__setattr__(self, "score", score_of(self.counts))


@dataclass(frozen=True)
class Answer:
    prompt: str
    wanted: str
    trained: str
    base: str | None = None


@dataclass
class Results:
    """Whoever measures keeps the fields up to date, and then calls `add`."""

    step: int = 0
    """The updates so far. In `verify`, those that the saved weights have had."""
    planned: int | None = None
    epochs: float | None = None
    """The passes over the training data so far."""
    pretrained: bool | None = None
    names: tuple[str, ...] = ()
    """Of the classes."""
    metric: str | None = None
    """`metric_for_best_model`, as it was given."""
    greater_is_better: bool = True
    best_step: int | None = None
    """Of the checkpoint that is best by that metric so far."""
    kept_step: int | None = None
    """At the end, the step of the weights that the model has. None if a loop may have loaded earlier ones."""
    stopped_early: bool = False
    checkpoints: dict[int, str] = field(default_factory=dict)
    """At the end, the names of those that still exist, by step."""
    first_loss: float | None = None
    """A language model's mean token loss in the first steps."""
    splits: dict[str, list[Measurement]] = field(default_factory=dict)
    """Each in the order of its steps."""
    base: Measurement | None = None
    """In `verify`, the base model on the same rows as the one measurement in `splits`."""
    whole: Measurement | None = None
    """In `verify`, the run's own count on more rows, if it is judged in place of the one measurement in `splits`."""
    figures: dict[str, float | int | str | None] = field(default_factory=dict)
    """Further figures of `verify`, by their names in the JSON."""
    answers: list[Answer] = field(default_factory=list)
    run_warned: bool = False
    """In `verify`, whether the run had warnings or errors."""
    input_matters: bool = False
    """Whether `verify` has found that another row's input raises the loss by more than noise."""
    wanted_shares: dict[str, float] = field(default_factory=dict)
    """The `share_` figures of the wanted answers, which may rightly repeat or copy."""

    def add(self, new: Measurement) -> None:
        """It replaces a measurement of the same split and step. Memory stays bounded."""
        if new.split not in self.splits and len(self.splits) >= MAX_SPLITS:
            return
        chosen = sorted(new.metrics, key=lambda name: not self.is_chosen(new.split, name))[:MAX_METRICS]
        new = replace(new, losses=new.losses[:MAX_LOSSES], metrics={name: new.metrics[name] for name in chosen})
        known = [each for each in self.splits.get(new.split, ()) if each.step != new.step]
        known = sorted([*known, new], key=lambda each: each.step)
        whole = {new.step, known[-1].step, self.best_step, self.kept_step}
        notable = {*whole, known[0].step, min(known, key=_loss).step, max(known, key=_gain).step}
        while len(known) > MAX_MEASUREMENTS:
            inner = [place for place in range(1, len(known) - 1) if known[place].step not in notable]
            del known[min(inner, key=lambda place: known[place + 1].step - known[place - 1].step)]
        for place, each in enumerate(known):
            if each.step not in whole and (each.counts or (each.losses and each.step not in notable)):
                known[place] = replace(each, counts=None, losses=each.losses if each.step in notable else ())
        self.splits[new.split] = known

    def after(self, earlier: "Results", step: int) -> "Results":
        """These results, preceded by those of the run that was resumed from `step`."""
        whole = replace(self, splits={}, step=max(self.step, step), names=self.names or earlier.names)
        whole.first_loss = self.first_loss if earlier.first_loss is None else earlier.first_loss
        for split in dict.fromkeys([*earlier.splits, *self.splits]):
            kept = [each for each in earlier.splits.get(split, ()) if each.step <= step]
            by_step = {each.step: each for each in (*kept, *self.splits.get(split, ()))}
            if by_step:
                whole.splits[split] = [by_step[key] for key in sorted(by_step)]
        return whole

    def is_chosen(self, split: str, name: str) -> bool:
        """Whether this metric of this split selects the best checkpoint."""
        return self.metric is not None and f"{split}_{name}" in (self.metric, f"eval_{self.metric}")

    @property
    def held_out(self) -> list[str]:
        return [split for split, known in self.splits.items() if split != TRAIN and known]

    def current(self, split: str) -> Measurement | None:
        """The latest measurement up to the step of the weights that are kept."""
        known = self.splits.get(split, [])
        return next((each for each in reversed(known) if self.kept_step is None or each.step <= self.kept_step), None)

    @property
    def main(self) -> Measurement | None:
        """The one that stands for the model: of the first evaluation set that has a score, or else of training."""
        found = [each for split in (*self.held_out, TRAIN) if (each := self.current(split)) and each.score]
        return next((each for each in found if each.step or not self.step), found[0] if found else None)

    def class_name(self, index: int) -> str:
        return self.names[index] if 0 <= index < len(self.names) else str(index)


def recent_losses(points: Sequence[Sequence[Any]], step: int, first: int = 0) -> list[float]:
    """Those of the last quarter of the steps since `first`. Their mean is the training loss of a run and of `diff`."""
    since = step - max((step - first) / 4, 1)
    return [point[1] for point in points[-len(points) // 2 :] if point[0] > since and isfinite(point[1])]


def _loss(measurement: Measurement) -> float:
    if measurement.score and measurement.score.name == "loss":
        return measurement.score.value
    return float("inf") if measurement.loss is None else measurement.loss


def _gain(measurement: Measurement) -> float:
    return (measurement.score and measurement.score.gain) or 0.0
