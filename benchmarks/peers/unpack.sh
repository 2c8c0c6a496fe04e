#!/usr/bin/env bash
# Runs a command with the packages of pack.sh in reach. Needs gcc, and PyTorch 2.11 for CUDA 13.0.
#
#     benchmarks/peers/unpack.sh python3 -m benchmarks.run suite --peers nvfuser fusile
set -euo pipefail

archive=$(dirname "$0")/../../.peers/site.tar.xz
[[ $# -gt 0 ]] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
[[ -f $archive ]] || { echo "There is no $archive; run benchmarks/peers/pack.sh first." >&2; exit 1; }
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m tarfile --filter data --extract "$archive" "$site"

# nvFuser asks for NVRTC by the name that its wheel gave it.
nvrtc=$(python3 -c 'import nvidia; print(list(nvidia.__path__)[0])')/cu13/lib/libnvrtc.so.13
[[ -f $nvrtc ]] || { echo "There is no $nvrtc; install PyTorch for CUDA 13.0." >&2; exit 1; }
ln -s "$nvrtc" "$site/nvfuser_cu130_torch210.libs/libnvrtc-a49e67e8.so.13.0.88"

# The wheel links to a constructor of c10::MessageLogger that went away after PyTorch 2.10. Only logging
# calls it, so a definition that aborts is enough for the library to load.
gcc -x c -shared -fPIC -o "$site/message_logger.so" - <<'C'
#include <stdlib.h>
void _ZN3c1013MessageLoggerC1EPKciib(void) { abort(); }
C

PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} \
  LD_LIBRARY_PATH=$(dirname "$nvrtc")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
  LD_PRELOAD=$site/message_logger.so "$@"
