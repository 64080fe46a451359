"""Writes operations.jsonl: PyTorch's outputs and gradients in f64, for candle's layers and operations.

A tensor is stored as its norm, and its products with six vectors of random signs. The root mean square of the products'
errors estimates the norm of the tensor's error, wherever in the tensor that is.
"""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pattern import indices, pattern
from torch import Tensor

Shapes = Sequence[Sequence[int]]
# A name, the inputs' shapes, settings, and a function of the inputs and then the settings.
Case = tuple[str, Shapes, Sequence[int], Callable[..., Tensor]]
# A sum of this many terms goes wrong in 16 bits.
LONG = 4096
X, IMAGE = (3, 4, 5), (2, 3, 4, 6)
PLACES = torch.tensor([[0, 2, 4], [1, 3, 0], [2, 4, 1]])


def convolutions() -> Iterator[Case]:
    """The settings are stride, padding, dilation, groups and output padding."""
    chosen = random.Random(0)
    kinds: dict[str, Callable[..., Tensor]] = {
        "Conv1d": lambda x, w, b, s, p, d, g, _: F.conv1d(x, w, b, s, p, d, g),
        "Conv2d": lambda x, w, b, s, p, d, g, _: F.conv2d(x, w, b, s, p, d, g),
        "ConvTranspose1d": lambda x, w, b, s, p, d, g, more: F.conv_transpose1d(x, w, b, s, p, more, g, d),
        "ConvTranspose2d": lambda x, w, b, s, p, d, g, more: F.conv_transpose2d(x, w, b, s, p, more, g, d),
    }
    for name, function in kinds.items():
        rank, is_transposed = int(name[-2]), "Transpose" in name
        yield name, [(6, 2, *[5] * rank), (2, 2, *[3] * rank), (2,)], [1, 1, 1, 1, 0], function
        yield (
            name,
            [(LONG // 16, 1, *[round(16 ** (1 / rank))] * rank), (1, 1, *[1] * rank), (1,)],
            [1, 0, 1, 1, 0],
            function,
        )
        for _ in range(14):
            stride, padding, dilation = chosen.randint(1, 3), chosen.randint(0, 2), chosen.randint(1, 2)
            groups = 1 if name == "ConvTranspose2d" else chosen.choice([1, 1, 2, 3])
            inputs, outputs = groups * chosen.randint(1, 3), groups * chosen.randint(1, 2)
            kernel, lengths = [chosen.randint(1, 3) for _ in range(rank)], [chosen.randint(5, 8) for _ in range(rank)]
            channels = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
            more = chosen.randrange(max(stride, dilation)) if is_transposed else 0
            shapes = [(chosen.randint(1, 3), inputs, *lengths), (*channels, *kernel), (outputs,)]
            yield name, shapes, [stride, padding, dilation, groups, more], function


def resizings() -> Iterator[Case]:
    for shape, window in [(IMAGE, [2, 2]), ((2, 2, 5, 7), [2, 2]), (IMAGE, [2, 3]), ((1, 2, 32, 32), [32, 32])]:
        yield "max_pool2d", [shape], window, lambda x, *size: F.max_pool2d(x, size)
        yield "avg_pool2d", [shape], window, lambda x, *size: F.avg_pool2d(x, size)
    for settings in [[3, 3, 2, 2], [2, 3, 1, 1], [1, 2, 2, 3]]:
        yield "max_pool2d_with_stride", [(2, 2, 6, 7)], settings, lambda x, *s: F.max_pool2d(x, s[:2], s[2:])
        yield "avg_pool2d_with_stride", [(2, 2, 6, 7)], settings, lambda x, *s: F.avg_pool2d(x, s[:2], s[2:])
    for length in [10, 15, 7, 3]:
        yield "upsample_nearest1d", [X], [length], lambda x, length: F.interpolate(x, length)
    for size in [[8, 12], [4, 12], [7, 9], [3, 4], [1, 1]]:
        yield "upsample_nearest2d", [IMAGE], size, lambda x, *size: F.interpolate(x, size)
        for aligned in [0, 1]:
            yield "upsample_bilinear2d", [IMAGE], [*size, aligned], bilinear
    for tenths in [[20, 20, 0], [17, 13, 0], [17, 6, 1]]:
        yield "upsample_bilinear2d_with_scale", [IMAGE], tenths, bilinear_by_tenths


def bilinear(x: Tensor, height: int, width: int, aligned: int) -> Tensor:
    return F.interpolate(x, (height, width), mode="bilinear", align_corners=bool(aligned))


def bilinear_by_tenths(x: Tensor, height: int, width: int, aligned: int) -> Tensor:
    return F.interpolate(x, scale_factor=(height / 10, width / 10), mode="bilinear", align_corners=bool(aligned))


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = (table[..., : x.shape[2], :].unsqueeze(-3) for table in (cos, sin))
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)


def recurrent(layer: torch.nn.RNNBase, x: Tensor, *weights: Tensor) -> Tensor:
    names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]
    return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), (x,))[0].flatten(1)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, training: int) -> Tensor:
    return F.batch_norm(x, torch.zeros_like(bias), torch.ones_like(bias), weight, bias, bool(training))


def layers() -> Iterator[Case]:
    for shape in [(6, 4), (2, 3, 4), (2, 3, 2, 4), (LONG, 4)]:
        yield "Linear", [shape, (3, 4), (3,)], [], F.linear
        for name in ["LayerNorm", "ops::layer_norm", "layer_norm_slow"]:
            yield name, [shape, (4,), (4,)], [], lambda x, w, b: F.layer_norm(x, [4], w, b)
        for name in ["RmsNorm", "ops::rms_norm", "rms_norm_slow"]:
            yield name, [shape, (4,)], [], lambda x, w: F.rms_norm(x, [4], w, 1e-5)
        yield "layer_norm_no_bias", [shape, (4,)], [], lambda x, w: F.layer_norm(x, [4], w)
    for shape in [X, (2, 4, 3, 3), (LONG // 4, 4, 4)]:
        yield "GroupNorm", [shape, (4,), (4,)], [], lambda x, w, b: F.group_norm(x, 2, w, b)
        yield "PReLU", [shape, (4,)], [], F.prelu
        for training in [0, 1]:
            yield "BatchNorm", [shape, (4,), (4,)], [training], batch_norm
    for rows in [3, LONG]:
        yield "Embedding", [(5, 4)], [rows], lambda table, rows: F.embedding(indices((rows, 2), 5), table)
    for name, layer, gates in [("LSTM", torch.nn.LSTM, 8), ("GRU", torch.nn.GRU, 6)]:
        shapes = [X, (gates, 5), (gates, 2), (gates,), (gates,)]
        yield name, shapes, [], lambda *x, layer=layer: recurrent(layer(5, 2, batch_first=True), *x)
    for shape in [X, (2, LONG)]:
        yield "softmax_last_dim", [shape], [], lambda x: x.softmax(-1)
        for dim in range(len(shape)):
            yield "softmax", [shape], [dim], torch.softmax
            yield "log_softmax", [shape], [dim], torch.log_softmax
    for table in [(5, 3), (2, 4, 3)]:
        shapes, slow = [IMAGE, table, table], ["", "_slow"] if len(table) == 2 else [""]
        for suffix in slow:
            yield "rope" + suffix, shapes, [], lambda *x: rope(x[0], x[1], x[2], False)
            yield "rope_i" + suffix, shapes, [], lambda *x: rope(x[0], x[1], x[2], True)
        yield "rope_thd", shapes, [], lambda x, c, s: rope(x.transpose(1, 2), c, s, False).transpose(1, 2)
    yield "pixel_shuffle", [(2, 8, 2, 3)], [], lambda x: F.pixel_shuffle(x, 2)
    yield "pixel_unshuffle", [IMAGE], [], lambda x: F.pixel_unshuffle(x, 2)
    yield "replication_pad2d", [IMAGE], [], lambda x: F.pad(x, [1] * 4, "replicate")


def activations() -> Iterator[Case]:
    """In the order of the list in `candle_operations.rs`. Inputs are multiplied by 8, to reach every branch."""
    functions: list[Callable[[Tensor], Tensor]] = [
        F.gelu,
        lambda x: F.gelu(x, approximate="tanh"),
        F.relu,
        lambda x: F.relu(x) ** 2,
        F.relu6,
        F.silu,
        F.sigmoid,
        F.hardsigmoid,
        lambda x: F.silu(x[..., :3]) * x[..., 3:],
        F.silu,
        F.mish,
        F.hardswish,
        lambda x: F.elu(x, 0.5),
        lambda x: F.leaky_relu(x, 0.25),
        lambda x: F.gelu(x, approximate="tanh"),
    ]
    for index in range(len(functions)):
        yield "Activation", [IMAGE], [index], lambda x, index: functions[index](8 * x)
    yield "selu", [X], [], lambda x: 1.25 * F.elu(x, 1.5)


def losses() -> Iterator[Case]:
    for rows in [6, LONG]:
        yield "cross_entropy", [(rows, 5)], [], lambda x: F.cross_entropy(x, indices(x.shape[:1], 5))
        yield "nll", [(rows, 5)], [], lambda x: F.nll_loss(x - 1, indices(x.shape[:1], 5))
        yield "mse", [(rows, 5)] * 2, [], F.mse_loss
        yield "huber", [(rows, 5)] * 2, [], lambda x, y: F.huber_loss(x, y, delta=0.7)
    for factor in [1, 32]:
        yield "binary_cross_entropy_with_logit", [X, X], [factor], binary_cross_entropy


def binary_cross_entropy(logits: Tensor, targets: Tensor, factor: int) -> Tensor:
    return F.binary_cross_entropy_with_logits(factor * logits, targets.abs())


def slice_assign(x: Tensor, y: Tensor) -> Tensor:
    x = x.clone()
    x[1:3, :, 2:4] = y
    return x


def operations() -> Iterator[Case]:
    unary: dict[str, Callable[[Tensor], Tensor]] = {
        **{name: getattr(torch, name) for name in ["neg", "exp", "abs", "sin", "cos", "tanh", "erf"]},
        "recip": lambda x: 1 / (x + 2),
        "log": lambda x: (x + 2).log(),
        "sqrt": lambda x: (x + 2).sqrt(),
        "sqr": torch.square,
        "powf": lambda x: (x + 2) ** 1.5,
        "affine": lambda x: 3 * x + 1,
        "clamp": lambda x: x.clamp(-0.5, 0.25),
        "to_dtype": lambda x: x + 0,
        "cumsum": lambda x: x.cumsum(1),
        "narrow": lambda x: x[:, 1:3],
        "chunk": lambda x: x[:, :2] * x[:, 2:],
        "transpose": lambda x: x.transpose(0, 2),
        "permute": lambda x: x.permute(1, 2, 0),
        "reshape": lambda x: x.reshape(6, 10),
        "repeat": lambda x: x.repeat(2, 1, 3),
        "flip": lambda x: x.flip(0, 2),
        "roll": lambda x: x.roll(2, 2),
        "pad_with_zeros": lambda x: F.pad(x, [1, 2]),
        "pad_with_same": lambda x: F.pad(x, [1, 2], "replicate"),
        "sort_last_dim": lambda x: x.sort().values,
    }
    yield from ((name, [X], [], function) for name, function in unary.items())
    binary: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        **{name: getattr(torch, name) for name in ["add", "sub", "mul", "maximum", "minimum"]},
        "div": lambda x, y: x / (y + 2),
    }
    shapes: Shapes
    for name, function in binary.items():
        yield name, [X, X], [], function
        for shapes in [[X, (4, 1)], [(3, 1, 5), (4, 5)], [(LONG, 4), (4,)]]:
            yield "broadcast_" + name, shapes, [], function
    yield "pow", [X, X], [], lambda x, y: (x + 2) ** y
    yield "where_cond", [X, X], [], lambda x, y: torch.where(x > 0, x, y)
    yield "cat", [X, (3, 2, 5)], [], lambda x, y: torch.cat([x, y, x], 1)
    yield "stack", [X, X], [], lambda x, y: torch.stack([x, y], 2)
    yield "slice_scatter", [X, (3, 2, 5)], [], lambda x, y: x.slice_scatter(y, 1, 1, 3)
    yield "slice_assign", [X, (2, 4, 2)], [], slice_assign
    products: list[Shapes] = [[(4, 5), (5, 3)], [X, (3, 5, 2)], [IMAGE, (2, 3, 6, 2)]]
    for shapes in products:
        yield "matmul", shapes, [], torch.matmul
    products = [[X, (5, 2)], [(2, 4), X], [IMAGE, (3, 6, 2)]]
    for shapes in products:
        yield "broadcast_matmul", shapes, [], torch.matmul
    for shape, dim in [(X, 0), (X, 1), (X, 2), ((LONG, 2), 0)]:
        yield "sum", [shape], [dim], lambda x, dim: x.abs().sum(dim)
        yield "mean", [shape], [dim], lambda x, dim: x.abs().mean(dim)
        yield "var", [shape], [dim], torch.var
        yield "log_sum_exp", [shape], [dim], torch.logsumexp
        yield "norm", [shape], [dim], lambda x, _: x.norm()
        # The long one has equal maxima.
        yield "max", [shape], [dim], torch.amax
        yield "min", [shape], [dim], torch.amin
    for count in [3, LONG]:
        yield "broadcast_as", [(1, 4)], [count], lambda x, count: x.expand(count, 4)
        yield "index_select", [(3, 5)], [count], lambda x, count: x.index_select(1, indices([count], 5))
        yield "gather", [(3, 5)], [count], lambda x, count: x.gather(1, indices((3, count), 5))
        shapes = [(3, 5), (3, count)]
        yield "index_add", shapes, [count], lambda x, y, count: x.index_add(1, indices([count], 5), y.abs())
        yield "scatter_add", shapes, [count], lambda x, y, count: x.scatter_add(1, indices((3, count), 5), y.abs())
    yield "scatter", [(3, 5), (3, 3)], [], lambda x, y: x.scatter(1, PLACES, y)
    for settings in [[1, 2, 2], [2, 3, 1], [0, 1, 2]]:
        yield "unfold", [X], settings, lambda x, *settings: x.unfold(*settings)


def signs(count: int, seed: int) -> Tensor:
    """From the top bit of a multiplicative hash, taken twice."""
    bits = (np.arange(count, dtype=np.uint64) + np.uint64(1 + (seed << 32))) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return torch.from_numpy(1.0 - 2.0 * (bits >> np.uint64(63)))


def summary(tensor: Tensor) -> list[float]:
    flat = tensor.detach().flatten()
    return [float(f"{value:.8g}") for value in [flat.norm(), *(flat @ signs(len(flat), seed) for seed in range(6))]]


def answer(name: str, shapes: Shapes, settings: Sequence[int], function: Callable[..., Tensor]) -> str:
    inputs = [pattern(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]
    output = function(*inputs, *settings)
    # A long sum stops growing only if its terms have one sign.
    incoming = pattern(output.shape, 9)
    gradients = torch.autograd.grad(output, inputs, incoming.abs() if output.numel() >= LONG else incoming)
    case = {"name": name, "shapes": [*shapes, output.shape], "settings": settings}
    return json.dumps(case | {"answers": [summary(tensor) for tensor in [*gradients, output]]}, separators=(",", ":"))


if __name__ == "__main__":
    cases = [*convolutions(), *resizings(), *layers(), *activations(), *losses(), *operations()]
    Path(__file__).with_name("operations.jsonl").write_text("".join(answer(*case) + "\n" for case in cases))
