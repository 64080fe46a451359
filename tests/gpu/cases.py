"""The cases of each part, in the order in which they run."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace

from host import PROGRAMS, ROOT, SCRIPTS, is_rehearsal

NEEDS_CURAND = "random_numbers_have_their_distribution_and_follow_the_seed"
BF16 = "--dtype bf16"
ON_REPLICAS = f"zbv --microbatches auto --replicas 2 {BF16}"
NEWER = ["qwen3-moe-tiny", "qwen3-moe-lora", "mixtral-tiny", "gemma3-tiny", "gpt-oss-tiny", "gpt-oss-mxfp4"]
NEWER += ["qwen3.5-tiny", "qwen3.5-moe-tiny"]
# Each reference case in f32 and in bf16, and then more layouts. A layout is a schedule, and then any flags.
REFERENCES = [
    *[(name, layout) for name in ["llama-tiny", "gpt2-tiny"] for layout in [f"zbv {BF16}", "gpipe"]],
    *[
        (name, layout)
        for name in ["llama-lora", "llama-nf4", "qwen2-tiny", "qwen3-tiny", "qwen3-yarn-tiny", "mistral-tiny"]
        for layout in [ON_REPLICAS, "1f1b"]
    ],
    ("llama-long", f"zb-h1 --microbatches auto {BF16}"),
    ("llama-long", "1f1b"),
    *[
        (name, layout)
        for name in ["llama-tiny", "gpt2-tiny"]
        for layout in ["1f1b --microbatches 3 --replicas 2 --recompute", "1f1b --microbatches auto", "zbv"]
    ],
    ("llama-tiny", "1f1b --composed"),
    ("llama-tiny", f"looped-bfs --offload activations,optimizer,weights {BF16}"),
    ("llama-nf4", "gpipe --microbatches auto --replicas 2 --offload activations,optimizer,weights"),
    *[
        (name, "auto --microbatches auto --max-slice 5")
        for name in [
            "llama-tiny",
            "gpt2-tiny",
            "llama-lora",
            "llama-nf4",
            "qwen2-tiny",
            "qwen3-tiny",
            "qwen3-yarn-tiny",
            "mistral-tiny",
        ]
    ],
    ("mistral-tiny", f"{ON_REPLICAS} --max-slice 5 --recompute"),
    ("llama-long", f"zb-h1 --microbatches auto --max-slice 65 {BF16}"),
    ("llama-tiny", f"1f1b --partition 4.5,4.625,0.375,0.5 {BF16}"),
    ("gpt2-tiny", f"auto --microbatches auto --replicas 2 --memory 1000KiB {BF16}"),
    ("llama-tiny", "zb-h2 --recompute-layers 1-3,6,9"),
    *[(name, layout) for name in NEWER for layout in ["1f1b", "zb-h1 --microbatches auto --replicas 2 --max-slice 37"]],
    ("llama-dpo", "1f1b"),
    ("llama-dpo", "zbv --microbatches auto --replicas 2 --max-slice 30 --recompute"),
    ("llama-dpo-lora", "zb-h1 --microbatches auto --max-slice 30"),
    ("gemma3-tiny", ON_REPLICAS),
    ("qwen3.5-tiny", f"gpipe {BF16}"),
    ("qwen3.5-moe-tiny", "zbv --recompute --offload activations,optimizer,weights"),
]


@dataclass(frozen=True)
class Case:
    name: str
    seconds: int
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    # Whether it is one of our programs, or else a script that may load PyTorch.
    is_ours: bool = False
    # What this host lacks for it.
    lacking: str = ""


def script(name: str, seconds: int, file: str, *arguments: str) -> Case:
    return Case(name, seconds, [sys.executable, str(SCRIPTS / file), *arguments])


def tests(name: str, seconds: int, *filters: str, **variables: str) -> Case:
    command = [str(PROGRAMS / "simulated_gpu"), "--test-threads=1", "--ignored", "--skip", NEEDS_CURAND, *filters]
    return Case(name, seconds, command, variables, is_ours=True)


def steps(model: str, side: str, seconds: int, *flags: str) -> Case:
    return script(" ".join(["steps", model, side, *flags]), seconds, "steps.py", model, side, *flags)


def sanitized(tool: str, case: Case) -> Case:
    """In a rehearsal the simulated driver makes the same checks."""
    case = replace(case, name=f"sanitizer {tool}")
    found = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if is_rehearsal() or not found:
        return replace(case, lacking="" if is_rehearsal() else "compute-sanitizer is not on PATH")
    return replace(case, command=[found, "--tool", tool, "--error-exitcode", "1", "--print-limit", "20", *case.command])


def count_gpus() -> int:
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(listed.split(","))
    try:
        return subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True, timeout=20).count("GPU ")
    except (OSError, subprocess.SubprocessError):
        return 0


def first() -> list[Case]:
    # Every kernel once, with rows that cross a tile.
    all_kernels = tests("", 45, "values::kernels::results_repeat")
    return [
        script("host", 40, "describe.py"),
        # The driver compiles all kernels here, and keeps them for the other cases.
        replace(all_kernels, name="start", seconds=120),
        steps("llama-1b", "girandole", 60),
        script("values attention", 60, "kernel_checks.py", "values", "attention"),
        script("values others", 70, "kernel_checks.py", "values", "others"),
        steps("llama-1b", "compiled", 120),
        steps("llama-8b-lora", "girandole", 60),
        *(sanitized(tool, all_kernels) for tool in ["memcheck", "racecheck"]),
        steps("llama-1b", "eager", 60),
        steps("llama-8b-lora", "compiled", 120),
        steps("llama-8b-lora", "eager", 70),
    ]


def tuning() -> list[Case]:
    variants = sorted((ROOT / "variants").iterdir())
    return [
        script("times attention", 90, "kernel_checks.py", "times", "attention"),
        *(script(f"times variant {own.name}", 70, "kernel_checks.py", "variant", str(own)) for own in variants),
        script("times others", 130, "kernel_checks.py", "times", "others"),
        script("values experts and DeltaNet", 70, "kernel_checks.py", "values", "newer"),
        script("times experts and DeltaNet", 70, "kernel_checks.py", "times", "newer"),
        script("times beside a kernel", 40, "kernel_checks.py", "neighbours"),
        *(steps("llama-1b", "girandole", 50, "--microbatches", count) for count in ["4", "2"]),
        steps("llama-8b-lora", "girandole", 60, "--microbatches", "2"),
        # The simulated GPU's own tests have them all.
        tests("values of small cases", 150, "values::kernels::a_" if is_rehearsal() else "values::", KERNEL_CASES="64"),
    ]


def conformance_cases() -> list[str]:
    """Written when the archive is made, since the program that lists them needs a driver to start."""
    return (PROGRAMS / "conformance.txt").read_text().split()


def ranks() -> list[Case]:
    gpus = count_gpus()

    def job(seconds: int, *arguments: str) -> Case:
        command = ["bash", str(SCRIPTS / "ranks.sh"), *arguments]
        return Case(" ".join(arguments), seconds, command, {"GPUS": str(gpus)}, is_ours=True)

    references = [job(60, "reference", name, layout) for name, layout in REFERENCES]
    # Four is the most that every model here has the layers for.
    on_several = [
        steps("llama-1b", side, 120, "--ranks", str(min(max(gpus, 2), 4))) for side in ["girandole", "compiled"]
    ]
    return [
        *references[:14],
        *(replace(case, lacking="" if gpus > 1 else "it needs several GPUs") for case in on_several),
        *(job(90, name) for name in ["checkpoints", "outputs", "adapter"]),
        *(job(40, "conformance", name) for name in conformance_cases()),
        *references[14:],
    ]


PARTS = {"first": first, "tuning": tuning, "ranks": ranks}
