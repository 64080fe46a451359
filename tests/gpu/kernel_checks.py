"""Our kernels at full size beside PyTorch's: `values GROUP`, `times GROUP`, `variant FOLDER` or `neighbours`."""

import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_kernels
from host import is_rehearsal, output_of, record
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_kernels import Inputs, Sizes

DEVICE = "cpu" if is_rehearsal() else "cuda"
REPEATS = 1 if is_rehearsal() else 15
# Our error may be this many times that of PyTorch's own bf16, or of one rounding to bf16 if that is more.
ALLOWED_RATIO = 3
ROUNDING = 2**-9


def attention(heads: int, key_heads: int, width: int, **more: int) -> Sizes:
    return {"kernel": "attention", "tokens": 4096, "heads": heads, "key_heads": key_heads, "width": width} | more


def other(kernel: str, width: int, **more: int) -> Sizes:
    return {"kernel": kernel, "tokens": 4096, "width": width} | more


GROUPS: dict[str, dict[str, Sizes]] = {
    "attention": {
        "attention 1b": attention(32, 8, 64),
        "attention 8b": attention(32, 8, 128),
        "attention 256": attention(8, 2, 256),
        "attention 2 key heads": attention(14, 2, 64),
        "attention 8b in slices": attention(32, 8, 128, slice=1031),
        "attention ragged window": attention(6, 2, 96, length=1531, window=700),
    },
    "others": {
        "linear 1b": other("linear", 2048, outputs=8192),
        "linear 8b": other("linear", 14336, outputs=4096),
        "linear 8b keys": other("linear", 4096, outputs=1024),
        "head gpt2": other("head", 768, outputs=50257),
        "head llama": other("head", 1024, outputs=128256, tokens=2048),
        "norm 1b": other("norm", 2048),
        "norm 70b": other("norm", 8192),
        "rotary 8b": other("rotary", 128, heads=40),
        "swiglu 8b": other("swiglu", 14336),
        "decode 8b": other("decode", 14336),
        "adamw": other("adamw", 8192),
    },
    "newer": {
        "experts 30b": other("experts", 2048, outputs=1536, experts=128, chosen=8),
        "experts mixtral": other("experts", 4096, outputs=3584, experts=8, chosen=2),
        "delta 9b": other("delta", 128, heads=32, key_heads=16),
    },
}


def sized(sizes: Sizes) -> Sizes:
    """For a rehearsal, small but of the same kind."""
    if not is_rehearsal():
        return sizes
    small = {
        "tokens": 40,
        "length": 17,
        "slice": 17,
        "window": 7,
        "heads": 2,
        "key_heads": 1,
        "experts": 9,
        "outputs": 48 + sizes.get("outputs", 0) % 8,
    }
    return sizes | {name: small[name] for name in sizes.keys() & small} | {"width": min(sizes["width"], 256)}


def run_ours(sizes: Sizes, is_timed: bool, **variables: str) -> tuple[Inputs, list[tuple[str, float]]]:
    """The inputs and results, and the milliseconds of each launch."""
    case = sizes | {"repeats": REPEATS if is_timed else 0, "lead": 1 if is_rehearsal() else 1 << 28}
    with tempfile.NamedTemporaryFile() as file:
        printed = output_of(
            "time_kernels", ["cuda", json.dumps(case), file.name], 600 if is_rehearsal() else 45, **variables
        )
        return load_file(file.name, DEVICE), json.loads(printed)


def inputs_of(tensors: Inputs) -> Inputs:
    return {
        name: tensors[name] for name in tensors.keys() & {"x", "dy", "weight", "table", "logits", "log_rates", "biases"}
    }


def worst_error(found: Tensor, exact: Tensor, vector: int) -> float:
    """The largest error of any vector, over that vector's length. A fault in a few small vectors shows in it."""
    found, exact = found.float().reshape(-1, vector), exact.reshape(-1, vector)
    lengths = exact.norm(dim=1)
    return float(((found - exact).norm(dim=1) / (lengths + 0.1 * lengths.mean())).max())


def check_values(name: str, sizes: Sizes, tensors: Inputs) -> None:
    inputs = inputs_of(tensors)
    with sdpa_kernel(SDPBackend.MATH):
        exact = torch_kernels.results(sizes, {key: tensor.float() for key, tensor in inputs.items()})
    wrong = []
    for key, theirs in torch_kernels.results(sizes, inputs).items():
        vector = sizes["width"] if sizes["kernel"] == "attention" else tensors[key].shape[-1]
        errors = [worst_error(found, exact[key], vector) for found in (tensors[key], theirs)]
        record(kernel=name, result=key, error=errors[0], error_of_pytorch=errors[1])
        if not errors[0] <= ALLOWED_RATIO * max(errors[1], 1e-6 if sizes["kernel"] == "adamw" else ROUNDING):
            wrong.append(key)
    if wrong:
        raise ValueError(f"{name} has wrong values in {wrong}")


def milliseconds(run: Callable[[], object]) -> float:
    def once() -> float:
        if DEVICE == "cpu":
            start = time.perf_counter()
            run()
            return 1e3 * (time.perf_counter() - start)
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Python queues the launches while the GPU sleeps.
        torch.cuda._sleep(10_000_000)
        before.record()
        run()
        after.record()
        after.synchronize()
        return float(before.elapsed_time(after))

    once()
    return statistics.median(once() for _ in range(REPEATS))


def time_passes(name: str, side: str, forward: Callable[[], Tensor], leaves: list[Tensor]) -> None:
    gradient = torch.randn_like(forward())
    both = milliseconds(lambda: torch.autograd.grad(forward(), leaves, gradient))
    record(kernel=name, side=side, ms=both, forward_ms=milliseconds(forward))


def time_attention(name: str, sizes: Sizes, x: Tensor) -> None:
    """Each backend gets its own tensors, so that no copy or split is timed."""
    heads = [own.transpose(0, 1).contiguous().transpose(0, 1)[None] for own in torch_kernels.split_heads(sizes, x)]
    queries, keys, values = (own.requires_grad_() for own in heads)
    forward = partial(F.scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=True)
    backends: dict[str, Callable[[], AbstractContextManager[Any]]] = {
        "eager": nullcontext,
        "cudnn": partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION),
        "flash": partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    }
    for side, backend in backends.items():
        try:
            with backend():
                time_passes(name, side, forward, heads)
        except RuntimeError as error:
            record(kernel=name, side=side, refused=str(error)[:100])


def time_pytorch(name: str, sizes: Sizes, inputs: Inputs) -> None:
    if sizes["kernel"] == "adamw":
        record(kernel=name, side="eager", ms=milliseconds(torch_kernels.adamw(inputs)[1]))
    elif sizes["kernel"] == "decode":
        record(kernel=name, side="a copy", ms=milliseconds(inputs["weight"].clone))
    elif sizes["kernel"] != "attention":
        leaves = [inputs[key].requires_grad_() for key in ["x", "weight"] if key in inputs]
        forward = torch_kernels.FORWARD[sizes["kernel"]]
        time_passes(name, "eager", partial(forward, sizes, inputs), leaves)
        # Products gain nothing, a loop over chunks takes minutes, and one case shows that compiling works on the CPU.
        if sizes["kernel"] not in ["linear", "experts", "delta"] and (
            not is_rehearsal() or sizes["kernel"] == "swiglu"
        ):
            time_passes(name, "compiled", partial(torch.compile(forward, dynamic=False), sizes, inputs), leaves)
    elif "window" not in sizes:
        time_attention(name, sizes, inputs["x"])


def time_ours(name: str, side: str, sizes: Sizes, **variables: str) -> Inputs:
    tensors, launches = run_ours(sizes, True, **variables)
    record(kernel=name, side=side, ms=sum(ms for _, ms in launches), launches=launches)
    return tensors


def run_case(mode: str, argument: str, name: str, sizes: Sizes) -> None:
    if mode == "values":
        check_values(name, sizes, run_ours(sizes, False)[0])
    elif mode == "times":
        time_pytorch(name, sizes, inputs_of(time_ours(name, "girandole", sizes)))
    elif mode == "variant":
        side = f"variant {argument.rsplit('/')[-1]}"
        check_values(name, sizes, time_ours(name, side, sizes, GIRANDOLE_KERNELS=argument))
    else:
        for spared in [0, 4]:
            held = {"held_keys": 40 if is_rehearsal() else 1 << 19, "spared": spared}
            time_ours(name, f"2 held, {spared} spared", sizes | held)


def main(mode: str, argument: str = "") -> None:
    chosen = {
        "variant": list(GROUPS["attention"].items())[:3],
        "neighbours": list(GROUPS["others"].items())[:2],
    }.get(mode) or GROUPS[argument].items()
    failed = []
    for name, sizes in chosen:
        try:
            run_case(mode, argument, name, sized(sizes))
        except Exception:  # noqa: BLE001 - whatever it is, the other kernels still run.
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
