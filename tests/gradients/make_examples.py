"""Writes unet.safetensors and experts.safetensors: PyTorch's answers in f64, for the examples of those names.

Each has the gradient of every weight on one batch, and the figures of three steps of AdamW on it. The models are unsplit,
except that the balance loss takes its means over each microbatch.
"""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from pattern import indices, pattern
from safetensors.torch import save_file
from torch import Tensor

MICROBATCHES = [3, 1, 4]


class Weights(dict[str, Tensor]):
    """Makes each weight when it is first asked for, from its name."""

    def of(self, name: str, *shape: int) -> Tensor:
        return self.setdefault(name, (pattern(shape, sum(name.encode())) / 2).requires_grad_())

    def pair(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        return self.of(f"{name}.weight", *shape), self.of(f"{name}.bias", shape[0])


def unet(weights: Weights) -> dict[str, Tensor]:
    def block(x: Tensor, name: str, outputs: int) -> Tensor:
        x = F.conv2d(x, *weights.pair(f"{name}.conv", outputs, x.shape[1], 3, 3), padding=1)
        return F.silu(F.group_norm(x, 2, *weights.pair(f"{name}.norm", outputs)))

    images, masks = pattern((8, 1, 8, 12), 0), pattern((8, 1, 8, 12), 1) > 0
    first = block(images, "0", 8)
    second = block(F.max_pool2d(first, 2), "1", 12)
    x = block(F.max_pool2d(second, 2), "2.middle", 12)
    x = F.conv_transpose2d(x, weights.of("2.up.weight", 12, 8, 2, 2), weights.of("2.up.bias", 8), stride=2)
    x = block(torch.cat([second, x], 1), "2", 8)
    x = block(torch.cat([first, F.interpolate(x, scale_factor=2)], 1), "3", 8)
    logits = F.conv2d(x, *weights.pair("4", 1, 8, 1, 1))
    loss = F.binary_cross_entropy_with_logits(logits, masks.double())
    return {"loss": loss, "accuracy": ((logits > 0) == masks).double().mean()}


def experts(weights: Weights) -> dict[str, Tensor]:
    def linear(x: Tensor, name: str, outputs: int) -> Tensor:
        return F.linear(x, *weights.pair(name, outputs, x.shape[1]))

    pairs = indices((8, 2), 11)
    x, sums = F.embedding(pairs, weights.of("0.weight", 11, 12)).flatten(1), pairs.sum(1) % 11
    balance = torch.zeros((), dtype=torch.float64)
    for layer in [1, 2]:
        shares = linear(x, f"{layer}.router", 4).softmax(1)
        chosen = torch.zeros_like(shares).scatter(1, shares.topk(2).indices, 1.0)
        for own_shares, own_chosen in zip(shares.split(MICROBATCHES), chosen.split(MICROBATCHES), strict=True):
            balance = balance + 0.01 * 4 * (own_chosen.mean(0) / 2 * own_shares.mean(0)).sum() * len(own_shares) / 8
        names = [f"{layer}.experts.{index}" for index in range(4)]
        outputs = torch.stack([linear(F.silu(linear(x, f"{name}.up", 24)), f"{name}.down", 24) for name in names], 1)
        x = x + (outputs * (shares * chosen).unsqueeze(2)).sum(1)
    logits = linear(x, "3", 11)
    accuracy = (logits.argmax(1) == sums).double().mean()
    return {"loss": F.cross_entropy(logits, sums) + balance, "balance": balance, "accuracy": accuracy}


def write(model: Callable[[Weights], dict[str, Tensor]], decay: float) -> None:
    weights = Weights()
    model(weights)["loss"].backward()
    answers = {name: weight.grad.clone() for name, weight in weights.items() if weight.grad is not None}
    groups = [
        {"params": [weight], "lr": 0.002, "weight_decay": 0.0}
        if ".router." in name
        else {"params": [weight], "lr": 0.01, "weight_decay": decay if weight.dim() > 1 else 0.0}
        for name, weight in weights.items()
    ]
    optimizer, steps = torch.optim.AdamW(groups), []
    for _ in range(3):
        optimizer.zero_grad()
        steps.append(model(weights))
        steps[-1]["loss"].backward()
        optimizer.step()
    answers |= {f"steps/{name}": torch.stack([step[name].detach() for step in steps]) for name in steps[0]}
    stored = {name: tensor.float().contiguous() for name, tensor in answers.items()}
    save_file(stored, Path(__file__).with_name(f"{model.__name__}.safetensors"))


if __name__ == "__main__":
    write(unet, 0.01)
    write(experts, 0.1)
