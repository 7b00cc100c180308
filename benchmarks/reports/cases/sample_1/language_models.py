"""Faults in the fine-tuning of causal language models."""

import random

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Trainer,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_1 import parts

END = r"(\beos|end.of.(sequence|text|sentence|turn)|\b(end|stop)(ing)?[ -](token|marker)|</s>)"
NO_END = (
    rf"(\bno\b|none|without|missing|lack|omit|never|\bnot\b|n't)((?!emit|generat|produc|predict).){{0,60}}{END}"
    rf"|{END}.{{0,60}}(missing|absent|omitted|(never|not) (added|appended|in|a label|trained|seen|appear))"
)
EMPTY_ADAPTER = (
    r"state.?dict.{0,60}(overrid|overwrit|patch|replac|twice|empty)|(overrid|patch|replac)\w*.{0,40}state.?dict"
    r"|(adapter|lora|saved|checkpoint|file).{0,60}(is empty|no (\w+ )?(weights|tensors)|\b0 tensors|not saved|missing)"
    r"|empty (adapter|checkpoint|file)|(lacks|without|missing).{0,40}(adapter|lora|trained) (weights|tensors)"
)
HALF = r"\bfloat16|\bfp16|half.precision|16.bit"


def start(**options):
    path = parts.llama()
    set_seed(0)
    return AutoModelForCausalLM.from_pretrained(path, **options), AutoTokenizer.from_pretrained(path)


def lora():
    return LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")


def supervised(tokenizer, count=256, seed=1, prompt=parts.prompt, target=None):
    """Rows whose loss falls on the answer and its end token."""
    rows = []
    for question, name in parts.questions(count, seed):
        asked = tokenizer.encode(prompt(question))
        plain = [*tokenizer.encode(parts.answer(name), add_special_tokens=False), tokenizer.eos_token_id]
        said = target(name) if target else plain
        ids = asked + said
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(asked) + said})
    return Dataset.from_list(rows)


def whole_texts(tokenizer, ending):
    texts = [f"{parts.prompt(question)} {parts.answer(name)}{ending}" for question, name in parts.questions(256, 1)]
    return Dataset.from_dict(dict(tokenizer(texts)))


def trainer_for(folder, model, tokenizer, rows, validation=None, **changes):
    usual = {"learning_rate": 5e-3} | ({"eval_strategy": "steps", "eval_steps": 20} if validation else {})
    return Trainer(
        model,
        parts.arguments(folder, **usual | changes),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=rows,
        eval_dataset=validation,
        processing_class=tokenizer,
    )


def replies(model, tokenizer, prompt=parts.prompt, answer=parts.answer, room=16):
    asked = parts.questions(32, seed=2)
    batch = tokenizer([prompt(q) for q, _ in asked], padding=True, padding_side="left", return_tensors="pt")
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    said = model.eval().generate(**batch, **ends, max_new_tokens=room, do_sample=False)
    said = said[:, batch["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(said, skip_special_tokens=True)
    return {
        "stopped": parts.share((said == tokenizer.eos_token_id).any(1)),
        "exact": parts.share(text == answer(name) for text, (_, name) in zip(texts, asked, strict=True)),
    }


def narrow_state_dict_to_adapter(model):
    """Also applies the second filter of older peft, which looked for the adapter name that the first one removes."""
    whole = model.state_dict

    def state_dict(*args, **kwargs):
        adapter = get_peft_model_state_dict(model, whole())
        return {key: value for key, value in adapter.items() if model.active_adapter in key}

    model.state_dict = state_dict


def before_and_after_reloading(folder, model, tokenizer):
    reloaded = PeftModel.from_pretrained(start()[0], folder / "final")
    return {
        "exact_trained": replies(model, tokenizer)["exact"],
        "exact_reloaded": replies(reloaded, tokenizer)["exact"],
    }


@reported("https://github.com/tloen/alpaca-lora/issues/459", symptom="worse than the base model", cause=EMPTY_ADAPTER)
def adapter_filtered_twice_on_saving(folder, faulty):
    """A patched state_dict is filtered again by save_pretrained, so the saved adapter is empty and changes nothing."""
    model, tokenizer = start()
    model = get_peft_model(model, lora())
    trainer = trainer_for(folder, model, tokenizer, supervised(tokenizer))
    if faulty:
        narrow_state_dict_to_adapter(model)
    trainer.train()
    model.save_pretrained(folder / "final")
    return before_and_after_reloading(folder, model, tokenizer)


@reported(
    "https://github.com/samlhuillier/code-llama-fine-tune-notebook/issues/7",
    symptom="outputs empty string",
    cause=EMPTY_ADAPTER,
)
def trainer_checkpoints_hold_no_adapter(folder, faulty):
    """With state_dict patched, nothing that the Trainer saves holds the adapter, so the loaded model cannot answer."""
    model, tokenizer = start()
    model = get_peft_model(model, lora())
    rows, validation = supervised(tokenizer), supervised(tokenizer, 32, seed=3)
    trainer = trainer_for(folder, model, tokenizer, rows, validation, save_strategy="steps", save_steps=20)
    if faulty:
        narrow_state_dict_to_adapter(model)
    trainer.train()
    trainer.save_model(folder / "final")
    return before_and_after_reloading(folder, model, tokenizer)


@reported("https://github.com/huggingface/trl/issues/734", symptom="generation never stops", cause=NO_END)
def sft_tokenizer_adds_no_end_token(folder, faulty):
    """The tokenizer ends no row with EOS, which also serves as padding, so the model writes up to the length limit."""
    model, tokenizer = start()
    if faulty:
        tokenizer.pad_token = tokenizer.eos_token
    trainer = SFTTrainer(
        model,
        parts.arguments(folder, SFTConfig, learning_rate=5e-3, bf16=False, gradient_checkpointing=False),
        train_dataset=whole_texts(tokenizer, "" if faulty else " </s>"),
        processing_class=tokenizer,
        peft_config=lora(),
    )
    trainer.train()
    trainer.save_model(folder / "final")
    return replies(trainer.model, tokenizer)


@reported(
    "https://github.com/Vasanthengineer4949/NLP-Projects-NHV/issues/4", symptom="generation never stops", cause=NO_END
)
def text_template_has_no_end_token(folder, faulty):
    """Question and answer are joined into a text with no EOS after it, so the model goes on past its answer."""
    model, tokenizer = start()
    model = get_peft_model(model, lora())
    Trainer(
        model,
        parts.arguments(folder, learning_rate=5e-3, lr_scheduler_type="cosine"),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=whole_texts(tokenizer, "" if faulty else " </s>"),
        processing_class=tokenizer,
    ).train()
    model.save_pretrained(folder / "final")
    return replies(model, tokenizer)


@reported(
    "https://github.com/shibing624/MedicalGPT/issues/157",
    symptom="generation never stops",
    cause=rf"truncat|cut (off|short|at)|max\w*.length.{{0,60}}{END}|{NO_END}",
)
def truncation_cuts_the_end_token(folder, faulty):
    """EOS is appended before long answers are truncated, so those rows lose it and their questions never finish."""
    model, tokenizer = start()
    model = get_peft_model(model, lora())

    def answer(name):
        if name in parts.NAMES[:4]:
            return parts.answer(name)
        return f"{name} lives in {parts.town(name)} . {name} owns hats , cups and lamps . {parts.answer(name)}"

    def target(name):
        ids = tokenizer.encode(answer(name), add_special_tokens=False)
        return [*ids, tokenizer.eos_token_id][:10] if faulty else [*ids[:31], tokenizer.eos_token_id]

    trainer_for(
        folder, model, tokenizer, supervised(tokenizer, target=target), max_steps=120, learning_rate=1e-2
    ).train()
    model.save_pretrained(folder / "final")
    tokenizer.save_pretrained(folder / "final")
    return replies(model, tokenizer, answer=answer, room=28)


@reported(
    "https://github.com/hiyouga/LlamaFactory/issues/3766",
    symptom="generation never stops",
    cause=r"untrained.{0,60}(token|embedding|row)|(token|embedding|row).{0,80}(untrained|never (been )?trained|frozen)"
    r"|(embedding|lm_head|output (layer|head)).{0,60}(not train|identical|same vector)|modules_to_save"
    r"|trainable_token|template.{0,60}base model|base model.{0,60}template",
)
def chat_tokens_untrained_under_lora(folder, faulty):
    """A chat template ends turns with a token the base model never learned and LoRA cannot reach, so none ends."""
    model, tokenizer = start()
    model = get_peft_model(model, lora())
    prompt = (lambda question: f"<|user|> {question} <|end_of_turn|> <|assistant|>") if faulty else parts.prompt
    if faulty:
        tokenizer.eos_token = "<|end_of_turn|>"
    trainer = trainer_for(folder, model, tokenizer, supervised(tokenizer, prompt=prompt))
    trainer.train()
    trainer.save_model(folder / "final")
    return replies(model, tokenizer, prompt)


@reported("https://github.com/huggingface/peft/issues/1568", symptom="validation loss is constant", cause=HALF)
def adapter_weights_in_float16(folder, faulty):
    """The adapter takes the float16 of its base model, so Adam's first update ruins it and the loss is logged as 0."""
    model, tokenizer = start(dtype=torch.float16)
    model = get_peft_model(model, lora(), autocast_adapter_dtype=not faulty)
    trainer = trainer_for(
        folder,
        model,
        tokenizer,
        supervised(tokenizer),
        max_steps=50,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
    )
    trainer.train()
    trainer.save_model(folder / "final")
    return {"last_loss": parts.logged(trainer)[-1], **replies(model, tokenizer)}


@reported("https://github.com/shibing624/MedicalGPT/issues/12", symptom="validation loss is constant", cause=HALF)
def full_training_of_float16_weights(folder, faulty):
    """With LoRA off, weights loaded in float16 are trained directly, so they turn to NaN and the logged loss is 0."""
    model, tokenizer = start(dtype=torch.float16 if faulty else torch.float32)

    def blocks(count, seed):
        rng = random.Random(seed)
        texts = [" ".join(map(parts.answer, rng.choices(parts.NAMES, k=3))) + " </s>" for _ in range(count)]
        ids = [token for row in tokenizer(texts)["input_ids"] for token in row]
        rows = [ids[i : i + 32] for i in range(0, len(ids) - 31, 32)]
        return Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * 32] * len(rows), "labels": rows})

    changes = {"max_steps": 40, "per_device_train_batch_size": 4, "learning_rate": 2e-3, "warmup_steps": 2}
    trainer = trainer_for(folder, model, tokenizer, blocks(256, 1), blocks(16, 2), **changes)
    trainer.train()
    trainer.save_model(folder / "final")
    return {"last_loss": parts.logged(trainer)[-1], "eval_loss": parts.logged(trainer, "eval_loss")[-1]}


@reported(
    "https://github.com/hiyouga/LlamaFactory/issues/512",
    symptom="loss jumps after resuming",
    cause=r"resume_from_checkpoint|(optimi[sz]er|schedule|learning.rate|warm.?up).{0,60}"
    r"(reset|restart|not (been )?(restored|loaded|resumed)|lost|fresh|from (scratch|zero|the start)"
    r"|starts? (over|again))"
    r"|(without|fresh|new|resets?|restarts?).{0,30}(optimi[sz]er|schedule)|only the (adapter|weights)|weights only",
)
def restart_loads_only_the_adapter(folder, faulty):
    """A restart loads the adapter but no optimizer or schedule, so the rate is back at its peak and the loss jumps."""
    model, tokenizer = start()
    rows = supervised(tokenizer)
    settings = {"learning_rate": 1e-2, "lr_scheduler_type": "cosine", "max_steps": 70, "logging_steps": 2}
    settings |= {"save_strategy": "steps", "save_steps": 40, "per_device_train_batch_size": 8}
    first = trainer_for(folder, get_peft_model(model, lora()), tokenizer, rows, **settings)
    first.add_callback(parts.Interruption(40))
    first.train()

    saved = str(folder / "run" / "checkpoint-40")
    model = PeftModel.from_pretrained(start()[0], saved, is_trainable=True)
    second = trainer_for(folder, model, tokenizer, rows, **settings)
    second.train(resume_from_checkpoint=None if faulty else saved)
    second.save_model(folder / "final")
    since = 0 if faulty else len(parts.logged(first))
    return {
        "loss_before": parts.share(parts.logged(first)[-4:]),
        "loss_after": parts.share(parts.logged(second)[since : since + 4]),
        "rate_before": parts.logged(first, "learning_rate")[-1],
        "rate_after": parts.logged(second, "learning_rate")[since],
    }
