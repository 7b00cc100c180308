"""How a Trainer evaluates. Needed while it offers no dry run (transformers 5.27)."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainguard.compat.datasets_ import is_arrow, is_plain_arrow
from trainguard.compat.ownership import user_callback, user_method
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.tensors import tree_map_only
from trainguard.compat.transformers_.trainer import STEP_EVENTS, count_of_labels

_TRANSFORMERS = ("transformers",)
_WITH_UNSLOTH = (*_TRANSFORMERS, "unsloth")
_DEFAULT_LENGTH = 20


def has_custom_evaluation(trainer: Any) -> bool:
    return user_method(trainer, "evaluate", "_evaluate", "evaluation_loop", "_maybe_log_save_evaluate") is not None


def has_custom_loader(trainer: Any) -> bool:
    return user_method(trainer, "get_eval_dataloader", "_get_dataloader", libraries=_WITH_UNSLOTH) is not None


def _has_wrapped_loader(trainer: Any) -> bool:
    """Unsloth wraps Transformers' method, to truncate the rows and change the collator."""
    return user_method(trainer, "get_eval_dataloader", libraries=_TRANSFORMERS) is not None


def has_stock_step(trainer: Any) -> bool:
    """Whether `prediction_step` is the one that `step` follows."""
    return not generates(trainer) and user_method(trainer, "prediction_step", libraries=_TRANSFORMERS) is None


def user_adds_metrics(trainer: Any) -> Any | None:
    """Custom code that receives the dict in which the best metric is looked up, and so may add to it."""
    return user_method(trainer, "log", "_determine_best_metric") or user_callback(trainer, "on_evaluate", "on_log")


def trainer_adds_metrics(trainer: Any) -> bool:
    return user_method(trainer, "log", libraries=_TRANSFORMERS) is not None


def loader_parts(trainer: Any, dataset: Any) -> tuple[Any, Any]:
    """In a dry run: the dataset and collator of the evaluation loader. A real loader might keep workers alive."""
    collator = trainer.data_collator
    if _has_wrapped_loader(trainer):
        with Patcher() as patcher:
            patcher.set(trainer, "_get_dataloader", lambda dataset, **_: (dataset, trainer.data_collator))
            dataset, collator = trainer.get_eval_dataloader(dataset)
    if is_arrow(dataset):
        return trainer._remove_unused_columns(dataset, description="Evaluation"), collator
    return dataset, trainer._get_collator_with_removed_columns(collator, description="Evaluation")


def yields_loss(trainer: Any, inputs: Mapping[str, Any]) -> bool:
    if trainer.label_names:
        return all(inputs.get(name) is not None for name in trainer.label_names)
    return bool(trainer.can_return_loss if inputs.get("return_loss") is None else inputs["return_loss"])


class NoOutputsError(TypeError):
    """`compute_loss` did not honour `return_outputs`."""

    TEXT = "compute_loss returns only the loss when it is called with return_outputs=True"


def step(trainer: Any, model: Any, inputs: Any) -> None:
    """The stock `prediction_step` without its collectives."""
    with_loss, inputs = yields_loss(trainer, inputs), trainer._prepare_inputs(inputs)
    with trainer.compute_loss_context_manager():
        if not with_loss:
            model(**inputs)
            return
        count = count_of_labels(trainer, inputs)
        result = trainer.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)
    if getattr(result, "ndim", None) == 0:
        raise NoOutputsError(NoOutputsError.TEXT)


def simulate_collectives(trainer: Any, with_values: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Permanent, for a forked child: assumes that all ranks have the same tensors, so no collective is needed."""
    accelerator = trainer.accelerator
    ranks = accelerator.num_processes

    def gather(data: Any, **_: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda part: torch.cat([torch.atleast_1d(with_values(part))] * ranks), data)

    def reduce(data: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tree_map_only(torch.Tensor, lambda part: part * (ranks if reduction == "sum" else 1), data)

    vars(accelerator).update(gather=gather, gather_for_metrics=gather, reduce=reduce)


def has_stock_data(trainer: Any, dataset: Any) -> bool:
    """Whether the rows are stored as they will be read, and no custom code can replace them before then."""
    is_stored = is_plain_arrow(dataset) or type(dataset) in (list, tuple)
    return is_stored and not _has_wrapped_loader(trainer) and user_callback(trainer, *STEP_EVENTS) is None


def generates(trainer: Any) -> bool:
    return bool(getattr(trainer.args, "predict_with_generate", False))


def is_declared(compute_metrics: Any) -> bool:
    """Whether it is the placeholder that preflight uses for the metrics of a config's script."""
    return str(getattr(compute_metrics, "__module__", "")).startswith("trainguard.")


def can_dry_run(trainer: Any, dataset: Any) -> bool:
    own = has_custom_evaluation(trainer) or has_custom_loader(trainer) or user_method(trainer, "prediction_step")
    return not own and isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def may_add_metrics(trainer: Any) -> bool:
    return bool(user_adds_metrics(trainer) or trainer_adds_metrics(trainer))


def default_length(trainer: Any) -> int | None:
    """The default length at which `generate` stops in evaluation. None if a length is configured."""
    config = getattr(trainer.model, "generation_config", None)
    is_given = trainer.args.generation_max_length or getattr(config, "max_new_tokens", None)
    is_given = is_given or getattr(config, "max_length", None) not in (None, _DEFAULT_LENGTH)
    return None if is_given or not trainer.model.config.is_encoder_decoder else _DEFAULT_LENGTH


def as_generated(trainer: Any, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What `prediction_step` returns for a model that generates its labels. It pads both with the pad token."""
    config = trainer.model.generation_config
    least = config.max_length or _DEFAULT_LENGTH
    limit = trainer.args.generation_max_length or (config.max_new_tokens and config.max_new_tokens + 1) or least
    pad = trainer._pad_tensors_to_max_len(labels[:1, :0], 1).item()
    generated = labels.masked_fill(labels < 0, pad)[:, :limit]
    first, second = (trainer._pad_tensors_to_max_len(part, max(least, part.shape[1])) for part in (generated, labels))
    return first, second
