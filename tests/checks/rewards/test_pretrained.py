"""The rules with tuned thresholds stay quiet while a pretrained model really learns."""

import random
from statistics import fmean

import pytest
import transformers

from tests import kit
from tests.checks.rewards.runs import dpo, grpo

pytestmark = pytest.mark.hub

MODEL = "distilbert/distilgpt2"
COLORS = ("red", "blue", "green", "black", "white", "yellow")
THINGS = ("car", "hat", "door", "boat", "cup", "bag", "house", "shirt")


def pretrained():
    """Without dropout, as preference and reinforcement recipes train."""
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, **dropout)


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>", padding_side="left")


def questions(count):
    """Each with its answer and a wrong one."""
    rng = random.Random(0)
    for _ in range(count):
        thing, (color, wrong) = rng.choice(THINGS), rng.sample(COLORS, 2)
        yield f"I have a {color} {thing}. Its color is", color, wrong


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def names_the_color(completions, color, **_):
    return [float(text.strip(" .,").split()[:1] == [each]) for text, each in zip(completions, color, strict=True)]


def ends_the_sentence(completions, **_):
    return [float(text.endswith(".")) for text in completions]


def test_grpo_that_learns_two_rewards(tmp_path):
    data = [{"prompt": prompt, "color": color} for prompt, color, _ in questions(100)]
    options = {"per_device_train_batch_size": 16, "max_completion_length": 2, "max_steps": 25, "logging_steps": 5}
    rewards = [names_the_color, ends_the_sentence]
    built = grpo(tmp_path, rewards, data, pretrained(), tokenizer(), learning_rate=2e-5, **options)
    report = kit.train(built, select=["rewards"])
    accuracy = logged(built, "rewards/names_the_color/mean")
    # `reward-hacked` looks at the completions only after such a rise, and `reward-collapses` has had five windows.
    assert accuracy[0] < 0.75 <= accuracy[-1] and len(accuracy) == 5, accuracy
    kit.quiet(report, "reward-hacked")
    kit.quiet(report, "reward-collapses")


def test_dpo_that_learns_its_preferences(tmp_path):
    data = [
        {"prompt": prompt, "chosen": f" {color}, as I said.", "rejected": f" {wrong}, I think."}
        for prompt, color, wrong in questions(64)
    ]
    options = {"per_device_train_batch_size": 2, "max_steps": 32, "logging_steps": 8, "learning_rate": 5e-6}
    built = dpo(tmp_path, data, pretrained(), parts={"ref_model": pretrained(), "tokenizer": tokenizer()}, **options)
    report = kit.train(built, select=["rewards"])
    losses = logged(built, "loss")
    assert fmean(losses[-2:]) < 0.35, losses  # It starts at 0.69.
    kit.quiet(report, "chosen-likelihood-falls")
