#!/usr/bin/env bash
# Installs anynpu, vLLM and vllm-ascend into the active environment. See docs/serving.md.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

release=${1:-stable}
case $release in
  stable) vllm=0.23.0 plugin=0.23.0.post1 ;;
  newest) vllm=0.35.0 plugin=0.35.0rc1 ;;
  *) echo "$0: the release must be stable or newest, got $release" >&2; exit 2 ;;
esac
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} ]]; then
  echo "$0: activate a virtual environment first: this replaces its torch" >&2
  exit 2
fi
requirements=$here/vllm-$release.txt

python -m pip install -r "$requirements"
python -m pip install "$here/../..[triton]"
# Neither may compile kernels, and vllm-ascend's own requirements would replace anynpu and Triton.
VLLM_TARGET_DEVICE=empty python -m pip install --no-build-isolation --no-binary vllm \
  -r "$requirements" "vllm==$vllm"
# Its build records the chip that npu-smi names, so a wheel from pip's cache will not do.
COMPILE_CUSTOM_KERNELS=0 python -m pip install --no-build-isolation --no-binary vllm-ascend \
  --no-deps --no-cache-dir --force-reinstall "vllm-ascend==$plugin"
