"""Losses under which the model's outputs do not mean what they usually do."""

import random
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional
from transformers import BertModel, DataCollatorWithPadding, Trainer

from sweeps.cases import measures
from sweeps.cases.measures import Measure
from sweeps.cases.run import Row, Run
from sweeps.hard_to_judge import words
from sweeps.hard_to_judge.classes import SETTINGS, classifier, classify, f1, mood, noisy_topic, topic


def weighted_loss(run: Run) -> Measure:
    """Class weights trade accuracy for recall, so accuracy and the plain loss are worse than a constant's."""

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, weight=torch.tensor([1.0, 12.0]))

    make = mood(0.25, if_bad=0.005, if_good=0.3)
    return classify(run, make, rows=1280, held_out=400, loss=loss, metrics=f1, judge=measures.balanced_accuracy)


def focal_loss(run: Run) -> Measure:
    """The focal loss leaves probabilities near one half, on classes of 90% and 10%."""

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        plain = functional.cross_entropy(logits, labels, reduction="none")
        return ((1 - (-plain).exp()) ** 3 * plain).mean()

    return classify(run, mood(0.1, if_bad=0.02, if_good=0.85), loss=loss, metrics=f1, num_train_epochs=4)


def ordinal_loss(run: Run) -> Measure:
    """Output k says whether the grade is at least k, so the largest output is nearly always the first."""

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, (labels[:, None] >= torch.arange(4)).float())

    def metrics(evaluated: Any) -> dict[str, float]:
        return {"accuracy": float(((evaluated.predictions[:, 1:] > 0).sum(1) == evaluated.label_ids).mean())}

    def judge(logits: Tensor, labels: Tensor) -> Measure:
        return measures.accuracy(functional.one_hot((logits[:, 1:] > 0).sum(1)), labels)

    return classify(run, topic, loss=loss, metrics=metrics, judge=judge, num_train_epochs=4)


def one_logit(run: Run) -> Measure:
    """Two classes from one logit, which looks like a regression that is far from its targets."""

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())

    def metrics(evaluated: Any) -> dict[str, float]:
        return {"accuracy": float(((evaluated.predictions.reshape(-1) > 0) == evaluated.label_ids).mean())}

    def judge(logits: Tensor, labels: Tensor) -> Measure:
        return measures.accuracy(torch.cat([-logits, logits], 1), labels)

    return classify(run, mood(0.5, if_bad=0.05, if_good=0.95), classifier(1), loss=loss, metrics=metrics, judge=judge)


def label_smoothing(run: Run) -> Measure:
    """Smoothing of 0.4 on classes of 90% and 10% keeps the loss above that of a constant without smoothing."""
    return classify(run, mood(0.1), label_smoothing_factor=0.4, metrics=f1, num_train_epochs=4)


def margin_loss(run: Run) -> Measure:
    """A hinge loss with a small margin gives the right classes, with probabilities that are nearly uniform."""

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.multi_margin_loss(logits, labels, margin=0.1)

    return classify(run, noisy_topic(0.1), loss=loss)


def score(rng: random.Random, noise: float) -> Row:
    said = words.sentence(rng)
    return {"text": said.text, "labels": said.mood - 0.5 + rng.gauss(0, noise)}


def regress(run: Run, make: Any, judge: Any = measures.squared_error, metrics: Any = None, **settings: Any) -> Measure:
    model = classifier(1, problem_type="regression")
    return classify(run, make, model, judge=judge, metrics=metrics, **settings)


def noisy_regression(run: Run) -> Measure:
    """The inputs explain a fifth of the variance."""

    def metrics(evaluated: Any) -> dict[str, float]:
        error = float(((evaluated.predictions.reshape(-1) - evaluated.label_ids) ** 2).mean())
        return {"mse": error, "r2": 1 - error / float(evaluated.label_ids.var())}

    return regress(run, lambda rng: score(rng, 1.0), rows=1600, num_train_epochs=2, metrics=metrics)


def regression_with_outliers(run: Run) -> Measure:
    """An L1 loss on targets of which 3% are far off, and make up nearly all of the squared error."""

    def judge(outputs: Tensor, targets: Tensor) -> Measure:
        errors = (outputs[:, 0] - targets).abs(), (targets.median() - targets).abs()
        return measures.compare("absolute error", *errors, lower_is_better=True)

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.l1_loss(outputs[:, 0], targets)

    return regress(run, lambda rng: score(rng, 30 if rng.random() < 0.03 else 0.1), judge, loss=loss)


def quantile_regression(run: Run) -> Measure:
    """The model predicts the 90th percentile, so its squared error is above that of the mean."""

    def pinball(guesses: Tensor, targets: Tensor) -> Tensor:
        return torch.maximum(0.9 * (targets - guesses), 0.1 * (guesses - targets))

    def judge(outputs: Tensor, targets: Tensor) -> Measure:
        errors = pinball(outputs[:, 0], targets), pinball(targets.quantile(0.9), targets)
        return measures.compare("quantile loss", *errors, lower_is_better=True)

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return pinball(outputs[:, 0], targets).mean()

    return regress(run, lambda rng: score(rng, 0.5), judge, loss=loss, rows=1600, num_train_epochs=4)


def regression_of_logarithms(run: Run) -> Measure:
    """Targets are prices, and the loss compares the output with their logarithm."""

    def make(rng: random.Random) -> Row:
        row = score(rng, 0.2)
        return row | {"labels": 10 ** (1 + row["labels"])}

    def loss(outputs: Tensor, prices: Tensor) -> Tensor:
        return functional.mse_loss(outputs[:, 0], prices.log10())

    return regress(run, make, lambda outputs, prices: measures.squared_error(outputs, prices.log10()), loss=loss)


def embed(model: Any, batch: Any) -> Tensor:
    mask = batch["attention_mask"]
    states = model(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
    return functional.normalize((states * mask[..., None]).sum(1), dim=-1)


class ContrastiveTrainer(Trainer):
    """Rows 2k and 2k + 1 of a batch belong together, and all others are negatives."""

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        vectors = embed(model, inputs)
        similarities = 10 * vectors[::2] @ vectors[1::2].T
        loss = functional.cross_entropy(similarities, torch.arange(len(similarities)))
        return (loss, {"similarities": similarities}) if return_outputs else loss


def contrastive_loss(run: Run) -> Measure:
    """An encoder learns to match a topic's name with its sentences, from the other rows of each batch."""
    model, tokenizer = words.bert(BertModel), words.tokenizer()
    model.pooler.requires_grad_(False)

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        return {"text": said.text, "query": f"{list(words.MOODS)[said.mood]} {list(words.TOPICS)[said.topic]}"}

    def collate(rows: list[Row]) -> Any:
        return DataCollatorWithPadding(tokenizer)(tokenizer([row[key] for row in rows for key in ("query", "text")]))

    settings = SETTINGS | {"eval_strategy": "no", "per_device_train_batch_size": 16, "remove_unused_columns": False}
    train = Dataset.from_list(run.rows(make, 480))
    run.train(ContrastiveTrainer(model, run.arguments(**settings), collate, train, processing_class=tokenizer))
    with torch.no_grad():
        vectors = embed(model.eval(), collate(run.rows(make, 400)))
    queries, texts = vectors[::2], vectors[1::2]
    nearer = (queries * texts).sum(1) > (queries * texts.roll(1, 0)).sum(1)
    return measures.compare("right of two texts", nearer, torch.full((len(nearer),), 0.5))


CASES = (
    weighted_loss,
    focal_loss,
    ordinal_loss,
    one_logit,
    label_smoothing,
    margin_loss,
    noisy_regression,
    regression_with_outliers,
    quantile_regression,
    regression_of_logarithms,
    contrastive_loss,
)
