"""A custom rule: text that the tokenizer turns into unknown tokens.

trainer = Trainer(..., callbacks=[TrainGuardCallback(rules=[unknown_tokens])])
"""

from collections.abc import Iterator
from typing import Any

from trainguard import Finding, rule

# Clean text has almost none, and text in the wrong script or encoding has little else.
LARGEST_SHARE = 0.05


@rule("example/unknown-tokens", severity="warning", on="batch")
def unknown_tokens(context: Any) -> Iterator[Finding]:
    tokenizer = context.tokenizer
    if tokenizer is None or tokenizer.unk_token_id in (None, tokenizer.pad_token_id, tokenizer.eos_token_id):
        return
    share = (context.batch["input_ids"] == tokenizer.unk_token_id).float().mean().item()
    if share > LARGEST_SHARE:
        yield Finding(
            message=f"{share:.0%} of the batch's tokens are {tokenizer.unk_token}",
            fix="check the data's encoding, and that the tokenizer knows its language",
            evidence={"share": share},
        )
