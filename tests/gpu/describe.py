"""Records what the host has, and fails if our programs cannot load their libraries."""

import subprocess
import sys

import torch
from host import LIBRARIES, PROGRAMS, environment, is_rehearsal, library_path, pytorchs_libraries, record

if __name__ == "__main__":
    found = pytorchs_libraries()
    record(torch=torch.__version__, libraries={name: str(found.get(name, "not in PyTorch")) for name in LIBRARIES})
    if not is_rehearsal():
        subprocess.run(["nvidia-smi"], check=False)
        card = torch.cuda.get_device_properties(0)
        record(card=card.name, count=torch.cuda.device_count(), mib=card.total_memory >> 20)
    # A rehearsal too finds out whether PyTorch's own libraries have all that the programs call.
    programs = [PROGRAMS / name for name in ["pipeline_gpt", "simulated_gpu", "conformance", "time_kernels"]]
    variables = environment(LD_LIBRARY_PATH=library_path(with_pytorchs=True))
    loaded = subprocess.check_output(["ldd", "-r", *programs], env=variables, text=True)
    print(loaded)
    if "not found" in loaded or "undefined symbol" in loaded:
        sys.exit("a library is missing: install PyTorch for CUDA 13, or put the library's folder on LD_LIBRARY_PATH")
