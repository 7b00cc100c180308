"""Correct hand-written accelerate loops."""

import itertools
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForMaskedLM, AutoModelForTokenClassification

from tests import kit


def loader_of(count, size=4, seed=0, **kwargs):
    return DataLoader(kit.rows(count, seed=seed), batch_size=size, collate_fn=kit.collate, **kwargs)


def outcome(model, *rest):
    return {name: value.tolist() for name, value in model.state_dict().items()}, *rest, kit.random_state()


def windows_collected_before_they_are_trained(folder, make_watch):
    """Token-exact accumulation: a whole window is read first, to count its targets, and the last one is short."""
    set_seed(0)
    accelerator, model = Accelerator(cpu=True), kit.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of(16, size=2, shuffle=True))
    watch = make_watch(accelerator, model, optimizer)
    losses, window = [], []
    for _ in range(2):
        for index, batch in enumerate(watch(loader), start=1):
            window.append(batch)
            if len(window) < 3 and index < len(loader):
                continue
            targets = sum((part["labels"][:, 1:] != -100).sum() for part in window)
            while window:
                loss = model(**window.pop(), num_items_in_batch=targets).loss
                accelerator.backward(loss)
                losses.append(loss.item())
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return outcome(model, losses)


def generator_and_discriminator_with_two_optimizers(folder, make_watch):
    """ELECTRA: the watched discriminator shares its embeddings with a generator, whose optimizer owns them."""
    set_seed(0)
    accelerator = Accelerator(cpu=True)
    generator = kit.model("bert", AutoModelForMaskedLM, num_hidden_layers=1)
    model = kit.model("bert", AutoModelForTokenClassification, num_labels=2)
    model.set_input_embeddings(generator.get_input_embeddings())
    shared = model.get_input_embeddings().weight
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight is not shared], lr=1e-3)
    other = torch.optim.AdamW(generator.parameters(), lr=1e-3)
    loader = DataLoader(kit.rows(24), batch_size=4, collate_fn=kit.padded)
    model, generator, optimizer, other, loader = accelerator.prepare(model, generator, optimizer, other, loader)
    watch = make_watch(accelerator, model, optimizer)
    losses = []
    for batch in watch(loader):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        hidden = (torch.rand(ids.shape) < 0.3) & (ids > kit.UNK)
        guess = generator(ids.masked_fill(hidden, kit.MASK), mask, labels=ids.masked_fill(~hidden, -100))
        accelerator.backward(guess.loss)
        words = torch.distributions.Categorical(logits=guess.logits.detach()[..., kit.UNK + 1 :]).sample()
        forged = torch.where(hidden, words + kit.UNK + 1, ids)
        loss = model(forged, mask, labels=(forged != ids).long().masked_fill(mask == 0, -100)).loss
        accelerator.backward(loss)
        for each in (other, optimizer):
            each.step()
            each.zero_grad()
        losses.append((guess.loss.item(), loss.item()))
    return outcome(model, losses, outcome(generator))


def zeroth_order_steps_on_an_endless_stream(folder, make_watch):
    """MeZO: two seeded perturbations in eval mode replace the backward pass, and evaluation leaves its loader early."""
    set_seed(0)
    accelerator, model = Accelerator(cpu=True), kit.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, loader_of(12), loader_of(12, seed=1))
    watch = make_watch(accelerator, model, optimizer)

    def endless():
        while True:
            for batch in watch(loader):
                yield dict(batch)

    def directions(seed):
        torch.manual_seed(seed)
        return ((weight, torch.randn_like(weight)) for weight in model.parameters())

    def nudge(seed, size):
        for weight, direction in directions(seed):
            weight.add_(direction, alpha=size)

    losses = []
    model.eval()
    with torch.no_grad():
        for step, batch in enumerate(itertools.islice(endless(), 8)):
            nudge(step, 1e-3)
            above = model(**batch).loss
            nudge(step, -2e-3)
            below = model(**batch).loss
            nudge(step, 1e-3)
            for weight, direction in directions(step):
                weight.grad = direction * (above - below) / 2e-3
            optimizer.step()
            optimizer.zero_grad()
            losses.append(above.item())
            if step % 4 == 3:
                for index, sample in enumerate(watch(held_out)):
                    losses.append(model(**sample).loss.item())
                    if index == 1:
                        break
    return outcome(model, losses)


def line_search_with_a_gradient_penalty(folder, make_watch):
    """L-BFGS on tuple batches: the closure runs many times a step, and differentiates the model by its input."""
    set_seed(0)
    accelerator = Accelerator(cpu=True)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    points = torch.randn(64, 3)
    data = TensorDataset(points, points.sin().sum(1, keepdim=True))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=len(data)))
    watch = make_watch(accelerator, model, optimizer)
    losses = []
    for _ in range(5):
        for inputs, targets in watch(loader):

            def closure(inputs=inputs, targets=targets):
                optimizer.zero_grad()
                predictions = model(inputs.requires_grad_())
                (slopes,) = torch.autograd.grad(predictions.sum(), inputs, create_graph=True)
                loss = F.mse_loss(predictions, targets) + 0.01 * slopes.square().mean()
                accelerator.backward(loss)
                losses.append(loss.item())
                return loss

            optimizer.step(closure)
    return outcome(model, losses)


def range_test_rewound_before_the_real_run(folder, make_watch):
    """A learning-rate range test between `save_state` and `load_state`, then accumulation and evaluation as usual."""
    set_seed(0)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), kit.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    equal = DataLoader(kit.rows(16, 8, 8), batch_size=2, shuffle=True, collate_fn=kit.collate)
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, equal, loader_of(6, seed=1))
    watch = make_watch(accelerator, model, optimizer)

    def epoch(rates):
        model.train()
        losses = []
        for index, batch in enumerate(watch(loader)):
            optimizer.param_groups[0]["lr"] = rates[index // 2]
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    start = str(Path(folder) / "start")
    accelerator.save_state(start)
    rates = [1e-5, 1e-4, 1e-3, 1e-2]
    trial = epoch(rates)
    accelerator.load_state(start)
    losses = epoch([rates[trial.index(min(trial)) // 2]] * 4)
    model.eval()
    with torch.inference_mode():
        for batch in watch(held_out):
            losses.extend(accelerator.gather_for_metrics(model(**batch).loss.repeat(len(batch["labels"]))).tolist())
    return outcome(model, trial, losses)


CASES = [
    windows_collected_before_they_are_trained,
    generator_and_discriminator_with_two_optimizers,
    zeroth_order_steps_on_an_endless_stream,
    line_search_with_a_gradient_penalty,
    range_test_rewound_before_the_real_run,
]
