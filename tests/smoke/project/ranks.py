"""Trains on two ranks, which meet through a file, as torchrun needs libuv and Windows' torch lacks it."""

import os
from pathlib import Path

import common
import torch


def work(rank, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(store, 2), rank=rank, world_size=2)
    common.trainer(common.rows(), ddp_backend="gloo", per_device_train_batch_size=2).train()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (str(Path("store").absolute()),), nprocs=2)
