"""A linear layer over two devices whose front end forgets the device axis, so a later slice takes the wrong one."""

import tempfile

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import trainguard
from trainguard import TrainGuardError, layout


@torch.library.custom_op("example::sharded_linear", mutates_args=())
def sharded_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x @ weight.mT + bias.unsqueeze(1)


@sharded_linear.register_fake
def declared(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape[0], weight.shape[-2])  # The fault: the real result is (devices, batch, out).


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(2, 6, 4)), nn.Parameter(torch.ones(2, 6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = sharded_linear(x, self.weight, self.bias)
        return y.narrow(y.ndim - 1, 0, 3)


class WithLoss(Model):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).mean().unsqueeze(0)


def main() -> None:
    x, model = torch.ones(8, 4), Model()
    exported = torch.export.export(model, (x,)).module()
    print(f"Without the guard: the first 3 outputs have shape {tuple(model(x).shape)} in eager mode,")
    print(f"and {tuple(exported(x).shape)} once exported.\nWith the guard:")
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, report_to="none", disable_tqdm=True)
        trainer = Trainer(WithLoss(), arguments, train_dataset=[{"x": row} for row in x])
        # It is only a warning otherwise, since an eager run never reads the declaration.
        trainguard.attach(trainer, severity={"declared-shape-mismatch": "error"})
        try:
            trainer.train()
        except TrainGuardError as error:
            print(error)

    shapes = x.shape, model.weight.shape, model.bias.shape
    print(f"\nWith one device axis, linear_shape gives {layout.linear_shape(*shapes, device_dims=1)}. With none:")
    try:
        layout.linear_shape(*shapes)
    except TrainGuardError as error:
        print(error)


if __name__ == "__main__":
    main()
