"""A tiny pretrained Llama, which knows the language and answers three questions about a sentence."""

import functools
import hashlib
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import DataCollatorForSeq2Seq, LlamaForCausalLM

from sweeps.cases.measures import IGNORED
from sweeps.cases.run import Row
from sweeps.hard_to_judge import words

STEPS, BATCH = 500, 24


def question(rng: random.Random) -> Row:
    said = words.sentence(rng)
    answers = {"who": said.name, "topic": list(words.TOPICS)[said.topic], "mood": list(words.MOODS)[said.mood]}
    asked = rng.choice(list(answers))
    return {"text": f"{said.text} {asked} ?", "answer": f"{answers[asked]} ."}


def document(rng: random.Random) -> Row:
    return {"text": words.sentence(rng).text}


def encode(tokenizer: Any, row: Row) -> Row:
    """A row with an `answer` becomes a chat that trains on the answer. Any other trains on all its text."""
    if "answer" in row:
        turns = [{"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False).split()
        ids = tokenizer.convert_tokens_to_ids([*prompt, *row["answer"].split(), tokenizer.eos_token])
        labels = [IGNORED] * len(prompt) + ids[len(prompt) :]
    else:
        ids = [*tokenizer(row["text"])["input_ids"], tokenizer.eos_token_id]
        labels = list(ids)
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


def load(kind: Any = LlamaForCausalLM, **settings: Any) -> Any:
    return kind.from_pretrained(folder(), **settings)


@functools.cache
def folder() -> str:
    """Pretrains the model, unless a temporary folder has one from the same code."""
    code = Path(__file__).read_bytes() + Path(words.__file__).read_bytes() + transformers.__version__.encode()
    path = Path(tempfile.gettempdir()) / f"trainguard-tiny-llama-{hashlib.sha256(code).hexdigest()[:12]}"
    if not path.exists():
        with tempfile.TemporaryDirectory() as scratch:
            _pretrain(Path(scratch) / "model")
            if not path.exists():
                (Path(scratch) / "model").rename(path)
    return str(path)


def _pretrain(path: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random("pretraining")
    model, tokenizer = words.llama(LlamaForCausalLM), words.tokenizer(decoder=True)
    collate = DataCollatorForSeq2Seq(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, STEPS)
    for _ in range(STEPS):
        rows = [encode(tokenizer, (question if index % 3 else document)(rng)) for index in range(BATCH)]
        model(**collate(rows)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
