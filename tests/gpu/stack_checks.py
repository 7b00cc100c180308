"""What is expected of the cases of `stack_ranks.py`, on whichever stack they ran."""

import json

from tests.distributed.strategy_ranks import BAD_ROW
from tests.gpu import kit as gpu
from tests.gpu.stack_ranks import LAYER
from trainguard.core.catalogue import catalogue

WEIGHT = f"{LAYER}.weight"
ROWS_OF_RANK_1 = [20, 21, 22, 23]
OF_THE_UPDATE = {"weights-not-updating", "optimizer-misses-parameters", "learning-rate-zero", "nothing-learned"}
OF_THE_FILES = {"weights-not-loaded", "random-weights-frozen", "save-would-fail"}
OF_THE_CHECKPOINTS = {"checkpoint-incomplete", "checkpoint-not-resumable"}

FAULTS = {
    # The case: the rule that names it, whether that stops the run, and the end of the place that it gives.
    "aliasing_collator": ("labels-alias-inputs", False, ""),
    "empty_labels": ("nothing-supervised", False, ""),
    "double_shift": ("label-shift", True, ""),
    "optimizer_misses_a_layer": ("optimizer-misses-parameters", False, WEIGHT),
    "layers_cut_off": ("weights-not-updating", False, "embed_tokens.weight"),
    "weights_stand_still": ("weights-not-updating", False, "embed_tokens.weight"),
    "nothing_learned": ("nothing-learned", False, ""),
    "rate_of_zero": ("learning-rate-zero", True, ""),
    "updates_lost": ("low-precision-updates-lost", False, "layernorm.weight"),
    "not_loaded": ("weights-not-loaded", False, "layers.0.self_attn.q_proj.weight"),
    "random_and_frozen": ("random-weights-frozen", False, WEIGHT),
    "first_loss_at_chance": ("first-loss-at-chance", False, ""),
    "adapter_not_loaded": ("adapter-not-loaded", False, "adapter default"),
    "new_token_frozen": ("new-tokens-frozen", False, "embed_tokens"),
    "dropout_in_evaluation": ("train-mode-wrong", False, ""),
    "save_would_fail": ("save-would-fail", True, "generation_config"),
    "optimizer_state_cut_off": ("checkpoint-not-resumable", False, "output_dir"),
}


class Results:
    """Of one launch."""

    def __init__(self, folder, *wanted):
        launched = gpu.launch("-m", "tests.gpu.stack_ranks", folder, *wanted, timeout=3000)
        assert launched.returncode == 0, launched.stdout
        self._ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]

    def of(self, stack, case):
        found = [rank[f"{stack} {case}"] for rank in self._ranks]
        assert not any("crash" in each for each in found), found
        return found

    def finding(self, stack, case, *, stops):
        """The one that both ranks have: its rule, step, ranks, rows and place."""
        first, second = self.of(stack, case)
        for rank in (first, second):
            assert (len(rank["findings"]), rank["stopped"], rank["sound"]) == (1, stops, True), rank
        assert first["findings"][0][:2] == second["findings"][0][:2]
        ranks = [rank["findings"][0][2] for rank in (first, second)]
        # In the middle of a step, rank 0 waits only a second for other ranks that find the same error.
        assert ranks[0] == ranks[1] or (stops and sorted(ranks) in ([[0], [0, 1]], [[0, 1], [1]]))
        return tuple(first["findings"][0])

    def assert_healthy(self, stack, case, checked=()):
        for rank in (ranks := self.of(stack, case)):
            assert (rank["findings"], rank["verdict"]) == ([], "pass"), rank
            if "same" in rank:
                assert rank["same"]
                assert rank["added bytes"] <= 0
            assert len(rank["skipped"]) <= 1, rank["skipped"]
            assert not {catalogue()[name].family for name in rank["skipped"]} & {"batch", "labels"}
        assert {"nonfinite-update", *checked} <= set(ranks[0]["checked"])

    def assert_named(self, stack, case):
        expected, stops, place = FAULTS[case]
        rule, *_, location = self.finding(stack, case, stops=stops)
        assert rule == expected
        assert (location or "").endswith(place)

    def assert_bad_id_is_named(self, stack, case="bad_id"):
        expected = ("token-id-out-of-range", 3, [1], [BAD_ROW], "model.embed_tokens")
        assert self.finding(stack, case, stops=True) == expected

    def assert_nan_is_stopped(self, stack):
        assert self.finding(stack, "nan_loss", stops=True)[:4] == ("nonfinite-update", 3, [1], ROWS_OF_RANK_1)
        assert self.finding(stack, "nan_gradient", stops=True)[::4] == ("nonfinite-update", WEIGHT)

    def assert_drift_is_named(self, stack):
        assert self.finding(stack, "one_rank_changes_a_weight", stops=True)[::4] == ("replicas-diverged", WEIGHT)
        assert "one rank has changed the weight" in self.of(stack, "one_rank_changes_a_weight")[0]["messages"][0]

    def assert_shared_weights_are_judged(self, stack, *, saving_fails):
        result = self.of(stack, "shared_weights")[0]
        assert ("shared tensors" in str(result["error"])) == saving_fails
        assert [finding[0] for finding in result["findings"]] == ["save-would-fail"] * saving_fails
        assert "save-would-fail" in result["checked"]
