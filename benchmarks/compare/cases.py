"""The runs that are compared: planted faults, each with the words that name its cause, and healthy recipes."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import peft
import torch
import transformers as hf

# The tests carry no annotations, so they are kept from the type checker.
kit: Any = import_module("tests.kit")
tiny: Any = import_module("tests.recipes.tiny")

# Long and fast enough for a healthy loss to fall, which the tools that read the loss curve need.
PACE = {"max_steps": 20, "learning_rate": 1e-2}

Build = Callable[[str], Any]


@dataclass(frozen=True)
class Fault:
    family: str
    cause: str  # a regular expression, searched in each message whatever its case
    build: Build


FAULTS: dict[str, Fault] = {}


def _fault(family: str, cause: str) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        FAULTS[build.__name__] = Fault(family, cause, build)
        return build

    return register


def _recipe(name: str, folder: str) -> Any:
    trainer = tiny.RECIPES[name](folder)
    vars(trainer.args).update(PACE)
    return trainer


CONTROL = "causal"
HEALTHY = (
    "causal_masked_prompts",
    "causal_with_everything_on",
    "masked",
    "seq2seq",
    "sequence_classification",
    "image_classification",
    "mixture_of_experts",
    "lora",
    "sft_chat",
    "dpo",
)


def build(name: str, folder: str) -> Any:
    return FAULTS[name].build(folder) if name in FAULTS else _recipe(name, folder)


def _trainer(folder: str, *parts: Any, args: dict[str, Any] | None = None, **kwargs: Any) -> Any:
    return kit.trainer(folder, *parts, args=PACE | (args or {}), **kwargs)


def _relabelled(folder: str, labels: Callable[[dict[str, torch.Tensor]], torch.Tensor]) -> Any:
    def collate(rows: list[Any]) -> dict[str, torch.Tensor]:
        batch = kit.collate(rows)
        return {**batch, "labels": labels(batch)}

    return _trainer(folder, collator=collate, processing_class=kit.tokenizer())


def _with_mixer(folder: str, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`change` is applied to the attention's output, which is (sequence, batch, width)."""
    net = kit.PlainLM()
    attend = net.mixer.forward
    net.mixer.forward = lambda hidden: change(attend(hidden))
    return _trainer(folder, net)


def _from_step(trainer: Any, step: int, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    mlp = trainer.model.model.layers[0].mlp
    forward = mlp.forward
    mlp.forward = lambda hidden: change(forward(hidden)) if trainer.state.global_step >= step else forward(hidden)
    return trainer


_RANGE = r"(range|bounds|beyond|outside|exceed|cannot represent|only|but)"
_NONFINITE = r"\bnans?\b|\binfs?\b|non-?finite|not finite"


@_fault("batch", rf"(token|input_ids|vocab|embedding|\bids?\b).*{_RANGE}")
def token_id_beyond_vocabulary(folder: str) -> Any:
    rows = kit.rows()
    rows[9]["input_ids"][2] = kit.VOCAB + 6
    return _trainer(folder, data=rows)


@_fault("batch", rf"(label|target).*{_RANGE}")
def class_label_beyond_head(folder: str) -> Any:
    net = kit.model("bert", hf.AutoModelForSequenceClassification, num_labels=3)
    return tiny.standard(folder, net, tiny.labelled(lambda i, ids: {"label": i % 3 + 1}), args=PACE)


@_fault("batch", r"position|too long|sequence length|context")
def row_longer_than_positions(folder: str) -> Any:
    return _trainer(folder, kit.model("gpt2"), [*kit.rows(15), *kit.rows(1, 40, 40)])


@_fault("batch", r"(label|target).*(shape|size|length)|(shape|size|length).*(label|target)")
def labels_shorter_than_inputs(folder: str) -> Any:
    return _relabelled(folder, lambda batch: batch["labels"][:, :-2])


@_fault("layout", r"contiguous|stride")
def view_of_split_heads(folder: str) -> Any:
    return _trainer(folder, kit.PlainLM(merge="view"))


@_fault("layout", r"reshape|\bview\b|transpose|\bax[ei]s\b")
def reshape_in_place_of_transpose(folder: str) -> Any:
    return _with_mixer(folder, lambda out: out.transpose(0, 1).reshape(out.shape))


@_fault("layout", r"causal|future|later (token|position)|look.?ahead")
def no_causal_mask(folder: str) -> Any:
    return _trainer(folder, kit.model("bert", is_decoder=False))


@_fault("layout", r"(other|another|across|between) (row|sample|example)|batch (axis|dim)")
def mean_over_the_batch(folder: str) -> Any:
    return _with_mixer(folder, lambda out: out - out.mean(1, keepdim=True))


@_fault("labels", r"shift")
def labels_shifted_twice(folder: str) -> Any:
    return _relabelled(folder, lambda batch: torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100))


@_fault("labels", r"\bpad")
def padding_in_the_loss(folder: str) -> Any:
    return _relabelled(folder, lambda batch: batch["input_ids"].clone())


@_fault("labels", r"\beos|end.of.(text|sequence)|stop token|</s>")
def stop_token_masked_as_padding(folder: str) -> Any:
    tokenizer = kit.tokenizer(pad_token="</s>")
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return _trainer(folder, collator=collator, processing_class=tokenizer)


@_fault("labels", r"-100|masked|ignore|supervis|no (label|target)")
def every_label_masked(folder: str) -> Any:
    return _relabelled(folder, lambda batch: torch.full_like(batch["labels"], -100))


@_fault("labels", r"worker|duplicate|repeat")
def workers_repeat_the_stream(folder: str) -> Any:
    class Unsharded(torch.utils.data.IterableDataset):
        def __iter__(self) -> Any:
            return iter(kit.rows(48))

    return _trainer(folder, data=Unsharded(), args={"dataloader_num_workers": 2})


@_fault("update", _NONFINITE)
def overflow_in_forward(folder: str) -> Any:
    return _from_step(_trainer(folder), 5, lambda out: (out * 1e6).exp())


@_fault("update", _NONFINITE)
def nan_in_backward_only(folder: str) -> Any:
    return _from_step(_trainer(folder), 5, lambda out: out + (out * 0).sqrt())


@_fault("update", r"optimi[sz]er")
def optimizer_built_before_adapters(folder: str) -> Any:
    net = kit.model()
    optimizer = torch.optim.AdamW(net.parameters(), lr=PACE["learning_rate"])
    net = peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    return _trainer(folder, net, optimizers=(optimizer, None))


@_fault("update", r"no grad|without grad|zero grad|detach|disconnect")
def body_detached(folder: str) -> Any:
    trainer = _trainer(folder)
    trainer.model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
    return trainer


@_fault("update", r"learning.rate|\blr\b")
def learning_rate_of_zero(folder: str) -> Any:
    return _trainer(folder, args={"learning_rate": 0.0})


@_fault("update", r"diverg|spike|explo|loss.*(rose|rise|jump|increas)")
def loss_diverges(folder: str) -> Any:
    net = kit.model()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 50 else 1000)
    return _trainer(folder, net, optimizers=(optimizer, schedule), args={"max_steps": 70})


@_fault("run", r"temperature|generation.?config")
def last_save_fails(folder: str) -> Any:
    trainer = _trainer(folder, args={"save_strategy": "steps", "save_steps": PACE["max_steps"]})
    trainer.model.generation_config.temperature = 0.6
    return trainer


@_fault("run", r"metric|accuracy")
def best_model_metric_missing(folder: str) -> Any:
    args = {"eval_strategy": "steps", "eval_steps": PACE["max_steps"], "metric_for_best_model": "accuracy"}
    return _trainer(folder, args=args, eval_dataset=kit.rows(8, seed=1))


@_fault("run", r"early|ran out|exhaust|planned|max_steps|single sample")
def stream_spent_after_one_epoch(folder: str) -> Any:
    return _trainer(
        folder, data=kit.Stream(iter(kit.rows(48))), args={"accelerator_config": {"dispatch_batches": False}}
    )
