"""Tiny runs for each kind of head. A row's words give its class, so a few dozen steps are enough to learn it."""

import random

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests import kit
from trainguard import LoopGuard

BASELINE = "no-better-than-baseline"
SMALL = {"num_hidden_layers": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SMALL |= {"initializer_range": 0.2}


def group(token):
    return (token - 5) // 8


def tagged(count, seed):
    rng = random.Random(seed)
    words = ([rng.randrange(5, 45) for _ in range(rng.randint(4, 9))] for _ in range(count))
    return [{"input_ids": ids, "labels": [max(group(token) - 2, 0) for token in ids]} for ids in words]


def spanned(count, seed):
    rng, found = random.Random(seed), []
    for _ in range(count):
        ids = [rng.randrange(6, 12) for _ in range(rng.randint(5, 9))]
        ids[place := rng.randrange(len(ids))] = 5
        found.append({"input_ids": ids, "start_positions": place, "end_positions": place})
    return found


def counting(count, seed):
    """Each word is followed by the next one."""
    starts = random.Random(seed).choices(range(5, 20), k=count)
    return [{"input_ids": [*range(start, start + 7), kit.EOS]} for start in starts]


def relabelled(label):
    return lambda count, seed: [row | {"labels": label(row["labels"])} for row in kit.topics(count, seed=seed)]


def collate(rows):
    batch = kit.padded(rows)
    for key in rows[0].keys() - {"input_ids"}:
        values = [torch.tensor(row[key]) for row in rows]
        is_ragged = values[0].ndim and not values[0].is_floating_point()
        batch[key] = pad_sequence(values, True, -100) if is_ragged else torch.stack(values)
    return batch


def bert(auto, **config):
    return lambda: kit.model("bert", auto, **SMALL | config)


ROWS = hf.AutoModelForSequenceClassification
TASKS = {
    "classification": (bert(ROWS, num_labels=3), relabelled(int)),
    "multi-label": (bert(ROWS, num_labels=3), relabelled(lambda k: [float(k > 0), float(k > 1), float(k == 1)])),
    "regression": (bert(ROWS, num_labels=1), relabelled(float)),
    "tagging": (bert(hf.AutoModelForTokenClassification, num_labels=3), tagged),
    "spans": (bert(hf.AutoModelForQuestionAnswering), spanned),
    "language modeling": (lambda: kit.model(num_hidden_layers=1), counting),
}


def shuffled(rows):
    """The inputs no longer belong to the targets. All have one length, so that the tags still fit."""
    rows = [{k: v[:4] if isinstance(v, list) else v for k, v in row.items()} for row in rows]
    others = random.Random(str(rows)).sample(rows, len(rows))
    return [row | {"input_ids": other["input_ids"]} for row, other in zip(rows, others, strict=True)]


def trainer(folder, task="classification", *, change=list, net=None, evaluates=True, args=None, **options):
    model, rows = TASKS[task]
    net = model() if net is None else net
    settings = {"max_steps": 32, "learning_rate": 1e-2, "logging_strategy": "no"}
    settings |= {"per_device_train_batch_size": 24, "per_device_eval_batch_size": 128}
    settings |= {"eval_strategy": "steps", "eval_steps": 16} if evaluates else {}
    options.setdefault("eval_dataset", change(rows(384, 1)) if evaluates else None)
    collator = options.pop("collator", kit.collate if task == "language modeling" else collate)
    return kit.trainer(folder, net, change(rows(768, 0)), collator, args=settings | (args or {}), **options)


def with_loss(loss):
    """A Trainer class whose loss is `loss(outputs, labels)`."""

    class Custom(hf.Trainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs, output_hidden_states=True)
            value = loss(outputs, labels)
            return (value, {"logits": outputs.logits}) if return_outputs else value

    return Custom


def loop(model, train, held_out=(), *, step=lambda model, batch: model(**batch).loss, collator=collate, epochs=2):
    """The report of a guarded loop that has ended."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    guard = LoopGuard(None, model, optimizer)
    loader = DataLoader(train, 24, shuffle=True, collate_fn=collator)
    for _ in range(epochs):
        model.train()
        for batch in guard.watch(loader):
            step(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            for rows in held_out:
                for batch in guard.watch(DataLoader(rows, 128, collate_fn=collator)):
                    step(model, batch)
    report = guard.report
    del guard
    return report


def latest(report, split="eval"):
    return report._data.results.splits[split][-1]


def counted(report):
    return [each for known in report._data.results.splits.values() for each in known if each.score]
