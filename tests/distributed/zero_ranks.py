"""Run on each rank: `zero_ranks.py FOLDER`. DeepSpeed changes accelerate's state for good, so it has its own launch."""

import os
import sys
from functools import partial
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ.pop("ACCELERATE_USE_CPU", None)

import deepspeed
import torch
from accelerate import DistributedType, PartialState
from transformers import training_args

from tests import kit
from tests.distributed.strategy_ranks import Cases, record, shards


def partitioned_at_birth(folder, args):
    """Under ZeRO-3, a model that is built while the arguments exist is never whole."""
    arguments = kit.arguments(folder, **args)
    net = kit.model()
    del arguments
    return net


def build(folder, net, rows, args, eval_dataset):
    built = kit.trainer(folder, net, rows, args=args, eval_dataset=eval_dataset)
    built.optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
    return built


def harm(cases, run):
    run(False, fault="gradient")
    return all(part.isfinite().all() for part in shards(cases.nets[-1]))


def every(cases):
    for name, stage, bf16 in (("zero2 bf16", 2, True), ("zero2", 2, False), ("zero3", 3, False)):
        config = {
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
            "bf16": {"enabled": bf16, "check_grad_overflow": False},
            "zero_allow_untested_optimizer": True,
            **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
            "gradient_clipping": "auto",
        }
        args = {"deepspeed": config, "use_cpu": False, "bf16": bf16}
        run = partial(cases.trainer, net=partial(partitioned_at_birth, cases.folder, args), build=build, **args)
        yield from cases.family(name, run)
        yield f"{name} harm", partial(harm, cases, run)


if __name__ == "__main__":
    # accelerate counts CPU ranks only when told `cpu=True`, which turns DeepSpeed off.
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    training_args.is_torch_bf16_gpu_available = lambda: True
    deepspeed.init_distributed("gloo")
    record(Path(sys.argv[1]), every(Cases(Path(sys.argv[1]))), ())
