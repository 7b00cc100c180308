"""The scripts' own keys."""

from dataclasses import dataclass

from trainguard.preflight.dialects.paired.keys import PairedKeys


@dataclass(frozen=True)
class Seq2SeqKeys(PairedKeys):
    max_source_length: int = 1024
    max_target_length: int = 128
    val_max_target_length: int | None = None
    pad_to_max_length: bool = False
    ignore_pad_token_for_loss: bool = True
    source_prefix: str | None = None
    forced_bos_token: str | None = None
    num_beams: int = 1

    text_column: str | None = None
    summary_column: str | None = None
    lang: str | None = None
    resize_position_embeddings: bool | None = None

    source_lang: str | None = None
    target_lang: str | None = None
