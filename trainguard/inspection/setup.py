"""Reads the limits of a model and a tokenizer from the objects themselves."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from trainguard.compat import models
from trainguard.compat.frameworks import framework_of
from trainguard.compat.models import call_getter
from trainguard.compat.no_accelerator import NoAccelerator
from trainguard.compat.ownership import is_library_model, is_user_defined, package_of_function, user_loss_function
from trainguard.compat.peft_ import stored_layer
from trainguard.compat.transformers_.trainer import custom_loss_code, custom_update_code, has_trl_loss
from trainguard.compat.trl_rollouts import generates, has_rewards
from trainguard.core.facts.setup import ModelFacts, Setup, Table, TokenizerFacts
from trainguard.inspection import hyperparameters
from trainguard.inspection.chat_format import read_answer_marker
from trainguard.inspection.job import read_job
from trainguard.inspection.source import defined_at, names_in

_TOKEN_SETTING = re.compile(r"_token_(id|index)$")
_FORWARD_PATCHING_PACKAGES = ("liger_kernel", "unsloth", "unsloth_zoo")
_TEXT_TOKENS = ("pad_", "bos_", "eos_", "sep_", "cls_", "mask_", "unk_", "decoder_start_", "forced_")


@dataclass
class TrainingObjects:
    """The live objects of a run. A hand-written loop has no trainer, and in preflight there may be no optimizer."""

    accelerator: Any
    model: Any
    """As the loop calls it, with all its wrappers."""
    optimizer: Any
    trainer: Any
    scheduler: Any = field(default=None, kw_only=True)
    """The learning rate scheduler, if it was passed to `LoopGuard` or has been found since."""
    processor: Any = field(default=None, kw_only=True)
    """A hand-written loop's tokenizer or processor."""
    loaders: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """A hand-written loop's loaders, as `train` and `eval`."""


def read_setup(trainer: Any) -> Setup:
    loss, update = custom_loss_code(trainer), custom_update_code(trainer)
    tokenizer = find_tokenizer(trainer.processing_class, trainer.data_collator)
    return Setup(
        model=_with_aligned_special_tokens(read_model(trainer.model), trainer),
        tokenizer=read_tokenizer(tokenizer),
        custom_loss=None if loss is None else defined_at(loss) or "the loss",
        custom_update=None if update is None else defined_at(update) or "the training step",
        fused_loss=loss is None and has_trl_loss(trainer),
        generates=generates(trainer),
        has_rewards=has_rewards(trainer),
        args=trainer.args,
        label_smoothing=trainer.args.label_smoothing_factor > 0,
        job=read_job(trainer.model, trainer.train_dataset),
        hyperparameters=hyperparameters.of_trainer(trainer),
        framework=framework_of(trainer),
        own_chat=_saved_answer_marker(trainer.model, tokenizer),
    )


def read_loop_setup(run: TrainingObjects, tokenizer: Any, loader: Any, loop: str) -> Setup:
    """`loop` is the loop's `file:line`. The loop counts as both a custom loss and a custom update."""
    return Setup(
        model=read_model(run.model),
        tokenizer=read_tokenizer(tokenizer),
        custom_loss=loop,
        custom_update=loop,
        plain_loop=isinstance(run.accelerator, NoAccelerator),
        job=read_job(run.model),
        hyperparameters=hyperparameters.of_loop(run.accelerator, run.model, run.optimizer, loader),
        own_chat=_saved_answer_marker(run.model, tokenizer),
    )


def _saved_answer_marker(model: nn.Module, tokenizer: Any) -> str | None:
    return read_answer_marker(getattr(models.without_adapters(model), "config", None), tokenizer)


def _with_aligned_special_tokens(model: ModelFacts, trainer: Any) -> ModelFacts:
    """`train` begins by copying the special tokens of its `processing_class` into the model's configs."""
    if trainer.is_in_train or (tokenizer := find_tokenizer(trainer.processing_class)) is None:
        return model
    pad = model.pad_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return replace(model, pad_id=pad, generation_stops=model.generation_stops | _ids(tokenizer, "eos_token_id"))


def module_paths(model: nn.Module) -> dict[nn.Module, str]:
    return {module: path for path, module in models.unwrapped(model).named_modules()}


def token_embeddings(model: nn.Module) -> tuple[nn.Module | None, nn.Module | None]:
    """The model's input embedding, and its decoder's."""
    base = models.without_adapters(model)
    decoder = (
        call_getter(base, "get_decoder")
        if getattr(getattr(base, "config", None), "is_encoder_decoder", False)
        else None
    )
    first, second = (models.active_layer(call_getter(owner, "get_input_embeddings")) for owner in (base, decoder))
    return first if _is_embedding(first) else None, second if _is_embedding(second) else None


def named_layer(model: nn.Module, getter: str) -> Any | None:
    """The layer that `get_input_embeddings` or `get_output_embeddings` returns, with any adapter around it."""
    layer = call_getter(models.without_adapters(model), getter)
    return layer if isinstance(layer, nn.Module) and has_matrix(layer) else None


def named_heads(model: nn.Module) -> set[nn.Module]:
    """The model's output embedding, or else those of the Transformers models that it wraps."""
    inner = (part for part in model.modules() if type(part).__module__.startswith("transformers."))
    for owners in ([models.without_adapters(model)], inner):
        named = (call_getter(owner, "get_output_embeddings") for owner in owners)
        if heads := {head for head in named if isinstance(head, nn.Module)}:
            return heads
    return set()


def trains_added_parts(model: nn.Module) -> bool:
    """Whether the backbone around the embedding is frozen, and more than the output embedding is trained."""
    tables = [(path, part) for path, part in model.named_modules() if isinstance(part, nn.Embedding)]
    if not tables or models.virtual_tokens(model):
        return False
    path, _ = max(tables, key=lambda table: table[1].num_embeddings)
    holders = (model.get_submodule(path.rsplit(".", up)[0]) for up in range(1, path.count(".") + 1))
    backbone = next(
        (part for part in holders if any(isinstance(each, nn.ModuleList) for each in part.modules())), model
    )
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    of_heads = {id(parameter) for head in named_heads(model) for parameter in head.parameters()}
    return bool(trained - of_heads) and trained.isdisjoint(map(id, backbone.parameters()))


def has_matrix(module: Any) -> bool:
    weight = getattr(stored_layer(module), "weight", None)
    return hasattr(weight, "shape") and len(models.full_shape(weight)) >= 2


def read_model(model: nn.Module) -> ModelFacts:
    base = models.without_adapters(model)
    config = getattr(base, "config", None)
    paths = module_paths(model)
    tokens, decoder_tokens = token_embeddings(model)

    def table(module: Any) -> Table | None:
        if module is None:
            return None
        rows = getattr(module, "num_embeddings", None) or models.full_shape(module.weight)[0]
        return Table(paths.get(module, ""), int(rows), getattr(module, "padding_idx", None))

    others = [m for m in paths if isinstance(m, nn.Embedding) and m not in (tokens, decoder_tokens)]
    vocabulary = getattr(models.active_layer(call_getter(base, "get_output_embeddings")), "out_features", None)
    classes = getattr(base, "num_labels", None) or getattr(config, "num_labels", None)
    text_config = call_getter(config, "get_text_config") or config
    positions = getattr(text_config, "max_position_embeddings", None)
    encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
    causal = bool(vocabulary and call_getter(base, "can_generate")) and not encoder_decoder
    causality = {vars(module)["is_causal"] for module in paths if isinstance(vars(module).get("is_causal"), bool)}
    generation = getattr(base, "generation_config", None)
    starts = _ids(generation, "decoder_start_token_id") or _ids(generation, "bos_token_id")
    forwards = {package_of_function(forward) for forward in (models.forward_of(base), base.forward)}
    of_transformers = models.forward_of(base).__module__.startswith("transformers.")
    stock = (of_transformers or not forwards.isdisjoint(_FORWARD_PATCHING_PACKAGES)) and not is_user_defined(
        base.forward
    )
    own_loss = user_loss_function(base) is not None
    return ModelFacts(
        tokens=table(tokens),
        decoder_tokens=table(decoder_tokens),
        other_tables=tuple(filter(None, map(table, others))),
        vocabulary=vocabulary,
        classes=classes if vocabulary is None and isinstance(classes, int) else None,
        max_positions=positions if isinstance(positions, int) and positions > 0 else None,
        virtual_tokens=models.virtual_tokens(model),
        encoder_decoder=encoder_decoder,
        causal=causal,
        bidirectional=encoder_decoder or (not causal and (bool(vocabulary) or causality == {False})),
        takes_mask="attention_mask" in inspect.signature(models.forward_of(base)).parameters,
        pad_id=next(iter(_ids(text_config, "pad_token_id")), None),
        bos_id=next(iter(_ids(text_config, "bos_token_id")), None),
        stop_ids=_ids(text_config, "eos_token_id") | _ids(generation, "eos_token_id"),
        generation_stops=_ids(generation, "eos_token_id"),
        decoder_start=next(iter(starts), None) if encoder_decoder else None,
        trained_start=next(iter(_ids(config, "decoder_start_token_id")), None),
        problem_type=getattr(config, "problem_type", None) or "" if _classifies_rows(base) else None,
        pools_by_pad=vocabulary is None and "pad_token_id" in names_in(models.forward_of(base)),
        placeholder_ids=frozenset(_placeholders(config)),
        stock=stock,
        fuses_loss=stock and causal and not own_loss and not forwards.isdisjoint(_FORWARD_PATCHING_PACKAGES),
        own_loss=own_loss,
        library=is_library_model(model),
        compiled=models.is_compiled(model),
    )


def find_tokenizer(*candidates: Any) -> Any | None:
    """The first tokenizer among tokenizers, processors and collators."""
    for candidate in candidates:
        for holder in (candidate, getattr(candidate, "tokenizer", None)):
            if hasattr(holder, "convert_ids_to_tokens"):
                return holder
    return None


def read_tokenizer(tokenizer: Any | None) -> TokenizerFacts | None:
    if tokenizer is None:
        return None
    added = {int(i): str(token) for i, token in getattr(tokenizer, "added_tokens_decoder", {}).items()}
    media = {getattr(tokenizer, f"{kind}_token", None) for kind in ("image", "video", "audio")}
    return TokenizerFacts(
        size=max(len(tokenizer), max(added, default=0) + 1),
        pad_id=tokenizer.pad_token_id,
        bos_id=tokenizer.bos_token_id,
        stop_ids=_ids(tokenizer, "eos_token_id") | end_of_turn(tokenizer, added),
        added=added,
        placeholder_ids=frozenset(i for i, token in added.items() if token in media),
        source=tokenizer,
        unknown_id=getattr(tokenizer, "unk_token_id", None),
        cls_id=getattr(tokenizer, "cls_token_id", None),
    )


def _classifies_rows(model: Any) -> bool:
    """Transformers itself chooses the loss by these words in the names of its classes."""
    tasks = ("ForSequenceClassification", "ForImageClassification")
    return any(
        kind.__module__.startswith("transformers.") and kind.__name__.endswith(tasks) for kind in type(model).__mro__
    )


def _ids(owner: Any, name: str) -> frozenset[int]:
    value = getattr(owner, name, None)
    return frozenset(item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, int))


def end_of_turn(tokenizer: Any, added: dict[int, str]) -> frozenset[int]:
    """The special token with which the chat template closes an assistant's answer."""
    if not getattr(tokenizer, "chat_template", None):
        return frozenset()
    turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    try:
        _, answer, ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Answer")
    except Exception:  # A template may refuse any conversation.
        return frozenset()
    return frozenset(i for i, token in added.items() if answer and token.strip() and ending.lstrip().startswith(token))


def _placeholders(config: Any) -> Iterator[int]:
    for name, value in getattr(config, "__dict__", {}).items():
        if isinstance(value, int) and _TOKEN_SETTING.search(name) and not name.startswith(_TEXT_TOKENS):
            yield value


def _is_embedding(module: Any) -> bool:
    if isinstance(module, nn.Linear) or getattr(module, "weight", None) is None:
        return False
    return hasattr(module, "num_embeddings") or len(models.full_shape(module.weight)) == 2
