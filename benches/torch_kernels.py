#!/usr/bin/env python3
"""Time PyTorch's forms of the kernels in examples/time_kernels.rs, eager and compiled, and print milliseconds."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

TOKENS, WIDTH, INNER, VOCABULARY = 4096, 2048, 8192, 128_256
REPEATS = 20


def milliseconds(run: Callable[[], object]) -> float:
    for _ in range(3):
        run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPEATS):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / REPEATS


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    heads = [x.transpose(1, 2) for x in (queries, keys, values)]
    return F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True, enable_gqa=True)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def both_passes(forward: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    gradient = torch.randn_like(forward(*inputs))
    return milliseconds(lambda: torch.autograd.grad(forward(*inputs), inputs, gradient))


def time_all(device: str) -> dict[str, float]:
    def new(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)

    def heads(width: int) -> list[Tensor]:
        return [new(1, TOKENS, count, width) for count in (32, 8, 8)]

    angles, targets = new(TOKENS, 1, 64).detach(), torch.arange(TOKENS // 4, device=device)
    cases: dict[str, tuple[Callable[..., Tensor], list[Tensor]]] = {
        "attention 64": (attention, heads(64)),
        "attention 128": (attention, heads(128)),
        "rms norm": (lambda x, weight: F.rms_norm(x, [WIDTH], weight, 1e-5), [new(TOKENS, WIDTH), new(WIDTH)]),
        "rotary": (partial(rotate, cos=angles, sin=angles), [new(TOKENS, 40, 64)]),
        "swiglu": (lambda gate, up: F.silu(gate) * up, [new(TOKENS, INNER), new(TOKENS, INNER)]),
        "cross-entropy 1024": (lambda x: F.cross_entropy(x.float(), targets), [new(TOKENS // 4, VOCABULARY)]),
    }
    found = {}
    for name, (forward, inputs) in cases.items():
        found[f"{name}/eager"] = both_passes(forward, inputs)
        found[f"{name}/compiled"] = both_passes(torch.compile(forward, dynamic=False), inputs)

    weights = [torch.randn(INNER, WIDTH, device=device, requires_grad=True) for _ in range(4)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    found["adamw 64M/eager"] = milliseconds(torch.optim.AdamW(weights, fused=True).step)
    found["adamw 64M/compiled"] = milliseconds(torch.compile(torch.optim.AdamW(weights).step))
    return found


def describe(device: str) -> dict[str, object]:
    card, square = torch.cuda.get_device_properties(0), torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
    return {
        "name": card.name,
        "count": torch.cuda.device_count(),
        "mib": card.total_memory >> 20,
        "product_tflops": 2 * 8192**3 / milliseconds(lambda: square @ square) / 1e9,
        "torch": torch.__version__,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--describe", action="store_true", help="print the card's name, memory and speed instead")
    args = parser.parse_args()
    print(json.dumps(describe(args.device) if args.describe else time_all(args.device)))
