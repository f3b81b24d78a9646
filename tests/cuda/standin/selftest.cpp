// Shows that the stand-in is as strict as the tests need: each misuse must end its process.

#include <cuda.h>
#include <nccl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "threads.h"

extern "C" int cublasCreate_v2(void**), cublasDestroy_v2(void*);

namespace {

CUcontext contexts[2];
CUstream first, second;
CUevent event;
CUdeviceptr memory;
unsigned* pinned;

void set_up() {
    cuInit(0);
    for (int device : {0, 1}) cuDevicePrimaryCtxRetain(&contexts[device], device);
    cuCtxPushCurrent(contexts[0]);
    for (CUstream* stream : {&first, &second}) cuStreamCreateWithPriority(stream, CU_STREAM_NON_BLOCKING, 0);
    cuEventCreate(&event, 0);
    cuMemAlloc(&memory, 16);
    cuMemHostAlloc((void**)&pinned, 16, 0);
    *pinned = 0;
}

void write_seven() { cuMemsetD32Async(memory, 7, 4, first); }
void download(CUstream stream) { cuMemcpyDtoHAsync(pinned, memory, 16, stream); }

void expect(unsigned value) {
    if (*pinned != value) abort();
}

void on_other_thread(void (*work)()) {
    std::thread([=] { cuCtxPushCurrent(contexts[0]), work(); }).join();
}

void capture_during(void (*work)()) {
    CUgraph graph;
    cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), on_other_thread(work);
    if (cuStreamEndCapture(first, &graph) != CUDA_SUCCESS) abort();
}

void destroy_cublas() {
    void* handle;
    cublasCreate_v2(&handle), cublasDestroy_v2(handle);
}

void poll(ncclComm_t comm) {
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress;) ncclCommGetAsyncError(comm, &state);
    int ranks;
    ncclCommCount(comm, &ranks);
}

ncclComm_t connect(int blocking = 0) {
    ncclComm_t comm;
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking, ncclGetUniqueId(&id), ncclCommInitRankConfig(&comm, 1, id, 0, &config);
    return poll(comm), comm;
}

void sum(ncclComm_t comm) { ncclAllReduce((void*)memory, (void*)memory, 4, ncclFloat32, ncclSum, comm, first); }

// Rank 1 sends and then closes, before rank 0 receives.
void send_and_close(ncclResult_t (*close)(ncclComm_t)) {
    ncclComm_t comms[2];
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    CUstream stream;
    CUdeviceptr sent;
    config.blocking = 0, ncclGetUniqueId(&id), ncclGroupStart(), ncclCommInitRankConfig(&comms[0], 2, id, 0, &config);
    cuCtxPushCurrent(contexts[1]), ncclCommInitRankConfig(&comms[1], 2, id, 1, &config), ncclGroupEnd(), poll(comms[0]), poll(comms[1]);
    cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), cuMemAlloc(&sent, 4);
    ncclSend((void*)sent, 1, ncclFloat32, 0, comms[1], stream), poll(comms[1]), cuStreamSynchronize(stream), std::thread(close, comms[1]).join();
    cuCtxPushCurrent(contexts[0]), ncclRecv((void*)memory, 1, ncclFloat32, 1, comms[0], first), poll(comms[0]), cuStreamSynchronize(first);
}

// Each lane passes its number to its neighbour through shared memory.
void pass_along(bool synchronizes) {
    Block::run_grid(1, 1, 32, [=] {
        __shared__ unsigned passed[32];
        passed[threadIdx.x] = threadIdx.x;
        if (synchronizes) __syncwarp(~0u);
        if (passed[threadIdx.x ^ 1] != __shfl_xor_sync(~0u, threadIdx.x, 1)) abort();
    });
}

void count_on_order_of_blocks(bool ascending) {
    unsigned blocks = 0;
    Block::run_grid(100, 1, 1, [&] {
        if (blockIdx.x != (ascending ? blocks++ : 99 - blocks++)) abort();
    });
}

void proper_use() {
    pass_along(true), capture_during([] { cuStreamSynchronize(second); }), send_and_close(ncclCommFinalize);
    write_seven(), cuEventRecord(event, first), cuStreamWaitEvent(second, event, 0);
    download(second), cuStreamSynchronize(second), expect(7);
    ncclComm_t comm = connect();
    sum(comm), poll(comm), cuStreamSynchronize(first), ncclCommFinalize(comm), poll(comm), ncclCommDestroy(comm), cuMemFree(memory);
}

void use_on_other_device() {
    CUstream stream;
    cuCtxPushCurrent(contexts[1]), cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), download(stream);
}

const std::pair<const char*, void (*)()> MISUSES[] = {
    {"counting on fresh memory", [] { download(first), cuStreamSynchronize(first), expect(0); }},
    {"reading before a wait", [] { write_seven(), download(first), expect(7); }},
    {"waiting for too early an event", [] { write_seven(), cuEventRecord(event, first), download(first), cuEventSynchronize(event), expect(7); }},
    {"two streams with no event between", [] { write_seven(), download(second); }},
    {"a copy past the end", [] { cuMemcpyDtoHAsync(pinned, memory + 4, 16, first); }},
    {"freeing too early", [] { write_seven(), cuMemFree(memory); }},
    {"a stream under another context", [] { cuCtxPushCurrent(contexts[1]), write_seven(); }},
    {"memory under another context", use_on_other_device},
    {"allocating in a capture", [] { cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), cuMemAlloc(&memory, 4); }},
    {"another thread's wait for the device in a capture", [] { capture_during([] { cuCtxSynchronize(); }); }},
    {"another thread's cublasDestroy in a capture", [] { capture_during(destroy_cublas); }},
    {"a blocking communicator", [] { connect(1); }},
    {"two communicators in flight", [] { ncclComm_t a = connect(), b = connect(); sum(a), poll(a), sum(b); }},
    {"freeing while NCCL is in flight", [] { sum(connect()), cuMemFreeHost(pinned); }},
    {"a call before the last one has been polled", [] { ncclComm_t comm = connect(); sum(comm), sum(comm); }},
    {"closing two communicators outside a group", [] { ncclComm_t a = connect(), b = connect(); ncclCommFinalize(a), ncclCommFinalize(b); }},
    {"destroying without finalizing", [] { ncclCommDestroy(connect()); }},
    {"counting on a send that was aborted", [] { send_and_close(ncclCommAbort); }},
    {"counting on lanes that move in step", [] { pass_along(false); }},
    {"a shuffle that some lanes miss", [] { Block::run_grid(1, 1, 32, [] { if (threadIdx.x) __shfl_sync(~0u, 1, 1); }); }},
    {"a shuffle from outside its mask", [] { Block::run_grid(1, 1, 1, [] { __shfl_sync(1u, 1, 1); }); }},
    {"counting on ascending blocks", [] { count_on_order_of_blocks(true); }},
    {"counting on descending blocks", [] { count_on_order_of_blocks(false); }},
};

bool survives(void (*use)()) {
    if (fork() == 0) {
        const rlimit no_core_file{};
        setrlimit(RLIMIT_CORE, &no_core_file), close(STDERR_FILENO), set_up(), use(), _exit(0);
    }
    int status;
    wait(&status);
    return status == 0;
}

}  // namespace

int main() {
    int failed = !survives(proper_use);
    if (failed) puts("the stand-in refuses proper use");
    for (const auto& [name, misuse] : MISUSES) {
        if (survives(misuse)) printf("the stand-in allows %s\n", name), ++failed;
    }
    printf("stand-in: %d passed, %d failed\n", 1 + (int)(sizeof MISUSES / sizeof *MISUSES) - failed, failed);
    return failed > 0;
}
