"""Correct runs of models with hidden state, side losses or inputs that are not text."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from transformers import Trainer

from tests import kit

EVALUATE = {"eval_strategy": "steps", "eval_steps": 2}


class InOrder(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def codebook_initialised_by_the_first_batch(folder):
    """A waveform VQ-VAE with batch norm, whose codebook is filled from the first batch and then follows an EMA."""

    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Conv1d(1, 8, 4, 4, bias=False), nn.BatchNorm1d(8), nn.GELU())
            self.decoder = nn.ConvTranspose1d(8, 1, 4, 4)
            self.register_buffer("codes", None)
            self.usage = torch.zeros(6)

        def forward(self, input_values, return_loss=True):
            latent = self.encoder(input_values[:, None]).transpose(1, 2)
            flat = latent.detach().flatten(0, 1)
            if self.codes is None:
                self.codes = flat[torch.randperm(len(flat))[:6]]
            nearest = torch.cdist(flat, self.codes).argmin(1)
            quantised = self.codes[nearest].view(latent.shape)
            if self.training:
                self.usage += nearest.bincount(minlength=6)
                for code in nearest.unique():
                    self.codes[code].lerp_(flat[nearest == code].mean(0), 0.1)
            wave = self.decoder((latent + (quantised - latent).detach()).transpose(1, 2))[:, 0]
            return {"loss": F.mse_loss(wave, input_values) + 0.25 * F.mse_loss(latent, quantised)}

    torch.manual_seed(0)
    net = Codec()
    waves = [{"input_values": torch.sin(torch.arange(32) * pitch)} for pitch in torch.rand(20)]
    args = {**EVALUATE, "save_strategy": "steps", "save_steps": 2}
    trainer = kit.trainer(folder, net, waves[:16], None, args=args, eval_dataset=waves[16:])
    trainer.observed = lambda: net.usage.tolist()
    return trainer


def recurrent_state_carried_between_batches(folder):
    """Truncated backpropagation: rows continue from batch to batch, with shifted targets and a kept hidden state."""

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.cell = nn.Embedding(kit.VOCAB, 16), nn.LSTM(16, 16, batch_first=True)
            self.head = nn.Linear(16, kit.VOCAB)
            self.carry = None

        def forward(self, input_ids, targets, offset):
            carry = tuple(part.detach() for part in self.carry) if offset.any() else None
            hidden, self.carry = self.cell(self.words(input_ids), carry)
            logits = self.head(hidden)
            return F.cross_entropy(logits.transpose(1, 2), targets), logits

    tokens = [token for row in kit.rows(40) for token in row["input_ids"]]
    lanes = torch.tensor(tokens[: 4 * 33]).view(4, 33)
    data = [
        {"input_ids": lane[start : start + 8], "targets": lane[start + 1 : start + 9], "offset": start}
        for start in range(0, 32, 8)
        for lane in lanes
    ]
    torch.manual_seed(0)
    net = Recurrent()
    args = {"max_steps": 7, "label_names": ["targets"]}
    trainer = kit.trainer(folder, net, data, None, cls=InOrder, args=args)
    trainer.observed = lambda: [part.tolist() for part in net.carry]
    return trainer


def experts_that_report_to_a_class_level_list(folder):
    """Routed experts append their z-loss to a class attribute, and steer a balancing bias from the tokens they saw."""

    class Routed(nn.Module):
        penalties = []  # noqa: RUF012
        real = None

        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(16, 4, bias=False)
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.SiLU()) for _ in range(4))
            self.register_buffer("balance", torch.zeros(4))
            self.register_buffer("load", torch.zeros(4), persistent=False)

        def forward(self, hidden):
            scores = self.gate(hidden)
            choice = (scores.sigmoid() + self.balance).argmax(-1)
            mixed = torch.zeros_like(hidden)
            for index in choice.unique().tolist():
                routed = choice == index
                mixed[routed] = self.experts[index](hidden[routed]) * scores[routed][:, [index]].sigmoid()
            if self.training:
                Routed.penalties.append(scores[Routed.real].logsumexp(-1).square().sum())
                self.load += choice[Routed.real].bincount(minlength=4)
            return mixed

    class Balancing(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if not model.training:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            Routed.real = inputs["attention_mask"].bool()
            loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            penalty, Routed.penalties = sum(Routed.penalties), []
            if self.accelerator.sync_gradients:
                for layer in model.model.layers:
                    layer.mlp.balance += 0.01 * (layer.mlp.load.mean() - layer.mlp.load).sign()
                    layer.mlp.load.zero_()
            return loss + 1e-3 * penalty / num_items_in_batch

    net = kit.model()
    for layer in net.model.layers:
        layer.mlp = Routed()
    args = {**EVALUATE, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = kit.trainer(folder, net, cls=Balancing, args=args, eval_dataset=kit.rows(4, seed=1))
    trainer.observed = lambda: len(Routed.penalties)
    return trainer


def captioner_fed_a_frozen_dataclass(folder):
    """Image patches replace placeholder ids outside the vocabulary, and the batch travels as a frozen dataclass."""
    image = -200

    @dataclass(frozen=True, slots=True)
    class Sample:
        pixels: torch.Tensor
        ids: torch.Tensor
        mask: torch.Tensor
        labels: torch.Tensor

    class Captioner(nn.Module):
        def __init__(self):
            super().__init__()
            self.language = kit.model()
            self.tower = nn.Conv2d(3, 8, 4, 4).requires_grad_(False)
            self.projector = nn.Linear(8, 16)

        def train(self, mode=True):
            super().train(mode)
            self.tower.eval()
            return self

        def forward(self, sample):
            with torch.no_grad():
                patches = self.tower(sample.pixels / 255).flatten(2).transpose(1, 2)
            slots = sample.ids == image
            sample.ids[slots] = kit.UNK
            words = self.language.get_input_embeddings()(sample.ids)
            embeds = words.masked_scatter(slots[..., None], self.projector(patches))
            return self.language(inputs_embeds=embeds, attention_mask=sample.mask, labels=sample.labels)

    def collate(features):
        batch = kit.collate([{"input_ids": [image] * 4 + row["input_ids"]} for row in features])
        batch["labels"][:, :4] = -100
        return {"sample": Sample(torch.stack([row["pixels"] for row in features]), *batch.values())}

    net = Captioner()
    data = [{**row, "pixels": torch.randint(256, (3, 8, 8), dtype=torch.uint8)} for row in kit.rows()]
    return kit.trainer(folder, net, data, collate, args={"remove_unused_columns": False})


CASES = [
    codebook_initialised_by_the_first_batch,
    recurrent_state_carried_between_batches,
    experts_that_report_to_a_class_level_list,
    captioner_fed_a_frozen_dataclass,
]
