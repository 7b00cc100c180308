"""Run on each rank: `-m tests.gpu.stack_ranks FOLDER STACK:CASE,CASE ...`. `STACK` alone stands for all its cases.

Each case trains a model that is loaded as users load theirs, and returns what the guard made of it.
"""

import gc
import json
import os
import shutil
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from accelerate import PartialState
from safetensors.torch import load_file, save_file
from torch import nn

import trainguard
from tests import kit
from tests.distributed.strategy_ranks import data, shards
from tests.gpu.devices import peak_of
from trainguard.compat.parallelism import reduced_parameters
from trainguard.probes import model_dry_run

LAYER = "model.layers.0.mlp.down_proj"
LONG = {"max_steps": 20}
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}
REALISTIC = LONG | {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}
NEW_TOKEN = kit.VOCAB


def zero(stage, bf16=True, more=(), **settings):
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    optimization = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    optimization |= {"stage3_gather_16bit_weights_on_model_save": True} if stage == 3 else {}
    config = {**automatic, "gradient_clipping": "auto", "zero_allow_untested_optimizer": True}
    config |= {"bf16": {"enabled": bf16, "check_grad_overflow": False} | settings.pop("precision", {})}
    config |= {"zero_optimization": optimization | settings, "zero_force_ds_cpu_optimizer": False}
    return {"deepspeed": config | dict(more), "bf16": bf16}


def fsdp(bf16=True, **settings):
    config = {"version": 2, "cpu_ram_efficient_loading": True, "state_dict_type": "FULL_STATE_DICT"}
    return {"fsdp": True, "fsdp_config": config | settings, "bf16": bf16}


STACKS = {
    "ddp": lambda: {"bf16": True, "ddp_find_unused_parameters": False},
    "fsdp2": fsdp,
    "zero2": partial(zero, 2),
    "zero3": partial(zero, 3),
}
ONLY_SHARDS = {
    "fsdp2": {"state_dict_type": "SHARDED_STATE_DICT"},
    "zero3": {"stage3_gather_16bit_weights_on_model_save": False},
}


def write_checkpoints(folder):
    def write(name, change=lambda weights: weights, tokenizer=None, **config):
        kit.model(**config).save_pretrained(folder / name)
        (tokenizer or kit.tokenizer()).save_pretrained(folder / name)
        weights = load_file(file := folder / name / "model.safetensors")
        save_file(change({key: value.clone() for key, value in weights.items()}), file, {"format": "pt"})

    def with_mean_row(weights):
        weights["model.embed_tokens.weight"][NEW_TOKEN] = weights["model.embed_tokens.weight"][5:NEW_TOKEN].mean(0)
        return weights

    def as_if_trained(weights):
        return {key: value + 0.1 * torch.randn_like(value) * (value.ndim == 1) for key, value in weights.items()}

    write("base")
    write("tied", tie_word_embeddings=True)
    write("renamed", lambda weights: {key.replace("layers", "blocks"): value for key, value in weights.items()})
    write("lacking", lambda weights: {key: value for key, value in weights.items() if LAYER not in key})
    write("at chance", as_if_trained, vocab_size=300)
    (extended := kit.tokenizer()).add_tokens(["<tool>"])
    write("new token", with_mean_row, extended, vocab_size=NEW_TOKEN + 1)
    lora(kit.model()).save_pretrained(folder / "empty adapter")


def lora(net, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(net, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **settings))


def is_sound(net):
    return all(part.cpu().isfinite().all() for part in shards(net))


def create_optimizer(trainer, make):
    trainer.optimizer = make(trainer.model)
    return trainer.optimizer


class At(hf.TrainerCallback):
    def __init__(self, event, action):
        setattr(self, event, lambda args, state, control, model, **_: action(model, state, args) and None)


class Stack:
    def __init__(self, name, folder):
        self.name, self.folder, self.runs = name, folder, 0

    def build(self, source="base", change=None, rows=None, collator=kit.collate, *, sft=False, **more):
        self.runs += 1
        hf.set_seed(0)
        options = {"use_cpu": False, **STACKS[self.name](**more.pop("stack", {})), **more.pop("args", {})}
        output = more.pop("output", self.folder / f"{self.name}-{self.runs}")
        optimizer, dtype = more.pop("optimizer", None), more.pop("dtype", None)
        rows, evaluation = rows or kit.rows(160), kit.rows(8, seed=1)
        cls, arguments = hf.Trainer, hf.TrainingArguments
        if sft:
            from datasets import Dataset
            from trl import SFTConfig, SFTTrainer

            cls, arguments, collator = SFTTrainer, SFTConfig, None
            rows, evaluation = map(Dataset.from_list, (rows, evaluation))
        args = kit.arguments(output, arguments, **options)  # They come first, so that the model is sharded as it loads.
        device_map = {"": args.device} if self.name == "ddp" else None  # With it, the model gets hub kernels.
        net = hf.AutoModelForCausalLM.from_pretrained(self.folder / source, dtype=dtype, device_map=device_map)
        net = (change and change(net)) or net
        more["processing_class"] = hf.AutoTokenizer.from_pretrained(self.folder / source)
        built = cls(net, args, collator, rows, evaluation, **more)
        built.remove_callback(hf.PrinterCallback)
        if optimizer:  # FSDP refuses one that is passed in, and DeepSpeed drops it.
            built.create_optimizer = partial(create_optimizer, built, optimizer)
        built._get_train_sampler = lambda dataset=None: torch.utils.data.SequentialSampler(rows)
        return built

    def guarded(self, *how, resume=None, **more):
        return self.train(self.build(*how, **more), resume)

    def train(self, built, resume=None):
        guard, stopped = trainguard.attach(built), False
        try:
            built.train(resume_from_checkpoint=resume)
        except trainguard.TrainGuardError as error:
            stopped = error.findings
        report = guard.report
        findings = stopped or [each for each in report.findings if each.severity != "note"]
        return {
            "findings": [[f.rule, f.step, list(f.ranks), sorted(set(f.rows)), f.location] for f in findings],
            "messages": [each.message for each in findings],
            "notes": [each.rule for each in report.findings if each.severity == "note"],
            "stopped": bool(stopped),
            "sound": is_sound(built.model),
            "verdict": report.verdict,
            "checked": list(report.checked),
            "skipped": {entry.rule: entry.reason for entry in report.skipped},
        }

    def unguarded(self, *how, resume=None, **more):
        """The exception that the run ends in, and whether its weights are finite."""
        built, error = self.build(*how, **more), None
        try:
            built.train(resume_from_checkpoint=resume)
        except Exception as caught:
            error = repr(caught)
        return {"error": error, "sound": is_sound(built.model)}

    def twins(self, *how, **more):
        def outcome(built):
            weights = [part.float().cpu().numpy().tobytes() for part in shards(built.model)]
            losses = [(entry.get("loss"), entry.get("eval_loss")) for entry in built.state.log_history]
            return weights, losses, kit.random_state(), torch.cuda.get_rng_state().tolist()

        plain, result = self.build(*how, **more), {}
        peak, expected = peak_of(plain.train), outcome(plain)
        del plain
        guarded = self.build(*how, **more)
        added = peak_of(lambda: result.update(self.train(guarded))) - peak
        return result | {"same": outcome(guarded) == expected, "added bytes": added}


CASES = {}


def case(*stacks):
    """For these stacks, or else for the three that shard."""
    return lambda function: CASES.setdefault(function.__name__, (function, stacks or ("fsdp2", "zero2", "zero3")))[0]


# Healthy runs


@case(*STACKS)
def healthy(stack):
    return stack.twins(args=REALISTIC)


@case("ddp")
def healthy_briefly(stack):
    return stack.guarded(args={"max_steps": 16})


@case()
def healthy_lora(stack):
    return stack.twins("tied", lora, sft=True, args=REALISTIC | {"gradient_accumulation_steps": 2})


@case("fsdp2", "zero3")
def healthy_with_only_shards(stack):
    return stack.guarded("tied", stack=ONLY_SHARDS[stack.name], args=REALISTIC | {"eval_on_start": True})


@case("zero2", "zero3")
def healthy_in_float32(stack):
    return stack.twins(stack={"bf16": False}, args=LONG)


@case("zero2", "zero3")
def healthy_offloaded(stack):
    return stack.guarded(stack={"offload_optimizer": {"device": "cpu"}}, args=LONG | {"optim": "adamw_torch"})


@case()
def healthy_resumed(stack):
    output = stack.folder / f"{stack.name}-resumed"
    stack.unguarded(output=output, args=SAVING)
    dist.barrier()
    return stack.guarded(output=output, resume=True, args=LONG)


@case()
def resumed_with_another_rate(stack):
    output = stack.folder / f"{stack.name}-recorded"
    stack.guarded(output=output, args=SAVING)
    dist.barrier()
    return stack.guarded(output=output, resume=True, args={"max_steps": 4, "learning_rate": 1e-5})


# Batches and labels


@case(*STACKS)
def bad_id(stack):
    return stack.guarded(rows=data("id"))


@case("zero2", "zero3")
def bad_id_in_float32(stack):
    return stack.guarded(rows=data("id"), stack={"bf16": False})


@case()
def aliasing_collator(stack):
    def collate(rows):
        batch = kit.padded(rows)
        return {**batch, "labels": batch["input_ids"].masked_fill_(batch["input_ids"] == kit.PAD, -100)}

    return stack.guarded(rows=kit.rows(32), collator=collate)


@case()
def empty_labels(stack):
    def collate(rows):
        batch = kit.padded(rows)
        return {**batch, "labels": torch.full_like(batch["input_ids"], -100)}

    return stack.guarded(collator=collate, args=LONG)


@case()
def double_shift(stack):
    def collate(rows):
        batch = kit.collate(rows)
        return {**batch, "labels": nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}

    return stack.guarded(collator=collate)


# Updates


def poisoned(stack, part, run, **settings):
    """On rank 1 in step 3: a NaN in the forward pass, or in one row of one gradient with a sound loss."""

    def poison(module, args, output):
        if dist.get_rank() != 1 or steps != [1, 2] or not output.requires_grad:
            return None
        if part == "loss":
            return output * torch.nan
        module.weight.register_hook(lambda grad: torch.cat([grad[:1] * torch.nan, grad[1:]]))
        return None

    steps = []
    counting = At("on_step_end", lambda model, state, args: steps.append(state.global_step))
    planting = At("on_train_begin", lambda model, *_: model.get_submodule(LAYER).register_forward_hook(poison))
    return run(callbacks=[counting, planting], stack=settings)


@case()
def nan_loss(stack):
    return poisoned(stack, "loss", stack.guarded)


@case()
def nan_gradient(stack):
    return poisoned(stack, "gradient", stack.guarded)


@case("zero2", "zero3")
def nan_gradient_unguarded(stack):
    return poisoned(stack, "gradient", stack.unguarded)


@case("zero2", "zero3")
def nan_in_float32(stack):
    runs = (("loss", stack.guarded), ("gradient", stack.guarded), ("gradient", stack.unguarded))
    return [poisoned(stack, part, run, bf16=False) for part, run in runs]


@case("zero2")
def nan_in_float16(stack):
    built = partial(stack.guarded, args={"fp16": True, "bf16": False})
    return poisoned(stack, "gradient", built, bf16=False, more={"fp16": {"enabled": True, "initial_scale_power": 4}})


@case()
def optimizer_misses_a_layer(stack):
    def optimizer(net):
        return torch.optim.AdamW([p for name, p in net.named_parameters() if LAYER not in name], lr=1e-3)

    return stack.guarded(optimizer=optimizer)


@case()
def layers_cut_off(stack):
    def detach(net):
        net.model.norm.register_forward_pre_hook(lambda module, args: (args[0].detach(),))

    return stack.guarded(change=detach, args=LONG)


@case()
def weights_stand_still(stack):
    return stack.guarded(optimizer=lambda net: torch.optim.SGD(net.parameters(), lr=1e-12), args=LONG)


@case()
def nothing_learned(stack):
    return stack.guarded(rows=data(count=8), args={"max_steps": 24, "learning_rate": 5e-7})


@case()
def rate_of_zero(stack):
    return stack.guarded(args={"learning_rate": 0.0})


@case()
def updates_lost(stack):
    """Nothing keeps float32 weights: accelerate does so only in mixed precision, and ZeRO unless it is told not to."""
    halved = dict.fromkeys(("bf16_master_weights_and_grads", "bf16_optimizer_states"), True)
    settings = {"bf16": False} if stack.name == "fsdp2" else {"precision": halved}
    return stack.guarded(dtype=torch.bfloat16, stack=settings, args=LONG | {"learning_rate": 1e-5})


@case()
def updates_kept_by_master_weights(stack):
    return stack.guarded(dtype=torch.bfloat16, args=LONG | {"learning_rate": 1e-5})


@case("ddp", "zero2")
def one_rank_changes_a_weight(stack):
    def change(model, state, args):
        if dist.get_rank() == 1:
            model.get_submodule(LAYER).weight.data.add_(0.01)

    return stack.guarded(callbacks=[At("on_step_end", change)], args=LONG)


@case("ddp")
def memory_of_naming_a_drift(stack):
    net, found = kit.model().cuda(), []
    ddp = nn.parallel.DistributedDataParallel(net)
    net.lm_head.bfloat16()
    peak = peak_of(lambda: found.extend(reduced_parameters(ddp)))
    return {"peak": peak, "left out": [name for name, p in net.named_parameters() if id(p) not in found]}


# What was loaded


@case()
def not_loaded(stack):
    return stack.guarded("renamed")


@case()
def random_and_frozen(stack):
    return stack.guarded("lacking", lora)


@case()
def first_loss_at_chance(stack):
    return stack.guarded("at chance")


@case()
def adapter_not_loaded(stack):
    from peft import PeftModel

    empty = stack.folder / "empty adapter"
    return stack.guarded(change=lambda net: PeftModel.from_pretrained(net, empty, is_trainable=True))


@case()
def new_token_frozen(stack):
    """Rank 0 gets the token, and rank 1 holds its row."""
    rows = data()
    rows[1]["input_ids"][2] = NEW_TOKEN
    return stack.guarded("new token", lora, rows)


@case()
def dropout_in_evaluation(stack):
    def always_drop(net):
        net.model.norm.register_forward_hook(lambda module, args, output: nn.functional.dropout(output, 0.1))

    return stack.guarded(change=always_drop)


# Saving


def invalid_generation_config(net):
    net.generation_config.temperature = 0.6


@case()
def save_would_fail(stack):
    return stack.guarded(change=invalid_generation_config, args=SAVING)


@case("fsdp2")
def final_save_would_fail(stack):
    return stack.guarded(change=invalid_generation_config, stack=ONLY_SHARDS[stack.name], args=SAVING)


def share_a_norm(net):
    net.model.layers[0].post_attention_layernorm.weight = net.model.layers[0].input_layernorm.weight


@case()
def shared_weights(stack):
    """Whether saving fails depends on how they are gathered. On one rank alone it would leave the other waiting."""
    settings = {"cpu_ram_efficient_loading": False} if stack.name == "fsdp2" else {}
    (built := stack.build(change=share_a_norm, stack=settings, args={"max_steps": 1})).train()
    state = built.accelerator.get_state_dict(built.model_wrapped)
    try:
        built._save(state_dict=state) if built.args.should_save else None
    except RuntimeError as error:
        return stack.guarded(change=share_a_norm, stack=settings, args=SAVING) | {"error": repr(error)}
    return stack.guarded(change=share_a_norm, stack=settings, args=SAVING) | {"error": None}


@case()
def head_left_out_of_the_checkpoint(stack):
    def with_trained_head(net):
        (adapted := lora(net)).base_model.model.lm_head.requires_grad_(True)
        return adapted

    settings = ONLY_SHARDS["fsdp2"] if stack.name == "fsdp2" else {}
    return stack.guarded(change=with_trained_head, stack=settings, args=SAVING)


@case()
def a_folder_for_each_rank(stack):
    """As with a time in the folder's name."""
    output = stack.folder / f"{stack.name}-of-rank-{dist.get_rank()}"
    return stack.guarded(output=output, stack=ONLY_SHARDS.get(stack.name, {}), args=SAVING)


@case()
def optimizer_state_cut_off(stack):
    def cut(model, state, args):
        if dist.get_rank() == 0:
            file = max(path for path in Path(args.output_dir).rglob("*optim*") if path.is_file())
            os.truncate(file, file.stat().st_size // 2)

    output = stack.folder / f"{stack.name}-cut"
    return stack.guarded(output=output, callbacks=[At("on_save", cut)], args=SAVING)


@case("zero2")
def healthy_without_its_shards(stack):
    def free_the_disk(model, state, args):
        if dist.get_rank() == 0:
            shutil.rmtree(Path(args.output_dir, "checkpoint-2", "global_step2"))

    return stack.guarded(callbacks=[At("on_save", free_the_disk)], args=SAVING)


def main(folder, *wanted):
    if PartialState().is_main_process:
        write_checkpoints(folder)
    dist.barrier()
    results = {}
    for name, _, chosen in (each.partition(":") for each in wanted):
        stack = Stack(name, folder)
        for title in chosen.split(",") if chosen else [key for key, (_, stacks) in CASES.items() if name in stacks]:
            with mock.patch.dict(os.environ):  # The arguments leave their stack in the environment.
                try:
                    results[f"{name} {title}"] = CASES[title][0](stack)
                except Exception:
                    results[f"{name} {title}"] = {"crash": traceback.format_exc()}
            (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
            gc.collect()
            dist.barrier()


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True, warn_only=True)
    model_dry_run.COPIED_BYTES = 0  # No real model is small enough to be copied to the host for a dry run.
    gc.freeze()
    main(Path(sys.argv[1]), *sys.argv[2:])
