"""How Transformers declares that the head shares the embedding's matrix, from 4.57 to 5.x."""

from typing import Any

import transformers

# Since 5.0 loading leaves two saved matrices apart if they differ. Goes with transformers 4.57.
LOADING_KEEPS_BOTH = int(transformers.__version__.split(".")[0]) >= 5


def declares_tie(model: Any, head_path: str) -> bool:
    if not isinstance(model, transformers.PreTrainedModel):
        return False
    text_config = model.config.get_text_config(decoder=True)
    if (keys := getattr(model, "all_tied_weights_keys", None)) is None:  # Goes with transformers 4.57.
        return bool(getattr(text_config, "tie_word_embeddings", False))
    flag = getattr(model.config, "tie_word_embeddings", getattr(text_config, "tie_word_embeddings", False))
    return bool(flag) and f"{head_path}.weight" in keys
