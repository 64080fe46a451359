"""What the scripts of the archive share: its files, the environment of our programs, and the file of figures."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "tests" / "gpu"
PROGRAMS = ROOT / "programs"
LIBRARIES = ["libnccl.so.2", "libcublas.so.13"]

Figure = dict[str, Any]


def is_rehearsal() -> bool:
    """If so, our programs run on the simulated driver, PyTorch on the CPU, and both at small sizes."""
    return "REHEARSAL_DRIVER" in os.environ


def pytorchs_libraries() -> dict[str, Path]:
    """The folder of each of NVIDIA's libraries that PyTorch's packages hold."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or []
    return {name: file.parent for name in LIBRARIES for root in roots for file in Path(root).glob(f"*/lib/{name}")}


def library_path(with_pytorchs: bool) -> str:
    folders = [ROOT / "libraries", *(pytorchs_libraries().values() if with_pytorchs else [])]
    others = [os.environ.get(name) for name in ["REHEARSAL_DRIVER", "LD_LIBRARY_PATH"]]
    return os.pathsep.join([*map(str, folders), *filter(None, others)])


def environment(**variables: str) -> dict[str, str]:
    """For our programs. PyTorch must not get it, since in a rehearsal it would load the simulated libraries."""
    return os.environ | {"LD_LIBRARY_PATH": library_path(not is_rehearsal())} | variables


def output_of(program: str, arguments: list[str], seconds: float | None = None, **variables: str) -> str:
    """What one of our programs prints. Its errors go to the log."""
    command = [str(PROGRAMS / program), *arguments]
    return subprocess.check_output(command, env=environment(**variables), text=True, timeout=seconds)


def record(**figure: object) -> None:
    """Appends a figure to the file and to the log at once, so that nothing later can lose it."""
    line = json.dumps({"case": os.environ["CASE"], "rehearsal": is_rehearsal()} | figure)
    with open(os.environ["FIGURES"], "a") as file:
        print(line, file=file)
    print(line, flush=True)
