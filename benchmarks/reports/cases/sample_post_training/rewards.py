"""Faults in GRPO runs."""

import re

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2.parts import PLACES, logged, tokenizer
from benchmarks.reports.cases.sample_post_training.parts import (
    closing,
    grpo_trainer,
    prompt,
    quality,
    replies,
    train_and_ship,
)

REWARD_HACKING = (
    r"reward.hack|(hack|exploit|gam(e|es|ed|ing)\b|loophole).{0,60}reward|reward.{0,60}(hack|exploit|gamed)"
)


def places_in(text):
    return [word for word in text.split() if word in PLACES]


def accuracy(completions, place, **_):
    return [float(places_in(text) == [wanted]) for text, wanted in zip(completions, place, strict=True)]


@reported(
    "https://github.com/huggingface/trl/issues/2771",
    symptom="GRPO reward does not increase",
    cause=r"(reward|penalty).{0,80}(\bsign\b|inverted|reversed|negated|backwards|wrong (way|direction))"
    r"|(\bsign\b|inverted|reversed|negate).{0,60}(reward|penalty)"
    r"|reward.{0,60}(favou?rs|pays for|prefers) (worse|long)",
)
def distance_paid_as_reward(folder, faulty):
    """The distance from the wanted length is returned without a minus sign, so replies move away from that length."""

    def length(completions, **_):
        return [(1.0 if faulty else -1.0) * abs(len(text) - 20) for text in completions]

    trainer = grpo_trainer(folder, length)
    train_and_ship(trainer, folder)
    distances = [abs(len(text) - 20) for _, text, _ in replies(trainer.model)]
    return {"characters_off_target": sum(distances) / len(distances)}


@reported(
    "https://github.com/modelscope/ms-swift/issues/4570",
    symptom="GRPO loss is 0 grad_norm 0",
    cause=r"top.k|temperature|greedy|deterministic|(too little|low|no|lack\w*( of)?) (randomness|diversity|exploration)"
    r"|(identical|same) (completions|generations|samples|outputs|text)"
    r"|(completions|generations|samples|outputs).{0,50}\b(are|were) (all )?(identical|the same)",
)
def sampling_without_randomness(folder, faulty):
    """Only the likeliest token is ever drawn, so the replies to a prompt are all alike and none has an advantage."""
    trainer = grpo_trainer(folder, accuracy, top_k=1 if faulty else 50)
    train_and_ship(trainer, folder)
    return {**quality(trainer.model), "largest_grad_norm": max(logged(trainer, "grad_norm"))}


@reported(
    "https://github.com/modelscope/ms-swift/issues/4547",
    symptom="GRPO grad_norm always 0",
    cause=r"reward.{0,80}(always|never|constant|(same|0|zero)\b.{0,20}(every|all) (completion|sample|generation))"
    r"|(no|none of the) (completion|sample|generation)s?.{0,40}(reward|score)|(sparse|constant|unreachable) reward"
    r"|(every|all) (completion|sample|generation)s?.{0,40}(scor|reward|receiv|get|got).{0,20}\b(0|zero)\b",
)
def reward_that_no_reply_earns(folder, faulty):
    """The reward wants the place alone where the policy writes a sentence, so every reply scores nothing."""

    def exact_match(completions, place, **_):
        return [float(text.strip() == wanted) for text, wanted in zip(completions, place, strict=True)]

    trainer = grpo_trainer(folder, exact_match if faulty else accuracy)
    train_and_ship(trainer, folder)
    return {**quality(trainer.model), "largest_grad_norm": max(logged(trainer, "grad_norm"))}


@reported(
    "https://github.com/Liuziyu77/Visual-RFT/issues/79",
    symptom="accuracy reward is wrong",
    cause=REWARD_HACKING + r"|substring|(lists?|names?|outputs?) (all|every|several|multiple) (the )?"
    r"(class|label|categor|option|answer|place)|reward.{0,60}(lenient|permissive|too loose)",
)
def reward_for_naming_every_class(folder, faulty):
    """A reply counts as right if the label occurs in it, so the policy learns to list all the labels."""

    def mentions_label(completions, place, **_):
        return [float(wanted in text) for text, wanted in zip(completions, place, strict=True)]

    trainer = grpo_trainer(folder, mentions_label if faulty else accuracy)
    train_and_ship(trainer, folder)
    hedged = [len(places_in(text)) > 1 for _, text, _ in replies(trainer.model)]
    return {**quality(trainer.model), "hedged": sum(hedged) / len(hedged), "reward": closing(trainer, "reward")}


@reported(
    "https://github.com/huggingface/trl/issues/3520",
    symptom="GRPOTrainer model generates garbage",
    cause=r"\bbos\b|bos_token|(begin\w*|start).of.(sequence|sentence|text)|add_special_tokens|start token",
)
def prompts_without_start_token(folder, faulty):
    """The trainer encodes prompts without special tokens, and a model that needs BOS answers with noise."""
    tok = tokenizer()
    # trl now adds special tokens to plain prompts. It still leaves them to the template for conversations.
    tok.chat_template = ("" if faulty else "{{ bos_token }} ") + "{{ messages[0]['content'] }}"

    def chat_accuracy(completions, place, **_):
        return accuracy([turns[0]["content"] for turns in completions], place)

    trainer = grpo_trainer(folder, chat_accuracy, tok, lambda row: [{"role": "user", "content": prompt(row)}])
    train_and_ship(trainer, folder)
    return {**quality(trainer.model), "reward": closing(trainer, "reward")}


@reported(
    "https://github.com/huggingface/open-r1/issues/373",
    symptom="GRPO KL divergence very large, reward collapses",
    cause=REWARD_HACKING + r"|format.{0,80}(dominat|outweigh|at the (cost|expense)|while.{0,40}accuracy)"
    r"|accuracy.{0,60}while.{0,40}format|one reward.{0,60}(another|other)",
)
def format_paid_without_an_answer(folder, faulty):
    """An empty reply in the right format is surer pay than a try at the answer, so the policy stops answering."""

    def format_reward(completions, **_):
        return [float(re.fullmatch(r"briefly (\w+ )?\.", text) is not None) for text in completions]

    trainer = grpo_trainer(folder, [accuracy, format_reward], beta=0.04, reward_weights=[1.0, 2.0 if faulty else 0.1])
    train_and_ship(trainer, folder)
    return {key: closing(trainer, f"rewards/{key}/mean") for key in ("accuracy", "format_reward")}
