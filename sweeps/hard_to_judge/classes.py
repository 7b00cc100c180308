"""Text classifiers whose data or metrics make them hard to judge."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import BertForSequenceClassification, DataCollatorWithPadding, LlamaForSequenceClassification, Trainer

from sweeps.cases import measures
from sweeps.cases.measures import Measure
from sweeps.cases.run import MakeRow, Row, Run
from sweeps.hard_to_judge import base, words

Judge = Callable[[Tensor, Tensor], Measure]

FRESH_ROWS = 1000
SETTINGS = {"learning_rate": 3e-3, "per_device_train_batch_size": 32, "num_train_epochs": 3, "eval_strategy": "epoch"}


def topic(rng: random.Random) -> Row:
    said = words.sentence(rng)
    return {"text": said.text, "labels": said.topic}


def noisy_topic(share: float) -> MakeRow:
    """This share of the labels is drawn at random."""
    return lambda rng: topic(rng) | ({"labels": rng.randrange(4)} if rng.random() < share else {})


def mood(good: float, if_bad: float = 0.0, if_good: float = 1.0) -> MakeRow:
    """Takes the share of good sentences, and the chance of label 1 for each mood."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng, mood=int(rng.random() < good))
        return {"text": said.text, "labels": int(rng.random() < (if_bad, if_good)[said.mood])}

    return make


def accuracy(evaluated: Any) -> dict[str, float]:
    return {"accuracy": float((evaluated.predictions.argmax(-1) == evaluated.label_ids).mean())}


def f1(evaluated: Any) -> dict[str, float]:
    found, wanted = evaluated.predictions.argmax(-1) == 1, evaluated.label_ids == 1
    return accuracy(evaluated) | {"f1": float(2 * (found & wanted).sum() / max(found.sum() + wanted.sum(), 1))}


def classifier(labels: int, **settings: Any) -> Any:
    return words.bert(BertForSequenceClassification, num_labels=labels, **settings)


def encode(rows: list[Row]) -> list[Row]:
    ids = words.tokenizer()([row["text"] for row in rows])["input_ids"]
    return [
        {"input_ids": row_ids, "attention_mask": [1] * len(row_ids), "labels": row["labels"]}
        for row, row_ids in zip(rows, ids, strict=True)
    ]


def dataset(rows: list[Row]) -> Any:
    return Dataset.from_list(encode(rows))


def judged(run: Run, model: Any, make: MakeRow, judge: Judge = measures.accuracy, rows: int = FRESH_ROWS) -> Measure:
    batch = DataCollatorWithPadding(words.tokenizer())(encode(run.rows(make, rows)))
    return judge(measures.predict(model, batch).logits, batch["labels"])


def trainer(run: Run, model: Any, train: Any, held_out: Any, metrics: Any, loss: Any = None, **settings: Any) -> Any:
    arguments = run.arguments(**SETTINGS | ({} if held_out else {"eval_strategy": "no"}) | settings)
    return Trainer(
        model,
        arguments,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=words.tokenizer(),
        compute_metrics=metrics,
        compute_loss_func=loss and (lambda outputs, labels, num_items_in_batch=None: loss(outputs.logits, labels)),
    )


def classify(
    run: Run,
    make: MakeRow,
    model: Any = None,
    *,
    rows: int = 960,
    held_out: Any = 200,
    metrics: Any = accuracy,
    judge: Judge = measures.accuracy,
    fresh: int = FRESH_ROWS,
    **settings: Any,
) -> Measure:
    """Trains on rows from `make`. `held_out` is an evaluation set, its number of rows, or None."""
    train = run.rows(make, rows)
    model = model or classifier(max(row["labels"] for row in train) + 1)
    held_out = dataset(run.rows(make, held_out)) if isinstance(held_out, int) else held_out
    run.train(trainer(run, model, dataset(train), held_out, metrics, **settings))
    return judged(run, model, make, judge, fresh)


def imbalance_95(run: Run) -> Measure:
    """One class has 95% of the rows, and the model finds the other."""
    return classify(run, mood(0.05), metrics=f1, num_train_epochs=4)


def imbalance_99(run: Run) -> Measure:
    """One class has 99% of the rows, so the evaluation set has about two of the other."""
    return classify(run, mood(0.01), rows=2400, metrics=f1, fresh=2500, learning_rate=5e-3)


def rare_event_probabilities(run: Run) -> Measure:
    """No row is likelier than 35% to be positive, so a model with the right probabilities predicts one class."""

    def area_under_curve(evaluated: Any) -> dict[str, float]:
        scores, positive = evaluated.predictions[:, 1] - evaluated.predictions[:, 0], evaluated.label_ids == 1
        return {"roc_auc": float((scores[positive, None] > scores[None, ~positive]).mean())}

    make = mood(0.3, if_bad=0.01, if_good=0.35)
    return classify(run, make, rows=1600, held_out=400, metrics=area_under_curve, judge=measures.log_loss)


def long_tail(run: Run) -> Measure:
    """Twelve classes, of which the rarest have a few rows each."""

    def make(rng: random.Random) -> Row:
        [label] = rng.choices(range(12), [1 / (rank + 1) ** 2 for rank in range(12)])
        return {"text": " ".join([words.NAMES[label], *words.sentence(rng).text.split()[1:]]), "labels": label}

    return classify(run, make, classifier(12))


def many_classes(run: Run) -> Measure:
    """48 classes and a short run, so accuracy is low but far above chance."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        return {"text": said.text, "labels": 4 * words.NAMES.index(said.name) + said.topic}

    return classify(run, make, classifier(48))


def noisy_labels(run: Run) -> Measure:
    """60% of the labels are random, so the loss stays near that of a constant."""
    return classify(run, noisy_topic(0.6), rows=1280)


def small_gain(run: Run) -> Measure:
    """The best possible accuracy is 60%, where a constant gets 50%."""
    return classify(run, mood(0.5, if_bad=0.4, if_good=0.6), rows=3200, num_train_epochs=2, fresh=3000)


def tiny_evaluation_set(run: Run) -> Measure:
    """Six held-out rows with noisy labels, evaluated often."""
    return classify(run, noisy_topic(0.3), held_out=6, eval_strategy="steps", eval_steps=10)


def no_evaluation_set(run: Run) -> Measure:
    """One epoch on noisy labels, and nothing held out."""
    return classify(run, noisy_topic(0.3), rows=2400, held_out=None, num_train_epochs=1)


def sorted_evaluation_set(run: Run) -> Measure:
    """The evaluation set is sorted by class, so its first batches hold one class."""
    make = mood(0.5, if_bad=0.1, if_good=0.9)
    held_out = dataset(sorted(run.rows(make, 300), key=lambda row: row["labels"]))
    return classify(run, make, held_out=held_out, per_device_eval_batch_size=16)


def evaluation_set_per_class(run: Run) -> Measure:
    """Two named evaluation sets with one class each, so a constant is perfect on either."""
    make = mood(0.5, if_bad=0.1, if_good=0.9)
    rows = run.rows(make, 240)
    sets = {name: dataset([row for row in rows if row["labels"] == label]) for label, name in enumerate(words.MOODS)}
    return classify(run, make, held_out=sets)


def balanced_training_set(run: Run) -> Measure:
    """Training rows are balanced and held-out rows are not, so held-out accuracy is below that of a constant."""

    def natural(rng: random.Random) -> Row:
        label = int(rng.random() < 0.07)
        return {"text": words.sentence(rng, mood=label ^ (rng.random() < 0.15)).text, "labels": label}

    model, held_out = classifier(2), dataset(run.rows(natural, 400))
    classify(run, mood(0.5, if_bad=0.15, if_good=0.85), model, held_out=held_out, metrics=f1, fresh=2)
    return judged(run, model, natural, measures.balanced_accuracy, 2000)


def metric_in_percent(run: Run) -> Measure:
    """Accuracy is reported from 0 to 100, and rounded."""
    return classify(run, noisy_topic(0.2), metrics=lambda e: {"accuracy": round(100 * accuracy(e)["accuracy"], 1)})


def metric_lower_is_better(run: Run) -> Measure:
    """The best checkpoint is chosen by its error rate, which ends near 25%: the accuracy of chance."""
    best: dict[str, Any] = {
        "metric_for_best_model": "error",
        "greater_is_better": False,
        "load_best_model_at_end": True,
    }
    return classify(
        run, noisy_topic(0.33), metrics=lambda e: {"error": 1 - accuracy(e)["accuracy"]}, save_strategy="epoch", **best
    )


def metrics_that_never_move(run: Run) -> Measure:
    """Accuracy is 1 at every evaluation, beside a row count and the share of one class."""

    def metrics(evaluated: Any) -> dict[str, float]:
        labels = evaluated.label_ids
        return accuracy(evaluated) | {"support": len(labels), "share_of_sport": float((labels == 0).mean())}

    return classify(run, topic, metrics=metrics, num_train_epochs=4, learning_rate=5e-3)


def metric_corrected_for_chance(run: Run) -> Measure:
    """The only metric is the Matthews correlation, which is near 0.5 when accuracy is 75%."""

    def matthews(evaluated: Any) -> dict[str, float]:
        value = np.corrcoef(evaluated.predictions.argmax(-1), evaluated.label_ids)[0, 1]
        return {"matthews_correlation": float(np.nan_to_num(value))}

    return classify(run, mood(0.5, if_bad=0.25, if_good=0.75), metrics=matthews)


def frozen_backbone(run: Run) -> Measure:
    """Only a new head is trained, on a pretrained decoder."""
    model = base.load(LlamaForSequenceClassification, num_labels=4, use_cache=False)
    model.model.requires_grad_(False)
    return classify(run, topic, model, learning_rate=1e-2, num_train_epochs=2)


def lora_classifier(run: Run) -> Measure:
    """A LoRA adapter and a new head, on noisy labels."""
    model = base.load(LlamaForSequenceClassification, num_labels=4, use_cache=False)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_proj", "v_proj"]))
    return classify(run, noisy_topic(0.2), model, num_train_epochs=2, per_device_train_batch_size=16, rows=480)


CASES = (
    imbalance_95,
    imbalance_99,
    rare_event_probabilities,
    long_tail,
    many_classes,
    noisy_labels,
    small_gain,
    tiny_evaluation_set,
    no_evaluation_set,
    sorted_evaluation_set,
    evaluation_set_per_class,
    balanced_training_set,
    metric_in_percent,
    metric_lower_is_better,
    metrics_that_never_move,
    metric_corrected_for_chance,
    frozen_backbone,
    lora_classifier,
)
