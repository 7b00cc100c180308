"""Loads a folder on the CPU as its next user would, and collects the problems that loading would only log.

An adapter's base is resized to the folder's tokenizer, as `AutoPeftModel` does.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from math import prod
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from trainguard.checks.saved.facts import Change, Reloaded
from trainguard.compat.models import is_out_of_memory
from trainguard.compat.transformers_.saving import stored_name
from trainguard.engine.bad_input import BadInput, as_bad_input, cause
from trainguard.inspection.setup import read_model
from trainguard.records.sections import ModelInfo
from trainguard.verification.folder import Consent, Folder
from trainguard.verification.memory import fitting_dtype

_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEAD = re.compile(r"base_model\.(model\.)?(score|classifier|classifier\.out_proj)\.weight")
_WRAPPER = re.compile(r"_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|(?<![^.])module\.")
_ZERO_AT_FIRST = (".lora_B.", ".lora_embedding_A")


@dataclass
class Loaded:
    fact: Reloaded
    model: Any = None
    """None for plain weights, and after a failure."""
    base_rows: Change | None = None
    """An adapter's base, if the adapter holds no embedding: its rows before and after loading."""
    pad_row: int | None = None
    """If loading has added just one row to an adapter's base, for a new pad token. Its values do not matter."""
    drawn: frozenset[str] = frozenset()
    """The tensors that no file holds, whether or not the model reads them."""


def load(folder: Folder, record: ModelInfo | None, consent: Consent, tokenizer_size: int) -> Loaded:
    """The record supplies only what any user would know: the model class and the number of labels."""
    if folder.is_adapter:
        loaded = _adapter(folder, record, consent, tokenizer_size)
    elif (kind := _class_of(folder, consent)) is None:
        return Loaded(Reloaded(str(folder.path), "weights"))
    else:
        loaded = Loaded(Reloaded(str(folder.path), "model", beside_adapter="adapter_config" in folder.settings))
        with as_bad_input("model", "its config.json cannot be read", str(folder.path)):
            config = transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=consent.remote_code)
        size = sum(map(prod, folder.shapes.values()))
        with _recording_failure(loaded, config):
            loaded.model = _pretrained(kind, str(folder.path), config, size, loaded, record, consent)
    fact = loaded.fact
    if fact.failure or fact.unloaded or fact.unloaded_adapter:
        fact.prefix = wrapper_prefix(fact.unused or tuple(folder.shapes))
    if loaded.model is not None:
        fact.nonfinite = nonfinite(dict(loaded.model.named_parameters()))
    return loaded


def load_local(kind: Any, record: ModelInfo, config: Any, size: int, consent: Consent) -> Loaded:
    """The model that the run started from, from a folder or the cache."""
    loaded, source = Loaded(Reloaded(str(record.base), "model")), str(record.base)
    options = {"revision": record.base_revision, "local_files_only": True}
    loaded.model = _pretrained(kind, source, config, size, loaded, record, consent, **options)
    return loaded


def wrapper_prefix(names: tuple[str, ...]) -> str | None:
    return next((match[0] for name in names if (match := _WRAPPER.search(name))), None)


def nonfinite(tensors: dict[str, torch.Tensor]) -> tuple[str, ...]:
    plain = {name: x for name, x in tensors.items() if x.is_floating_point() and x.element_size() > 1 and x.numel()}
    return tuple(name for name, tensor in plain.items() if not torch.stack(tensor.detach().aminmax()).isfinite().all())


def library_class(name: object) -> Any | None:
    kind = getattr(transformers, name.removeprefix("FSDP"), None) if isinstance(name, str) else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _class_of(folder: Folder, consent: Consent) -> Any | None:
    config = folder.settings.get("config", {})
    with as_bad_input("model", "its config.json cannot be read", str(folder.path)):
        name = next(iter(config.get("architectures") or ()), None)
        autos = [auto for auto, code in (config.get("auto_map") or {}).items() if str(code).endswith(f".{name}")]
    if autos and consent.remote_code and autos[0].startswith("AutoModel"):
        return getattr(transformers, autos[0])
    if autos and library_class(name) is None:
        message = f"{name} is custom code; pass --trust-remote-code to run it"
        raise BadInput("model", message, str(folder.path))
    if name is None and str(config.get("model_type")) in transformers.CONFIG_MAPPING:
        return transformers.AutoModel
    return library_class(name)


@contextmanager
def _recording_failure(loaded: Loaded, config: Any) -> Iterator[None]:
    """A missing package or too little memory on this machine is not a fault of the folder."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        if isinstance(error, ImportError) or is_out_of_memory(error) or getattr(config, "quantization_config", None):
            raise BadInput("model", f"the model cannot be loaded here: {cause(error)}", loaded.fact.folder) from error
        loaded.model, loaded.fact.failure = None, cause(error)


def _pretrained(
    kind: Any,
    source: str,
    config: Any,
    size: int,
    loaded: Loaded,
    record: ModelInfo | None,
    consent: Consent,
    **more: Any,
) -> Any:
    fact = loaded.fact
    model, info = kind.from_pretrained(
        source,
        config=config,
        dtype=fitting_dtype(size, fact.folder),
        # Always set, because a config could name a kernel from the hub.
        attn_implementation="sdpa" if record and record.attention == "sdpa" and _has_sdpa(kind) else "eager",
        trust_remote_code=consent.remote_code,
        use_safetensors=None if consent.pickle else True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **{"device_map": "cpu"} if getattr(config, "quantization_config", None) else {},
        **more,
    )
    # An encoder without a head builds a pooler whether or not one was saved.
    unread = ("pooler.",) if model.base_model is model else ()
    fact.unloaded = tuple(sorted(name for name in info["missing_keys"] if not name.startswith(unread)))
    fact.unused = tuple(sorted(info["unexpected_keys"]))
    fact.misshapen = tuple(sorted(key if isinstance(key, str) else key[0] for key in info["mismatched_keys"]))
    loaded.drawn = frozenset((*info["missing_keys"], *fact.misshapen))
    return model


def _has_sdpa(kind: Any) -> bool:
    return bool(getattr(kind, "_supports_sdpa", False))


def _adapter(folder: Folder, record: ModelInfo | None, consent: Consent, tokenizer_size: int) -> Loaded:
    settings, where = folder.settings["adapter_config"], str(folder.path)
    if find_spec("peft") is None:
        raise BadInput("model", "this is an adapter, but peft is not installed", where)
    if not (base := settings.get("base_model_name_or_path")):
        raise BadInput("model", "adapter_config.json names no base model; set its base_model_name_or_path", where)
    if settings.get("megatron_config") and not consent.remote_code:
        raise BadInput("model", "megatron_config imports a module; pass --trust-remote-code to allow it", where)
    import peft

    with as_bad_input("model", "its adapter_config.json cannot be read", where):
        peft.PeftConfig.from_pretrained(where)
    revision = settings.get("revision")
    kind, config, size = _base(folder, base, record, consent)
    loaded = Loaded(fact := Reloaded(where, "adapter", base))
    with _recording_failure(loaded, config):
        model = _pretrained(kind, base, config, size, loaded, record, consent, revision=revision)
        stored = {plain_key(name): shape for name, shape in folder.shapes.items()}
        fact.unloaded = tuple(name for name in fact.unloaded + fact.misshapen if name not in stored)
        fact.unused = fact.misshapen = ()
        if (embedding := read_model(model).tokens) is not None:
            if (rows := max(tokenizer_size, embedding.rows)) > embedding.rows:
                model.resize_token_embeddings(rows, mean_resizing=False)
            name = f"{embedding.path}.weight"
            if name in stored and stored[name][0] != rows:
                fact.saved_rows = Change(name, rows, stored[name][0])
            elif not any(key == name or key.startswith(f"{embedding.path}.token_adapter") for key in stored):
                loaded.base_rows = Change(name, embedding.rows, rows)
        loaded.model = peft.PeftModel.from_pretrained(model, where, torch_device="cpu")
        # Only this call reports the keys that it could not load.
        result = loaded.model.load_adapter(where, "default", torch_device="cpu")
        fact.unused = tuple(name for name in result.unexpected_keys if name != "prompt_embeddings")
        fact.unloaded_adapter = tuple(name for name in result.missing_keys if not name.startswith("prompt_encoder."))
        zeros = [x for name, x in folder.tensors.items() if any(mark in name for mark in _ZERO_AT_FIRST)]
        fact.initial_adapter = bool(zeros) and not any(tensor.any() for tensor in zeros)
    return loaded


def plain_key(name: str) -> str:
    """The name in the base model of a tensor in an adapter's file."""
    return stored_name(name, {"base_layer": None})


def _base(folder: Folder, base: str, record: ModelInfo | None, consent: Consent) -> tuple[Any, Any, int]:
    """Its class, its config and its number of parameters."""
    settings, where = folder.settings["adapter_config"], str(folder.path)
    revision, absent = settings.get("revision"), f"its base model {base} cannot be loaded"
    with as_bad_input("model", absent, where):
        config = transformers.AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=consent.remote_code)
    heads = [shape[0] for name, shape in folder.shapes.items() if _HEAD.fullmatch(name)]
    if classes := next(iter(heads), record and record.classes):
        config.num_labels = classes
    named = record and record.model_class, (settings.get("auto_mapping") or {}).get("base_model_class")
    kind = next(filter(None, map(library_class, named)), None)
    kind = kind or getattr(transformers, _TASKS.get(settings.get("task_type") or "", "_"), None)
    kind = kind or library_class(next(iter(config.architectures or ()), None)) or transformers.AutoModel
    with as_bad_input("model", absent, where):
        with torch.device("meta"):
            is_auto = hasattr(kind, "from_config")
            empty = kind.from_config(config, trust_remote_code=consent.remote_code) if is_auto else kind(config)
        fitting_dtype(size := empty.num_parameters(), where)  # Before any weights are downloaded.
        names: tuple[str, ...] = ("model.safetensors", "model.safetensors.index.json")
        names += ("pytorch_model.bin", "pytorch_model.bin.index.json") if consent.pickle else ()
        if not any(cached_file(base, n, revision=revision, _raise_exceptions_for_missing_entries=False) for n in names):
            hint = "" if consent.pickle else " in safetensors; pickled ones are loaded only with --allow-pickle"
            raise BadInput("model", f"its base model {base} has no weights{hint}", where)
    return kind if is_auto and consent.remote_code else type(empty), config, size
