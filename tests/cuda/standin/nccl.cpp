// A stand-in for libnccl, on the stand-in driver's devices. Test-only.
//
// It is compiled against NVIDIA's nccl.h. Ranks may be threads or processes, so messages are files
// in STANDIN_NCCL_DIR. A call is only noted at first, and starts once its communicator has been
// polled. It then publishes its input, and queues the collecting of its output, which runs only when
// the host waits for the stream. Calls that do not match abort.

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <sstream>
#include <thread>

#include "device.h"

struct ncclComm {
    std::string id;
    int rank, size;
    Context* context;
    // The messages so far, by kind of traffic, sender and receiver.
    std::map<std::string, uint64_t> sent, received;
    // What it has published, which an abort takes back if it has not been collected.
    std::vector<std::string> published;
    // The host's part of its calls. Each gives ncclInProgress until it is done.
    std::deque<std::function<ncclResult_t()>> unfinished;
    // The thread whose local storage holds its last call, as in NCCL 2.21, until its next use.
    std::thread::id caller;
    int group = 0;
    ncclResult_t failure = ncclSuccess;
    bool is_polled = false, finalized = false, aborted = false;

    bool is_in_group_of(const ncclComm* other) const { return id == other->id && caller == other->caller; }

    std::string path_to(const char* traffic, int peer) { return next_path(sent, traffic, rank, peer); }
    std::string path_from(const char* traffic, int peer) { return next_path(received, traffic, peer, rank); }

    std::string next_path(std::map<std::string, uint64_t>& counts, const char* traffic, int from, int to) const {
        require(0 <= std::min(from, to) && std::max(from, to) < size, "NCCL is given a peer that does not exist");
        const std::string route = std::string(traffic) + "-" + std::to_string(from) + "-" + std::to_string(to);
        const char* folder = getenv("STANDIN_NCCL_DIR");
        require(folder, "STANDIN_NCCL_DIR is not set");
        return std::string(folder) + "/" + id + "-" + route + "-" + std::to_string(counts[route]++);
    }
};

namespace {

using Bytes = std::string;
// Makes a call's output from each sender's bytes.
using Combine = std::function<void(const std::vector<Bytes>&)>;

std::set<ncclComm*> communicators;
thread_local int open_groups = 0, groups_begun = 0;
thread_local bool group_has_calls = false;

void publish(const std::string& path, const std::string& signature, const void* bytes, size_t length) {
    std::ofstream file(path + ".draft", std::ios::binary);
    file << signature << '\n';
    require(file.write((const char*)bytes, length).flush().good(), "an NCCL message cannot be written");
    std::filesystem::rename(path + ".draft", path);
}

bool has_arrived(const std::string& path) { return std::filesystem::exists(path); }

// Fails if the sender has aborted since the message was seen.
bool collect(const std::string& path, const std::string& signature, Bytes& bytes) {
    std::ifstream file(path, std::ios::binary);
    std::string theirs;
    if (!std::getline(file, theirs)) return false;
    if (theirs != signature) violation("NCCL calls do not match: " + signature + " against " + theirs);
    bytes = (std::ostringstream() << file.rdbuf()).str();
    return std::filesystem::remove(path), true;
}

// Calls `use` with a value of the type. Sums of integers wrap around, as a GPU's do.
template <typename Use>
auto with_type(ncclDataType_t type, Use use) {
    switch (type) {
        case ncclUint8: return use(uint8_t{});
        case ncclInt32: return use(int32_t{});
        case ncclInt64: return use(int64_t{});
        case ncclUint64: return use(uint64_t{});
        case ncclFloat32: return use(float{});
        case ncclFloat64: return use(double{});
        default: violation("a type that the NCCL stand-in lacks");
    }
}

size_t bytes_of(size_t count, ncclDataType_t type) {
    return count * with_type(type, [](auto value) { return sizeof value; });
}

// The ranks are taken backwards, since NCCL promises no order.
Combine reduce(void* output, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    require(op == ncclSum || op == ncclProd || op == ncclMax || op == ncclMin, "a reduction that the NCCL stand-in lacks");
    return [=](const std::vector<Bytes>& parts) {
        with_type(type, [&]<typename T>(T) {
            for (size_t index = 0; index < count; ++index) {
                T result = ((const T*)parts.back().data())[first + index];
                for (auto part = parts.rbegin() + 1; part != parts.rend(); ++part) {
                    const T more = ((const T*)part->data())[first + index];
                    result = op == ncclSum ? result + more : op == ncclProd ? result * more : op == ncclMax ? std::max(result, more) : std::min(result, more);
                }
                ((T*)output)[index] = result;
            }
        });
    };
}

std::string sign(const char* call, size_t count, ncclDataType_t type, int detail = 0) {
    return std::string(call) + " of " + std::to_string(count) + " of type " + std::to_string(type) + ", " + std::to_string(detail);
}

// Notes a call of a non-blocking communicator.
ncclResult_t defer(ncclComm* comm, std::function<ncclResult_t()> work) {
    require(!comm->aborted && !comm->finalized, "a communicator is used after its end");
    require(comm->unfinished.empty() || open_groups > 0, "a communicator is used while its last call is in progress");
    const std::thread::id own = std::this_thread::get_id();
    require(comm->caller == std::thread::id() || comm->caller == own, "a communicator's last call is still held by another thread");
    for (const ncclComm* other : communicators) {
        const bool is_together = other == comm || (open_groups > 0 && other->group == groups_begun);
        require(other->caller != own || is_together, "a thread still holds another communicator's call");
    }
    comm->unfinished.push_back(std::move(work)), comm->is_polled = false, comm->caller = own, comm->group = groups_begun;
    return open_groups > 0 ? group_has_calls = true, ncclSuccess : ncclInProgress;
}

// Tells every rank this byte, and returns the work of waiting for theirs.
std::function<ncclResult_t()> greet(ncclComm* comm, const char* traffic, char own, const char* fault) {
    const std::string signature = "a communicator of " + std::to_string(comm->size);
    std::vector<std::string> paths;
    for (int peer = 0; peer < comm->size; ++peer) {
        publish(comm->path_to(traffic, peer), signature, &own, 1);
        paths.push_back(comm->path_from(traffic, peer));
    }
    return [=] {
        if (!std::ranges::all_of(paths, has_arrived) || setting(fault, 0)) return ncclInProgress;
        std::set<Bytes> distinct;
        Bytes theirs;
        for (const std::string& path : paths) collect(path, signature, theirs), distinct.insert(theirs);
        return distinct.size() == paths.size() ? ncclSuccess : ncclInvalidUsage;
    };
}

struct Call {
    ncclComm* comm;
    cudaStream_t stream_handle;
    const char* traffic;
    std::string signature;

    void send(const std::vector<int>& peers, const void* input, size_t bytes) const {
        Stream* stream = (Stream*)stream_handle;
        // A send runs at once, so the stream must hold no work that could still write its input. Only
        // NCCL's own calls may be pending.
        for (const Operation& earlier : stream->pending) require(bool(earlier.is_ready), "NCCL's input may not be written yet");
        if (bytes > 0) machine.check_range(input, bytes, comm->context), machine.check_order(stream, {input, false});
        machine.counts["nccl_bytes"] += bytes;
        for (const int peer : peers) publish(comm->published.emplace_back(comm->path_to(traffic, peer)), signature, input, bytes);
    }

    void receive(const std::vector<int>& peers, void* output, size_t bytes, Combine combine) const {
        if (bytes > 0) machine.check_range(output, bytes, comm->context);
        std::vector<std::string> paths;
        for (const int peer : peers) paths.push_back(comm->path_from(traffic, peer));
        Operation operation{[=, comm = comm, signature = signature] {
            if (comm->aborted) return;
            std::vector<Bytes> parts;
            bool is_whole = true;
            for (const std::string& path : paths) is_whole &= collect(path, signature, parts.emplace_back());
            if (bytes > 0 && is_whole) combine(parts);
            --comm->context->nccl_calls;
        }};
        operation.is_ready = [=, comm = comm] {
            return comm->aborted || (!setting("STANDIN_NCCL_STALLS", 0) && std::ranges::all_of(paths, has_arrived));
        };
        if (bytes > 0) operation.uses.push_back({output, true});
        machine.queue((Stream*)stream_handle, operation);
    }

    // The call is in flight from now until its stream has run it.
    ncclResult_t start(const char* kind, std::vector<int> to, const void* input, size_t sent, std::vector<int> from, void* output,
                       size_t received, Combine combine) const {
        LOCKED;
        Context* context = machine.usable((Stream*)stream_handle)->context;
        require(context == comm->context, "a communicator is used on another device");
        require(context->nccl_calls == 0 || context->communicator == comm, "two communicators have calls in flight on one device");
        context->communicator = comm, ++context->nccl_calls, ++machine.counts[kind];
        return defer(comm, [=, call = *this] {
            // The first transfer between two ranks has to connect them.
            if (to.size() + from.size() == 1 && setting("STANDIN_NCCL_NEVER_REACHES_PEERS", 0)) return ncclInProgress;
            return call.send(to, input, sent), call.receive(from, output, received, combine), ncclSuccess;
        });
    }

    ncclResult_t among_all(const void* input, size_t sent, void* output, size_t received, Combine combine) const {
        std::vector<int> all(comm->size);
        std::iota(all.begin(), all.end(), 0);
        return start("nccl_collectives", all, input, sent, all, output, received, combine);
    }
};

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t result) { return result == ncclInvalidUsage ? "invalid usage" : "an error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::random_device random;
    *id = {};
    // The random part comes last, so that an id that is cut short does not match.
    return snprintf(id->internal + NCCL_UNIQUE_ID_BYTES - 17, 17, "%08x%08x", random(), random()), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
    LOCKED;
    const bool has_key = config->size > offsetof(ncclConfig_t, blocking) && config->version >= NCCL_VERSION(2, 14, 0);
    require(config->magic == NCCL_API_MAGIC && has_key && config->blocking == 0, "a communicator is blocking, and so has no deadline");
    ncclComm* comm = *made = new ncclComm{id.internal + NCCL_UNIQUE_ID_BYTES - 17, rank, size, machine.current()};
    ++machine.communicators, communicators.insert(comm);
    return defer(comm, greet(comm, "hello", comm->context - machine.contexts, "STANDIN_NCCL_NEVER_CONNECTS"));
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
    LOCKED;
    require(!comm->aborted && open_groups == 0, "a communicator is polled after its end, or within a group");
    *state = std::exchange(comm->is_polled, true) || comm->unfinished.empty() ? ncclSuccess : ncclInProgress;
    // One thread may drive several ranks, whose calls all go on while it polls one.
    for (ncclComm* any : communicators) {
        if (any == comm ? *state == ncclInProgress : !any->is_in_group_of(comm)) continue;
        ncclResult_t result = ncclSuccess;
        while (!any->unfinished.empty() && any->failure == ncclSuccess && (result = any->unfinished.front()()) != ncclInProgress) {
            any->unfinished.pop_front(), any->failure = result;
        }
    }
    return *state = comm->failure != ncclSuccess || comm->unfinished.empty() ? comm->failure : ncclInProgress, ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
    LOCKED;
    require(!comm->aborted && comm->unfinished.empty(), "a communicator is counted after its end, or while a call is in progress");
    return comm->caller = {}, *count = comm->size, ncclSuccess;
}

// It ends once all ranks have called it.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    LOCKED;
    const ncclResult_t result = defer(comm, greet(comm, "goodbye", comm->rank, "STANDIN_NCCL_NEVER_CLOSES"));
    return comm->finalized = true, result;
}

// Communicators are never deleted, since queued work still points to them.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    LOCKED;
    require(comm->finalized && comm->unfinished.empty(), "a communicator is destroyed before it is finalized, which has no deadline");
    require(!std::exchange(comm->aborted, true), "a communicator is ended twice");
    return machine.wait_for_device(), communicators.erase(comm), --machine.communicators, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    LOCKED;
    require(!std::exchange(comm->aborted, true), "a communicator is ended twice");
    std::error_code is_collected;
    for (const std::string& path : comm->published) std::filesystem::remove(path, is_collected);
    if (comm->context->communicator == comm) comm->context->nccl_calls = 0;
    return communicators.erase(comm), --machine.communicators, ++machine.counts["nccl_aborts"], ncclSuccess;
}

ncclResult_t ncclGroupStart() { return groups_begun += open_groups++ == 0, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
    require(open_groups-- > 0, "no NCCL group is open");
    return open_groups == 0 && std::exchange(group_has_calls, false) ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    const size_t bytes = bytes_of(count, type);
    return Call{comm, stream, "all", sign("AllReduce", count, type, op)}.among_all(input, bytes, output, bytes, reduce(output, 0, count, type, op));
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    const size_t bytes = bytes_of(count, type);
    return Call{comm, stream, "all", sign("ReduceScatter", count, type, op)}.among_all(
        input, comm->size * bytes, output, bytes, reduce(output, comm->rank * count, count, type, op));
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    const size_t bytes = bytes_of(count, type);
    const Combine combine = [=](const std::vector<Bytes>& parts) { memcpy(output, parts.at(root).data(), bytes); };
    return Call{comm, stream, "all", sign("Broadcast", count, type, root)}.among_all(input, comm->rank == root ? bytes : 0, output, bytes, combine);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    const size_t bytes = bytes_of(count, type);
    const Combine combine = [=](const std::vector<Bytes>& parts) {
        for (size_t rank = 0; rank < parts.size(); ++rank) memcpy((char*)output + rank * bytes, parts[rank].data(), bytes);
    };
    return Call{comm, stream, "all", sign("AllGather", count, type)}.among_all(input, bytes, output, comm->size * bytes, combine);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    require(peer != comm->rank || open_groups > 0, "a rank sends to itself outside a group");
    return Call{comm, stream, "pair", sign("Send", count, type)}.start("nccl_sends", {peer}, input, bytes_of(count, type), {}, nullptr, 0, {});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    const size_t bytes = bytes_of(count, type);
    const Combine combine = [=](const std::vector<Bytes>& parts) { memcpy(output, parts[0].data(), bytes); };
    return Call{comm, stream, "pair", sign("Send", count, type)}.start("nccl_receives", {}, nullptr, 0, {peer}, output, bytes, combine);
}

}  // extern "C"
