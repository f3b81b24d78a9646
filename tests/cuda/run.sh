#!/usr/bin/env bash
# Test the CUDA code without a GPU: compile the kernels with NVIDIA's NVRTC, then run the whole
# end-to-end suite on the stand-in driver. Needs g++, pip and Open MPI. Arguments go to the test
# binaries, except that with --build-only it ends once the stand-in is built.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
work=$root/target/cuda-standin

fetch() { python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$@"; }
# NVRTC, and the runtime's wheel for its cuda.h.
[[ -e $work/wheels/nvidia/cu13/include/cuda.h ]] || fetch "$work/wheels" 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*'
[[ -e $work/wheels12/nvidia/cuda_nvrtc ]] || fetch "$work/wheels12" 'nvidia-cuda-nvrtc-cu12==12.0.*'
# To see that the real libraries have what oxteam asks for.
[[ -e $work/cublas/nvidia/cu13 ]] || fetch "$work/cublas" 'nvidia-cublas==13.0.*' 'nvidia-cublas-cu12==12.0.*'
# For its nccl.h, and to see that the real library has what oxteam asks for.
[[ -e $work/nccl/nvidia/nccl/include/nccl.h ]] || fetch "$work/nccl" 'nvidia-nccl-cu13==2.32.*'

rm -rf "$work/lib" "$work/messages"
mkdir -p "$work/lib" "$work/messages"
# Of the runtime's headers, nccl.h needs only these types.
for header in runtime fp16 bf16 fp8; do
  printf '%s\n' '#include <cuda.h>' 'typedef CUstream cudaStream_t;' 'typedef CUevent cudaEvent_t;' > "$work/cuda_$header.h"
done
# The sources that others build on come first, in the order of `cuda_sources`.
first=(engine/src/{device/cuda/{common,sort},params/optimizer/optimizer,params/table/gpu/{table,update}}.cu)
mapfile -t sources < <({ printf '%s\n' "${first[@]}" && find engine/src -name '*.cu' | sort; } | awk '!seen[$0]++')
printf '#include "%s"\n' "${sources[@]}" > "$work/sources.inc"
sed -n 's/^KERNEL \([a-z0-9_]*\)(.*/LISTED(\1)/p' "${sources[@]}" > "$work/kernels.inc"
compile=(g++ -std=c++20 -Wall -Werror -Wno-unknown-pragmas -U_FORTIFY_SOURCE -I "$root" -I "$work"
  -isystem "$work/wheels/nvidia/cu13/include" -isystem "$work/nccl/nvidia/nccl/include")
# A misaligned load of a vector ends a kernel, as it would on a GPU.
"${compile[@]}" -O2 -g -shared -fPIC -fno-strict-aliasing -fwrapv -ffp-contract=off -ftree-vectorize -fvect-cost-model=cheap \
  -fsanitize=alignment -fsanitize-undefined-trap-on-error -Wl,-Bsymbolic,-z,nodelete \
  -o "$work/lib/libcuda.so.1" tests/cuda/standin/{standin,cublas,nccl}.cpp
for name in libcublas.so.12 libcublas.so.13 libnccl.so.2; do ln -s libcuda.so.1 "$work/lib/$name"; done
"${compile[@]}" -o "$work/selftest" tests/cuda/standin/selftest.cpp -L "$work/lib" -l:libcuda.so.1
[[ ${1-} != --build-only ]] || exit 0

# oxteam finds NVRTC and cuBLAS as it would a user's wheels.
PYTHONPATH=$work/cublas cargo test --locked --lib -- --ignored the_real_libraries
export PYTHONPATH=$work/wheels:$work/wheels12 LD_LIBRARY_PATH=$work/lib OXTEAM_CACHE_DIR=$work/cache
export STANDIN_NCCL_DIR=$work/messages OXTEAM_TEST_REAL_NCCL=$work/nccl/nvidia/nccl/lib
"$work/selftest"
cargo test --locked --lib -- --ignored --skip the_real_libraries "$@"
OXTEAM_TEST_DEVICE=cuda cargo test --locked --test e2e -- --include-ignored --skip mpi:: --skip s3:: "$@"
