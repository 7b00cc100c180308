"""Correct runs that compute their own loss."""

import copy
from collections import deque

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, Trainer

from tests import kit

ACCUMULATE = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
EVALUATE = {"eval_strategy": "steps", "eval_steps": 2}


def token_losses(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def r_drop_on_a_doubled_batch(folder):
    """R-Drop: every row goes through the model twice in one call, and the two halves are pulled together."""

    class RDrop(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if not model.training:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            for key in inputs:
                inputs[key] = inputs[key].repeat(2, 1)
            labels = inputs.pop("labels")
            logits = model(**inputs).logits
            first, second = logits[:, :-1][labels[:, 1:] != -100].log_softmax(-1).chunk(2)
            divergence = ((first.exp() - second.exp()) * (first - second)).sum()
            return (token_losses(logits, labels).sum() + divergence) / (2 * num_items_in_batch)

    return kit.trainer(folder, cls=RDrop, args=ACCUMULATE | EVALUATE, eval_dataset=kit.rows(6, seed=1))


def distillation_through_a_feature_queue(folder):
    """Hint distillation: hooks on a teacher and a student append to one list, which the loss unpacks and clears."""
    student, teacher = kit.model(), kit.model(hidden_size=32).eval().requires_grad_(False)
    student.hint_projection = nn.Linear(16, 32)
    features = []
    for net in (teacher, student):
        net.model.layers[-1].mlp.register_forward_hook(lambda module, args, output: features.append(output))

    class Distiller(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with torch.no_grad():
                soft = teacher(inputs["input_ids"], inputs["attention_mask"]).logits
            outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
            target, hint = features
            features.clear()
            scored = inputs["labels"][:, 1:] != -100
            hints = (student.hint_projection(hint) - target)[:, :-1][scored].square().mean(-1).sum()
            ours, theirs = (logits[:, :-1][scored].div(2).log_softmax(-1) for logits in (outputs.logits, soft))
            divergence = 4 * F.kl_div(ours, theirs, log_target=True, reduction="sum")
            return 0.5 * outputs.loss + (0.5 * divergence + hints) / num_items_in_batch

    trainer = kit.trainer(folder, student, cls=Distiller, args=ACCUMULATE)
    trainer.observed = lambda: len(features)
    return trainer


def unlearning_from_tuple_batches(folder):
    """Negative preference optimisation on (forget, retain) tuples, with the adapter switched off for the reference."""
    net = get_peft_model(kit.model(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

    def collate(pairs):
        return [tuple(kit.collate(side).values()) for side in zip(*pairs, strict=True)]

    class Unlearner(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            (ids, mask, labels), (kept_ids, kept_mask, kept_labels) = inputs
            with torch.no_grad(), model.disable_adapter():
                reference = token_losses(model(ids, mask).logits, labels).sum(1)
            current = token_losses(model(ids, mask).logits, labels).sum(1)
            forget = -20 * F.logsigmoid(0.1 * (current - reference)).mean()
            return forget + model(kept_ids, kept_mask, labels=kept_labels).loss

        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            ids, mask, labels = inputs[1]
            with torch.no_grad():
                return model(ids, mask, labels=labels).loss, None, None

        def _get_num_items_in_batch(self, batch_samples, device):
            return None

        def floating_point_ops(self, inputs):
            return 0

    pairs = list(zip(kit.rows(20), kit.rows(20, seed=1), strict=True))
    args = {**EVALUATE, "remove_unused_columns": False, "save_strategy": "steps", "save_steps": 2}
    return kit.trainer(folder, net, pairs[:16], collate, cls=Unlearner, args=args, eval_dataset=pairs[16:])


def chunked_loss_with_the_head_lifted_out(folder):
    """Chunked cross-entropy: the head is an identity during the forward pass, then runs on checkpointed slices."""

    def slice_loss(head, hidden, targets):
        return F.cross_entropy(head(hidden), targets, reduction="sum")

    class Chunked(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = inputs.pop("labels")[:, 1:]
            head, model.lm_head = model.lm_head, nn.Identity()
            hidden = model(**inputs, use_cache=False).logits[:, :-1]
            model.lm_head = head
            scored = targets != -100
            slices = zip(hidden[scored].split(5), targets[scored].split(5), strict=True)
            total = sum(checkpoint(slice_loss, head, *part, use_reentrant=False) for part in slices)
            return total / num_items_in_batch

    net = kit.model(tie_word_embeddings=True)
    return kit.trainer(folder, net, cls=Chunked, args={**ACCUMULATE, "gradient_checkpointing": True})


def token_weights_queued_for_the_window(folder):
    """Token weighting: `get_batch_samples` normalises the weights over the window and queues one tensor a batch."""

    def collate(features):
        batch = kit.collate(features)
        weights = batch["attention_mask"].float()
        weights[:, :3] *= 0.1
        weights[batch["input_ids"] == kit.EOS] = 3.0
        return {**batch, "weights": weights}

    class Weighted(Trainer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.pending, self.mass = deque(), []

        def get_batch_samples(self, epoch_iterator, num_batches, device):
            batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
            weights = [batch.pop("weights")[:, 1:] for batch in batches]
            self.mass.append(sum(part.sum().item() for part in weights))
            self.pending.extend(part / self.mass[-1] for part in weights)
            return batches, count

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return (token_losses(model(**inputs).logits, labels) * self.pending.popleft()).sum()

    args = {**ACCUMULATE, "gradient_accumulation_steps": 3, "max_steps": 5}
    trainer = kit.trainer(folder, collator=collate, cls=Weighted, args=args)
    trainer.observed = lambda: (trainer.mass, len(trainer.pending))
    return trainer


def momentum_contrast_with_a_key_ring(folder):
    """MoCo: computing the loss also moves a momentum encoder and overwrites part of a NumPy ring of negatives."""
    net = kit.model("bert", AutoModel)
    net.pooler = None
    momentum = copy.deepcopy(net).requires_grad_(False)
    ring = F.normalize(torch.randn(12, 16), dim=-1).numpy()
    written = 0

    def embed(encoder, batch):
        mask = batch["attention_mask"].unsqueeze(-1)
        return F.normalize((encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1), dim=-1)

    class MoCo(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            nonlocal written
            queries = embed(model, inputs)
            with torch.no_grad():
                for slow, fast in zip(momentum.parameters(), model.parameters(), strict=True):
                    slow.data = 0.9 * slow.data + 0.1 * fast.data
                keys = embed(momentum, inputs)
            scores = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ torch.tensor(ring).T], dim=1)
            start = written % len(ring)
            ring[start : start + len(keys)] = keys.numpy()
            written += len(keys)
            return -(scores / 0.2).log_softmax(1)[:, 0].mean()

    trainer = kit.trainer(folder, net, kit.rows(24), kit.padded, cls=MoCo, args={"max_steps": 6})
    trainer.observed = lambda: (written, ring.tolist(), [weight.tolist() for weight in momentum.parameters()])
    return trainer


CASES = [
    r_drop_on_a_doubled_batch,
    distillation_through_a_feature_queue,
    unlearning_from_tuple_batches,
    chunked_loss_with_the_head_lifted_out,
    token_weights_queued_for_the_window,
    momentum_contrast_with_a_key_ring,
]
