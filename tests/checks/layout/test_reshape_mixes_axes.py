import math

import pytest
import torch
import transformers as hf
from torch import nn

import trainguard
from tests import kit

RULE = "reshape-mixes-axes"


class Heads(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.project, self.out = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = x.transpose(0, 1).contiguous()
        batch, length, _ = x.shape
        x = self.project(x)
        right = x.view(batch, length, 4, 4).transpose(1, 2)
        x = x.view(batch, 4, length, 4) if self.style == "split" else right  # split
        if self.style == "folded":
            x = x.reshape(batch * 4, length, 4)
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).contiguous().view(batch, 4, length, 4)
        if self.style == "merge":
            x = x.reshape(batch, length, 16)  # merge
        elif self.style == "unflatten":
            return self.out(x.transpose(1, 2).reshape(batch * length, 16)).view(length, batch, 16)  # unflatten
        else:
            x = x.transpose(1, 2).reshape(batch, length, 16)
        return self.out(x).transpose(0, 1)


def net(style):
    model = kit.PlainLM()
    model.mixer = Heads(style)
    return model


@pytest.mark.parametrize("style", ["split", "merge", "unflatten"])
def test_a_missing_transpose_is_named_live_and_without_weights(tmp_path, style):
    ids = torch.randint(5, 60, (2, 8), generator=torch.Generator().manual_seed(0))
    assert not torch.allclose(net(style)(ids)["logits"], net("right")(ids)["logits"])
    live = kit.train(kit.trainer(tmp_path, net(style)))
    assert kit.loud(live) == [RULE]
    assert kit.only(live, RULE).location.endswith(kit.line_of(Heads.forward, f"# {style}"))
    assert kit.only(live, RULE).evidence["module"] == "mixer"
    weightless = kit.trainer(tmp_path, net(style))
    weightless.model.to("meta")
    assert kit.only(trainguard.check(weightless), RULE).location == kit.only(live, RULE).location


@pytest.mark.quick
def test_a_seed_that_a_module_keeps_is_not_taken_for_a_size(tmp_path):
    model = net("split")
    model.mixer.seed = math.prod(range(5, 48, 2))
    assert kit.loud(kit.train(kit.trainer(tmp_path, model))) == [RULE]
    kit.quiet(kit.train(kit.trainer(tmp_path, net("right")), select=[RULE]), RULE)


@pytest.mark.parametrize(
    "build",
    [
        lambda: net("right"),
        lambda: net("folded"),
        lambda: kit.model("mixtral", num_key_value_heads=2, num_local_experts=4),
        lambda: kit.model("longformer", hf.AutoModelForMaskedLM, attention_window=4, max_position_embeddings=64),
    ],
)
def test_folded_heads_repeated_heads_experts_and_windows(tmp_path, build):
    report = kit.assert_unchanged(lambda: kit.trainer(tmp_path, build()))
    kit.quiet(report, RULE)


class Folds(Heads):
    def forward(self, x):
        length, batch, _ = x.shape
        x = self.project(x.transpose(0, 1)).view(batch, length, 4, 4).transpose(1, 2)
        x = getattr(x, self.style)(batch * 4, length, 4)
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).reshape(batch, 4, length, 4)
        return self.out(x.permute(2, 0, 1, 3).flatten(2))


def test_a_view_that_only_a_batch_of_one_allows(tmp_path):
    def build(style, rows):
        model = kit.PlainLM()
        model.mixer = Folds(style)
        return kit.trainer(tmp_path, model, args={"per_device_train_batch_size": rows})

    latent = kit.only(kit.train(build("view", 1)), "noncontiguous-view")
    assert (latent.severity, "batch size is 1" in latent.message) == ("warning", True)
    assert kit.stopped(build("view", 2)).location == latent.location
    kit.quiet(kit.train(build("reshape", 1)), "noncontiguous-view")
