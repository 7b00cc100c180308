"""Correct runs that replace the Trainer's training or evaluation step."""

import itertools
import json
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoModelForSequenceClassification, DataCollatorWithPadding, Trainer

from tests import kit

ACCUMULATE = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
EVALUATE = {"eval_strategy": "steps", "eval_steps": 2}


def fgm_rebinding_the_embedding_storage(folder):
    """FGM: a second pass on perturbed word embeddings, whose storage is then replaced by the backup."""

    class Adversarial(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            table = model.get_input_embeddings().weight
            backup = table.data.clone()
            table.data.add_(0.1 * table.grad / table.grad.norm())
            self.attacked.append(super().training_step(model, inputs, num_items_in_batch).item())
            table.data = backup
            return loss

    data = [{**row, "label": row["input_ids"][0] % 3} for row in kit.rows(24)]
    net = kit.model("bert", AutoModelForSequenceClassification, num_labels=3)
    collator = DataCollatorWithPadding(kit.tokenizer())
    trainer = kit.trainer(folder, net, data[:16], collator, cls=Adversarial, args=EVALUATE, eval_dataset=data[16:])
    trainer.attacked = []
    trainer.observed = lambda: trainer.attacked
    return trainer


def sam_replaying_the_window(folder):
    """SAM under accumulation: the last micro-step climbs, drops the gradients and replays the stored batches."""

    class Sharpness(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.window.append(inputs)
            loss = super().training_step(model, inputs, num_items_in_batch)
            if self.accelerator.sync_gradients:
                scale = 0.05 / torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
                origin = {weight: weight.detach().clone() for weight in model.parameters()}
                for weight in origin:
                    weight.data.add_(weight.grad * scale)
                model.zero_grad()
                while self.window:
                    super().training_step(model, self.window.pop(0), num_items_in_batch)
                for weight, value in origin.items():
                    weight.data.copy_(value)
            return loss

    trainer = kit.trainer(folder, cls=Sharpness, args={**ACCUMULATE, "save_strategy": "steps", "save_steps": 3})
    trainer.window = []
    trainer.observed = lambda: len(trainer.window)
    return trainer


def gradient_surgery_against_a_replay_stream(folder):
    """A-GEM: gradients come from `autograd.grad`, are projected against a replayed batch and assigned by hand."""

    def replay():
        loader = DataLoader(kit.rows(6, seed=2), batch_size=2, shuffle=True, collate_fn=kit.collate)
        while True:
            yield from loader

    def flat_gradient(loss, weights):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])

    class Projecting(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            model.train()
            weights = list(model.parameters())
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            new = flat_gradient(loss, weights)
            old = flat_gradient(self.compute_loss(model, next(self.memory)), weights)
            self.overlaps.append((new @ old).item())
            new -= min(self.overlaps[-1], 0.0) / (old @ old) * old
            for weight, part in zip(weights, new.split([weight.numel() for weight in weights]), strict=True):
                weight.grad = part.view_as(weight)
            return loss.detach()

    trainer = kit.trainer(folder, cls=Projecting, args={"max_steps": 6})
    trainer.memory, trainer.overlaps = replay(), []
    trainer.observed = lambda: trainer.overlaps
    return trainer


def gradient_cache_replaying_dropout(folder):
    """GradCache: chunks are encoded without a graph, then again under the same random state to receive gradients."""

    def collate(features):
        crops = [{"input_ids": row["input_ids"][2:]} for row in features]
        return {"query": kit.padded(crops), "passage": kit.padded(features)}

    class Cached(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            model.train()
            chunks = [
                chunk
                for side in inputs.values()
                for chunk in zip(side["input_ids"].split(2), side["attention_mask"].split(2), strict=True)
            ]
            states, vectors = [], []
            for chunk in chunks:
                states.append(torch.get_rng_state())
                with torch.no_grad():
                    vectors.append(model(*chunk).pooler_output)
            cache = torch.cat(vectors).requires_grad_()
            queries, passages = F.normalize(cache, dim=-1).chunk(2)
            loss = F.cross_entropy(queries @ passages.T / 0.1, torch.arange(len(queries)))
            loss.backward()
            for chunk, state, vector, gradient in zip(chunks, states, vectors, cache.grad.split(2), strict=True):
                with torch.random.fork_rng(devices=[]):
                    torch.set_rng_state(state)
                    again = model(*chunk).pooler_output
                torch.testing.assert_close(again, vector)
                self.accelerator.backward((again * gradient).sum())
            return loss.detach()

    return kit.trainer(folder, kit.model("bert", AutoModel), collator=collate, cls=Cached)


def halving_a_batch_that_runs_out_of_memory(folder):
    """A step that catches an out-of-memory error from the forward pass, and retries with the two halves."""
    net = kit.model()

    def limit(module, args):
        if args[0].numel() > 40:
            raise torch.OutOfMemoryError("the batch exceeds the token budget")

    net.get_input_embeddings().register_forward_pre_hook(limit)

    class Retrying(Trainer):
        retries = 0

        def training_step(self, model, inputs, num_items_in_batch=None):
            try:
                return super().training_step(model, inputs, num_items_in_batch)
            except torch.OutOfMemoryError:
                self.retries += 1
            halves = [{key: value.chunk(2)[half] for key, value in inputs.items()} for half in range(2)]
            return sum(self.training_step(model, half, num_items_in_batch) for half in halves)

    trainer = kit.trainer(folder, net, kit.rows(32), cls=Retrying, args={"gradient_accumulation_steps": 2})
    trainer.observed = lambda: trainer.retries
    return trainer


def evaluation_by_generation_into_a_file(folder):
    """`evaluate` swaps in a collator of left-padded prompts, and `prediction_step` writes numbered completions."""
    tokenizer = kit.tokenizer(padding_side="left")
    path = Path(folder) / "completions.jsonl"
    numbers = itertools.count()

    def prompts(features):
        batch = tokenizer.pad([{"input_ids": row["input_ids"][:-3]} for row in features], return_tensors="pt")
        return {**batch, "answers": torch.tensor([row["input_ids"][-3:] for row in features])}

    class Generating(Trainer):
        def evaluate(self, *args, **kwargs):
            training_collator, self.data_collator = self.data_collator, prompts
            with path.open("a") as self.sink:
                metrics = super().evaluate(*args, **kwargs)
            self.data_collator = training_collator
            del self.sink
            return metrics

        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            answers = inputs.pop("answers")
            tokens = model.generate(**inputs, max_new_tokens=3, do_sample=True)[:, inputs["input_ids"].shape[1] :]
            for text in tokenizer.batch_decode(tokens):
                print(json.dumps({"number": next(numbers), "text": text}), file=self.sink)
            return None, F.pad(tokens, (0, 3 - tokens.shape[1]), value=kit.PAD), answers

    trainer = kit.trainer(
        folder,
        cls=Generating,
        args={**EVALUATE, "eval_on_start": True},
        eval_dataset=kit.rows(6, seed=1),
        compute_metrics=lambda result: {"match": float((result.predictions == result.label_ids).mean())},
    )
    path.write_text("")
    trainer.observed = path.read_text
    return trainer


CASES = [
    fgm_rebinding_the_embedding_storage,
    sam_replaying_the_window,
    gradient_surgery_against_a_replay_stream,
    gradient_cache_replaying_dropout,
    halving_a_batch_that_runs_out_of_memory,
    evaluation_by_generation_into_a_file,
]
