"""The keys that Transformers' classification and seq2seq scripts have in common."""

from dataclasses import dataclass

from trainguard.preflight.dialects.script_keys import ScriptKeys


@dataclass(frozen=True)
class PairedKeys(ScriptKeys):
    test_file: str | None = None
    max_predict_samples: int | None = None
