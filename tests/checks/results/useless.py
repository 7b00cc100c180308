"""Runs that end with a useless model or a wrong metric. Each case trains its corrected twin if `bad` is false."""

import torch
from datasets import Dataset
from torch.nn import functional
from transformers import (
    BertForQuestionAnswering,
    BertForTokenClassification,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    default_data_collator,
)

from sweeps.cases.measures import IGNORED
from sweeps.hard_to_judge import base, chat, classes, heads, images, language, loops, words

BASELINE, WORSE, METRIC = "no-better-than-baseline", "worse-than-before", "metric-disagrees"
IGNORES, DEGENERATE = "inputs-ignored", "generation-degenerate"
CASES = {}


def named(*rules):
    """Any of these rules names the fault."""

    def register(case):
        CASES[case.__name__] = case, rules
        return case

    return register


def moved(rows, key="labels"):
    """Each row gets the target of the next."""
    return [row | {key: other[key]} for row, other in zip(rows, rows[1:] + rows[:1], strict=True)]


def classify(
    run, make=classes.topic, *, model=None, rows=640, held_out=120, train=list, test=list, add=None, **settings
):
    splits = train(run.rows(make, rows)), held_out and test(run.rows(make, held_out))
    splits = [classes.dataset(split) if split else None for split in splits]
    trainer = classes.trainer(
        run, model or classes.classifier(4), *splits, settings.pop("metrics", classes.accuracy), **settings
    )
    if add:
        trainer.add_callback(add)
    run.train(trainer)


class Collapse(TrainerCallback):
    """From this step on, the pooler is saturated, as after one huge update."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            model.bert.pooler.dense.bias.data.fill_(30)


@named(BASELINE)
def rate_too_high(run, bad):
    classify(run, learning_rate=0.5 if bad else 3e-3)


@named(BASELINE)
def rate_too_high_without_evaluation(run, bad):
    classify(run, held_out=0, learning_rate=0.5 if bad else 3e-3)


@named(BASELINE)
def rate_too_low(run, bad):
    classify(run, learning_rate=1e-6 if bad else 3e-3)


@named(BASELINE)
def collapse_under_a_weighted_loss(run, bad):
    def loss(logits, labels):
        return functional.cross_entropy(logits, labels, weight=torch.tensor([1.0, 6.0]))

    classify(run, classes.mood(0.15), model=classes.classifier(2), loss=loss, learning_rate=0.5 if bad else 3e-3)


@named(BASELINE)
def class_weights_the_wrong_way_round(run, bad):
    def loss(logits, labels):
        return functional.cross_entropy(logits, labels, weight=torch.tensor([50.0, 0.02] if bad else [1.0, 6.0]))

    classify(run, classes.mood(0.15), model=classes.classifier(2), loss=loss, num_train_epochs=2)


@named(BASELINE, WORSE)
def collapse_midway_without_evaluation(run, bad):
    classify(run, held_out=0, max_steps=160, per_device_train_batch_size=16, add=Collapse(33) if bad else None)


@named(BASELINE, WORSE)
def collapse_near_the_end_without_evaluation(run, bad):
    classify(run, held_out=0, max_steps=120, per_device_train_batch_size=16, add=Collapse(100) if bad else None)


@named(BASELINE, WORSE)
def collapse_midway(run, bad):
    classify(run, num_train_epochs=5, add=Collapse(45) if bad else None)


@named(BASELINE)
def loop_collapsed_without_evaluation(run, bad):
    model = classes.classifier(4)
    if bad:
        model.bert.pooler.dense.bias.data.fill_(30)
    loops.plain_loop(run, model, classes.topic, loops.own_loss, evaluate=False)


def shuffled(epochs, held_out, test):
    def case(run, bad):
        changes = {"train": moved, "test": test} if bad else {}
        classify(run, rows=960 if epochs < 6 else 320, held_out=held_out, num_train_epochs=epochs, **changes)

    case.__name__ = f"shuffled_{epochs}_epochs_{held_out}_rows_{'all' if test is moved else 'train'}"
    named(BASELINE)(case)


shuffled(1, 200, moved)
shuffled(2, 60, moved)
shuffled(2, 200, list)
shuffled(6, 60, list)
shuffled(6, 120, moved)


def memorized(epochs, held_out):
    def case(run, bad):
        """The rows are long enough to be told apart, so the model can fit any labels."""

        def make(rng):
            said = words.sentence(rng)
            text = " ".join([said.text, *rng.sample(words.VOCABULARY[-100:], 4)])
            return {"text": text, "labels": rng.randrange(2) if bad else said.mood}

        model = classes.classifier(2, hidden_size=64, hidden_dropout_prob=0.0, initializer_range=0.3)
        settings = {"num_train_epochs": epochs, "per_device_train_batch_size": 16}
        classify(run, make, model=model, rows=512, held_out=held_out, learning_rate=2e-3, **settings)

    case.__name__ = f"memorized_{epochs}_epochs_{held_out}_rows"
    named(BASELINE)(case)


memorized(2, 100)
memorized(2, 200)
memorized(3, 100)
memorized(6, 200)


@named(BASELINE)
def tagger_tags_nothing(run, bad):
    def make(rng):
        said = words.sentence(rng)
        labels = [int(word == said.place) for word in said.text.split()]
        return heads.encoded(said.text) | {"labels": [IGNORED, *labels, IGNORED]}

    model = words.bert(BertForTokenClassification, id2label={0: "O", 1: "B-LOC"}, label2id={"O": 0, "B-LOC": 1})
    heads.fit(
        run, model, make, DataCollatorForTokenClassification, learning_rate=1e-4 if bad else 5e-3, num_train_epochs=2
    )


def spans(run, position, **settings):
    def make(rng):
        said = words.sentence(rng, places=0.7)
        text = f"where ? </s> {said.text}"
        end = position(text, said.place) if said.place else 0
        return heads.encoded(text) | {"start_positions": max(end - 1, 0), "end_positions": end}

    heads.fit(run, words.bert(BertForQuestionAnswering), make, DataCollatorWithPadding, num_train_epochs=2, **settings)


@named(BASELINE)
def spans_all_at_position_0(run, bad):
    spans(run, lambda text, place: 0 if bad else text.split().index(place) + 1)


def regression(offset, scale):
    def make(rng):
        said = words.sentence(rng)
        return {"text": said.text, "labels": offset + scale * (said.topic + rng.gauss(0, 0.3))}

    return make


@named(BASELINE)
def regression_to_the_mean(run, bad):
    model = classes.classifier(1, problem_type="regression")
    classify(run, regression(0, 1), model=model, metrics=None, learning_rate=0.3 if bad else 3e-3)


@named(BASELINE)
def regression_on_unscaled_targets(run, bad):
    model = classes.classifier(1, problem_type="regression")
    classify(run, regression(2000, 100) if bad else regression(0, 1), model=model, metrics=None)


@named(BASELINE)
def regression_loss_broadcast(run, bad):
    def loss(logits, labels):
        return ((logits if bad else logits[:, 0]) - labels).square().mean()

    classify(run, regression(0, 1), model=classes.classifier(1, problem_type="regression"), metrics=None, loss=loss)


@named(BASELINE)
def constant_multi_label_targets(run, bad):
    def make(rng):
        said = words.sentence(rng)
        return {
            "text": said.text,
            "labels": [float(k < 2 if bad else k in (said.topic, 4 + said.mood)) for k in range(6)],
        }

    classify(
        run,
        make,
        model=classes.classifier(6, problem_type="multi_label_classification"),
        metrics=None,
        learning_rate=6e-3,
    )


@named(WORSE)
def overfitted_model_kept(run, bad):
    def make(rng):
        row = classes.noisy_topic(0.5)(rng)
        return row | {"text": " ".join([row["text"], *rng.sample(words.DIGITS + words.NAMES, 5)])}

    steps = {"eval_strategy": "steps", "eval_steps": 50, "save_strategy": "steps", "save_steps": 50, "max_steps": 350}
    model = classes.classifier(4, hidden_size=64, hidden_dropout_prob=0.0)
    classify(run, make, model=model, rows=480, held_out=500, load_best_model_at_end=not bad, **steps)


@named(METRIC)
def metric_stuck_at_0(run, bad):
    def metrics(evaluated):
        found = evaluated.predictions.max(-1) if bad else evaluated.predictions.argmax(-1)
        return {"accuracy": float((found == evaluated.label_ids).mean())}

    steps = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"}
    classify(run, metrics=metrics, add=EarlyStoppingCallback(3), **steps, **best)


@named(METRIC)
def metric_broadcast(run, bad):
    def metrics(evaluated):
        return {"accuracy": float((evaluated.predictions.argmax(-1, keepdims=bad) == evaluated.label_ids).mean())}

    classify(run, metrics=metrics)


@named(METRIC)
def metric_on_the_wrong_axis(run, bad):
    def metrics(evaluated):
        pairs = zip(evaluated.predictions.argmax(0 if bad else 1), evaluated.label_ids, strict=False)
        right = [found == wanted for found, wanted in pairs]
        return {"hit_rate": float(sum(right) / len(right))}

    classify(run, metrics=metrics)


@named(METRIC)
def evaluation_numbered_otherwise(run, bad):
    classify(run, test=lambda rows: [row | {"labels": (row["labels"] + bad) % 4} for row in rows])


@named(METRIC)
def two_classes_swapped_in_evaluation(run, bad):
    order = (0, 1, 3, 2) if bad else range(4)
    classify(run, test=lambda rows: [row | {"labels": order[row["labels"]]} for row in rows])


def converse(run, change=list, encode=base.encode, make=chat.polite, held_out=64, **settings):
    tokenizer = words.tokenizer(decoder=True)
    splits = (
        Dataset.from_list([encode(tokenizer, row) for row in change(run.rows(make, n))]) for n in (400, held_out) if n
    )
    arguments = run.arguments(**language.SETTINGS | {"learning_rate": 3e-3} | settings)
    run.train(Trainer(base.load(), arguments, DataCollatorForSeq2Seq(tokenizer), *splits, processing_class=tokenizer))


def off_by_one(bad):
    return (lambda rows: moved(rows, "answer")) if bad else list


@named(IGNORES, BASELINE)
def answers_off_by_one_row(run, bad):
    converse(run, off_by_one(bad))


@named(IGNORES, BASELINE)
def answers_off_by_one_row_without_evaluation(run, bad):
    converse(run, off_by_one(bad), held_out=0, eval_strategy="no")


@named(IGNORES, BASELINE)
def answers_off_by_one_row_with_unmasked_prompts(run, bad):
    def encode(tokenizer, row):
        encoded = base.encode(tokenizer, row)
        return encoded | {"labels": encoded["input_ids"]}

    converse(run, off_by_one(bad), encode)


@named(DEGENERATE)
def never_stops(run, bad):
    def encode(tokenizer, row):
        encoded = base.encode(tokenizer, row)
        return {key: values[:-1] for key, values in encoded.items()} if bad else encoded

    def make(rng):
        row = base.question(rng)
        return row | {"answer": f"{row['answer']} well friend , {row['answer']} well"}

    converse(run, encode=encode, make=make)


@named(DEGENERATE, IGNORES, BASELINE)
def answers_are_empty(run, bad):
    converse(run, lambda rows: [row | {"answer": ""} if bad else row for row in rows])


@named(DEGENERATE, IGNORES, BASELINE, WORSE)
def chat_rate_too_high(run, bad):
    converse(run, learning_rate=1.0 if bad else 2e-3)


@named(IGNORES, BASELINE, DEGENERATE)
def seq2seq_with_shuffled_targets(run, bad):
    def make(rng):
        said, other = words.sentence(rng), words.sentence(rng)
        about = other if bad else said
        return {
            "text": said.text,
            "answer": f"a {list(words.MOODS)[about.mood]} story about {list(words.TOPICS)[about.topic]}",
        }

    language.translate(run, make)


@named(BASELINE)
def blank_images(run, bad):
    def split(count):
        rows = run.rows(images.picture, count)
        pixels = [torch.tensor(row["image"]).permute(2, 0, 1) for row in rows]
        scaled = [(p // 255 if bad else p / 255) * 2.0 - 1 for p in pixels]
        return [{"pixel_values": p, "labels": row["labels"]} for p, row in zip(scaled, rows, strict=True)]

    run.train(Trainer(images.vit(), run.arguments(**classes.SETTINGS), default_data_collator, split(640), split(120)))
