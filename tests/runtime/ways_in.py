"""`ways_in.py JOB WAY OUTPUT [SIGNAL]`: a job whose data and model draw from every random stream.

It prints a digest of its weights and of the streams. With a signal, it sends that to itself in its third step.
"""

import hashlib
import os
import random
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import torch

JOB, WAY, OUTPUT, *SIGNAL = sys.argv[1:]
CALLBACKS = Path(__file__).resolve().parents[2] / "callbacks"


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        ids = torch.tensor([*(random.randrange(5, 64) for _ in range(4)), *np.random.randint(5, 64, 4)])
        ids = torch.cat([ids, torch.randint(5, 64, (4,))])
        return {"input_ids": ids, "labels": ids.clone()}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(64, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 64))

    def forward(self, input_ids, labels):
        return torch.nn.functional.cross_entropy(self.layers(input_ids)[:, :-1].transpose(1, 2), labels[:, 1:])


def after_step(step):
    if step == 1:
        import rich.style  # noqa: F401 (it draws from `random`, unless something has imported it before)
    if step == 3 and SIGNAL:
        print("handler", signal.getsignal(signal.SIGTERM), flush=True)
        os.kill(os.getpid(), getattr(signal, SIGNAL[0]))


def collator(model):
    if WAY != "collator":
        return torch.utils.data.default_collate
    from trainguard import GuardedCollator

    return GuardedCollator(torch.utils.data.default_collate, model=model)


def with_trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class Steps(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            after_step(state.global_step)

    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2))
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "seed": 1}
    args = TrainingArguments(OUTPUT, report_to="none", disable_tqdm=True, **settings)
    trainer = Trainer(model, args, train_dataset=Rows(), callbacks=[Steps()])
    trainer.data_collator = collator(model)
    if WAY in ("callback", "check"):
        import trainguard

        if WAY == "check":
            print("trainguard", trainguard.check(trainer).verdict)
        trainer.add_callback(trainguard.TrainGuardCallback())
    elif WAY == "drop-in":
        trainer.add_callback(runpy.run_path(str(CALLBACKS / "rescue.py"))["Rescue"]())
    trainer.train()
    return model


def with_loop():
    model, accelerator = Net(), None
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(Rows(), 4, shuffle=True, collate_fn=collator(model))
    if JOB == "accelerate":
        from accelerate import Accelerator

        model, optimizer, loader = (accelerator := Accelerator(cpu=True)).prepare(model, optimizer, loader)
    if WAY == "LoopGuard":
        from trainguard import LoopGuard

        loader = LoopGuard(accelerator, model, optimizer).watch(loader)
    for step, batch in enumerate(loader, 1):
        (accelerator.backward if accelerator else torch.Tensor.backward)(model(**batch))
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
    return model


if __name__ == "__main__":
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    weights = [each.tolist() for each in (with_trainer() if JOB == "trainer" else with_loop()).parameters()]
    streams = random.getstate(), np.random.get_state()[1].tolist(), np.random.random(), torch.get_rng_state().tolist()
    os.write(1, f"\ndigest {hashlib.sha256(repr((weights, streams)).encode()).hexdigest()}\n".encode())
