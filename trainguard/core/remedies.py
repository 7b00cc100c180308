"""Fixes written with the config keys of the user's framework."""

from typing import Literal

from trainguard.core.facts.setup import Setup

Remedy = Literal["resize", "train new tokens", "own template", "stop token", "separate documents", "roles"]

_IN_KEYS: dict[Remedy, dict[str, str]] = {
    "resize": {
        "axolotl": "List the new tokens under `tokens:`; with an adapter, also set "
        "`lora_modules_to_save: [embed_tokens, lm_head]`",
        "llamafactory": "Set `resize_vocab: true`; with LoRA, also `additional_target: embed_tokens,lm_head`",
        "swift": "List the new tokens in `new_special_tokens`, and leave them out of the model's tokenizer; with "
        "LoRA, also set `modules_to_save: [embed_tokens, lm_head]`",
    },
    "train new tokens": {
        "axolotl": "Set `lora_modules_to_save: [embed_tokens, lm_head]`",
        "llamafactory": "Set `additional_target: embed_tokens,lm_head`",
        "swift": "Set `modules_to_save: [embed_tokens, lm_head]`",
    },
    "own template": {
        "axolotl": "Set `chat_template: tokenizer_default`, and `type: chat_template` for each dataset",
        "llamafactory": "Set `template` to the model family's template, or remove the key to use the tokenizer's",
        "swift": "Set `template` to the model family's template, or remove the key",
    },
    "stop token": {
        "axolotl": "Set `special_tokens.eos_token` (or `eot_tokens`) to the token with which `chat_template` ends a "
        "turn, and leave `train_on_eos` at `turn`",
        "llamafactory": "Set `template` to the model family's template, which ends an answer with its stop token",
        "swift": "Set `template` to the model family's template, which ends an answer with its stop token",
    },
    "separate documents": {
        "axolotl": "Set `attn_implementation: flash_attention_2` (or `sdpa`), or `sample_packing: false`",
        "llamafactory": "Set `neat_packing: true`, or `packing: false`",
        "swift": "Set `attn_impl: flash_attn`, or `packing: false` and `padding_free: false`",
    },
    "roles": {
        "axolotl": "Check that `roles_to_train` and the dataset's `roles` name the answers' role, and that "
        "`sequence_len` leaves room for the answers",
        "llamafactory": "Check that `columns` and `tags` in dataset_info.json name the answers, and that `cutoff_len` "
        "leaves room for them",
        "swift": "Check that the rows have assistant messages, and that `loss_scale` and `max_length` keep them",
    },
}
OWN_TEMPLATE = "Format the rows with tokenizer.apply_chat_template, and leave the model's chat template as it is"


def remedy(setup: Setup, kind: Remedy, otherwise: str) -> str:
    return _IN_KEYS[kind].get(setup.framework.name, otherwise) if setup.framework else otherwise


def for_missing_rows(setup: Setup, otherwise: str) -> str:
    """If a chat model's embedding lacks the tokenizer's stop token, another model's template has added it."""
    tokenizer, table = setup.tokenizer, setup.model.tokens
    if setup.framework and setup.own_chat and tokenizer and table and max(tokenizer.stop_ids, default=0) >= table.rows:
        return f"{remedy(setup, 'own template', OWN_TEMPLATE)}; the token comes with another model's template"
    return remedy(setup, "resize", otherwise)
