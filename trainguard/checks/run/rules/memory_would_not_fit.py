"""The job needs more memory than its device has.

Why: a run that is out of memory dies in its first step, or hours later on its longest batch. `check` counts one
optimizer step of the real trainer with the worst batch, on each GPU that a `device_map` uses, and counts each way out
in the same way. As the count has not been measured on a GPU, it is an error only where the weights, gradients and
optimizer state that must stay on a device exceed it. Live, the error that ends a run gets a note with the rows and with
what held the memory.

Example:
    trainguard check recipe.yaml --gpu-memory 24   # a full fine-tune of 8B parameters

Fix: take one of the changes that the finding gives, with the peak that each would have.

Quiet for: a device whose size is not known; state that a paged optimizer, FSDP or ZeRO moves to the host;
`auto_find_batch_size` where a smaller batch fits.
"""

from trainguard.checks.run.facts.memory import MemoryNeed, OutOfMemory
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import in_bytes

RULE = Rule(__name__, __doc__, "error", "warning")

LONG = 1.5
"""Times the usual length."""


def judge(need: MemoryNeed, setup: Setup) -> Findings:
    memory, device = need.memory, in_bytes(need.device)
    if memory.peak <= need.room and not need.untrained:
        return
    is_certain = memory.state > need.device and not need.more_gpus_would_do
    where = f" on {need.place}" if need.place else ""
    message = f"the job needs about {in_bytes(memory.peak)}{where} with {memory.batch}, and the device has {device}"
    if memory.state > need.device:
        message += f"; weights, gradients and optimizer state alone take {in_bytes(memory.state)}"
    elif need.room < memory.peak <= need.device:
        message += ", which leaves too little for the CUDA context and the allocator"
    if need.more_gpus_would_do:
        message += ". That is on one GPU, as it is not known how many device_map will find"
    if need.untrained:
        offloaded = (
            f"device_map offloads {in_bytes(need.untrained)} of the weights that are to be trained; those get no "
            "update, or the backward pass raises"
        )
        message = f"{message}. Also, {offloaded}" if memory.peak > need.room else offloaded
    ways = [f"{way.change} (about {in_bytes(way.peak)})" for way in need.ways]
    yield RULE.finding(
        "error" if is_certain else "warning",
        message,
        fix="\nor ".join(ways) or "none of the usual changes is enough: shorten the rows, or take a larger device",
        evidence={
            "peak_bytes": memory.peak,
            "device_bytes": need.device,
            "ways_out": [{"change": way.change, "peak_bytes": way.peak} for way in need.ways],
        },
    )


def judge_error(error: OutOfMemory, setup: Setup) -> Findings:
    sizes = {"weights": error.weights, "gradients": error.gradients, "optimizer state": error.optimizer}
    held = ", ".join(f"{name} {in_bytes(size)}" for name, size in sizes.items())
    batch = f" with a batch of {' x '.join(f'{size:,}' for size in error.shape)}" if error.shape else ""
    is_long = bool(error.shape and error.usual_length and error.shape[-1] >= LONG * error.usual_length)
    if error.shape and error.usual_length:
        batch += f", where the usual batch is {error.usual_length:,} tokens long"
    of_device = f" of the device's {in_bytes(error.device)}" if error.device else ""
    yield RULE.error(
        f"the run is out of memory{batch}. It held {held}{of_device}; the rest went to activations",
        fix=_way_out(error, is_long) + "; `trainguard check --gpu-memory GIB` counts whether that is enough",
        rows=error.rows,
        evidence={"error": error.error, "shape": list(error.shape), "usual_length": error.usual_length}
        | {f"{name.split()[0]}_bytes": size for name, size in sizes.items()},
    )


def _way_out(error: OutOfMemory, is_long: bool) -> str:
    if error.in_evaluation:
        return "lower per_device_eval_batch_size, and set eval_accumulation_steps"
    ways = [f"cut or remove the rows of over {int(LONG * (error.usual_length or 0)):,} tokens"] if is_long else []
    if error.in_float32:
        ways.insert(0, "load the model with dtype=torch.bfloat16 (in a recipe, dtype: bfloat16)")
    if error.shape and error.batch_size > 1:
        total = error.batch_size * error.accumulation
        rows = next(size for size in range(error.batch_size // 2, 0, -1) if total % size == 0)
        ways.append(f"set per_device_train_batch_size: {rows} with gradient_accumulation_steps: {total // rows}")
    if error.shape and not error.checkpointing:
        ways.append("set gradient_checkpointing: true")
    if len(ways) == error.in_float32:
        ways.append("load the model in 4 bits" if error.adapter else "train LoRA, or use an 8-bit optimizer")
        ways.append("shard it with FSDP")
    return ", or ".join(ways)
