// A stand-in for libcuda that runs on the CPU as up to four devices. Test-only: it shows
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
    // The host needs the results of these even when it is only being timed.
    bool groups_ids;
    bool rebuilds_index;
    uint64_t launches = 0;
};

struct Graph {
    Context* context;
    std::vector<Operation> operations;
};

size_t device_count() { return setting("STANDIN_DEVICES", 2); }
size_t device_bytes() { return setting("STANDIN_MEMORY", 4'000'000'000); }
Stream* stream_of(CUstream stream) { return machine.usable((Stream*)stream); }

CUresult queue(Stream* stream, Operation operation) {
    return machine.queue(stream, std::move(operation)) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

Stream* uncaptured(CUstream handle) {
    require(!stream_of(handle)->capture, "a stream is waited on, or joined to an event, during its capture");
    return stream_of(handle);
}

CUresult copy(CUstream handle, const char* kind, void* to, Context* to_context, const void* from, Context* from_context, size_t bytes) {
    Stream* stream = stream_of(handle);
    Operation operation{[=] { memcpy(to, from, bytes); }};
    for (const auto& [address, context, writes] : {std::tuple{(const void*)to, to_context, true}, {from, from_context, false}}) {
        // Only pageable host memory is in no allocation.
        if (!context && !machine.find(address)) continue;
        machine.check_range(address, bytes, context);
        operation.uses.push_back({address, writes});
    }
    machine.count(stream, kind);
    return queue(stream, operation);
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

CUresult cuGetErrorName(CUresult code, const char** name) {
#define NAMED(code) {code, #code}
    static const std::map<int, const char*> NAMES = {NAMED(CUDA_ERROR_NO_DEVICE), NAMED(CUDA_ERROR_OUT_OF_MEMORY), NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)};
    return *name = NAMES.count(code) ? NAMES.at(code) : nullptr, *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// NVRTC asks the driver for its cache through this.
CUresult cuGetExportTable(const void** table, const CUuuid*) { return *table = nullptr, CUDA_ERROR_NOT_SUPPORTED; }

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

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    require(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, "an unknown attribute");
    const unsigned capability = machine.contexts[device].capability();
    return *value = major ? capability / 10 : capability % 10, CUDA_SUCCESS;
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

CUresult cuCtxSynchronize() {
    LOCKED;
    return machine.wait_for_device(), CUDA_SUCCESS;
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
    return queue(stream, {[=] { std::fill_n((unsigned*)address, words, bits); }, {{(void*)address, true}}});
}

// Streams are never deleted, since events and vector clocks still point to them.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
    LOCKED;
    require(flags == CU_STREAM_NON_BLOCKING, "a stream would synchronise with the default one");
    ++machine.counts["streams"];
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

CUresult cuEventQuery(CUevent handle) {
    LOCKED;
    const Event* event = (Event*)handle;
    return !event->stream || event->stream->done >= event->count ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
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
    // The architecture is in the header's flags, one byte further on from version 8 of the format.
    if ((unsigned char)bytes[48 + (bytes[8] >= 8)] != context->capability()) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    machine.wait_for_device();
    return *module = (CUmodule) new Module{context, bytes}, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    LOCKED;
    return machine.wait_for_device(), delete (Module*)module, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    const Module* module = (Module*)handle;
    const bool compiled = module->image.find(".text." + std::string(name) + '\0') != std::string::npos;
    if (!compiled || !kernel_table.count(name)) return CUDA_ERROR_NOT_FOUND;
    const std::string_view text = name;
    const bool groups_ids = text.starts_with("ids_") || text.starts_with("sort_") || text == "sum_earlier_rows";
    return *function = (CUfunction) new Function{module->context, &kernel_table.at(name), groups_ids, text == "table_retain"}, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream_handle, void** arguments, void** extra) {
    LOCKED;
    Function* function = (Function*)handle;
    Stream* stream = stream_of(stream_handle);
    require(function->context == stream->context, "a kernel is launched in another context than its own");
    require(grid_x > 0 && grid_x < 1u << 31 && grid_y > 0 && grid_y <= 65535 && block_x > 0 && block_x <= BLOCK, "a bad launch size");
    require(grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0 && !extra, "a kind of launch that the stand-in lacks");
    Operation operation = (*function->bind)(arguments, stream->context);
    operation.run = [=, thread = operation.run] {
        const auto grid = [&] { Block::run_grid(grid_x, grid_y, block_x, thread); };
        // Kernels with no more than a thread for each row give the scores that the host ranks.
        if (TIMES_HOST && !function->groups_ids && (uint64_t)grid_x * grid_y > 64) return;
        // Isolation is slow, so only each kernel's first launches get it, and then ever fewer.
        if (++function->launches < 16 || std::has_single_bit(function->launches)) machine.isolate(function->context, grid); else grid();
    };
    // A newer driver may return a code that this one's header lacks.
    if (const size_t code = setting("STANDIN_LAUNCHES_FAIL_WITH", 0)) return (CUresult)code;
    machine.count(stream, "launches");
    ++machine.counts["kernels_on_" + std::to_string(stream->context - machine.contexts)];
    machine.counts["index_rebuilds"] += function->rebuilds_index;
    return queue(stream, operation);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    LOCKED;
    require(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "a capture would forbid other threads' calls");
    uncaptured(stream)->capture = new std::vector<Operation>;
    machine.capturing_streams.insert(stream_of(stream));
    // As if other code in the process waited for the device during that many captures.
    stream_of(stream)->capture_is_invalid = machine.counts["broken_captures"] < setting("STANDIN_BREAKS_CAPTURES", 0);
    return Machine::capturing = true, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    LOCKED;
    Stream* stream = stream_of(handle);
    require(stream->capture && Machine::capturing, "a capture ends that this thread did not begin");
    const bool is_invalid = stream->capture_is_invalid;
    *graph = is_invalid ? nullptr : (CUgraph) new Graph{stream->context, *stream->capture};
    delete std::exchange(stream->capture, nullptr);
    machine.capturing_streams.erase(stream), ++machine.counts[is_invalid ? "broken_captures" : "captures"];
    return Machine::capturing = false, is_invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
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
    // The processor time outside the stand-in since the first graph: of all threads, and of those that queue work.
    if (TIMES_HOST) {
        const uint64_t own = machine.own_nanoseconds + nanoseconds(CLOCK_THREAD_CPUTIME_ID) - locked.start;
        const uint64_t host = nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - own, thread = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - own;
        static const uint64_t host_at_first = host;
        thread_local uint64_t thread_before = thread;
        machine.counts["host_nanoseconds"] = host - host_at_first;
        machine.counts["stream_nanoseconds"] += thread - std::exchange(thread_before, thread);
    }
    return ++machine.counts["graph_launches"], CUDA_SUCCESS;
}

}  // extern "C"
