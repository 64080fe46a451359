# Sourced by tests/gpu.sh and tests/simulated-gpu.sh: builds for GPUs on a host that has no GPU and no CUDA libraries.
# It needs Linux, g++ and python3 with pip.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}

# fetch FOLDER PACKAGE...: installs Python packages into a folder, which is either whole or missing.
fetch() {
    [ ! -d "$1" ] || return 0
    echo "fetching ${*:2}" >&2
    mkdir -p "$(dirname "$1")"
    local partial
    partial=$(mktemp -d "$1.XXXXXX")
    python3 -m pip install --quiet --no-deps --target "$partial" "${@:2}" >&2 || { rm -r "$partial"; exit 1; }
    mv -T "$partial" "$1" 2> /dev/null || rm -r "$partial"
}

SIMULATED_NVCC=${SIMULATED_NVCC:-$(command -v nvcc || true)}
if [ -z "$SIMULATED_NVCC" ]; then
    fetch "$cache/girandole-nvcc-13.0.88" nvidia-{cuda-nvcc,cuda-crt,nvvm}==13.0.88 nvidia-cuda-runtime==13.0.96 \
        nvidia-cuda-cccl==13.0.85
    SIMULATED_NVCC=$cache/girandole-nvcc-13.0.88/nvidia/cu13/bin/nvcc
fi
export SIMULATED_NVCC NVCC=$root/tests/simulated-driver/nvcc CUDA_COMPUTE_CAP=80 CUDARC_CUDA_VERSION=13000

# The dependencies are shared with the CPU build. The programs get a folder of their own.
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
export CARGO_BUILD_BUILD_DIR=${CARGO_BUILD_BUILD_DIR:-$target} CARGO_TARGET_DIR=$target/simulated
cuda_build=(--manifest-path "$root/Cargo.toml" --workspace --features cuda)
# This keeps candle's kernels, some of which are left empty, apart from those of a user's own `cuda` build.
cuda_build+=(--config=profile.{dev,release}.package.candle-kernels.opt-level=2)
# The kernels' CPU backend and their launches run with Rust's checks here, which a plain dev build leaves out for speed.
cuda_build+=(--config=profile.dev.package.girandole-kernels.{debug-assertions,overflow-checks}=true)
# Counts of full-size models spend their time in these crates.
cuda_build+=(--config=profile.dev.package.girandole-{comm,models,runtime}.opt-level=1)

# Builds the simulated driver into $driver, under the names of the real libraries. Programs link to stubs that have those
# names and its functions, so the same program runs on it and on a GPU.
build_driver() {
    # The checksum has it built again on a processor with other instructions.
    cargo rustc --manifest-path "$root/Cargo.toml" --package simulated-driver -- -C codegen-units=1 \
        -C target-cpu=native -C metadata="$(rustc --print cfg -C target-cpu=native | cksum)"
    driver=$CARGO_TARGET_DIR/driver
    export LIBRARY_PATH=$CARGO_TARGET_DIR/stubs
    mkdir -p "$driver" "$LIBRARY_PATH"
    local built=$CARGO_TARGET_DIR/debug/libsimulated_driver.so library name version start
    for library in 'cuda 1 cu[A-Z]' 'cublas 13 cublas' 'curand 10 curand' 'nccl 2 nccl' {cudart,cublasLt,nvrtc}' 13 $'; do
        read -r name version start <<< "$library"
        [ "$driver/lib$name.so.$version" -ef "$built" ] || ln -sfr "$built" "$driver/lib$name.so.$version"
        [ "$built" -nt "$LIBRARY_PATH/lib$name.so" ] || continue
        nm -D --defined-only "$built" | awk -v start="^$start" '$3 ~ start { print "void " $3 "(void) {}" }' |
            cc -shared -fPIC -x c - -Wl,-soname,"lib$name.so.$version" -o "$LIBRARY_PATH/lib$name.so"
    done
}

# build_programs FOLDER [CARGO_FLAG...]: the command, the examples and the tests that run on a GPU.
build_programs() {
    mkdir -p "$1"
    local path name triton
    cargo build "${cuda_build[@]}" --example pipeline_gpt --example time_kernels --test conformance \
        --test simulated_gpu "${@:2}" --message-format json-render-diagnostics |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | while read -r path; do
        name=${path##*/}
        strip -o "$1/partial.$$" "$path"
        mv "$1/partial.$$" "$1/${name%-*}"
    done
    triton=$cache/girandole-triton-3.9.0-$(python3 -c 'import sys; print(sys.implementation.cache_tag)')
    python3 -c 'import triton' 2> /dev/null || fetch "$triton" triton==3.9.0
    PYTHONPATH=$triton python3 "$root/tests/simulated_gpu/values/triton_kernels.py" "$1"
}

# build_folder FOLDER [CARGO_FLAG...]: all that a GPU host needs, with `run` at its top.
build_folder() {
    build_programs "$1/programs" "${@:2}"
    (cd "$root" && cp -r --parents tests/gpu/*.py tests/gpu/ranks.sh tests/reference tests/reference-case.sh \
        benches/configs kernels/cuda "$1")
    LD_LIBRARY_PATH=$driver "$1/programs/conformance" --list nccl:: | sed -n 's/: test$//p' > "$1/programs/conformance.txt"
    mkdir -p "$1/libraries"
    cc -shared -fPIC -Wall -Werror "$root/tests/gpu/no_curand.c" -o "$1/libraries/libcurand.so.10"
    ln -sf tests/gpu/run.py "$1/run"
    python3 -B "$1/tests/gpu/variants.py" "$SIMULATED_NVCC"
}
