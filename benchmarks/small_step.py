"""The small step, a stand-in for a launch-bound GPU step, and a way to time Trainers against each other on it."""

import os
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

VOCABULARY, FIRST_WORD, CLASSES = 600, 3, 4
WARM_UP_STEPS = 20


def make_rows(count: int, length: int) -> list[dict[str, list[int]]]:
    ids = np.random.default_rng(0).integers(FIRST_WORD, VOCABULARY, (count, length))
    return [{"input_ids": row} for row in ids.tolist()]


def make_tokenizer() -> PreTrainedTokenizerFast:
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(FIRST_WORD, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.from_numpy(np.array([row["input_ids"] for row in rows]))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def make_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4
    )
    return LlamaForCausalLM(config)


def make_arguments(steps: int, batch: int, kind: Any = TrainingArguments, **more: Any) -> Any:
    return kind(
        tempfile.mkdtemp(prefix="trainguard-bench-"),
        max_steps=steps,
        per_device_train_batch_size=batch,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        dataloader_pin_memory=False,
        **more,
    )


def make_trainer(steps: int, callbacks: Sequence[Any] = (), *, batch: int = 4, length: int = 64) -> Trainer:
    model, arguments = make_model(), make_arguments(steps, batch)
    rows = make_rows(steps * batch * arguments.world_size, length)
    trainer = Trainer(model, arguments, collate, rows, None, make_tokenizer(), callbacks=list(callbacks))
    trainer.remove_callback(PrinterCallback)
    return trainer


def collate_classes(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.from_numpy(np.array([row["input_ids"] for row in rows]))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids[:, 0] - FIRST_WORD}


def make_classifier_trainer(steps: int, callbacks: Sequence[Any] = ()) -> Trainer:
    """A BERT of the same size. A row's first token gives its class."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, num_labels=CLASSES, **sizes))
    rows = make_rows(steps * 4, 64)
    for number, row in enumerate(rows):
        row["input_ids"][0] = FIRST_WORD + number % CLASSES
    arguments = make_arguments(steps, 4)
    trainer = Trainer(model, arguments, collate_classes, rows, None, make_tokenizer(), callbacks=list(callbacks))
    trainer.remove_callback(PrinterCallback)
    return trainer


TRAINERS: dict[str, Callable[..., Trainer]] = {"language model": make_trainer, "classifier": make_classifier_trainer}


class _Turn(TrainerCallback):
    """Times a whole step, loading included, then lets the next trainer take one."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.go = threading.Semaphore(0)
        self.next = self
        self._started = 0.0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The update's kernels must not run into the next trainer's turn.
        self.seconds.append(time.perf_counter() - self._started)
        self.next.go.release()
        self.go.acquire()
        self._started = time.perf_counter()

    def run(self, trainer: Trainer) -> None:
        self.go.acquire()
        try:
            trainer.train()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # The other trainers would wait for this one's turn for ever.
        self.next.go.release()


def step_times(trainers: Sequence[Trainer]) -> np.ndarray:
    """Seconds by trainer and step. They take turns in one process, so that drift in the machine cancels out."""
    turns = [_Turn() for _ in trainers]
    threads = []
    for index, (trainer, turn) in enumerate(zip(trainers, turns, strict=True)):
        turn.next = turns[(index + 1) % len(turns)]
        trainer.add_callback(turn)
        threads.append(threading.Thread(target=turn.run, args=(trainer,)))
        threads[-1].start()
    turns[0].go.release()
    for thread in threads:
        thread.join()
    return np.array([turn.seconds[WARM_UP_STEPS:] for turn in turns])


def percent_added(base: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The paired differences, less the outer 5% on each side, in percent of the usual step."""
    differences = np.sort(other - base) * (100 / float(np.median(base)))
    return differences[len(differences) // 20 : len(differences) - len(differences) // 20]


def mean_with_error(percents: np.ndarray) -> str:
    return f"{percents.mean():+.2f}% ± {percents.std(ddof=1) / len(percents) ** 0.5:.2f}"


def added(base: np.ndarray, other: np.ndarray) -> str:
    percents = percent_added(base, other)
    return f"{percents.mean() * np.median(base) * 10:+.2f} ms, {mean_with_error(percents)}"
