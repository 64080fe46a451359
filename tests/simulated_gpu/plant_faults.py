"""Plants one fault at a time in the CUDA kernels, and fails unless the kernels' tests catch each.

`tests/simulated-gpu.sh plant [NAME...]` calls it with the compiler and the test program. A new kernel gets a fault here
for each of its bounds, masks and scales.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "kernels" / "cuda"
FLASH, SIMPLE = "flash_attention.cu", "simple_attention.cu"
# The module, a text that it or one of its headers has once, and what replaces that.
FAULTS = {
    "window ends a query early": (FLASH, "64 * M - 1 + window", "64 * M - 2 + window"),
    "window starts a key late": (FLASH, "work.first + 1 - window", "work.first + 2 - window"),
    "window is a key too wide": (FLASH, "key) < static_cast<u32>(window)", "key) <= static_cast<u32>(window)"),
    "tile with one hidden pair is whole": (FLASH, "most_distance < window;", "most_distance <= window;"),
    "tile with one seen pair is skipped": (FLASH, "least_distance >= window;", "least_distance >= window - 1;"),
    "last part of the keys is short": (FLASH, "a.group() + parts - 1) / parts", "a.group()) / parts"),
    "last part of the keys is not added": (FLASH, "part < count;", "part < min(count, 2ll);"),
    "keys' gradient is 3% large": (
        FLASH,
        "d_keys.for_each([&](float& value, int, int, int, int) { value *= ",
        "d_keys.for_each([&](float& value, int, int, int, int) { value *= 1.03f * ",
    ),
    "widest values get no gradient": (FLASH, "DROPOUT, false, true>", "DROPOUT, false, false>"),
    "mean slope stops at 128 columns": (
        FLASH,
        "column < a.head_width; column += 32",
        "column < min(a.head_width, 128ll); column += 32",
    ),
    "dropout by keys takes the first head's mask": (
        FLASH,
        "head_key(work.place, head),",
        "head_key(work.place, work.head),",
    ),
    "a slice's first query is left out": (FLASH, "BY_QUERIES ? earlier + ", "BY_QUERIES ? earlier + (earlier > 0) + "),
    "earlier keys miss a slice's first query": (FLASH, "(a.earlier));", "(a.earlier) + (a.earlier > 0));"),
    "a slice replaces the later ones' sums": (FLASH, "adds ? *pair : float2{}", "float2{}"),
    "a whole row beside a slice has its places": ("elementwise.cu", "row == 0 ? earlier : 0", "earlier"),
    "a slice starts at position 0": ("elementwise.cu", "row == 0 ? earlier : 0", "0"),
    "plain window ends a query early": (SIMPLE, "keys.last + window)", "keys.last + window - 1)"),
    "plain earlier keys miss a query": (SIMPLE, "(a.earlier));", "(a.earlier) + (a.earlier > 0));"),
    "plain slice replaces the later ones' sums": (SIMPLE, "total.add(factor, *this);", "total.add(factor, *this, 0);"),
    "norm's sum leaves out the last warp": ("norm.cu", "() < blockDim.x / WARP ?", "() < blockDim.x / WARP - 1 ?"),
    "norm's mean counts a column too many": (
        "norm.cu",
        "return sum_block(sum) / width;",
        "return sum_block(sum) / (width + 1);",
    ),
    "head norm drops its last round": (
        "head_norm.cu",
        "round < min(count, first + HEADS_PER_BLOCK)",
        "round < min(count, first + HEADS_PER_BLOCK - THREADS / LANES)",
    ),
    "a padded logit counts": ("cross_entropy.cu", "column + i < classes ?", "column + i <= classes ?"),
    "last class does not count": ("cross_entropy.cu", "column + i < classes ?", "column + i < classes - 1 ?"),
    "GELU's slope has 2 for 3": ("elementwise.cu", "LINEAR + 3 * CUBIC", "LINEAR + 2 * CUBIC"),
    "rotary leaves a head unturned": (
        "elementwise.cu",
        "(blockIdx.y + 1) * heads_per_thread)",
        "(blockIdx.y + 1) * heads_per_thread - (gridDim.y > 1))",
    ),
    "a row's first token has the mask of the row before": (
        "elementwise.cu",
        "start(middle) <= token",
        "start(middle) < token",
    ),
    "bias's gradient skips a row of each part": ("sums.cu", "first + rows_per_part);", "first + rows_per_part - 1);"),
    "total stops after 1,024 terms": ("sums.cu", "at < arguments.count;", "at < min(arguments.count, 1024ll);"),
    "AdamW's epsilon is scaled": (
        "optimizer.cu",
        "rule.unbias, rule.epsilon)",
        "rule.unbias, rule.unbias * rule.epsilon)",
    ),
    "a piece belongs to the tensor before": ("optimizer.cu", "first_block <= blockIdx.x", "first_block < blockIdx.x"),
    "stack loses a block's first column": ("copies.cu", "column >= 0", "column > 0"),
    "stack's gradient replaces its sum": ("copies.cu", "own.is_first ? term : own.sum[at] + term", "term"),
    "4 bits: a byte's halves change places": ("packed.cu", "N + i) ^ 1)", "N + i))"),
    "4 bits: all blocks have the first group's scale": ("packed.cu", " + block / GROUP]", "]"),
    "4 bits: the last element is left out": ("packed.cu", "(first < arguments", "(first + 1 < arguments"),
    "4 bits: nothing is rounded to f16": ("packed.cu", "rounding == 2 ?", "rounding == 3 ?"),
    "gate: a shared gate's gradient has one warp's terms": ("gate.cu", "total = sum_block(total);", ""),
    "gate: a split's last run is left in the rest": ("gate.cu", "min(count, ", "min(max(count - 1, 1ll), "),
    "a sink is left out of the log sums": ("sinks.cu", "log_sums[query] = after;", "log_sums[query] = before;"),
    "convolution reads the row before": ("convolution.cu", "token + 1 - rows.start(row)", "token + 1"),
    "convolution's gradient reads the row after": ("convolution.cu", "rows.start(row + 1) - token", "tokens - token"),
    "experts: of equal ones the last is left": ("routing.cu", "least && expert > last", "least && false"),
    "experts: a router's mean slope is not taken off": ("routing.cu", "(routing.renormalises ? mean : 0)", "0"),
    "experts: the tally has no gradient": ("routing.cu", "of_row[expert] - shift", "-shift"),
    "experts: an idle one's gradient is not set": ("grouped_product.cu", "slots == 0 && arguments.adds", "slots == 0"),
    "experts: each has one tile": ("grouped_product.cu", "(slots <= 0)", "(slots <= 0 || slot > starts[expert])"),
    "delta: a chunk's state does not decay": ("delta_rule.cu", "value *= decays.whole;", ""),
    "delta: every row gets the slice's state": ("delta_rule.cu", "row == 0 && a.given", "a.given"),
    "delta: a decay's gradient lacks the state's": (
        "delta_rule.cu",
        "of_g = sum_block(of_last);",
        "of_g = 0 * sum_block(of_last);",
    ),
    "of equal logits the last is drawn": (
        "random.cu",
        "return min(a, b);",
        "return a == NONE || b == NONE ? min(a, b) : max(a, b);",
    ),
    "min_p is not applied": ("random.cu", "score < least) continue", "score < least - 99) continue"),
    "infinite logit is drawn": ("random.cu", "logit < -minus_infinity()", "logit <= -minus_infinity()"),
}


def plant(folder: Path, module: str, text: str, fault: str) -> None:
    files = [folder / module, *folder.glob("*.cuh")]
    (file,) = (file for file in files for _ in range(file.read_text().count(text)))
    file.write_text(file.read_text().replace(text, fault))


def catch(nvcc: str, tests: str, name: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder, module = shutil.copytree(SOURCES, Path(scratch) / "cuda"), FAULTS[name][0]
        plant(folder, *FAULTS[name])
        ptx = (folder / module).with_suffix(".ptx")
        subprocess.run([nvcc, "-std=c++17", "-arch=compute_80", "--ptx", "-w", "-o", ptx, folder / module], check=True)
        command = [tests, "--ignored", "--test-threads=1", "values::kernels"]
        variables = os.environ | {"GIRANDOLE_KERNELS": str(folder)}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    # Any other failure, such as an instruction that is not simulated, would say nothing of the tests.
    reason = re.search(
        r"the \w+ kernel for .* is off|assertion .*|many tensors|out of bounds", done.stdout + done.stderr
    )
    print(f"{name}: {f'caught: {reason[0]}' if reason and done.returncode else 'MISSED'}", flush=True)
    return bool(reason and done.returncode)


def main(nvcc: str, tests: str, *starts: str) -> None:
    names = [name for name in FAULTS if name.startswith(starts or "")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        caught = sum(pool.map(partial(catch, nvcc, tests), names))
    print(f"{caught} of {len(names)} faults were caught")
    sys.exit(0 if 0 < caught == len(names) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
