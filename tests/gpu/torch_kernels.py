"""PyTorch's form of each kernel of examples/time_kernels.rs, as a function of the same inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Sizes = dict[str, Any]
Inputs = dict[str, Tensor]


def split_heads(sizes: Sizes, x: Tensor) -> tuple[Tensor, ...]:
    """The queries, keys and values, each as `[heads, tokens, width]`."""
    return x.unflatten(1, (-1, sizes["width"])).transpose(0, 1).split([sizes["heads"], *[sizes["key_heads"]] * 2])


def attention(sizes: Sizes, inputs: Inputs) -> Tensor:
    outputs = []
    for row in inputs["x"].split(sizes.get("length", sizes["tokens"])):
        queries, keys, values = (heads[None] for heads in split_heads(sizes, row))
        seen = None
        if "window" in sizes:
            seen = torch.ones(len(row), len(row), dtype=torch.bool, device=row.device).tril().triu(1 - sizes["window"])
        output = F.scaled_dot_product_attention(queries, keys, values, seen, is_causal=seen is None, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def head(sizes: Sizes, inputs: Inputs) -> Tensor:
    classes = sizes["outputs"]
    targets = classes - 1 - torch.arange(sizes["tokens"], device=inputs["x"].device) * 7 % classes
    return F.cross_entropy(F.linear(inputs["x"], inputs["weight"]).float(), targets, reduction="sum")


def rotary(sizes: Sizes, inputs: Inputs) -> Tensor:
    cos, sin = inputs["table"][:, None].chunk(2, -1)
    first, second = inputs["x"].unflatten(1, (sizes["heads"], -1)).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1).to(inputs["x"].dtype)


def swiglu(_: Sizes, inputs: Inputs) -> Tensor:
    gate, up = inputs["x"].chunk(2, 1)
    return F.silu(gate) * up


def experts(sizes: Sizes, inputs: Inputs) -> Tensor:
    """Of equal logits, the first is chosen."""
    chosen = inputs["logits"].sort(dim=1, descending=True, stable=True).indices[:, : sizes["chosen"]]
    of_slots, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(of_slots, torch.arange(sizes["experts"], device=order.device), right=True)
    x, weights = inputs["x"][order // sizes["chosen"]], inputs["weight"].unflatten(0, (sizes["experts"], -1))
    if x.dtype == torch.bfloat16 and hasattr(torch, "_grouped_mm"):
        return torch._grouped_mm(x, weights.mT, ends.int())
    return torch.cat([F.linear(*own) for own in zip(x.tensor_split(ends[:-1].tolist()), weights.unbind(), strict=True)])


def delta(sizes: Sizes, inputs: Inputs) -> Tensor:
    """The chunked form of kernels/src/delta.rs, with its products in the inputs' dtype and its state in f32."""
    x, heads, width = inputs["x"], sizes["heads"], sizes["width"]
    keys = sizes["key_heads"] * width
    *vectors, b, a = x.split([keys, keys, heads * width, heads, heads], 1)
    apart = (own.unflatten(1, (-1, width)).transpose(0, 1) for own in vectors)
    parts = [own.repeat_interleave(heads // len(own), 0) for own in apart]
    g = -inputs["log_rates"].float().exp() * F.softplus(a.float() + inputs["biases"].float())
    parts += [b.float().sigmoid().T[..., None], g.T[..., None]]
    state, outputs = x.new_zeros(heads, width, width, dtype=torch.float32), []

    def times(left: Tensor, right: Tensor) -> Tensor:
        return (left.to(x.dtype) @ right.to(x.dtype)).float()

    for q, k, v, beta, g in zip(*(own.split(64, 1) for own in parts), strict=True):
        sums = g.cumsum(1)
        decays, residual = (sums - sums.mT).tril().exp().tril(), v - sums.exp() * times(k, state)
        u = torch.linalg.solve_triangular(
            beta * decays * times(k, k.mT), beta * residual, upper=False, unitriangular=True
        )
        outputs.append(sums.exp() * times(q, state) + times(decays * times(q, k.mT), u))
        state = sums[:, -1:].exp() * state + times(k.mT, (sums[:, -1:] - sums).exp() * u)
    return torch.cat(outputs, 1).transpose(0, 1).flatten(1).to(x.dtype)


FORWARD: dict[str, Callable[[Sizes, Inputs], Tensor]] = {
    "attention": attention,
    "linear": lambda _, inputs: F.linear(inputs["x"], inputs["weight"]),
    "head": head,
    "norm": lambda sizes, inputs: F.rms_norm(inputs["x"], [sizes["width"]], inputs["weight"][0], 1e-5),
    "rotary": rotary,
    "swiglu": swiglu,
    "experts": experts,
    "delta": delta,
}


def adamw(inputs: Inputs) -> tuple[Tensor, Callable[[], object]]:
    """A weight, and what updates it."""
    weight = inputs["x"].clone()
    weight.grad = inputs["dy"]
    return weight, torch.optim.AdamW([weight], lr=0.1, fused=True).step


def results(sizes: Sizes, inputs: Inputs) -> Inputs:
    """The output `y` and the gradients, in the inputs' dtype."""
    if sizes["kernel"] == "adamw":
        weight, update = adamw(inputs)
        update()
        return {"y": weight}
    if sizes["kernel"] == "decode":
        # As the host decodes it, which tests/nf4.py compares with bitsandbytes.
        return {"y": inputs["weight"]}
    leaves = {name: inputs[name].detach().requires_grad_() for name in ["x", "weight"] if name in inputs}
    y = FORWARD[sizes["kernel"]](sizes, inputs | leaves)
    gradients = torch.autograd.grad(y, list(leaves.values()), inputs.get("dy"))
    return {"y": y.detach()} | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
