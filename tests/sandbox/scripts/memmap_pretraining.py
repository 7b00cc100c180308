"""Pretraining from scratch in a plain loop, on token ids in a memory-mapped file."""

import os

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from trainguard import LoopGuard

out_dir = "out/pretrain"
block_size = 16
train_bin = os.path.join(os.path.dirname(__file__), "data", "train.bin")

os.makedirs(out_dir, exist_ok=True)
torch.manual_seed(1337)
tokenizer = AutoTokenizer.from_pretrained("models/causal")
with open("data/corpus.txt") as file:
    ids = [token for line in file for token in (*tokenizer.encode(line), tokenizer.eos_token_id)]
array = np.memmap(train_bin, dtype=np.uint16, mode="w+", shape=(len(ids),))
array[:] = ids
array.flush()


class Blocks(Dataset):
    def __init__(self):
        self.tokens = np.memmap(train_bin, dtype=np.uint16, mode="r")

    def __len__(self):
        return len(self.tokens) // block_size

    def __getitem__(self, index):
        return torch.from_numpy(self.tokens[index * block_size : (index + 1) * block_size].astype(np.int64))


special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
config = GPT2Config(vocab_size=len(tokenizer), n_positions=block_size, n_embd=16, n_layer=2, n_head=4, **special)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
checkpoint = os.path.join(out_dir, "ckpt.pt")
if os.path.exists(checkpoint):
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    os.rename(checkpoint, checkpoint + ".old")

writer = SummaryWriter(os.path.join(out_dir, "events"))
writer.add_text("config", config.to_json_string())
writer.flush()
guard = LoopGuard(None, model, optimizer, tokenizer)
for step, x in enumerate(guard.watch(DataLoader(Blocks(), batch_size=4, shuffle=True))):
    loss = model(input_ids=x, labels=x).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    writer.add_scalar("loss", loss.item(), step)
writer.close()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
