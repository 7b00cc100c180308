"""A block without gradients is judged by its place in the model, however few tensors it has."""

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests import kit

RULE = "weights-not-updating"


def trained(folder, net, *data, **args):
    return kit.train(kit.trainer(folder, net, *data, args={"max_steps": 16, **args}), select=[RULE])


def assert_only_a_note(report):
    kit.quiet(report, RULE)
    assert kit.only(report, RULE).severity == "note"


class Classifier(nn.Module):
    """`compute(self, hidden)` returns the logits."""

    def __init__(self, compute, **modules):
        super().__init__()
        self.words, self.head, self.compute = nn.Embedding(1024, 16), nn.Linear(16, 3), compute
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": F.cross_entropy(self.compute(self, self.words(input_ids).mean(1)), labels)}


def classify(folder, compute, **modules):
    return trained(folder, Classifier(compute, **modules), kit.topics(), kit.labelled)


def linears(count, outputs=16):
    return nn.ModuleList(nn.Linear(16, outputs) for _ in range(count))


def detached_residual(self, hidden):
    for index, block in enumerate(self.blocks):
        hidden = hidden + (block(hidden).detach() if index == 1 else block(hidden))
    return self.head(hidden)


def detached_output(self, hidden):
    return self.head(hidden + self.blocks[2](self.blocks[1](self.blocks[0](hidden)).detach()))


def without_gradients(self, hidden):
    features = self.blocks[0](hidden)
    with torch.no_grad():
        encoded = self.blocks[1](hidden[:, None])
    return self.head(features + self.blocks[2](encoded[:, 0]))


@pytest.mark.parametrize("compute", [detached_residual, detached_output, without_gradients])
def test_a_detached_block_of_two_tensors(tmp_path, compute):
    finding = kit.only(classify(tmp_path, compute, blocks=linears(3)), RULE)
    assert (finding.severity, "blocks.1" in finding.message) == ("warning", True)


def test_a_detached_layer_under_lora(tmp_path):
    net = kit.model(num_hidden_layers=3)
    net.model.layers[1].register_forward_hook(
        lambda _, args, out: args[0] + (out[0] if type(out) is tuple else out).detach()
    )
    net = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    finding = kit.only(trained(tmp_path, net), RULE)
    assert (finding.severity, finding.location) == ("warning", "base_model.model.model.layers.1")


def last_of_all_heads(self, hidden):
    return [head(F.dropout(hidden, 0.1, self.training)) for head in self.heads][-1] + self.head(hidden)


def last_of_all_projections(self, hidden):
    return self.head([projection(hidden) for projection in self.heads][-1])


def penultimate_layer(self, hidden):
    hidden = self.heads[0](hidden)
    self.heads[1](hidden)
    return self.head(hidden)


def first_expert_only(self, hidden):
    return self.head(self.heads[0](hidden))


@pytest.mark.parametrize(
    ("compute", "count", "outputs"),
    [
        (last_of_all_heads, 4, 3),
        (last_of_all_projections, 3, 16),
        (penultimate_layer, 2, 16),
        (first_expert_only, 8, 16),
    ],
)
def test_unused_heads_layers_and_experts_are_a_note(tmp_path, compute, count, outputs):
    assert_only_a_note(classify(tmp_path, compute, heads=linears(count, outputs)))


def test_an_unused_pooler_on_a_frozen_encoder_is_a_note(tmp_path):
    class ByFirstToken(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.head = kit.model("bert", hf.AutoModel).requires_grad_(False), nn.Linear(16, 3)
            self.bert.pooler.requires_grad_(True)

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": F.cross_entropy(self.head(self.bert(input_ids, attention_mask)[0][:, 0]), labels)}

    assert_only_a_note(trained(tmp_path, ByFirstToken(), kit.topics(), kit.labelled))


@pytest.mark.parametrize("images", [False, True], ids=["text only", "last vision layer unused"])
def test_lora_on_a_vision_language_model_is_a_note(tmp_path, images):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision = hf.CLIPVisionConfig(image_size=4, patch_size=4, **sizes)
    config = hf.LlavaConfig(vision_config=vision, text_config=kit.model().config, image_token_index=kit.MASK)
    net = hf.LlavaForConditionalGeneration(config)
    net = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    def collate(rows):
        batch = kit.collate(rows)
        if images:
            batch["input_ids"][:, 0], batch["pixel_values"] = kit.MASK, torch.randn(len(rows), 3, 4, 4)
        return batch

    assert_only_a_note(trained(tmp_path, net, kit.rows(), collate))
