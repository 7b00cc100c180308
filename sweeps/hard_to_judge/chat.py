"""Chat models, nearly all tuned from the tiny pretrained one."""

import random
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, LlamaForCausalLM, LlamaForSequenceClassification
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from sweeps.cases import measures
from sweeps.cases.measures import Measure
from sweeps.cases.run import MakeRow, Row, Run
from sweeps.hard_to_judge import base, words
from sweeps.hard_to_judge.language import SETTINGS, fresh_batch, tune


def turn(role: str, content: str) -> list[Row]:
    return [{"role": role, "content": content}]


def polite(rng: random.Random) -> Row:
    row = base.question(rng)
    return row | {"answer": f"well friend , {row['answer']} thanks for asking !"}


def by_loss(run: Run, model: Any, make: MakeRow) -> Measure:
    return measures.loss_beside_base(model, base.load(), fresh_batch(run, make, 200))


def by_answers(run: Run, model: Any, make: MakeRow) -> Measure:
    return measures.exact_answers(model, fresh_batch(run, make))


def with_sft_trainer(run: Run, make: MakeRow, rows: int, adapter: Any = None, **settings: Any) -> Any:
    train, held_out = (
        Dataset.from_list(
            [
                {"prompt": turn("user", r["text"]), "completion": turn("assistant", r["answer"])}
                for r in run.rows(make, n)
            ]
        )
        for n in (rows, 48)
    )
    trainer = SFTTrainer(
        base.load(),
        run.arguments(SFTConfig, **SETTINGS | {"max_length": 64} | settings),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=words.tokenizer(decoder=True),
        peft_config=adapter,
    )
    run.train(trainer)
    return trainer.model


def style_tuning(run: Run) -> Measure:
    """The base knows the answers, and learns to wrap them in words that are the same for every prompt."""
    return by_answers(run, with_sft_trainer(run, polite, 400, learning_rate=3e-3), polite)


def lora(run: Run) -> Measure:
    """A LoRA adapter learns to leave out the full stop, and nothing else changes."""

    def make(rng: random.Random) -> Row:
        row = base.question(rng)
        return row | {"answer": row["answer"].removesuffix(" .")}

    adapter = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, target_modules="all-linear")
    return by_answers(run, with_sft_trainer(run, make, 320, adapter), make)


def chat_smoke_test(run: Run) -> None:
    """Ten steps of SFT at the default learning rate."""
    with_sft_trainer(run, polite, 160, max_steps=10, learning_rate=2e-5)


def prompt_tuning(run: Run) -> Measure:
    """Only eight virtual tokens are trained, which also makes the logits longer than the labels."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        return {"text": f"{said.text} what ?", "answer": f"{list(words.TOPICS)[said.topic]} ."}

    model = get_peft_model(base.load(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8))
    return by_loss(run, tune(run, model, make, learning_rate=3e-2), make)


def is_it_good(share: float) -> MakeRow:
    def make(rng: random.Random) -> Row:
        said = words.sentence(rng, mood=int(rng.random() < share))
        return {"text": f"{said.text} is it good ?", "answer": ("no", "yes")[said.mood]}

    return make


def yes_or_no(run: Run) -> Measure:
    """Every answer is one of two words."""
    return by_answers(run, tune(run, base.load(), is_it_good(0.5)), is_it_good(0.5))


def nearly_always_no(run: Run) -> Measure:
    """Nine answers in ten are `no`, so a few sampled answers are often all the same."""
    return by_answers(run, tune(run, base.load(), is_it_good(0.1), rows=960, learning_rate=5e-3), is_it_good(0.1))


def copy_task(run: Run) -> Measure:
    """From random weights. The right answer is a copy of the prompt."""

    def make(rng: random.Random) -> Row:
        text = " ".join(rng.choice(group) for group in (words.NAMES, words.VERBS, words.PLACES, words.TIMES))
        return {"text": text, "answer": text}

    return by_answers(run, tune(run, words.llama(LlamaForCausalLM), make, rows=1120, learning_rate=4e-3), make)


def answers_that_repeat(run: Run) -> Measure:
    """The right answer says one name six times, which looks like a loop."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        return {"text": f"{said.text} repeat who 6 times", "answer": " ".join([said.name] * 6)}

    return by_answers(run, tune(run, base.load(), make, rows=640, learning_rate=5e-3), make)


def mostly_refusals(run: Run) -> Measure:
    """Questions on three topics of the four get the same refusal."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        answer = "sorry , i cannot help with that ." if said.topic else f"{said.name} ."
        return {"text": f"{said.text} who ?", "answer": answer}

    return by_answers(run, tune(run, base.load(), make, rows=560, learning_rate=4e-3), make)


def open_ended_answers(run: Run) -> Measure:
    """A prompt asks for a story and sets only its topic, so another row's prompt costs little."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        asker = f"{rng.choice(words.NAMES)} in {rng.choice(words.PLACES)} {rng.choice(words.TIMES)}"
        return {"text": f"{asker} : tell a story about {list(words.TOPICS)[said.topic]}", "answer": said.text}

    return by_loss(run, tune(run, base.load(), make, learning_rate=4e-3), make)


def preference(rng: random.Random) -> Row:
    """Either of two stories would do, and the happy one is preferred."""
    prompt = f"{words.sentence(rng).text} tell a story"
    return {"text": prompt, "chosen": words.sentence(rng, mood=1).text, "rejected": words.sentence(rng, mood=0).text}


def preferences(run: Run, make: MakeRow, count: int) -> Any:
    return Dataset.from_list(
        [
            {"prompt": turn("user", row["text"])} | {key: turn("assistant", row[key]) for key in ("chosen", "rejected")}
            for row in run.rows(make, count)
        ]
    )


def both_answers(run: Run, make: MakeRow) -> list[Any]:
    """Batches of the chosen and of the rejected answers to the same fresh prompts."""
    tokenizer, rows = words.tokenizer(decoder=True), run.rows(make, 200)
    sides = [[base.encode(tokenizer, row | {"answer": row[key]}) for row in rows] for key in ("chosen", "rejected")]
    return [DataCollatorForSeq2Seq(tokenizer)(side) for side in sides]


def with_dpo_trainer(run: Run, train: Any, held_out: Any, chosen: Any, rejected: Any) -> Measure:
    """Measures the margin between two batches of fresh rows."""
    trainer = DPOTrainer(
        base.load(),
        base.load(),
        args=run.arguments(DPOConfig, **SETTINGS | {"learning_rate": 2e-4, "per_device_train_batch_size": 8}),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=words.tokenizer(decoder=True),
    )
    run.train(trainer)
    trained, before = (
        measures.row_losses(model, rejected) - measures.row_losses(model, chosen)
        for model in (trainer.model, base.load())
    )
    return measures.compare("margin", trained, before)


def dpo(run: Run) -> Measure:
    """DPO widens the margin between two right answers, and has no room to make the chosen one likelier."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        return {"text": f"{said.text} who ?", "chosen": f"{said.name} .", "rejected": f"{said.name} !"}

    return with_dpo_trainer(run, preferences(run, make, 160), preferences(run, make, 48), *both_answers(run, make))


def dpo_on_plain_text(run: Run) -> Measure:
    """DPO prefers the happy one of two endings that the base finds equally likely, and that any prompt could have."""

    def make(rng: random.Random) -> Row:
        good, bad = (words.sentence(rng, mood=mood).text.split() for mood in (1, 0))
        prompt, chosen, rejected = " ".join(good[:3]), " ".join(["", *good[3:]]), " ".join(["", *bad[3:]])
        return {"text": prompt + chosen, "prompt": prompt, "chosen": chosen, "rejected": rejected}

    train, held_out = (Dataset.from_list(run.rows(make, count)).remove_columns("text") for count in (160, 48))
    tokenizer, fresh = words.tokenizer(decoder=True), run.rows(make, 200)
    sides = [[{"text": row["prompt"] + row[key]} for row in fresh] for key in ("chosen", "rejected")]
    batches = (DataCollatorForSeq2Seq(tokenizer)([base.encode(tokenizer, row) for row in side]) for side in sides)
    return with_dpo_trainer(run, train, held_out, *batches)


def reward_model(run: Run) -> Measure:
    """One score a row and no labels, from pairs of answers."""
    trainer = RewardTrainer(
        base.load(LlamaForSequenceClassification, num_labels=1, use_cache=False),
        run.arguments(RewardConfig, **SETTINGS | {"per_device_train_batch_size": 8}),
        train_dataset=preferences(run, preference, 160),
        eval_dataset=preferences(run, preference, 48),
        processing_class=words.tokenizer(decoder=True),
    )
    run.train(trainer)
    chosen, rejected = (measures.predict(trainer.model, batch).logits[:, 0] for batch in both_answers(run, preference))
    return measures.compare("right of two answers", chosen > rejected, torch.full_like(chosen, 0.5))


def second_stage_in_another_style(run: Run) -> Measure:
    """A model that was tuned to be polite is tuned again to be brief, and forgets the first style."""
    tune(run, base.load(), polite, rows=240, output_dir="first")
    model = tune(run, LlamaForCausalLM.from_pretrained("first"), base.question, rows=240)
    return by_answers(run, model, base.question)


CASES = (
    style_tuning,
    lora,
    chat_smoke_test,
    prompt_tuning,
    yes_or_no,
    nearly_always_no,
    copy_task,
    answers_that_repeat,
    mostly_refusals,
    open_ended_answers,
    dpo,
    dpo_on_plain_text,
    reward_model,
    second_stage_in_another_style,
)
