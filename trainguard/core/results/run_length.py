"""How long a run must be before its results are held against it."""

from trainguard.core.results.log import Results

MIN_UPDATES = 16
# A run of fewer updates than this is a trial if it has seen less than this share of its data.
TRIAL_UPDATES, TRIAL_EPOCHS = 100, 0.25
# A new language model may stay at the loss of token frequencies for this long.
MIN_LANGUAGE_UPDATES = 1000


def updates_needed(results: Results) -> int:
    return TRIAL_UPDATES if results.epochs is not None and results.epochs < TRIAL_EPOCHS else MIN_UPDATES


def is_trial(results: Results) -> bool:
    return results.step < updates_needed(results)


def too_short(results: Results) -> str:
    return f"fewer than {updates_needed(results)} steps are too few to call that a failure"
