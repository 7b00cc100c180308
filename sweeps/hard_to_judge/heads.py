"""Multi-label, tagging, span and multiple-choice heads."""

import random
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import (
    BertForMultipleChoice,
    BertForQuestionAnswering,
    BertForTokenClassification,
    DataCollatorForMultipleChoice,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    Trainer,
)

from sweeps.cases import measures
from sweeps.cases.measures import IGNORED, Measure
from sweeps.cases.run import MakeRow, Row, Run
from sweeps.hard_to_judge import words
from sweeps.hard_to_judge.classes import FRESH_ROWS, SETTINGS, accuracy, classifier, classify

LABELLED_WORDS = [*words.PLACES, *words.NAMES]


def fit(run: Run, model: Any, make: MakeRow, collator: Any, metrics: Any = None, **settings: Any) -> tuple[Any, Any]:
    """Trains on encoded rows, and returns the model's outputs on fresh ones, and their batch."""
    tokenizer = words.tokenizer()
    collate = collator(tokenizer)
    train, held_out, fresh = (
        [{key: value for key, value in row.items() if key != "text"} for row in run.rows(make, count)]
        for count in (960, 200, FRESH_ROWS)
    )
    splits = Dataset.from_list(train), Dataset.from_list(held_out)
    arguments = run.arguments(**SETTINGS | settings)
    run.train(Trainer(model, arguments, collate, *splits, processing_class=tokenizer, compute_metrics=metrics))
    batch = collate(fresh)
    return measures.predict(model, batch), batch


def encoded(text: str) -> Row:
    ids = [words.VOCABULARY.index(word) for word in ["<s>", *text.split(), "</s>"]]
    return {"text": text, "input_ids": ids, "attention_mask": [1] * len(ids)}


def mentions(rng: random.Random) -> Row:
    text = words.sentence(rng, places=0.3).text
    return {"text": text, "labels": [float(word in text.split()) for word in LABELLED_WORDS]}


def micro_f1(evaluated: Any) -> dict[str, float]:
    found, wanted = evaluated.predictions > 0, evaluated.label_ids > 0
    return {"f1": float(2 * (found & wanted).sum() / (found.sum() + wanted.sum()))}


def sparse_multi_label(run: Run) -> Measure:
    """Twenty labels, of which a row has one or two, so predicting none is 93% right."""

    def judge(logits: Tensor, labels: Tensor) -> Measure:
        right = ((logits > 0) == labels).float().mean(1)
        return measures.compare("label accuracy", right, 1 - labels.mean(1))

    model = classifier(len(LABELLED_WORDS), hidden_size=64, problem_type="multi_label_classification")
    return classify(run, mentions, model, metrics=micro_f1, judge=judge, learning_rate=6e-3, num_train_epochs=6)


def multi_label_for_ranking(run: Run) -> Measure:
    """Each label is given for 30% of the rows that it fits, so the right ones rank first and stay below one half."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        return {"text": said.text, "labels": [float(k % 4 == said.topic and rng.random() < 0.3) for k in range(12)]}

    def metrics(evaluated: Any) -> dict[str, float]:
        first = evaluated.predictions.argmax(1)
        return {"precision_at_1": float(evaluated.label_ids[range(len(first)), first].mean())}

    def judge(logits: Tensor, labels: Tensor) -> Measure:
        first = labels.gather(1, logits.argmax(1, keepdim=True))[:, 0]
        return measures.compare("precision at 1", first, labels[:, labels.sum(0).argmax()])

    model = classifier(12, problem_type="multi_label_classification")
    return classify(run, make, model, metrics=metrics, judge=judge, learning_rate=8e-3, rows=1920)


def tag(run: Run, places: float, found: float) -> Measure:
    """Takes the share of rows with a place, and the share of places that are labelled."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng, places=places)
        labels = [int(word == said.place and rng.random() < found) for word in said.text.split()]
        return encoded(said.text) | {"labels": [IGNORED, *labels, IGNORED]}

    def metrics(evaluated: Any) -> dict[str, float]:
        wanted = evaluated.label_ids == 1
        predicted = (evaluated.predictions.argmax(-1) == 1) & (evaluated.label_ids != IGNORED)
        return {"f1": float(2 * (predicted & wanted).sum() / max(predicted.sum() + wanted.sum(), 1))}

    model = words.bert(BertForTokenClassification, id2label={0: "O", 1: "B-LOC"}, label2id={"O": 0, "B-LOC": 1})
    outputs, batch = fit(run, model, make, DataCollatorForTokenClassification, metrics, learning_rate=5e-3)
    return measures.tags(outputs.logits, batch["labels"])


def sparse_entities(run: Run) -> Measure:
    """One row in twelve has an entity, so over 99% of the tags are O."""
    return tag(run, places=1 / 12, found=1.0)


def partly_labelled_entities(run: Run) -> Measure:
    """A quarter of the entities are labelled O, so a perfect tagger gains little over tagging none."""
    return tag(run, places=0.4, found=0.75)


def unanswerable_spans(run: Run) -> Measure:
    """70% of the questions have no answer, and point at the first token."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng, places=0.3)
        text = f"where ? </s> {said.text}"
        end = text.split().index(said.place) + 1 if said.place else 0
        return encoded(text) | {"start_positions": max(end - 1, 0), "end_positions": end}

    outputs, batch = fit(run, words.bert(BertForQuestionAnswering), make, DataCollatorWithPadding)
    predicted = torch.stack([outputs.start_logits.argmax(1), outputs.end_logits.argmax(1)], 1)
    return measures.whole_rows(predicted, torch.stack([batch["start_positions"], batch["end_positions"]], 1))


def multiple_choice(run: Run) -> Measure:
    """One of three sentences is the good one, and a fifth of the labels are random."""

    def make(rng: random.Random) -> Row:
        right = rng.randrange(3)
        choices = [encoded(words.sentence(rng, mood=int(index == right)).text) for index in range(3)]
        label = rng.randrange(3) if rng.random() < 0.2 else right
        return {key: [choice[key] for choice in choices] for key in ("input_ids", "attention_mask")} | {"labels": label}

    model = words.bert(BertForMultipleChoice)
    outputs, batch = fit(run, model, make, DataCollatorForMultipleChoice, accuracy, num_train_epochs=2)
    return measures.accuracy(outputs.logits, batch["labels"])


CASES = (
    sparse_multi_label,
    multi_label_for_ranking,
    sparse_entities,
    partly_labelled_entities,
    unanswerable_spans,
    multiple_choice,
)
