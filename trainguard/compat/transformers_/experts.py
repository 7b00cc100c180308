"""The kernel that a mixture of experts chooses for few tokens without gradients (transformers 5.27)."""

import sys

from trainguard.compat.patcher import Patcher


def use_grouped_experts(patcher: Patcher) -> None:
    """Forces the training kernel. The other copies an expert's weights per token, and may need more memory."""
    moe = sys.modules.get("transformers.integrations.moe")
    if hasattr(moe, "get_best_experts_implementation"):
        patcher.set(moe, "get_best_experts_implementation", lambda *args: "grouped_mm")
