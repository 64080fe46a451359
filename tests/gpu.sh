#!/bin/bash
# Checks and times the `cuda` build on real GPUs. docs/gpus.md says what the host needs, and what each part does.
#
#   tests/gpu.sh pack FILE.tar.xz   makes the archive for a GPU host, with no GPU. Unpack it there, and call ./run
#   tests/gpu.sh [ARGUMENT...]      builds the same here, and calls ./run with these arguments
set -euo pipefail
if [ "${1:-}" = pack ] && [[ $# != 2 || $2 != *.tar.xz ]]; then
    echo "usage: tests/gpu.sh pack FILE.tar.xz" >&2
    exit 2
fi
[ "${1:-}" != pack ] || [ -w "$(dirname "$2")" ] || { echo "$(dirname "$2") is no folder to write to" >&2; exit 2; }
. "$(dirname "$0")/gpu/build.sh"

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
build_driver
build_folder "$folder" --release
if [ "${1:-}" != pack ]; then
    "$folder/run" "$@"
    exit
fi
chmod 755 "$folder"
# The programs share most of their code, which a large dictionary finds.
tar --create --directory "$folder" --owner 0 --group 0 --sort name . | xz --lzma2=preset=3,dict=64MiB > "$2.partial"
bytes=$(stat --format %s "$2.partial")
((bytes <= 40 << 20)) || { echo "$2.partial has $bytes bytes, which is over 40 MiB" >&2; exit 1; }
mv "$2.partial" "$2"
echo "$2: $((bytes >> 20)) MiB"
