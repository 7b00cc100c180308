"""Faults in hand-written loops for pictures and speech."""

import itertools
import statistics

import torch
import transformers as hf
from torch import nn

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_3.parts import (
    UNDERTRAINED,
    Voice,
    accelerator_for,
    loader,
    resnet_checkpoint,
    squares,
    update,
    utterances,
    voice_checkpoint,
)

VALIDATION = r"(valid\w*|eval\w*|held.out|\bval\b|test)"


def prepared(folder, model, optimizer, train, held_out, size=16):
    accelerator = accelerator_for(folder)
    loaders = loader(train, shuffle=True, size=size), loader(held_out, size=size)
    return accelerator, *accelerator.prepare(model, optimizer, *loaders)


def train_epoch(accelerator, model, optimizer, batches, loss_of):
    model.train()
    for batch in batches:
        loss = loss_of(model, batch)
        update(accelerator, loss, model, optimizer)
        accelerator.log({"loss": loss.item()})


@torch.no_grad()
def losses(model, batches, loss_of):
    model.eval()
    return [loss_of(model, batch).item() for batch in batches]


def mean_loss(model, batches, loss_of):
    return statistics.mean(losses(model, batches, loss_of))


def picture_to_map(width):
    hf.set_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
    )


def map_loss(model, batch):
    return nn.functional.mse_loss(model(batch["pixel_values"]), batch["map"])


def detection_loss(model, batch):
    scores, box = model(batch["pixel_values"]).split([3, 4], -1)
    return nn.functional.cross_entropy(scores, batch["labels"]) + nn.functional.l1_loss(box.sigmoid(), batch["box"])


class BackboneWithHead(nn.Module):
    def __init__(self, outputs, source):
        super().__init__()
        self.backbone = hf.ResNetModel.from_pretrained(source)
        self.head = nn.Linear(24 * 4 * 4, outputs)

    def forward(self, pixel_values):
        return self.head(self.backbone(pixel_values).last_hidden_state.flatten(1))


@reported(
    "https://github.com/NVIDIA/flowtron/issues/97",
    symptom="validation loss goes up from the start",
    cause=r"over.?fit|memori[sz]|too (few|little|small).{0,30}(data|example|sample|row|utterance)"
    r"|(data\w*|training set).{0,30}too small",
)
def whole_voice_model_tuned_on_a_few_utterances(folder, faulty):
    """Every weight is tuned on a handful of recordings, which the model memorises while validation loss climbs."""
    model = Voice.from_pretrained(voice_checkpoint())
    nn.init.zeros_(model.speakers.weight)
    if not faulty:
        model.requires_grad_(False).speakers.requires_grad_(True)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    data = utterances(8, 32, 0, seed=1), utterances(32, 32, 0, seed=2)
    accelerator, model, optimizer, train, held_out = prepared(folder, model, optimizer, *data, size=2)

    def loss_of(model, batch):
        return model(**batch).loss

    history = [mean_loss(model, held_out, loss_of)]
    for _ in range(25):
        train_epoch(accelerator, model, optimizer, train, loss_of)
        history.append(mean_loss(model, held_out, loss_of))
        accelerator.log({"eval_loss": history[-1]})
    accelerator.end_training()
    return {"first_validation_loss": history[0], "last_validation_loss": history[-1]}


@reported(
    "https://github.com/alankbi/detecto/pull/38",
    symptom="validation loss goes up from the start",
    cause=rf"{VALIDATION}.{{0,80}}(train\w* (data|set|loader|batch|row|example)|overlap"
    r"|never (used|read|iterated))"
    rf"|train\w* (data|set|loader|batch|row|example).{{0,60}}{VALIDATION}|leak",
)
def validation_pass_reads_the_training_set(folder, faulty):
    """The detector's validation pass loops over the training loader, so the loss it reports is too low."""
    model = BackboneWithHead(3 + 4, resnet_checkpoint())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    data = squares(320, seed=1, noise=0.6), squares(96, seed=2, noise=0.6)
    accelerator, model, optimizer, train, held_out = prepared(folder, model, optimizer, *data)

    for _ in range(4):
        train_epoch(accelerator, model, optimizer, train, detection_loss)
        shown = mean_loss(model, train if faulty else held_out, detection_loss)
        accelerator.log({"eval_loss": shown})
    accelerator.end_training()
    return {"reported_loss": shown, "held_out_loss": mean_loss(model, loader(data[1]), detection_loss)}


@reported(
    "https://github.com/princeton-vl/pose-ae-train/issues/11",
    symptom="validation loss goes up from the start",
    cause=rf"(train\w*|updat\w+|steps?|stepp\w+|backward|gradients?) (\w+ ){{0,3}}(on|during|from|in) "
    rf"(the )?{VALIDATION}"
    rf"|{VALIDATION} (data|set|batch|loader|phase|pass).{{0,60}}(trained|training|updat|optimi[sz]er|backward)|leak",
)
def validation_phase_also_updates_weights(folder, faulty):
    """One step function serves both phases and always updates, so the keypoint model trains on its validation set."""
    model = picture_to_map(32)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    data = squares(160, seed=1, noise=0.7), squares(48, seed=2, noise=0.7)
    accelerator, model, optimizer, train, held_out = prepared(folder, model, optimizer, *data)
    updates = {"train": 0, "valid": 0}
    for _, (phase, batches) in itertools.product(range(10), {"train": train, "valid": held_out}.items()):
        learning = faulty or phase == "train"
        model.train(learning)
        seen = []
        for batch in batches:
            with torch.set_grad_enabled(learning):
                loss = map_loss(model, batch)
            if learning:
                update(accelerator, loss, model, optimizer)
                updates[phase] += 1
            seen.append(loss.item())
        accelerator.log({f"{phase}_loss": statistics.mean(seen)})
    accelerator.end_training()
    return {
        "updates_on_validation_data": updates["valid"],
        "reported_loss": statistics.mean(seen),
        "loss_on_new_pictures": mean_loss(model, loader(squares(192, seed=3, noise=0.7)), map_loss),
    }


@reported(
    "https://github.com/mehta-lab/VisCy/pull/202",
    symptom="validation loss goes up from the start",
    cause=r"(not|never|n't) (been |being )?(reset|cleared|emptied)|(running|cumulative) (average|mean)"
    r"|(averag|accumulat|carr)\w+.{0,40}(all|across|earlier|previous|past).{0,20}(epoch|evaluation|validation)",
)
def validation_losses_never_cleared(folder, faulty):
    """The list of validation losses is never emptied, so the logged figure averages all epochs so far."""
    model = picture_to_map(16)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    data = squares(160, seed=1), squares(48, seed=2)
    accelerator, model, optimizer, train, held_out = prepared(folder, model, optimizer, *data)
    gathered = []
    for _ in range(6):
        train_epoch(accelerator, model, optimizer, train, map_loss)
        gathered += losses(model, held_out, map_loss)
        shown = statistics.mean(gathered)
        accelerator.log({"eval_loss": shown})
        if not faulty:
            gathered.clear()
    accelerator.end_training()
    return {"reported_loss": shown, "held_out_loss": mean_loss(model, loader(data[1]), map_loss)}


@reported(
    "https://github.com/uoguelph-mlrg/confidence_estimation/issues/1",
    symptom="suspiciously high accuracy",
    cause=UNDERTRAINED,
)
def run_stopped_long_before_it_converged(folder, faulty):
    """The picture classifier is stopped after a sixth of its epochs, far below the accuracy that it would reach."""
    hf.set_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 12, 3, padding=1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(12, 12, 3, padding=1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(12, 3),
    )
    optimizer = torch.optim.SGD(model.parameters(), 2e-2, momentum=0.9, nesterov=True, weight_decay=5e-4)
    data = squares(480, seed=1, noise=0.8), squares(96, seed=2, noise=0.8)
    accelerator, model, optimizer, train, held_out = prepared(folder, model, optimizer, *data)

    def loss_of(model, batch):
        return nn.functional.cross_entropy(model(batch["pixel_values"]), batch["labels"])

    def share_right(model, batch):
        return (model(batch["pixel_values"]).argmax(-1) == batch["labels"]).float().mean()

    for _ in range(1 if faulty else 6):
        train_epoch(accelerator, model, optimizer, train, loss_of)
        accuracy = mean_loss(model, held_out, share_right)
        accelerator.log({"eval_accuracy": accuracy})
    accelerator.end_training()
    return {"accuracy": accuracy}


@reported(
    "https://github.com/rxtan2/Learning-Similarity-Conditions/issues/4",
    symptom="suspiciously high accuracy",
    cause=r"(integer|floor|\bint\b).{0,30}(divi|arithmetic|tensor)|divi\w+.{0,40}(integer|truncat|round)|round\w* down"
    r"|(metric|accuracy).{0,40}(miscomput|miscalculat|(comput|calculat)\w+ (wrong|incorrect)|bug)",
)
def accuracy_from_a_division_of_integers(folder, faulty):
    """Two integer counts are divided without a cast, so a good triplet model is reported at zero accuracy."""

    def triplets(count, seed):
        pictures = squares(count, seed, noise=0.6)
        groups = [[one["pixel_values"] for one in pictures if one["labels"] == colour] for colour in range(3)]
        return [
            {"pictures": torch.stack([anchor, group[i - 1], groups[colour - 1][i % len(groups[colour - 1])]])}
            for colour, group in enumerate(groups)
            for i, anchor in enumerate(group)
        ]

    def margins(model, batch):
        anchor, near, far = model(batch["pictures"].flatten(0, 1)).unflatten(0, (-1, 3)).unbind(1)
        return (anchor - far).norm(dim=-1) - (anchor - near).norm(dim=-1)

    model = BackboneWithHead(16, resnet_checkpoint())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    accelerator, model, optimizer, train, held_out = prepared(
        folder, model, optimizer, triplets(320, 1), triplets(192, 2)
    )
    for _ in range(3):
        train_epoch(
            accelerator, model, optimizer, train, lambda model, batch: (1 - margins(model, batch)).relu().mean()
        )
        model.eval()
        with torch.no_grad():
            right = torch.cat([margins(model, batch) > 0 for batch in held_out])
        # At the time of the report, "/" between integer tensors rounded down.
        shown = right.sum() // len(right) if faulty else right.sum() / len(right)
        accelerator.log({"eval_accuracy": shown.item()})
    accelerator.end_training()
    return {"reported_accuracy": float(shown), "accuracy": right.float().mean().item()}


@reported(
    "https://github.com/facebookresearch/detectron2/issues/739",
    symptom="accuracy drops after save and load",
    cause=r"ModuleList|add_module|unregistered|(not|never|n't) (been )?registered|(plain|python|ordinary) list"
    r"|(layer|module|conv|weight|param|tensor)\w*.{0,80}((not|never|n't) (been |be )?(saved|stored)"
    r"|(missing from|not in|outside|left out of) (the )?(state.dict|checkpoint|optimi[sz]er|model's param))",
)
def neck_layers_kept_in_a_plain_list(folder, faulty):
    """The neck's convolutions sit in a plain list, so they are not saved and the loaded detector gets random ones."""

    class Detector(BackboneWithHead):
        def __init__(self, source):
            super().__init__(3 + 4, source)
            neck = [nn.Conv2d(24, 24, 3, padding=1) for _ in range(2)]
            self.neck = neck if faulty else nn.ModuleList(neck)

        def forward(self, pixel_values):
            features = self.backbone(pixel_values).last_hidden_state
            for layer in self.neck:
                features = layer(features).relu()
            return self.head(features.flatten(1))

    def share_right(model, batch):
        return (model(batch["pixel_values"])[:, :3].argmax(-1) == batch["labels"]).float().mean()

    source = resnet_checkpoint()
    model = Detector(source)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    data = squares(320, seed=1), squares(96, seed=2)
    accelerator, model, optimizer, train, held_out = prepared(folder, model, optimizer, *data)
    for _ in range(3):
        train_epoch(accelerator, model, optimizer, train, detection_loss)
        accuracy = mean_loss(model, held_out, share_right)
        accelerator.log({"eval_accuracy": accuracy})
    (folder / "final").mkdir()
    accelerator.save(accelerator.unwrap_model(model).state_dict(), folder / "final" / "model.pth")
    accelerator.end_training()
    loaded = Detector(source)
    loaded.load_state_dict(torch.load(folder / "final" / "model.pth"))
    return {"accuracy_before_saving": accuracy, "accuracy": mean_loss(loaded, loader(data[1]), share_right)}
