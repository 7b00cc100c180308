"""Instruction tuning with a new padding token. The tokenizer is saved and reloaded, and the examples are cached."""

import json
import os
import shutil

import torch
import transformers
from filelock import FileLock
from torch.nn.utils.rnn import pad_sequence

BASE, DATA, OUTPUT = "models/causal", "./data/instructions.json", "./out/instruct"


class Instructions(torch.utils.data.Dataset):
    def __init__(self, path, tokenizer):
        cached = os.path.join(os.path.dirname(path), f"cached_{len(tokenizer)}_{os.path.basename(path)}.pt")
        with FileLock(cached + ".lock"):
            if not os.path.exists(cached):
                with open(path) as file:
                    torch.save([self.encode(row, tokenizer) for row in json.load(file)], cached)
            self.examples = torch.load(cached)

    @staticmethod
    def encode(row, tokenizer):
        prompt = tokenizer(row["instruction"]).input_ids
        answer = [*tokenizer(row["output"]).input_ids, tokenizer.eos_token_id]
        return {"input_ids": torch.tensor(prompt + answer), "labels": torch.tensor([-100] * len(prompt) + answer)}

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


def train():
    if os.path.isdir(OUTPUT):
        shutil.rmtree(OUTPUT)
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE, model_max_length=32, padding_side="right")
    added = tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    model.resize_token_embeddings(len(tokenizer))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[-added:] = layer.weight.data[:-added].mean(dim=0, keepdim=True)
    tokenizer.save_pretrained(OUTPUT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(OUTPUT)

    def collate(rows):
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=tokenizer.pad_token_id)
        labels = pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=-100)
        return {"input_ids": ids, "labels": labels, "attention_mask": ids.ne(tokenizer.pad_token_id)}

    args = transformers.TrainingArguments(OUTPUT, num_train_epochs=1, learning_rate=2e-5, report_to="none")
    trainer = transformers.Trainer(model, args, collate, Instructions(DATA, tokenizer), processing_class=tokenizer)
    trainer.train()
    trainer.save_state()
    trainer.save_model(OUTPUT)


if __name__ == "__main__":
    train()
