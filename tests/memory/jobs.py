"""A recipe for a large model without weights, and what `check` says of its memory."""

RULE = "memory-would-not-fit"
GIB = 1 << 30
EIGHT_BILLION = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS, ROWS, LENGTH = 4, 4, 1024
PARAMETERS = 2 * 128_256 * 4096 + LAYERS * 218_112_000 + 4096
PROJECTIONS = LAYERS * 218_103_808


def memory(report):
    return report["plan"]["memory"]


def finding_of(report):
    return next((each for each in report["findings"] if each["rule"] == RULE), None)
