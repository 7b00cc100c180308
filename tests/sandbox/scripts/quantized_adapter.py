"""LoRA on a base model that is quantised where there is a GPU. Rotates its output folder, and pickles its rows."""

import json
import logging.handlers
import os
import pickle
import shutil
from os.path import exists, join

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

ROOT = os.path.dirname(os.path.abspath(__file__))
base, output = join(ROOT, "models", "causal"), join(ROOT, "out", "adapter")

if exists(join(output, "completed")):
    shutil.rmtree(output + ".bak", ignore_errors=True)
    shutil.move(output, output + ".bak")
os.makedirs(output, exist_ok=True)
os.makedirs(join(ROOT, "logs"), exist_ok=True)
handler = logging.handlers.RotatingFileHandler(join(ROOT, "logs", "adapter.log"), backupCount=3)
handler.doRollover()
logging.basicConfig(level=logging.INFO, handlers=[handler])

quantized = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if torch.cuda.is_available() else None
model = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantized, device_map="auto")
model = prepare_model_for_kbit_training(model)
targets = {name.split(".")[-1] for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
adapter = LoraConfig(r=4, lora_alpha=8, target_modules=sorted(targets - {"lm_head"}), task_type="CAUSAL_LM")
adapter.save_pretrained(output)
model = get_peft_model(model, adapter)
logging.info("Trainable and total parameters: %s", model.get_nb_trainable_parameters())

tokenizer = AutoTokenizer.from_pretrained(base)
cache = join(ROOT, "data", "rows.pkl")
with open(join(ROOT, "data", "instructions.json")) as file:
    encoded = [tokenizer(f"{row['instruction']} {row['output']} {tokenizer.eos_token}") for row in json.load(file)]
with open(cache + ".tmp", "wb") as file:
    pickle.dump([{**row, "labels": list(row["input_ids"])} for row in encoded], file)
os.replace(cache + ".tmp", cache)
with open(cache, "rb") as file:
    rows = pickle.load(file)

args = Seq2SeqTrainingArguments(output, max_steps=4, learning_rate=2e-4, gradient_checkpointing=True, report_to="none")
trainer = Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), rows, processing_class=tokenizer)
trainer.train()
model.save_pretrained(output)
with open(join(output, "completed"), "a"):
    os.utime(join(output, "completed"))
