"""The settings with which a processor prepares images, audio and video."""

import json
from typing import Any

import transformers

_PARTS = ("image_processor", "feature_extractor", "video_processor")
_NAMES = ("_type", "_class", "auto_map")


def media_processors(processor: Any) -> list[Any]:
    """The parts of a Trainer's `processing_class` that come from Transformers, except tokenizers."""
    parts = [processor, *(getattr(processor, "__dict__", {}).get(name) for name in _PARTS)]
    built_in = [part for part in parts if type(part).__module__.startswith("transformers.")]
    bases = {"ImageProcessingMixin", "FeatureExtractionMixin"}
    return [part for part in built_in if any(kind.__name__ in bases for kind in type(part).__mro__)]


def processor_settings(part: Any) -> dict[str, Any]:
    """Leaves out large derived values, such as the mel filters of a spectrogram."""
    settings = json.loads(part.to_json_string())
    return {key: value for key, value in settings.items() if not key.endswith(_NAMES) and len(str(value)) < 500}


def load_processor(name: str, source: str) -> Any:
    """Raises `ImportError` if this machine cannot build the class, and `OSError` if the source has no such part."""
    is_processor = name.removesuffix("Fast").removesuffix("Pil").endswith(("Processor", "Extractor"))
    if not (is_processor and hasattr(transformers, name)):
        raise ImportError(f"this version of Transformers has no {name}")
    return getattr(transformers, name).from_pretrained(source)
