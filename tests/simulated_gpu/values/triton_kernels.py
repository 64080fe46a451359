"""Compiles two Triton kernels for sm_80, which needs no GPU: triton_kernels.py FOLDER writes NAME.ptx and NAME.json."""

import json
import pathlib
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TILE = 64
WARPS = 4


@triton.jit
def triton_matmul(left, right, out, columns, depth, TILE: tl.constexpr):
    """out = left @ right, with one program for each tile of out."""
    steps = tl.arange(0, TILE)
    row = (tl.program_id(0) * TILE + steps)[:, None]
    column = (tl.program_id(1) * TILE + steps)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, TILE):
        left_tile = tl.load(left + row * depth + (start + steps)[None, :])
        right_tile = tl.load(right + (start + steps)[:, None] * columns + column)
        total = tl.dot(left_tile, right_tile, total)
    tl.store(out + row * columns + column, total)


@triton.jit
def triton_attention(queries, keys, values, out, scale, TILE: tl.constexpr):
    """Causal attention for one head of width TILE, with one program for each TILE queries."""
    steps = tl.arange(0, TILE)
    first = tl.program_id(0) * TILE
    tile = steps[:, None] * TILE + steps[None, :]
    query = tl.load(queries + first * TILE + tile)
    largest = tl.full((TILE,), -float("inf"), tl.float32)
    weight = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, first + TILE, TILE):
        scores = tl.dot(query, tl.trans(tl.load(keys + start * TILE + tile))) * scale
        scores = tl.where(first + steps[:, None] >= start + steps[None, :], scores, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        powers, decay = tl.exp(scores - largest[:, None]), tl.exp(before - largest)
        weight = weight * decay + tl.sum(powers, 1)
        value = tl.load(values + start * TILE + tile)
        total = tl.dot(powers.to(value.dtype), value, total * decay[:, None])
    tl.store(out + first * TILE + tile, total / weight[:, None])


def write(kernel, types: list[str], folder: pathlib.Path) -> None:
    signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
    # Triton uses cp.async only where it is promised alignment.
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind != "fp32"}
    options = {"num_warps": WARPS, "num_stages": 3, "enable_fp_fusion": True}
    compiled = triton.compile(ASTSource(kernel, signature, {"TILE": TILE}, aligned), GPUTarget("cuda", 80, 32), options)
    ptx, name = compiled.asm["ptx"], compiled.metadata.name
    # Triton appends parameters of its own, for scratch memory that these kernels do not use.
    launch = {"threads": 32 * WARPS, "shared_bytes": compiled.metadata.shared, "parameters": ptx.count(".param .")}
    (folder / f"{name}.ptx").write_text(ptx)
    (folder / f"{name}.json").write_text(json.dumps(launch))


if __name__ == "__main__":
    write(triton_matmul, ["*bf16", "*bf16", "*fp32", "i32", "i32"], pathlib.Path(sys.argv[1]))
    write(triton_attention, ["*fp16", "*fp16", "*fp16", "*fp32", "fp32"], pathlib.Path(sys.argv[1]))
