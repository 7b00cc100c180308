"""Classes are numbered differently in two splits, or in the data and the model's config.

Why: each split was numbered on its own, or the checkpoint's head has its classes in another order. A perfect model
then scores near zero, or is saved with names that mean the opposite. A class that only the evaluation has can never
be predicted.

Example:
    train, test = (split.class_encode_column("label") for split in (train, test))

Fix:
    test = test.cast_column("label", train.features["label"])

Quiet for: a new head, and a config whose names are other words than the data's. `LABEL_0` beside named classes is a
note.

Reports: https://github.com/macabdul9/CASA-Dialogue-Act-Classifier/issues/10
"""

from trainguard.checks.labels.facts import ClassNames
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "warning", "note")

# A class with this share of the evaluation is absent from 32 training rows by chance once in 30 times, and from 100
# once in 40,000.
UNSEEN_SHARE, FEWEST_ROWS = 0.1, 100


def judge(classes: ClassNames, setup: Setup) -> Findings:
    train = classes.train.names
    for split, held in classes.held_out.items():
        if moved := _moved(train, held.names):
            yield RULE.warning(
                f"the splits number their classes differently: label {moved[0]!r} has id {moved[1]} in training and "
                f"id {moved[2]} in {split}",
                fix='make one mapping from the training data, and cast each split to train.features["label"]',
                split=split,
                evidence={"train": list(train), "names": list(held.names)},
            )
            continue
        rows, unseen = sum(held.counts.values()), sorted(held.counts.keys() - classes.train.counts.keys())
        share = sum(held.counts[label] for label in unseen) / max(rows, 1)
        is_few = len(classes.train.counts) * 10 <= sum(classes.train.counts.values()) >= FEWEST_ROWS
        if is_few and share >= UNSEEN_SHARE:
            yield RULE.warning(
                f"{share:.0%} of the {split} rows have classes that no training row has: {some(unseen)}",
                fix="shuffle before splitting or cutting the data, and number the classes of all splits alike",
                split=split,
                evidence={"classes": unseen[:20]},
            )
    if {name.lower() for name in train} == {name.lower() for name in classes.model} and (
        moved := _moved(train, classes.model)
    ):
        yield RULE.warning(
            f"label {moved[0]!r} has id {moved[1]} in the data and id {moved[2]} in the model's id2label",
            fix='renumber the data: dataset.align_labels_with_mapping(model.config.label2id, "label")',
            location="model.config.id2label",
            evidence={"train": list(train), "names": list(classes.model)},
        )
    elif len(train) == len(classes.model) > 0 and classes.model[0] == "LABEL_0" and not train[0].isdigit():
        yield RULE.note(
            f"the data names its classes ({some(train)}), and the saved model will call them LABEL_0 and so on",
            fix="pass id2label=dict(enumerate(names)) to from_pretrained",
            location="model.config.id2label",
        )


def _moved(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, int, int] | None:
    """A name that both have, with its two numbers."""
    places = {name.lower(): number for number, name in enumerate(second)}
    if len(places) < len(second):
        return None
    moved = ((name, number, places.get(name.lower(), number)) for number, name in enumerate(first))
    return next((each for each in moved if each[1] != each[2]), None)
