"""Run on each rank: `sharded_ranks.py FOLDER`. Trains under each kind of FSDP, and saves the gathered weights."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

import trainguard
from tests import kit
from tests.distributed.strategy_ranks import Cases, data, flat_sharded, fully_sharded
from tests.verification.runs import OTHER_RULES, SAVING

SHARDINGS = {"fsdp2": fully_sharded, "fsdp1": flat_sharded, "flat": partial(flat_sharded, use_orig_params=False)}


def gathered(model):
    if not isinstance(model, FullyShardedDataParallel):
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    with FullyShardedDataParallel.summon_full_params(model):
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def train(folder, shard):
    AcceleratorState._reset_state()
    accelerator, model = Accelerator(cpu=True, project_dir=folder), shard(kit.model().train())
    loader = torch.utils.data.DataLoader(data(), batch_size=4, collate_fn=kit.collate)
    optimizer, loader = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=1e-2), loader)
    guard = trainguard.LoopGuard(accelerator, model, optimizer, kit.tokenizer(), ignore=OTHER_RULES)
    for batch in guard.watch(loader):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    weights = gathered(model)
    if accelerator.is_main_process:
        folder.mkdir(exist_ok=True)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    dist.barrier()


if __name__ == "__main__":
    PartialState(cpu=True)
    net = Cases(Path(sys.argv[1])).loaded(fsdp_size=2)
    args = {**SAVING, "save_only_model": True, "learning_rate": 1e-2}
    built = kit.trainer(Path(sys.argv[1], "trainer"), net, data(), processing_class=kit.tokenizer(), args=args)
    kit.train(built, ignore=OTHER_RULES)
    built.save_model()
    for name, shard in SHARDINGS.items():
        train(Path(sys.argv[1], name), shard)
