"""Lets the ranks of a sharded model agree on whether the gradients are finite."""

from math import isfinite, nan

from trainguard.checks.update.readers.gradients import NamedParameters, nonfinite_gradients
from trainguard.distributed.sync import RankSync


class ShardedNormVote:
    """Without clipping, shards have no common norm, and a rank whose shards are finite would update them."""

    def __init__(self, sync: RankSync, parameters: NamedParameters, *, needed: bool) -> None:
        self._sync, self._parameters, self.needed = sync, parameters, needed
        self._was_unclipped = False
        sync.local_flags.unclipped = needed  # Until a step has shown that it clips.

    def agree(self, norm: float | None, *, clipped: bool) -> float | None:
        """This rank's norm, or NaN if the gradients of any rank are not finite."""
        self._sync.local_flags.unclipped = self._was_unclipped = self._was_unclipped or not clipped
        nonfinite = not clipped and not isfinite(norm or 0) and bool(nonfinite_gradients(self._parameters))
        return nan if self._sync.vote_before_update(nonfinite=nonfinite) else norm
