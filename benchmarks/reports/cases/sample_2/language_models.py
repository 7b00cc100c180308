"""Faults in fine-tuning causal language models."""

import torch
import transformers as hf
from datasets import Dataset
from peft import (
    PeftModel,
    PrefixTuningConfig,
    PromptTuningConfig,
    get_peft_model,
    prepare_model_for_kbit_training,
)
from safetensors.torch import save_file
from trl import SFTConfig, SFTTrainer

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2 import parts

NO_END_TOKEN = (
    r"(\bno\b|\bnot\b|n't|never|without|lack|missing|\blos[et]s?\b|\bcuts?\b|truncat|drop|remov).{0,80}"
    r"(\beos|end.of.(sequence|text|sentence|turn)|(end|stop).(token|mark))"
    r"|(\beos|end.of.(sequence|text|sentence|turn)|(end|stop).(token|mark)).{0,80}"
    r"(missing|absent|never|\bcut|truncat|lost|dropped|\bnot\b)"
)


def sft_trainer(folder, model, tok, peft_config=None, **options):
    train, held_out = (
        Dataset.from_list([{"prompt": row["prompt"], "completion": " " + row["answer"]} for row in split])
        for split in parts.rows()
    )
    return SFTTrainer(
        model=model,
        args=parts.arguments(folder, SFTConfig, **{"gradient_checkpointing": False} | options),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tok,
        peft_config=peft_config,
    )


@reported(
    "https://github.com/zai-org/ChatGLM-6B/issues/746",
    symptom="fine-tuned model outputs gibberish",
    cause=r"only.{0,40}(prefix|adapter|trainable|prompt)|(weights?|tensors?|param\w*|keys?).{0,60}"
    r"(missing|absent|not (saved|loaded|in the)|(random|newly )\w*.{0,3}initiali)"
    r"|(lacks?|missing|without|omits?).{0,50}(weights?|tensors?|param|keys?|base model)",
)
def prefix_checkpoint_loaded_as_whole_model(folder, faulty):
    """A checkpoint that holds only the trained prefix is loaded as the model, whose other weights are then random."""
    tok = parts.tokenizer()
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8, prefix_projection=True)
    model = get_peft_model(parts.llama(), config)
    parts.instruction_trainer(folder, model, tok, learning_rate=1e-2).train()
    final = folder / "final"
    tok.save_pretrained(final)
    if faulty:
        model.config.save_pretrained(final)
        trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
        save_file(trained, final / "model.safetensors", metadata={"format": "pt"})
        loaded = hf.AutoModelForCausalLM.from_pretrained(final)
    else:
        model.save_pretrained(final)
        loaded = PeftModel.from_pretrained(parts.llama(), final)
    return parts.answers(loaded, tok)


@reported(
    "https://github.com/QwenLM/Qwen3/issues/882",
    symptom="same output as the base model after fine-tuning",
    cause=r"(prompt|virtual token|adapter).{0,80}(not (been )?(added|applied|used|prepended|active)|ignored|skipped"
    r"|left out|dropped|bypass)|(without|ignor|skip|bypass|drop).{0,50}(prompt emb|soft prompt|virtual token|adapter)",
)
def soft_prompt_skipped_in_generation(folder, faulty):
    """Generation takes an empty cache for a filled one and never prepends the trained prompt, so nothing changes."""
    tok = parts.tokenizer()
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8, prompt_tuning_init="SAMPLE_VOCAB")
    model = get_peft_model(parts.llama(), config)
    parts.instruction_trainer(folder, model, tok, learning_rate=2e-2).train()
    model.save_pretrained(folder / "final")
    loaded = PeftModel.from_pretrained(parts.llama(), folder / "final")
    if faulty:
        # peft has since fixed its test of the cache; this is the branch that the old test always took.
        loaded.prepare_inputs_for_generation = loaded.base_model_prepare_inputs_for_generation
    return parts.answers(loaded, tok)


@reported(
    "https://github.com/huggingface/peft/issues/2115",
    symptom="same output as the base model after fine-tuning",
    cause=r"get_peft_model|(wrapped|applied|injected).{0,30}(twice|again)|already.{0,30}(peft|wrapped|adapter)"
    r"|double.wrap|nested|(keys?|names?).{0,50}(mismatch|not match|missing)|missing.{0,20}keys"
    r"|(adapter|lora).{0,50}(not|never) (been )?loaded",
)
def adapter_loaded_onto_wrapped_model(folder, faulty):
    """The base is wrapped by get_peft_model before the adapter is loaded, so no saved key matches and none loads."""
    tok = parts.tokenizer()
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    model = get_peft_model(parts.llama(), parts.lora(target_modules=targets))
    parts.instruction_trainer(folder, model, tok).train()
    model.save_pretrained(folder / "final")
    base = parts.llama()
    if faulty:
        base = get_peft_model(base, parts.lora(target_modules=targets))
    return parts.answers(PeftModel.from_pretrained(base, folder / "final"), tok)


@reported("https://github.com/OptimalScale/LMFlow/issues/387", symptom="model repeats itself", cause=NO_END_TOKEN)
def dialogues_without_a_stop_mark(folder, faulty):
    """No training text ends in EOS, so the model follows its answer with more questions and answers."""
    tok = parts.tokenizer()

    def encode(row):
        return parts.supervised([], tok.encode(f"{row['prompt']} {row['answer']}" + ("" if faulty else " </s>")))

    model = get_peft_model(parts.llama(), parts.lora())
    parts.instruction_trainer(folder, model, tok, encode).train()
    model.save_pretrained(folder / "final")
    tok.save_pretrained(folder / "final")
    return parts.answers(model, tok, limit=16)


@reported(
    "https://github.com/mshumer/gpt-llm-trainer/issues/16",
    symptom="merged model is worse",
    cause=r"quanti[sz]|4.?bit|nf4|qlora|(different|another|other) base",
)
def quantized_adapter_merged_into_unquantized_base(folder, faulty):
    """An adapter trained over 4-bit weights is merged into the 16-bit ones, giving a model other than that trained."""
    tok = parts.tokenizer()

    def quantized():
        four_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return parts.llama(quantization_config=four_bits, device_map={"": "cpu"})

    inputs = tok([f"{row['prompt']} {row['answer']}" for row in parts.rows()[1]], padding=True, return_tensors="pt")

    @torch.no_grad()
    def logits(model):
        return model.eval()(**inputs).logits[inputs["attention_mask"].bool()].float()

    trainer = sft_trainer(folder, quantized(), tok, parts.lora(), num_train_epochs=1, learning_rate=4e-3)
    trainer.train()
    trained = logits(trainer.model)
    adapter = folder / ("adapter" if faulty else "final")
    trainer.model.save_pretrained(adapter)
    if faulty:
        loaded = PeftModel.from_pretrained(parts.llama(dtype=torch.float16), adapter).merge_and_unload()
        loaded.save_pretrained(folder / "final")
    else:
        loaded = PeftModel.from_pretrained(quantized(), adapter)
    tok.save_pretrained(folder / "final")
    shipped = logits(loaded)
    return {
        "changed_tokens": (shipped.argmax(-1) != trained.argmax(-1)).float().mean().item(),
        "logit_gap": (shipped - trained).abs().max().item(),
        "eval_loss": parts.logged(trainer, "eval_loss")[-1],
    }


@reported(
    "https://github.com/arielnlee/Platypus/issues/14", symptom="training loss is zero", cause=parts.HALF_PRECISION
)
def llama_overflows_in_float16(folder, faulty):
    """A model with large activations is trained in float16, where they overflow and every loss is NaN."""
    tok = parts.tokenizer()
    base = parts.llama()
    # Scaling all that writes to the residual stream leaves the function as it was, for the norms undo it.
    with torch.no_grad():
        for name, weight in base.named_parameters():
            if any(part in name for part in ("embed_tokens", "o_proj", "down_proj")):
                weight *= 6e4
    base.save_pretrained(folder / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(folder / "base")
    model = get_peft_model(base, parts.lora(target_modules=["q_proj", "v_proj", "gate_proj", "up_proj"]))
    kind = parts.in_half_precision(hf.Trainer) if faulty else hf.Trainer
    trainer = parts.instruction_trainer(folder, model, tok, kind=kind, fp16=faulty)
    trainer.train()
    model.save_pretrained(folder / "final")
    return {"loss": parts.logged(trainer, "loss")[-1], "eval_loss": parts.logged(trainer, "eval_loss")[-1]}


@reported(
    "https://github.com/huggingface/trl/issues/3926",
    symptom="metrics are the same every epoch",
    cause=r"frozen|freez|requires_grad|\b(no|0|zero|none)\b.{0,30}trainable|not trainable"
    r"|nothing.{0,20}(to train|trainable)",
)
def adapter_frozen_by_late_preparation(folder, faulty):
    """The model is prepared for k-bit training after it has its adapter, which freezes that too, so nothing learns."""
    tok = parts.tokenizer()
    model = parts.llama()
    model.enable_input_require_grads()
    if faulty:
        # SFTTrainer used to make this call itself on a model that already had an adapter.
        model = prepare_model_for_kbit_training(get_peft_model(model, parts.lora()))
    else:
        model = get_peft_model(prepare_model_for_kbit_training(model), parts.lora())
    trainer = sft_trainer(folder, model, tok, gradient_checkpointing=True)
    trainer.train()
    return {"eval_losses": parts.logged(trainer, "eval_loss"), "grad_norm": parts.logged(trainer, "grad_norm")[-1]}


@reported(
    "https://github.com/huggingface/transformers/issues/7550",
    symptom="fine-tuned model outputs gibberish",
    cause=r"from_config|from scratch|random(ly)?.{0,15}(initiali|weights)|untrained|(not|never).{0,20}pre.?trained"
    r"|pre.?trained.{0,40}(not|never) (been )?loaded|without.{0,20}pre.?trained",
)
def model_built_from_config_alone(folder, faulty):
    """GPT-2 is built from its configuration and not its weights, so a short fine-tune starts from noise."""
    tok = parts.tokenizer()
    base = parts.checkpoint("gpt2")
    if faulty:
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(base))
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(base)
    train, held_out = (
        Dataset.from_list([dict(tok(f"{row['prompt']} {row['answer']} </s>")) for row in split])
        for split in parts.rows()
    )
    trainer = hf.Trainer(
        model=model,
        args=parts.arguments(folder, learning_rate=1e-3, warmup_steps=5),
        train_dataset=train,
        eval_dataset=held_out,
        data_collator=hf.DataCollatorForLanguageModeling(tok, mlm=False),
        processing_class=tok,
    )
    trainer.train()
    trainer.save_model(folder / "final")
    return {"eval_loss": parts.logged(trainer, "eval_loss")[-1], **parts.answers(model, tok)}
