"""Counts of simulated models, and runs made of them. Nothing here imports torch."""

import math
import random

from trainguard.checks.results.facts.outcome import Ended, Measured
from trainguard.core.facts.setup import Hyperparameters, ModelFacts, Setup
from trainguard.core.results.counts import ClassCounts, TokenCounts, ValueCounts
from trainguard.core.results.log import Measurement, Results


def stock(**hyperparameters):
    return Setup(ModelFacts(stock=True, library=True, classes=3), hyperparameters=Hyperparameters(**hyperparameters))


def classes(*confusion, task="classification", rows=None):
    return ClassCounts.of(task, rows or sum(map(sum, confusion)), confusion)


def binary(rng, rows, separation, share=0.5, noise=0.0, slope=None):
    """A classifier whose score is so many standard deviations higher for the positive class."""
    confusion, total, squares, on_target = [[0, 0], [0, 0]], [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]
    for _ in range(rows):
        truth = rng.random() < share
        logit = (separation if slope is None else slope) * (rng.gauss(separation * truth, 1) - separation / 2)
        positive = 1 / (1 + math.exp(-logit) * (1 - share) / share)
        target = truth != (rng.random() < noise)
        confusion[target][positive > 0.5] += 1
        for index, probability in enumerate((1 - positive, positive)):
            total[index] += probability
            squares[index] += probability**2
            on_target[index] += probability * (index == target)
    sums = {"probabilities": total, "squared_probabilities": squares, "target_probabilities": on_target}
    return ClassCounts.of("classification", rows, confusion, **{name: tuple(each) for name, each in sums.items()})


def values(rows, predict, target=lambda rng: rng.gauss(0, 1), seed=0):
    rng = random.Random(seed)
    pairs = [(y := target(rng), predict(y, rng)) for _ in range(rows)]
    sums = zip(*((y, y * y, p, p * p, y * p) for y, p in pairs), strict=True)
    return ValueCounts(rows, rows, *((sum(each),) for each in sums))


def tokens(loss, rows=64, entropy=6.0):
    return TokenCounts(rows, 100 * rows, 100 * rows * loss, entropy, 100_000, 1000)


def train(step, counts, **fields):
    return Measurement("train", step, counts, **fields)


def held_out(step, counts, split="eval", **fields):
    return Measurement(split, step, counts, **fields)


def results_of(*measurements, **fields):
    step = max(each.step for each in measurements)
    results = Results(**{"step": step, "kept_step": step, "epochs": 3.0} | fields)
    for each in measurements:
        results.add(each)
    return results


def ended(*measurements, losses=(), **fields):
    return Ended(results_of(*measurements, **fields), tuple(losses))


def during(*measurements, **fields):
    """One fact after each measurement."""
    return [
        Measured(results_of(*measurements[: place + 1], kept_step=None, **fields), each)
        for place, each in enumerate(measurements)
    ]
