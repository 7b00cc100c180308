"""Faults in the fine-tuning of causal language models."""

import shutil

import torch
import transformers as hf
from datasets import Dataset, load_from_disk
from peft import LoraConfig, PeftModel, get_peft_model

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2.parts import (
    PLACES,
    answers,
    arguments,
    checkpoint,
    instruction_trainer,
    llama,
    logged,
    lora,
    rows,
    supervised,
    tokenizer,
)
from benchmarks.reports.cases.sample_3.parts import UNDERTRAINED, accelerator_for, base_with_chat_tokens, loader


def encoded(tok, row, field="answer"):
    return supervised(tok.encode(row["prompt"]), [*tok.encode(row[field], add_special_tokens=False), tok.eos_token_id])


@reported(
    "https://github.com/huggingface/peft/issues/793",
    symptom="model does not learn anything",
    cause=r"get_peft_model|PeftModel\.from_pretrained|(fresh|new|untrained|empty|re.?initiali[sz]ed) (lora )?adapter"
    r"|(adapter|lora).{0,60}(not|never|n't) (been )?(loaded|restored|read)|lora_B.{0,40}zero",
)
def adapter_made_anew_instead_of_loaded(folder, faulty):
    """The saved configuration goes to get_peft_model, which makes a blank adapter, so the base model answers."""
    tok = tokenizer()
    trainer = instruction_trainer(folder, get_peft_model(llama(), lora()), tok, learning_rate=5e-3)
    trainer.train()
    trainer.model.save_pretrained(folder / "final")
    if faulty:
        model = get_peft_model(llama(), LoraConfig.from_pretrained(folder / "final"))
    else:
        model = PeftModel.from_pretrained(llama(), folder / "final")
    return answers(model, tok)


@reported(
    "https://github.com/ssbuild/chatglm_finetuning/issues/215",
    symptom="model does not learn anything",
    cause=r"(stale|old|outdated|earlier|previous|leftover).{0,40}(cache|data)"
    r"|cache.{0,60}(stale|reused|outdated|out of date|not (been )?(deleted|cleared|rebuilt|refreshed))|cached data",
)
def stale_cache_of_encoded_rows(folder, faulty):
    """Rows encoded for an earlier data file are still cached, so training never sees the new answers."""
    tok, cache = tokenizer(), folder / "cache"

    def training_set(field):
        if not cache.exists():
            Dataset.from_list([encoded(tok, row, field) for row in rows()[0]]).save_to_disk(cache)
        return load_from_disk(cache)

    training_set("diet")
    if not faulty:
        shutil.rmtree(cache)
    model = get_peft_model(llama(), lora())
    hf.Trainer(
        model=model,
        args=arguments(folder, learning_rate=5e-3, eval_strategy="no"),
        train_dataset=training_set("answer"),
        data_collator=hf.DataCollatorForSeq2Seq(tok),
        processing_class=tok,
    ).train()
    model.save_pretrained(folder / "final")
    return answers(model, tok)


@reported(
    "https://github.com/QwenLM/Qwen3/issues/1064",
    symptom="keeps generating after the answer",
    cause=r"(untrained|never.{0,12}trained|not.{0,12}trained|frozen|identical|indistinguishable).{0,80}"
    r"(embedding|lm_head|output (row|layer|head)|token)|modules_to_save|trainable_token"
    r"|(embedding|lm_head|im_end|eos|end.of.\w+|token).{0,80}(untrained|frozen|identical|(never|not).{0,12}train)",
)
def untrained_end_token_under_lora(folder, faulty):
    """The end token shares its row with spare tokens and LoRA leaves that row frozen, so answers never end."""
    base = base_with_chat_tokens(folder / "base")
    tok = hf.AutoTokenizer.from_pretrained(base, eos_token="<|im_end|>")
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    model.config.eos_token_id = model.generation_config.eos_token_id = tok.eos_token_id
    model = get_peft_model(model, lora(modules_to_save=None if faulty else ["embed_tokens", "lm_head"]))
    trainer = instruction_trainer(folder, model, tok, lambda row: encoded(tok, row), learning_rate=5e-3)
    trainer.train()
    trainer.save_model(folder / "final")
    model.eval()
    prompts = [tok(row["prompt"], return_tensors="pt") for row in rows()[1][:12]]
    ended = [model.generate(**prompt, max_new_tokens=12)[0, -1].item() == tok.eos_token_id for prompt in prompts]
    return {"ended": sum(ended) / len(ended), "eval_loss": logged(trainer, "eval_loss")[-1]}


@reported(
    "https://github.com/huggingface/peft/issues/503",
    symptom="accuracy drops after save and load",
    cause=r"modules_to_save|\btied\b|(embedding|wte|lm_head|output layer|trained (weight|param|tensor|layer|module))"
    r".{0,100}(not (been |be )?(saved|stored|in the|included)|n't (be )?saved|missing|left out|absent|never saved)"
    r"|(lacks?|omits?|missing|leaves out|not (hold|contain|include)).{0,60}(embedding|wte|lm_head|trained)",
)
def output_layer_in_modules_to_save(folder, faulty):
    """The wrapped output layer's original, tied to the embeddings, trains too but is not saved with the adapter."""
    tok = tokenizer()
    config = lora(fan_in_fan_out=True, modules_to_save=["lm_head"] if faulty else None)
    model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(checkpoint("gpt2")), config)
    if faulty:
        # peft now freezes the original. At the time of the report it did not.
        model.base_model.model.lm_head.original_module.requires_grad_(True)

    def list_of_words(row):
        words = [PLACES[row["label"]], *reversed(row["diet"].split()[1:-1])]
        return encoded(tok, {**row, "answer": " ".join(words)})

    trainer = instruction_trainer(folder, model, tok, list_of_words, learning_rate=1.5e-2, num_train_epochs=5)
    trainer.train()
    model.save_pretrained(folder / "final")
    loaded = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(checkpoint("gpt2")), folder / "final")
    batch = trainer.data_collator(list(trainer.eval_dataset))
    with torch.no_grad():
        before, after = (one.eval()(**batch).loss.item() for one in (model, loaded))
    return {"loss_before_saving": before, "loss_after_loading": after}


@reported(
    "https://github.com/shizhediao/R-Tuning/issues/10",
    symptom="cannot reproduce the reported score",
    cause=UNDERTRAINED + r"|num_train_epochs|(fraction|part|less than|%) ?(of )?(an|one|the) (epoch|(training )?data)",
)
def fraction_of_an_epoch_by_default(folder, faulty):
    """The launch script's default is a small part of one epoch, which leaves the model half taught."""
    tok, model = tokenizer(), llama()
    epochs = 0.125 if faulty else 1
    trainer = instruction_trainer(
        folder, model, tok, num_train_epochs=epochs, per_device_train_batch_size=2, learning_rate=6e-5
    )
    trainer.train()
    trainer.save_model(folder / "final")
    return {"steps": trainer.state.global_step, **answers(model, tok)}


@reported(
    "https://github.com/lm-sys/FastChat/issues/1984",
    symptom="error after the first epoch",
    cause=r"resum\w+.{0,100}(old|stale|earlier|previous|other|another|different|leftover|existing|unrelated)"
    r"|(old|stale|earlier|previous|another|leftover|existing).{0,40}checkpoint"
    r"|output.?dir\w*.{0,60}(already|not empty|reused)",
)
def resumes_from_another_runs_checkpoint(folder, faulty):
    """The script resumes from whatever its output folder holds, so a new run skips nearly all of its data."""
    tok = tokenizer()

    def launch(field):
        model = get_peft_model(llama(), lora())
        trainer = instruction_trainer(
            folder,
            model,
            tok,
            lambda row: encoded(tok, row, field),
            learning_rate=5e-3,
            save_strategy="steps",
            save_steps=19,
        )
        trainer.train(resume_from_checkpoint=any((folder / "run").glob("checkpoint-*")))
        return model

    launch("diet")
    # At the time of the report the Trainer wrote no checkpoint at the last step.
    shutil.rmtree(folder / "run" / "checkpoint-60")
    if not faulty:
        shutil.rmtree(folder / "run")
    model = launch("answer")
    model.save_pretrained(folder / "final")
    return answers(model, tok)


@reported(
    "https://gitmemories.com/huggingface/transformers/issues/22098",
    symptom="error after the first epoch",
    cause=r"accumulat\w+.{0,120}(epoch|boundary|divisible|left.?over|remainder|carr|uneven|more batches)"
    r"|(left.?over|remaining|extra|carried|uneven).{0,80}(gradient|micro.?batch|accumulat)",
)
def accumulation_runs_over_the_end_of_an_epoch(folder, faulty):
    """The count of batches restarts each epoch, so leftovers join the next update and inflate it and its loss."""
    tok, model, every, epochs = tokenizer(), llama(), 4, 8
    accelerator = accelerator_for(folder)
    examples = [encoded(tok, row) for row in rows()[0][:248]]
    batches = loader(examples, hf.DataCollatorForSeq2Seq(tok), shuffle=True, size=8)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 0, epochs * len(batches) // every)
    model, optimizer, batches, schedule = accelerator.prepare(model, optimizer, batches, schedule)
    model.train()
    seen, pending, sizes = 0, [], []
    for _ in range(epochs):
        for index, batch in enumerate(batches, 1):
            loss = model(**batch).loss / every
            accelerator.backward(loss)
            pending.append(loss.item())
            seen += 1
            if (index if faulty else seen) % every == 0:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                accelerator.log({"loss": sum(pending)})
                sizes.append(len(pending))
                pending = []
    accelerator.end_training()
    return {"updates": len(sizes), "worst_loss_inflation": max(sizes) / every, **answers(model, tok)}
