#!/usr/bin/env bash
# Run the tests that reach unsafe code under AddressSanitizer: the kernels, huge pages, MPI, and CUDA
# and NCCL on their stand-ins. Arguments choose among the stand-in's end-to-end tests.
set -euo pipefail
cd "$(dirname "$0")/.."
export RUSTUP_TOOLCHAIN=nightly RUSTFLAGS=-Zsanitizer=address
# With a target named, build scripts are left as they are.
CARGO_BUILD_TARGET=$(rustc --print host-tuple)
# MPI keeps memory to the end, and some tests ask for more than there is.
export CARGO_BUILD_TARGET ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
# UCX, under MPICH, would patch the memory calls that the sanitizer has replaced, and crash.
export UCX_MEM_EVENTS=no

cargo test --locked --no-fail-fast --lib --test conformance
cargo test --locked --test e2e -- --ignored mpi::
tests/cuda/run.sh "$@"
