"""Class ids differ between two splits, or between the dataset and the model's config.

Why: each split was encoded separately, or the checkpoint's head has its classes in another order. A perfect model then
scores near zero, or is saved with the wrong class names. A class that occurs only in the evaluation data can never be
predicted. That is a warning if such classes make up 10% of a split, and the training data has at least 100 rows and 10
rows per class. Classes are counted in datasets of up to 1,000,000 rows.

Example:
    train, test = (split.class_encode_column("label") for split in (train, test))

Fix:
    test = test.cast_column("label", train.features["label"])

Quiet for: a new head; a config whose class names are different words from the dataset's. A config with `LABEL_0` for a
dataset with named classes is a note.

Reports: https://github.com/macabdul9/CASA-Dialogue-Act-Classifier/issues/10
"""

from trainguard.checks.labels.facts import ClassNames, SplitClasses
from trainguard.core.rule import Findings, Need, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    "note",
    needs=(Need(lambda setup: setup.model.classes, "the model is not a classifier"),),
    otherwise="there is no Trainer whose dataset has a stored column of class labels",
)

# A class with this share of the evaluation data is absent from 32 training rows by chance once in 30 times, and from
# 100 once in 40,000.
MIN_UNSEEN_SHARE, MIN_TRAIN_ROWS = 0.1, 100
MIN_ROWS_PER_CLASS = 10


def judge(classes: ClassNames, setup: Setup) -> Findings:
    for split, held_out in classes.held_out.items():
        yield from _compare_splits(classes.train, held_out, split)
    yield from _compare_with_config(classes.train.names, classes.model)


def _compare_splits(train: SplitClasses, held_out: SplitClasses, split: str) -> Findings:
    if mismatch := _first_mismatch(train.names, held_out.names):
        name, train_id, other_id = mismatch
        yield RULE.warning(
            f"The splits number their classes differently: label {name!r} has id {train_id} in training and "
            f"id {other_id} in {split}",
            fix='Use one mapping for all splits: split.cast_column("label", train.features["label"])',
            split=split,
            evidence={"train": list(train.names), "names": list(held_out.names)},
        )
        return
    unseen = sorted(held_out.counts.keys() - train.counts.keys())
    share = sum(held_out.counts[label] for label in unseen) / max(sum(held_out.counts.values()), 1)
    has_enough_rows = sum(train.counts.values()) >= max(MIN_TRAIN_ROWS, MIN_ROWS_PER_CLASS * len(train.counts))
    if has_enough_rows and share >= MIN_UNSEEN_SHARE:
        yield RULE.warning(
            f"Some classes never occur in training, so the model cannot predict them: {share:.0%} of the {split} rows "
            f"have label {some(unseen)}",
            fix="Shuffle the dataset before you split it or take a subset, and use the same class ids in all splits",
            split=split,
            evidence={"classes": unseen[:20]},
        )


def _compare_with_config(train: tuple[str, ...], config: tuple[str, ...]) -> Findings:
    has_same_names = {name.lower() for name in train} == {name.lower() for name in config}
    if has_same_names and (mismatch := _first_mismatch(train, config)):
        name, train_id, config_id = mismatch
        yield RULE.warning(
            f"The dataset and the model number their classes differently: label {name!r} has id {train_id} in the "
            f"dataset and id {config_id} in the model's id2label",
            fix='Renumber the dataset: dataset.align_labels_with_mapping(model.config.label2id, "label")',
            location="model.config.id2label",
            evidence={"train": list(train), "names": list(config)},
        )
    elif len(train) == len(config) > 0 and config[0] == "LABEL_0" and not train[0].isdigit():
        yield RULE.note(
            f"The saved model will call its classes LABEL_0, LABEL_1 and so on, not {some(train)} as in the dataset",
            fix="Pass id2label=dict(enumerate(class_names)) to from_pretrained",
            location="model.config.id2label",
        )


def _first_mismatch(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, int, int] | None:
    """A name that both have under different ids, and those ids."""
    ids = {name.lower(): number for number, name in enumerate(second)}
    if len(ids) < len(second):
        return None
    both = ((name, number, ids.get(name.lower(), number)) for number, name in enumerate(first))
    return next((each for each in both if each[1] != each[2]), None)
