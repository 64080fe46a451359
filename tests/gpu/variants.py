"""Builds flash attention in other tile sizes, a folder for each set: `variants.py NVCC`.

`GIRANDOLE_KERNELS=FOLDER` then has any of our programs run them. To try more on a GPU host, add a set and call this again.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from host import ROOT

# By the widest head: M and STEP of the forward pass, of that by queries, and of that by keys.
SETS = {
    "a": {64: ["2, 32", "2, 64", "1, 64"], 128: ["1, 64", "2, 32", "1, 64"], 256: ["1, 16", "1, 16", "1, 16"]},
    "b": {64: ["1, 128", "1, 64", "1, 32"], 128: ["2, 64", "2, 16", "1, 16"]},
}
PASSES = ["forward", "backward_queries", "backward_keys"]


def build(nvcc: str, name: str) -> None:
    folder = ROOT / "variants" / name
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(ROOT / "kernels" / "cuda", Path(scratch) / "cuda")
        tiles = (source / "flash_tiles.cuh").read_text()
        for width, sizes in SETS[name].items():
            tiles = re.sub(rf"FLASH\(\w+, {width},.*\n", "", tiles)
            tiles += "".join(f"FLASH({own}, {width}, {size})\n" for own, size in zip(PASSES, sizes, strict=True))
        (source / "flash_tiles.cuh").write_text(tiles)
        flags = ["-std=c++17", "-arch=compute_80", "--ptx", "-o", str(folder / "flash_attention.ptx")]
        subprocess.run([nvcc, *flags, source / "flash_attention.cu"], check=True)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(build, sys.argv[1]), SETS))
