"""A collator masks its labels without cloning the inputs. Run: python -m examples.aliasing_collator"""

import torch
from torch import nn

from examples import toy


def aliasing(rows: toy.Rows) -> dict[str, torch.Tensor]:
    input_ids = toy.padded(rows)
    labels = input_ids  # The fault: this needs .clone().
    labels[labels == toy.PAD] = -100
    return {"input_ids": input_ids, "labels": labels}


def main() -> None:
    toy.compare("The labels are the inputs, so -100 reaches the embedding", nn.Identity, aliasing)
    toy.compare("A correct collator gives the loss of the repaired run", nn.Identity)


if __name__ == "__main__":
    main()
