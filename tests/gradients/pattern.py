"""The inputs of the cases. `tests/pipeline/candle_cases.rs` makes the same, so only the answers are stored."""

import math
from collections.abc import Sequence

import torch


def pattern(shape: Sequence[int], seed: int) -> torch.Tensor:
    """Values between -1 and 1 that bf16 holds exactly. None is zero, and any 251 in a row differ."""
    places = (torch.arange(math.prod(shape)) + 37 * seed) % 251
    return ((2 * (places**3 * (seed % 250 + 1) % 251) - 251).double() / 256).reshape(tuple(shape))


def indices(shape: Sequence[int], count: int) -> torch.Tensor:
    """Indices below `count`, some of them repeated."""
    places = torch.arange(math.prod(shape))
    return ((places * places + places // 3) % count).reshape(tuple(shape))
