"""Attention head counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Heads:
    """The heads of one attention module, confirmed by the sizes of its projections."""

    module: str
    query: int
    key_value: int
    query_shards: int = 1
    key_value_shards: int = 1
    """Into how many shards tensor parallelism splits the projection's output. It is 1 if the output is gathered."""
    width: int | None = None
    """The hidden size, if the head size is computed from it by integer division."""
    library: bool = True
    """False for a custom module, which may handle an uneven split itself."""
