#!/usr/bin/env bash
# Test the CUDA code without a GPU: compile the kernels with NVIDIA's NVRTC, then run the whole
# end-to-end suite on the stand-in driver. Needs g++, pip and Open MPI. Arguments go to the test
# binaries.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
work=$root/target/cuda-standin

fetch() { python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$@"; }
# NVRTC, and the runtime's wheel for its cuda.h.
[[ -e $work/wheels/nvidia/cu13/include/cuda.h ]] || fetch "$work/wheels" 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*'
# For its nccl.h, and to see that the real library has what oxteam asks for.
[[ -e $work/nccl/nvidia/nccl/include/nccl.h ]] || fetch "$work/nccl" 'nvidia-nccl-cu13==2.32.*'

rm -rf "$work/messages"
mkdir -p "$work/lib" "$work/messages"
# Of the runtime's headers, nccl.h needs only these types.
for header in runtime fp16 bf16 fp8; do
  printf '%s\n' '#include <cuda.h>' 'typedef CUstream cudaStream_t;' 'typedef CUevent cudaEvent_t;' > "$work/cuda_$header.h"
done
mapfile -t sources < <(printf '%s\n' engine/src/device/cuda/common.cu engine/src/params/optimizer/optimizer.cu &&
  find engine/src -name '*.cu' ! -name common.cu ! -name optimizer.cu | sort)
printf '#include "%s"\n' "${sources[@]}" > "$work/sources.inc"
sed -n 's/^KERNEL \([a-z0-9_]*\)(.*/LISTED(\1)/p' "${sources[@]}" > "$work/kernels.inc"
g++ -std=c++20 -O2 -g -Wall -Werror -shared -fPIC -fno-strict-aliasing -fwrapv -U_FORTIFY_SOURCE -Wl,-Bsymbolic,-z,nodelete \
  -I "$root" -I "$work" -isystem "$work/wheels/nvidia/cu13/include" -isystem "$work/nccl/nvidia/nccl/include" \
  -o "$work/lib/libcuda.so" tests/cuda/standin/{standin,nccl}.cpp
ln -sf libcuda.so "$work/lib/libcublas.so"
ln -sf libcuda.so "$work/lib/libnccl.so.2"
g++ -std=c++20 -Wall -Werror -isystem "$work/wheels/nvidia/cu13/include" \
  -o "$work/selftest" tests/cuda/standin/selftest.cpp -L "$work/lib" -lcuda

# oxteam finds NVRTC as it would a user's wheel.
export PYTHONPATH=$work/wheels LD_LIBRARY_PATH=$work/lib OXTEAM_CACHE_DIR=$work/cache
export STANDIN_NCCL_DIR=$work/messages OXTEAM_TEST_REAL_NCCL=$work/nccl/nvidia/nccl/lib
"$work/selftest"
cargo test --locked --package oxteam-engine --lib -- --ignored "$@"
OXTEAM_TEST_DEVICE=cuda cargo test --locked --test e2e -- --include-ignored --skip mpi:: "$@"
