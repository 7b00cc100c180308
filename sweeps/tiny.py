"""Tiny models of every architecture, with padded batches and a real Trainer."""

import copy
import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto

from sweeps.sizes import EOS, FIRST_WORD, MASK, PAD, SPECIAL, VOCAB, shrunk

Batch = dict[str, torch.Tensor]

TASKS = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
MAX_PARAMETERS = 20_000_000
# No length equals a head count or a width, so an axis can be told by its size.
ROWS, LENGTH, TARGET_LENGTH = 3, 13, 11


class NotBuilt(Exception):
    """The architecture does not train at a tiny size, with no guard involved."""


def names() -> list[str]:
    """Every architecture, as `task/model_type`."""
    return [f"{task}/{kind}" for task, (_, kinds) in TASKS.items() for kind in kinds]


def one_line(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, ValueError) else error
    return " ".join(f"{type(cause).__name__}: {cause}".split())[:200]


@dataclass(frozen=True)
class Tiny:
    family: str
    config: Any
    labels_ahead: bool = False  # A causal model that does not shift its labels must be given them shifted.

    @property
    def task(self) -> str:
        """How it is trained. Transformers lists decoder-only speech models among the seq2seq ones."""
        return "causal" if self.family == "seq2seq" and not self.config.is_encoder_decoder else self.family

    def model(self, **options: Any) -> Any:
        transformers.set_seed(0)
        auto = getattr(transformers, TASKS[self.family][0])
        return auto.from_config(copy.deepcopy(self.config), dtype=torch.float32, **options)

    def batch(self, side: str = "right") -> Batch:
        return collate(rows(self.task, self.labels_ahead)[:ROWS], side)

    def trainer(self, model: Any, folder: str, steps: int, side: str = "right") -> Any:
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            max_steps=steps,
            per_device_train_batch_size=ROWS,
            learning_rate=1e-3,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            dataloader_pin_memory=False,
            remove_unused_columns=False,
        )
        trainer = transformers.Trainer(
            model=model,
            args=arguments,
            train_dataset=rows(self.task, self.labels_ahead),
            data_collator=partial(collate, side=side),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer


def shrink(name: str) -> Tiny:
    """The first tiny config of `task/model_type` that gives a finite loss and a backward pass."""
    task, kind = name.split("/")
    reason = ""
    for grouped in (True, False):
        try:
            tiny = Tiny(task, _config(task, kind, grouped))
            with torch.device("meta"):
                size = sum(parameter.numel() for parameter in tiny.model().parameters())
            if size > MAX_PARAMETERS:
                raise ValueError(f"still has {size:,} parameters")
            output = tiny.model().train()(**tiny.batch())
            loss = output.loss
            if loss is None or not loss.isfinite():
                raise ValueError("gives no finite loss")
            loss.backward()
        except Exception as error:
            reason = one_line(error)
        else:
            return replace(tiny, labels_ahead=tiny.task == "causal" and _is_unshifted(output, tiny.batch()["labels"]))
    raise NotBuilt(reason)


def _is_unshifted(output: Any, labels: torch.Tensor) -> bool:
    if output.logits.shape[:-1] != labels.shape:
        return False
    unshifted = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten())
    return bool(torch.isclose(output.loss, unshifted, rtol=1e-6, atol=0))


def _config(task: str, kind: str, grouped: bool) -> Any:
    cls = transformers.CONFIG_MAPPING[kind]
    settings: dict[str, Any] = {}
    if kind != "encoder-decoder":  # It has no default config.
        default = cls()
        settings = shrunk(default, grouped=grouped)
        if task == "causal":
            switches = {"is_decoder": True, "causal": True, "attn_type": "uni"}
            settings |= {switch: value for switch, value in switches.items() if switch in vars(default)}
    return cls(**settings | copy.deepcopy(SPECIAL.get(kind, {})))


def rows(task: str, labels_ahead: bool) -> list[dict[str, list[int]]]:
    """Two batches' worth of random words, each row of another length."""
    rng = random.Random(0)

    def words(length: int) -> list[int]:
        return [*(rng.randrange(FIRST_WORD, VOCAB) for _ in range(length - 1)), EOS]

    made = []
    for missing in (0, 3, 6, 1, 2, 4):
        ids = words(LENGTH - missing)
        labels = words(TARGET_LENGTH - missing) if task == "seq2seq" else ids
        if labels_ahead:
            labels = [*ids[1:], -100]
        if task == "masked":
            labels = [token if place % 4 == 1 else -100 for place, token in enumerate(ids)]
            ids = [MASK if place % 4 == 1 else token for place, token in enumerate(ids)]
        made.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return made


def collate(features: list[dict[str, list[int]]], side: str) -> Batch:
    return {
        key: pad_sequence([torch.tensor(row[key]) for row in features], True, filler, side)
        for key, filler in (("input_ids", PAD), ("attention_mask", 0), ("labels", -100))
    }
