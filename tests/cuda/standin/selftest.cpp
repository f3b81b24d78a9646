// Shows that the stand-in is as strict as the tests need: each misuse must end its process.

#include <cuda.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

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
    for (CUstream* stream : {&first, &second}) cuStreamCreate(stream, CU_STREAM_NON_BLOCKING);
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

void proper_use() {
    write_seven(), cuEventRecord(event, first), cuStreamWaitEvent(second, event, 0);
    download(second), cuStreamSynchronize(second), expect(7), cuMemFree(memory);
}

void use_on_other_device() {
    CUstream stream;
    cuCtxPushCurrent(contexts[1]), cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), download(stream);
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
