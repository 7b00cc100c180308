"""Correct runs with unusual datasets, collators, samplers and loaders."""

import json
import multiprocessing
import queue
import random
import threading
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import AutoModelForSeq2SeqLM, Trainer, TrainerCallback

from tests import kit

EVALUATE = {"eval_strategy": "steps", "eval_steps": 2}


def one_open_file_read_in_order(folder):
    """A map-style dataset that ignores the index and reads the next line, for a collator that consumes its rows."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder) / "corpus.jsonl"
    records = [{"prompt": row["input_ids"][:2], "reply": row["input_ids"][2:-1]} for row in kit.rows()]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))

    class Lines(Dataset):
        def __init__(self):
            self.file, self.rewinds = path.open("rb"), 0

        def __len__(self):
            return len(records)

        def __getitem__(self, index):
            line = self.file.readline()
            if not line:
                self.file.seek(0)
                self.rewinds += 1
                line = self.file.readline()
            return json.loads(line)

        def __del__(self):
            self.file.close()

    def collate(features):
        starts = [len(row["prompt"]) for row in features]
        for row in features:
            row["input_ids"] = row.pop("prompt")
            row["input_ids"] += [*row.pop("reply"), kit.EOS]
        batch = kit.collate(features)
        for labels, start in zip(batch["labels"], starts, strict=True):
            labels[:start] = -100
        return batch

    data = Lines()
    trainer = kit.trainer(folder, None, data, collate, args={"max_steps": 6, "remove_unused_columns": False})
    trainer.observed = lambda: (data.file.tell(), data.rewinds)
    return trainer


def curriculum_in_shared_memory(folder):
    """A persistent worker reads the curriculum's stage from shared memory, and counts each row's visits there."""

    class Staged(Dataset):
        def __init__(self):
            self.stages = [kit.rows(8, 4 + 3 * stage, 6 + 3 * stage, seed=stage) for stage in range(3)]
            self.stage = multiprocessing.Value("i", 0)
            self.visits = torch.zeros(3, 8, dtype=torch.long).share_memory_()

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.visits[self.stage.value, index] += 1
            return self.stages[self.stage.value][index]

    class Promote(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            with data.stage.get_lock():
                data.stage.value = min(data.stage.value + 1, 2)

    data = Staged()
    args = {"max_steps": -1, "num_train_epochs": 3, "dataloader_num_workers": 1}
    args |= {"dataloader_persistent_workers": True}
    trainer = kit.trainer(folder, None, data, args=args, callbacks=[Promote()])
    trainer.observed = data.visits.tolist
    return trainer


def multitask_loader_that_is_its_own_iterator(folder):
    """A dictionary of datasets behind a loader-like iterator, whose task tags the loss compares by identity."""

    class Task:
        def __init__(self, weight):
            self.weight, self.batches = weight, 0

    main, side = Task(1.0), Task(0.3)

    class Mixture:
        def __init__(self, datasets):
            self.dataset = range(sum(map(len, datasets.values())))
            self.loaders = {
                task: DataLoader(rows, batch_size=4, shuffle=True, collate_fn=kit.collate)
                for task, rows in datasets.items()
            }

        def __len__(self):
            return sum(map(len, self.loaders.values()))

        def __iter__(self):
            self.plan = [task for task, loader in self.loaders.items() for _ in range(len(loader))]
            np.random.shuffle(self.plan)
            self.running = {task: iter(loader) for task, loader in self.loaders.items()}
            return self

        def __next__(self):
            if not self.plan:
                raise StopIteration
            task = self.plan.pop()
            return {**next(self.running[task]), "task": task}

    class Multitask(Trainer):
        def get_train_dataloader(self):
            return Mixture(self.train_dataset)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            task = inputs.pop("task")
            if task is not main and task is not side:
                raise LookupError("unknown task")
            task.batches += 1
            return task.weight * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)

    data = {main: kit.rows(12), side: kit.rows(8, seed=1)}
    trainer = kit.trainer(folder, None, data, cls=Multitask, args={"max_steps": 8})
    trainer.observed = lambda: (main.batches, side.batches)
    return trainer


def background_thread_loader_subclass(folder):
    """A DataLoader subclass with its own constructor, which fills a queue from a thread and logs each batch."""
    path = Path(folder) / "batches.log"

    class Background(DataLoader):
        def __init__(self, rows, depth):
            generator = torch.Generator().manual_seed(3)
            super().__init__(rows, batch_size=4, shuffle=True, collate_fn=kit.collate, generator=generator)
            self.depth = depth

        def produce(self, batches, ready):
            for batch in batches:
                with path.open("a") as log:
                    print(batch["input_ids"][:, 0].tolist(), file=log)
                ready.put(batch)
            ready.put(None)

        def __iter__(self):
            ready = queue.Queue(self.depth)
            threading.Thread(target=self.produce, args=(super().__iter__(), ready), daemon=True).start()
            return iter(ready.get, None)

    class Prefetching(Trainer):
        def get_train_dataloader(self):
            return Background(self.train_dataset, depth=2)

    args = {**EVALUATE, "max_steps": -1, "num_train_epochs": 2}
    trainer = kit.trainer(folder, cls=Prefetching, args=args, eval_dataset=kit.rows(4, seed=1))
    path.write_text("")
    trainer.observed = path.read_text
    return trainer


def span_corruption_with_a_rotating_objective(folder):
    """A mixture of denoisers: the collator has its own generator, and takes the next span length at every call."""
    sentinel = kit.VOCAB

    class Denoisers:
        def __init__(self):
            self.rng, self.calls = np.random.default_rng(0), 0

        def __call__(self, features):
            length = (1, 2, 4)[self.calls % 3]
            self.calls += 1
            sources, targets = [], []
            for row in features:
                ids = row["input_ids"]
                start = int(self.rng.integers(1, len(ids) - length))
                sources.append({"input_ids": [*ids[:start], sentinel, *ids[start + length :]]})
                targets.append(torch.tensor([sentinel, *ids[start : start + length], sentinel + 1, kit.EOS]))
            return {**kit.padded(sources), "labels": pad_sequence(targets, batch_first=True, padding_value=-100)}

    collator = Denoisers()
    net = kit.model("t5", AutoModelForSeq2SeqLM, vocab_size=kit.VOCAB + 2)
    args = {**EVALUATE, "max_steps": 6}
    trainer = kit.trainer(folder, net, kit.rows(16, 8), collator, args=args, eval_dataset=kit.rows(4, 8, seed=1))
    trainer.observed = lambda: (collator.calls, collator.rng.bit_generator.state)
    return trainer


def packing_from_a_one_shot_generator(folder):
    """Packs drawn from a generator that cannot restart, with a held-over document and a block-diagonal 4D mask."""

    class Packs(IterableDataset):
        def __init__(self, documents):
            self.documents, self.held, self.used = documents, None, 0

        def __iter__(self):
            while True:
                pack = []
                while True:
                    self.held = self.held or next(self.documents)
                    if sum(map(len, pack)) + len(self.held) > 20:
                        break
                    pack.append(self.held)
                    self.held, self.used = None, self.used + 1
                yield pack

    def collate(packs):
        def stack(field, filler):
            rows = [[value for n, document in enumerate(pack) for value in field(n, document)] for pack in packs]
            return torch.tensor([row + [filler] * (20 - len(row)) for row in rows])

        owner = stack(lambda n, document: [n] * len(document), -1)
        visible = (owner[:, :, None] == owner[:, None, :]).tril()
        return {
            "input_ids": stack(lambda n, document: document, kit.PAD),
            "position_ids": stack(lambda n, document: range(len(document)), 0),
            "labels": stack(lambda n, document: [-100, *document[1:]], -100),
            "attention_mask": torch.where(visible, 0.0, torch.finfo(torch.float32).min)[:, None],
        }

    data = Packs(row["input_ids"] for row in kit.rows(200, 4, 9))
    args = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "remove_unused_columns": False}
    args["accelerator_config"] = {"dispatch_batches": False}
    trainer = kit.trainer(folder, None, data, collate, args=args)
    trainer.observed = lambda: (data.used, data.held)
    return trainer


def sampler_steered_by_the_latest_losses(folder):
    """Hard-example mining: each batch is drawn lazily from losses that `compute_loss` writes back by row index."""
    rows = kit.rows(24)
    hardness = np.full(len(rows), 8.0)
    drawn = []

    class Batched(Dataset):
        def __len__(self):
            return len(rows)

        def __getitems__(self, indices):
            return {**kit.collate([rows[index] for index in indices]), "index": torch.tensor(indices)}

    class Hardest:
        def __len__(self):
            return 4

        def __iter__(self):
            for _ in range(len(self)):
                drawn.append(sorted(range(len(rows)), key=lambda index: -hardness[index] * random.uniform(0.9, 1))[:4])
                yield drawn[-1]

    class Mining(Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, batch_sampler=Hardest(), collate_fn=lambda batch: batch)
            return self.accelerator.prepare(loader)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            index, targets = inputs.pop("index").numpy(), inputs.pop("labels")[:, 1:]
            losses = F.cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), targets, reduction="none")
            latest = losses.detach().sum(1) / (targets != -100).sum(1)
            hardness[index] = (hardness[index] + latest.numpy()) / 2
            return losses.sum() / num_items_in_batch

    trainer = kit.trainer(folder, None, Batched(), cls=Mining, args={"max_steps": 10})
    trainer.observed = lambda: (drawn, hardness.tolist())
    return trainer


CASES = [
    one_open_file_read_in_order,
    curriculum_in_shared_memory,
    multitask_loader_that_is_its_own_iterator,
    background_thread_loader_subclass,
    span_corruption_with_a_rotating_objective,
    packing_from_a_one_shot_generator,
    sampler_steered_by_the_latest_losses,
]
