"""The job needs more memory than its device has.

Why: a run that is out of memory fails in its first step, or hours later on its longest batch. `check` estimates the
peak by simulating one optimizer step of the real trainer with the largest batch, on each GPU that a `device_map` uses.
Each suggested change is simulated too. It is an error only if the weights, gradients and optimizer state alone exceed
the device. It is a warning if the peak does, with 10% added for the allocator and 0.75 GiB for the CUDA context.

In a live run, an out-of-memory error is reported with the rows of the batch and with what used the memory. Truncation
is suggested if the batch is at least 1.5 times as long as usual.

Example:
    trainguard check recipe.yaml --gpu-memory 24   # a full fine-tune of 8B parameters

Fix: apply one of the changes that the finding suggests. Each comes with its estimated peak.

Quiet for: a device of unknown size; state that a paged optimizer, FSDP or ZeRO moves to the host;
`auto_find_batch_size` where a smaller batch fits.
"""

from trainguard.checks.run.facts.memory import MemoryNeed, OutOfMemory
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import in_bytes

RULE = Rule(__name__, __doc__, "error", "warning")

LONG_BATCH_RATIO = 1.5
"""The length of a batch over the usual length."""


def judge(need: MemoryNeed, setup: Setup) -> Findings:
    memory, device = need.memory, in_bytes(need.device)
    if memory.peak <= need.room and not need.untrained:
        return
    is_certain = memory.state > need.device and not need.more_gpus_would_do
    where = f" on {need.place}" if need.place else ""
    message = (
        f"Not enough memory: the job needs about {in_bytes(memory.peak)}{where} with {memory.batch}, and the device "
        f"has {device}"
    )
    if memory.state > need.device:
        message += f"; weights, gradients and optimizer state alone take {in_bytes(memory.state)}"
    elif need.room < memory.peak <= need.device:
        message += ", which leaves too little for the CUDA context and the allocator"
    if need.more_gpus_would_do:
        message += ". This assumes one GPU. With more, device_map can spread the model over them"
    if need.untrained:
        offloaded = (
            f"device_map offloads {in_bytes(need.untrained)} of trainable weights, so they will not be updated, or "
            "the backward pass will fail"
        )
        message = f"{message}. Also, {offloaded}" if memory.peak > need.room else f"Not enough memory: {offloaded}"
    changes = "\nor ".join(f"{way.change} (about {in_bytes(way.peak)})" for way in need.ways)
    last_resort = f"{_last_resort(need)}. A smaller batch and gradient checkpointing do not save enough"
    yield RULE.finding(
        "error" if is_certain else "warning",
        message,
        fix=f"Use {changes}" if changes else last_resort,
        evidence={
            "peak_bytes": memory.peak,
            "device_bytes": need.device,
            "ways_out": [{"change": way.change, "peak_bytes": way.peak} for way in need.ways],
        },
    )


def _last_resort(need: MemoryNeed) -> str:
    if need.untrained or need.more_gpus_would_do:
        return "Use more or larger GPUs, or a smaller model"
    if need.memory.state > need.room:
        return "Use a larger device or a smaller model, or shard the model over more GPUs"
    return "Shorten the rows or use a larger device"


def judge_error(error: OutOfMemory, setup: Setup) -> Findings:
    sizes = {"weights": error.weights, "gradients": error.gradients, "optimizer state": error.optimizer}
    held = ", ".join(f"{name} {in_bytes(size)}" for name, size in sizes.items())
    batch = f" with a batch of {' x '.join(f'{size:,}' for size in error.shape)}" if error.shape else ""
    is_long = bool(error.shape and error.usual_length and error.shape[-1] >= LONG_BATCH_RATIO * error.usual_length)
    if error.shape and error.usual_length and error.shape[-1] > error.usual_length:
        batch += f", where the usual batch is {error.usual_length:,} tokens long"
    phase = " in evaluation" if error.in_evaluation else ""
    of_device = f" on the {in_bytes(error.device)} device" if error.device else ""
    estimate = "" if error.in_loop else ". `trainguard check --gpu-memory GIB` estimates whether that is enough"
    yield RULE.error(
        f"Out of memory{phase}{batch}. In use{of_device}: {held}; activations took the rest",
        fix=_suggestions(error, is_long) + estimate,
        rows=error.rows,
        evidence={"error": error.error, "shape": list(error.shape), "usual_length": error.usual_length}
        | {f"{name.split()[0]}_bytes": size for name, size in sizes.items()},
    )


def _suggestions(error: OutOfMemory, is_long: bool) -> str:
    if error.in_evaluation and error.in_loop:
        return "Evaluate under torch.no_grad(), move what you collect to the CPU, and lower the loader's batch_size"
    if error.in_evaluation:
        return "Lower per_device_eval_batch_size, and set eval_accumulation_steps"
    limit = int(LONG_BATCH_RATIO * (error.usual_length or 0))
    changes = [f"truncate or remove the rows of {limit:,} tokens or more"] if is_long else []
    if (error.shape or error.in_loop) and error.batch_size > 1:
        total = error.batch_size * error.accumulation
        rows = next(size for size in range(error.batch_size // 2, 0, -1) if total % size == 0)
        changes.append(
            f"give the loader batch_size={rows} and accumulate gradients over {total // rows} batches"
            if error.in_loop
            else f"set per_device_train_batch_size: {rows} with gradient_accumulation_steps: {total // rows}"
        )
    if error.shape and not error.checkpointing:
        changes.append(
            "call model.gradient_checkpointing_enable()" if error.in_loop else "set gradient_checkpointing: true"
        )
    if not changes:
        changes.append("load the model in 4 bits" if error.adapter else "use LoRA or an 8-bit optimizer")
        changes.append("shard the model with FSDP")
    if error.in_float32:
        changes.insert(0, "load the model with dtype=torch.bfloat16 (in a config file, dtype: bfloat16)")
    text = ", or ".join(changes)
    return text[0].upper() + text[1:]
