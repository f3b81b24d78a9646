// A stand-in for libcuda and libcublas that runs on the CPU as up to four devices. Test-only: it shows
// whether the host code and the kernels are right, and says nothing about speed.
//
// It is compiled against NVIDIA's cuda.h, so each function has the driver's own signature.

#include <cuda.h>

#include "kernels.h"

namespace {

struct Module {
    Context* context;
    std::string image;
};

struct Function {
    Context* context;
    const Binder* bind;
};

struct Graph {
    Context* context;
    std::vector<Operation> operations;
};

size_t device_count() { return setting("STANDIN_DEVICES", 2); }
size_t device_bytes() { return setting("STANDIN_MEMORY", 4'000'000'000); }
Stream* stream_of(CUstream stream) { return machine.usable((Stream*)stream); }

Stream* uncaptured(CUstream handle) {
    require(!stream_of(handle)->capture, "a stream is waited on, or joined to an event, during its capture");
    return stream_of(handle);
}

CUresult copy(CUstream handle, const char* kind, void* to, Context* to_context, const void* from, Context* from_context, size_t bytes) {
    Stream* stream = stream_of(handle);
    Operation operation{[=] { memcpy(to, from, bytes); }};
    operation.crosses_devices = to_context && from_context && to_context != from_context;
    for (const auto& [address, context, writes] : {std::tuple{(const void*)to, to_context, true}, {from, from_context, false}}) {
        // Only pageable host memory is in no allocation.
        if (!context && !machine.find(address)) continue;
        machine.check_range(address, bytes, context);
        operation.uses.push_back({address, writes});
    }
    machine.count(stream, kind);
    machine.queue(stream, operation);
    return CUDA_SUCCESS;
}

// The size of a cubin, whose ELF header tables come last.
size_t image_size(const char* image) {
    const auto field = [&](size_t at, size_t bytes) {
        uint64_t value = 0;
        memcpy(&value, image + at, bytes);
        return value;
    };
    return std::max(field(32, 8) + field(54, 2) * field(56, 2), field(40, 8) + field(58, 2) * field(60, 2));
}

}  // namespace

extern "C" {

CUresult cuDriverGetVersion(int* version) { return *version = setting("STANDIN_DRIVER_VERSION", 13000), CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
    LOCKED;
    require(flags == 0, "cuInit takes no flags");
    machine.initialised = device_count() > 0;
    return machine.initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int* count) {
    LOCKED;
    return *count = device_count(), machine.initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    LOCKED;
    require(machine.initialised && (size_t)ordinal < device_count(), "no such device");
    return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice device) { return snprintf(name, room, "Stand-in %d", device), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = device_bytes(), CUDA_SUCCESS; }

// Device 0 is sm_80, and the others are sm_90.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    require(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, "an unknown attribute");
    return *value = major ? 8 + (device > 0) : 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    LOCKED;
    ++machine.contexts[device].references;
    return *context = (CUcontext)&machine.contexts[device], CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    LOCKED;
    Context& context = machine.contexts[device];
    require(--context.references > 0 || (context.references == 0 && context.bytes == 0), "a context is released while in use");
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return Machine::stack.push_back((Context*)context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* context) {
    require(!Machine::stack.empty(), "no context to pop");
    *context = (CUcontext)Machine::stack.back();
    return Machine::stack.pop_back(), CUDA_SUCCESS;
}

// The devices have no peer access, so that a kernel's use of another's memory is an error.
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    LOCKED;
    require((Context*)peer != machine.current() && flags == 0, "a context is made its own peer");
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    LOCKED;
    return *total = device_bytes(), *free = *total - machine.current()->bytes, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    LOCKED;
    Context* context = machine.current();
    if (bytes > device_bytes() - context->bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    context->bytes += bytes;
    return *address = (CUdeviceptr)machine.allocate(bytes, context), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    LOCKED;
    return machine.current()->bytes -= machine.release((void*)address, machine.current()), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    LOCKED;
    machine.current();
    return *address = machine.allocate(bytes, nullptr), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    LOCKED;
    return machine.release(address, nullptr), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    LOCKED;
    machine.counts["bytes_up"] += bytes;
    return copy(stream, machine.find(from) ? "uploads" : "pageable_copies", (void*)to, machine.current(), from, nullptr, bytes);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    LOCKED;
    machine.counts["bytes_down"] += bytes;
    return copy(stream, machine.find(to) ? "downloads" : "pageable_copies", to, nullptr, (void*)from, machine.current(), bytes);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    LOCKED;
    return copy(stream, "device_copies", (void*)to, machine.current(), (void*)from, machine.current(), bytes);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t bytes, CUstream stream) {
    LOCKED;
    return copy(stream, "peer_copies", (void*)to, (Context*)to_context, (void*)from, (Context*)from_context, bytes);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned bits, size_t words, CUstream handle) {
    LOCKED;
    Stream* stream = stream_of(handle);
    require(address % 4 == 0, "a misaligned memset");
    machine.check_range((void*)address, 4 * words, stream->context);
    machine.count(stream, "launches");
    machine.queue(stream, {[=] { std::fill_n((unsigned*)address, words, bits); }, {{(void*)address, true}}});
    return CUDA_SUCCESS;
}

// Streams are never deleted, since events and vector clocks still point to them.
CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    LOCKED;
    require(flags == CU_STREAM_NON_BLOCKING, "a stream would synchronise with the default one");
    return *stream = (CUstream) new Stream{machine.current()}, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    LOCKED;
    require(uncaptured(stream)->pending.empty(), "a stream is destroyed with work on it");
    return uncaptured(stream)->destroyed = true, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    LOCKED;
    Stream* stream = uncaptured(handle);
    ++machine.counts["stream_waits"];
    return machine.run_until(stream, stream->queued), CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle) {
    LOCKED;
    Stream* stream = uncaptured(handle);
    while (stream->can_run()) machine.run_until(stream, stream->done + 1);
    return stream->pending.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    LOCKED;
    ++machine.counts["allocations"];
    return *event = (CUevent) new Event{machine.current(), !(flags & CU_EVENT_DISABLE_TIMING)}, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return delete (Event*)event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
    LOCKED;
    Event* event = (Event*)handle;
    Stream* stream = uncaptured(stream_handle);
    require(event->context == stream->context, "an event is recorded in another context than its own");
    event->stream = stream, event->count = stream->queued, event->clock = stream->clock;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned) {
    LOCKED;
    const Event* event = (Event*)handle;
    Stream* stream = uncaptured(stream_handle);
    if (!event->stream) return CUDA_SUCCESS;
    for (const auto& [other, count] : event->clock) {
        if (other->done < count) stream->clock[other] = std::max(stream->clock[other], count);
    }
    return machine.queue(stream, {.awaited = event->stream, .awaited_count = event->count}), CUDA_SUCCESS;
}

// A wait that leaves the event's stream with nothing to do is a drain: the device then idles.
CUresult cuEventSynchronize(CUevent handle) {
    LOCKED;
    const Event* event = (Event*)handle;
    require(!Machine::capturing, "the host waits during a capture");
    if (!event->stream || event->stream->done >= event->count) return CUDA_SUCCESS;
    ++machine.counts[event->count == event->stream->queued ? "draining_waits" : "event_waits"];
    return machine.run_until(event->stream, event->count), CUDA_SUCCESS;
}

// The name that drivers have always exported, which cuda.h maps to a newer one.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent first, CUevent second) {
    LOCKED;
    const Event *start = (Event*)first, *end = (Event*)second;
    require(start->timed && end->timed && start->stream && start->stream == end->stream, "these events cannot be timed");
    // A microsecond per operation, which is no measure of anything.
    *milliseconds = 1e-3f * (end->count - start->count);
    return end->stream->done >= end->count ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    LOCKED;
    Context* context = machine.current();
    if (memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
    const std::string bytes((const char*)image, image_size((const char*)image));
    if (bytes.find(context == machine.contexts ? "sm_80" : "sm_90") == std::string::npos) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    return *module = (CUmodule) new Module{context, bytes}, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return delete (Module*)module, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    const Module* module = (Module*)handle;
    const bool compiled = module->image.find(".text." + std::string(name) + '\0') != std::string::npos;
    if (!compiled || !kernel_table.count(name)) return CUDA_ERROR_NOT_FOUND;
    return *function = (CUfunction) new Function{module->context, &kernel_table.at(name)}, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream_handle, void** arguments, void** extra) {
    LOCKED;
    const Function* function = (Function*)handle;
    Stream* stream = stream_of(stream_handle);
    require(function->context == stream->context, "a kernel is launched in another context than its own");
    require(grid_x > 0 && grid_x < 1u << 31 && grid_y > 0 && grid_y <= 65535 && block_x > 0 && block_x <= 1024, "a bad launch size");
    require(grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0 && !extra, "a kind of launch that the stand-in lacks");
    Operation operation = (*function->bind)(arguments, stream->context);
    // Blocks run backwards, so that a kernel that relies on their order fails.
    operation.run = [=, thread = operation.run] {
        gridDim = {grid_x, grid_y, 1}, blockDim = {block_x, 1, 1};
        for (blockIdx.y = grid_y; blockIdx.y-- > 0;) {
            for (blockIdx.x = grid_x; blockIdx.x-- > 0;) Block::run(thread);
        }
    };
    machine.count(stream, "launches");
    ++machine.counts["kernels_on_" + std::to_string(stream->context - machine.contexts)];
    return machine.queue(stream, operation), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    LOCKED;
    require(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "a capture would forbid other threads' calls");
    uncaptured(stream)->capture = new std::vector<Operation>;
    return Machine::capturing = true, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    LOCKED;
    Stream* stream = stream_of(handle);
    require(stream->capture && Machine::capturing, "a capture ends that this thread did not begin");
    *graph = (CUgraph) new Graph{stream->context, *stream->capture};
    delete std::exchange(stream->capture, nullptr);
    ++machine.counts["captures"];
    return Machine::capturing = false, CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    return *executable = (CUgraphExec) new Graph(*(Graph*)graph), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete (Graph*)graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete (Graph*)graph, CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    LOCKED;
    Stream* stream = uncaptured(handle);
    require(((Graph*)executable)->context == stream->context, "a graph is launched in another context than its own");
    for (const Operation& operation : ((Graph*)executable)->operations) machine.queue(stream, operation);
    return ++machine.counts["graph_launches"], CUDA_SUCCESS;
}

// cuBLAS. Status 0 is success, and operation 1 is the transpose.

struct Blas {
    Context* context;
    CUstream stream = nullptr;
    void* workspace = nullptr;
    bool tf32 = false;
};

int cublasGetProperty(int property, int* value) { return *value = property == 0 ? 13 : 0, 0; }

int cublasCreate_v2(Blas** blas) {
    LOCKED;
    return *blas = new Blas{machine.current()}, 0;
}

int cublasDestroy_v2(Blas* blas) { return delete blas, 0; }

// As in cuBLAS, this forgets the workspace.
int cublasSetStream_v2(Blas* blas, CUstream stream) { return blas->stream = stream, blas->workspace = nullptr, 0; }

int cublasSetWorkspace_v2(Blas* blas, void* workspace, size_t bytes) {
    LOCKED;
    machine.check_range(workspace, bytes, blas->context);
    return blas->workspace = workspace, 0;
}

int cublasSetMathMode(Blas* blas, int mode) { return blas->tf32 = mode == 3, 0; }

int cublasSgemm_v2(Blas* blas, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha_at, const float* a, int lda,
                   const float* b, int ldb, const float* beta_at, float* c, int ldc) {
    LOCKED;
    Stream* stream = stream_of(blas->stream);
    require(blas->context == stream->context && blas->workspace, "cuBLAS runs in another context, or would allocate");
    const auto check = [&](const float* matrix, bool transposed, int rows, int columns, int leading) {
        if (transposed) std::swap(rows, columns);
        require(rows > 0 && columns > 0 && leading >= rows, "a bad matrix size");
        machine.check_range(matrix, 4 * ((size_t)leading * (columns - 1) + rows), stream->context);
    };
    check(a, transpose_a, m, k, lda), check(b, transpose_b, k, n, ldb), check(c, false, m, n, ldc);
    const float alpha = *alpha_at, beta = *beta_at;
    const unsigned kept_bits = blas->tf32 ? ~0x1FFFu : ~0u;
    const auto multiply = [=] {
        const auto at = [=](const float* x, bool transposed, size_t leading, size_t row, size_t column) {
            return __uint_as_float(kept_bits & __float_as_uint(transposed ? x[row * leading + column] : x[column * leading + row]));
        };
        for (size_t j = 0; j < (size_t)n; ++j) {
            for (size_t i = 0; i < (size_t)m; ++i) {
                float sum = 0;
                for (size_t l = 0; l < (size_t)k; ++l) sum += at(a, transpose_a, lda, i, l) * at(b, transpose_b, ldb, l, j);
                c[j * ldc + i] = alpha * sum + (beta == 0 ? 0 : beta * c[j * ldc + i]);
            }
        }
    };
    machine.count(stream, "launches");
    return machine.queue(stream, {multiply, {{a, false}, {b, false}, {c, true}, {blas->workspace, true}}}), 0;
}

}  // extern "C"
