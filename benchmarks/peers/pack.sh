#!/usr/bin/env bash
# Gathers nvFuser, Thunder and Liger into .peers/site.tar.xz (30 MB), to be copied with the checkout to a GPU
# machine that has no network. They are built for Python 3.12 on x86-64 and CUDA 13. See unpack.sh.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(
  nvfuser-cu130-torch210==0.2.36.dev20260301
  lightning-thunder==0.2.7.dev20260201
  liger-kernel==0.8.7
  dill lightning-utilities looseversion opt-einsum optree # what Thunder needs besides PyTorch's own dependencies
)
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

python3 -m pip install --quiet --target "$site" --no-deps --no-compile --only-binary=:all: \
  --implementation cp --python-version 3.12 \
  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 "${packages[@]}"

# nvFuser's NVRTC (109 MB) is the release that PyTorch brings, and its C++ headers are not used at run time.
mkdir -p .peers
XZ_OPT="-3 --threads=0" tar --create --xz --file .peers/site.tar.xz --directory "$site" \
  --exclude='*.libs/libnvrtc*' --exclude=./nvfuser_common/include .
