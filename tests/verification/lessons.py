"""A task that a tiny model learns in a second: each key in a prompt has its own answer."""

import random

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from tests import kit
from tests.verification import runs

ASKS, ANSWERS = 5, 6
KEYS = range(8, 32)
TEMPLATE = (
    "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} "
    "{% if m.role != 'user' %}</s> {% endif %}{% endfor %}{% if add_generation_prompt %}w6 {% endif %}"
)


def pairs(count, seed, *, shuffled=False, ending=(kit.EOS,), opening=()):
    rng = random.Random(seed)
    keys = [KEYS[number % len(KEYS)] for number in range(count)]
    prompts = [[ASKS, *rng.choices(range(56, 64), k=rng.randint(1, 2)), key, ANSWERS] for key in keys]
    answers = [[*opening, key + 24, 32 + key * 7 % 24, *ending] for key in keys]
    if shuffled:
        rng.shuffle(answers)
    return [{"prompt": prompt, "answer": answer} for prompt, answer in zip(prompts, answers, strict=True)]


def _labels(rows):
    return pad_sequence(list(map(torch.tensor, rows)), True, -100)


def whole(rows):
    return kit.collate([{"input_ids": row["prompt"] + row["answer"]} for row in rows])


def answers_only(rows):
    return whole(rows) | {"labels": _labels([[-100] * len(row["prompt"]) + row["answer"] for row in rows])}


def translation(rows):
    return kit.padded([{"input_ids": row["prompt"]} for row in rows]) | {"labels": _labels([r["answer"] for r in rows])}


def _pattern(row, *shape):
    generator = torch.Generator().manual_seed(row["prompt"][-2])
    return torch.randn(shape, generator=generator)


def speech(rows):
    features = torch.stack([_pattern(row, 8, 1).expand(8, 20) for row in rows])
    return {"input_features": features, "labels": _labels([row["answer"] for row in rows])}


def whisper():
    sizes = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1, "decoder_attention_heads": 4}
    tokens = {"decoder_start_token_id": kit.BOS, "begin_suppress_tokens": None, "init_std": 0.2}
    return kit.model(
        "whisper", hf.AutoModelForSpeechSeq2Seq, **sizes, **tokens, num_mel_bins=8, max_source_positions=10
    )


def pretrain(folder, net, collator, steps=60):
    optimizer = torch.optim.AdamW(net.parameters(), 2e-2)
    for step in range(steps):
        net(**collator(pairs(24, 100 + step))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    net.save_pretrained(folder)
    kit.tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def fine_tune(folder, net, data, held_out, collator=answers_only, **args):
    """The output folder of a guarded run, which evaluates once if there are held-out rows."""
    args = {"max_steps": 20, "learning_rate": 5e-3, "per_device_train_batch_size": 16} | args
    args |= {"remove_unused_columns": False, "per_device_eval_batch_size": 48}
    args |= {"eval_strategy": "steps", "eval_steps": args["max_steps"]} if held_out else {}
    tokenizer = kit.tokenizer(chat_template=TEMPLATE)
    built = kit.trainer(folder, net, data, collator, args=args, eval_dataset=held_out, processing_class=tokenizer)
    kit.train(built, ignore=runs.OTHER_RULES)
    built.save_model()
    return folder
