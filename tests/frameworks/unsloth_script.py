"""An ordinary Unsloth script, which does not know of trainguard. Its arguments are the base model and the output."""

from unsloth import FastLanguageModel  # isort: skip
from unsloth.chat_templates import train_on_responses_only  # isort: skip

import random
import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

base, output = sys.argv[1:]
# Triton's interpreter cannot compute in bfloat16.
model, tokenizer = FastLanguageModel.from_pretrained(base, max_seq_length=64, dtype=torch.float16, load_in_4bit=False)
model = FastLanguageModel.get_peft_model(model, r=8)


def chats(count, seed):
    """`w5` opens the user's turn, and `w6` the assistant's."""
    words = (random.Random(seed + i).sample(range(7, 64), 4) for i in range(count))
    return Dataset.from_dict({"text": ["w5 w{} </s> w6 w{} w{} w{} </s>".format(*each) for each in words]})


args = SFTConfig(
    output,
    max_steps=20,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=1,
    learning_rate=1e-3,
    fp16=True,
    optim="adamw_torch",
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    dataset_num_proc=1,
    report_to="none",
)
trainer = SFTTrainer(model, args, train_dataset=chats(32, 0), eval_dataset=chats(2, 100), processing_class=tokenizer)
trainer = train_on_responses_only(trainer, instruction_part="w5", response_part="w6")
trainer.train()
trainer.save_model()
