"""Tiny real models, data and Trainers for the tests."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

from trainguard import TrainGuardCallback, TrainGuardError
from trainguard.engine.run_folder import runs_of

PAD, BOS, EOS, MASK, UNK = range(5)
VOCAB = 64

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
needs_transformers_5 = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="needs transformers 5")

_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPES = {
    "llama": {**_SIZES, "num_key_value_heads": 2, "attention_dropout": 0.1},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 32},
    "t5": {"d_model": 16, "d_ff": 32, "d_kv": 4, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": PAD},
}


def tokenizer(**overrides):
    """One token a word: the specials, then w5 to w63."""
    words = ["<pad>", "<s>", "</s>", "<mask>", "<unk>", *(f"w{i}" for i in range(5, VOCAB))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    specials = dict(zip(("pad_token", "bos_token", "eos_token", "mask_token", "unk_token"), words, strict=False))
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **specials | overrides)


def model(kind="llama", auto=AutoModelForCausalLM, **overrides):
    torch.manual_seed(0)
    settings = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    sizes = _SHAPES.get(kind, {**_SIZES, "max_position_embeddings": 32})
    return auto.from_config(AutoConfig.for_model(kind, **settings | sizes | overrides))


def rows(count=16, shortest=5, longest=12, seed=0):
    """Rows of random words that end in EOS."""
    rng = random.Random(seed)
    lengths = [rng.randint(shortest, longest) for _ in range(count)]
    return [{"input_ids": [*(rng.randrange(5, VOCAB) for _ in range(length - 1)), EOS]} for length in lengths]


def bad_rows(*sizes):
    """Row 11 has an id past the embedding, at position 3."""
    data = rows(*sizes)
    data[11]["input_ids"][3] = 999
    return data


def texts(count=16, **kwargs):
    return [" ".join(f"w{i}" for i in row["input_ids"][:-1]) for row in rows(count, **kwargs)]


def padded(features):
    ids = pad_sequence([torch.as_tensor(row["input_ids"]) for row in features], batch_first=True, padding_value=PAD)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def collate(features):
    """A correct causal collator."""
    batch = padded(features)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["input_ids"] == PAD, -100)}


def arguments(folder, cls=TrainingArguments, **overrides):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "dataloader_pin_memory": False,
    }
    return cls(output_dir=str(folder), **defaults | overrides)


def trainer(folder, net=None, data=None, collator=collate, *, cls=Trainer, args=None, **kwargs):
    """An unguarded Trainer. `args` overrides training arguments."""
    built = cls(
        model=model() if net is None else net,
        args=arguments(folder, **args or {}),
        train_dataset=rows() if data is None else data,
        data_collator=collator,
        **kwargs,
    )
    built.remove_callback(transformers.PrinterCallback)
    return built


def guard(built, **settings):
    callback = TrainGuardCallback(**settings)
    built.add_callback(callback)
    return callback


def train(built, **settings):
    """Train under the guard, and return the report."""
    import trainguard

    callback = trainguard.attach(built, **settings)
    built.train()
    return callback.report


def run_folder(output):
    """The folder of the latest guarded run that had this output folder."""
    return runs_of(Path(output))[0].path


def saved_report(output):
    return json.loads((run_folder(output) / "report.json").read_text())


def stopped(built, **settings):
    """Train under the guard, and return the one finding that stops the run."""
    with pytest.raises(TrainGuardError) as caught:
        train(built, **settings)
    (finding,) = caught.value.findings
    return finding


def warned(built, rule):
    """Train under the guard until the run's own exception, and return the warning that foretold it."""
    callback = guard(built)
    with pytest.raises(Exception) as caught:
        built.train()
    finding = only(callback.report, rule)
    assert finding.severity == "warning"
    assert [each.rule for each in getattr(caught.value, "findings", ())] in ([], ["forward-failed"])
    return finding


def loud(report):
    """The ids of the warnings and errors."""
    return [finding.rule for finding in report.findings if finding.severity != "note"]


def only(report, rule):
    (finding,) = [finding for finding in report.findings if finding.rule == rule]
    return finding


def random_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def outcome(built):
    """Everything that a guard must not change, comparable with ==."""
    weights = {name: value.detach().cpu().float().numpy().tobytes() for name, value in built.model.state_dict().items()}
    losses = [(entry.get("loss"), entry.get("eval_loss")) for entry in built.state.log_history]
    return weights, losses, random_state()


def assert_unchanged(build, verdict="pass", **settings):
    """The trainer that `build()` makes trains the same with and without the guard, which raises no alarm."""
    plain = build()
    plain.train()
    expected = outcome(plain)
    guarded = build()
    report = train(guarded, **settings)
    assert outcome(guarded) == expected
    assert loud(report) == [], report.findings
    assert report.verdict == verdict
    assert report.coverage.batches > 0
    return report


def line_of(function, text):
    """The end of the `file:line` at which `text` stands in the function."""
    import inspect

    lines, first = inspect.getsourcelines(function)
    return f".py:{first + next(i for i, line in enumerate(lines) if text in line)}"


class AfterFirstStep(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.action()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        yield from self.items if worker is None else self.items[worker.id :: worker.num_workers]


class Mixer(nn.Module):
    """Grouped-query attention over a fused projection, sequence first. Nothing in its names gives it away."""

    def __init__(self, groups, merge):
        super().__init__()
        self.g, self.d, self.per, self.merge = groups, 4, 4 // groups, merge
        self.fused = nn.Linear(16, groups * (self.per + 2) * self.d)
        self.out = nn.Linear(16, 16)

    def forward(self, x):
        seq, batch, _ = x.shape
        mixed = self.fused(x).view(seq, batch, self.g, -1)
        query, key, value = mixed.split([self.per * self.d, self.d, self.d], dim=3)
        query = getattr(query, self.merge)(seq, batch, -1, self.d)
        key, value = (part.repeat_interleave(self.per, dim=2) for part in (key, value))
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        weights = (query @ key.transpose(-1, -2) + torch.full((seq, seq), -torch.inf, device=x.device).triu(1)).softmax(
            -1
        )
        return self.out((weights @ value).permute(2, 0, 1, 3).reshape(seq, batch, -1))


class PlainLM(nn.Module):
    """A causal language model that Transformers knows nothing about."""

    def __init__(self, groups=2, merge="reshape"):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(VOCAB, 16), nn.Embedding(24, 16)
        self.mixer = Mixer(groups, merge)
        self.head = nn.Linear(16, VOCAB)

    def forward(self, input_ids, attention_mask=None, labels=None):
        x = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1], device=input_ids.device))
        logits = self.head(x + self.mixer(x.transpose(0, 1).contiguous()).transpose(0, 1))
        loss = None if labels is None else nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return {"loss": loss, "logits": logits}


def quiet(report, rule):
    """The rule ran, and nothing drew a warning."""
    assert loud(report) == [], report.findings
    assert rule in report.checked, (report.skipped, report.not_applicable)


def judged(built, mode, **settings):
    """The report of a guarded run, or of a check."""
    import trainguard

    return train(built, **settings) if mode == "live" else trainguard.check(built, **settings)


both_ways = pytest.mark.parametrize("mode", ["live", "check"])


def classifier(kind="bert", **overrides):
    return model(kind, transformers.AutoModelForSequenceClassification, **{"num_labels": 3} | overrides)


def topics(count=48, classes=3, seed=0):
    """Rows whose class shows in the range that their words come from."""
    rng = random.Random(seed)
    words = ([5 + 8 * (i % classes) + rng.randrange(8) for _ in range(rng.randint(4, 9))] for i in range(count))
    return [{"input_ids": ids, "labels": i % classes} for i, ids in enumerate(words)]


def labelled(features):
    return {**padded(features), "labels": torch.tensor([row["labels"] for row in features])}
