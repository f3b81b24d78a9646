// A stand-in for libnccl, on the stand-in driver's devices. Test-only.
//
// It is compiled against NVIDIA's nccl.h. Ranks may be threads or processes, so messages are files
// in STANDIN_NCCL_DIR. A call publishes its input at once, and queues the collecting of its output,
// which runs only when the host waits for the stream. Calls that do not match abort.

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

#include "device.h"

struct ncclComm {
    std::string id;
    int rank, size;
    Context* context;
    // The messages so far, by kind of traffic, sender and receiver.
    std::map<std::string, uint64_t> sent, received;
    bool aborted = false;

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

thread_local int open_groups = 0;

void publish(const std::string& path, const std::string& signature, const void* bytes, size_t length) {
    std::ofstream file(path + ".draft", std::ios::binary);
    file << signature << '\n';
    require(file.write((const char*)bytes, length).flush().good(), "an NCCL message cannot be written");
    std::filesystem::rename(path + ".draft", path);
}

bool has_arrived(const std::string& path) { return std::filesystem::exists(path); }

Bytes collect(const std::string& path, const std::string& signature) {
    std::ifstream file(path, std::ios::binary);
    std::string theirs;
    std::getline(file, theirs);
    if (theirs != signature) violation("NCCL calls do not match: " + signature + " against " + theirs);
    Bytes bytes(std::filesystem::file_size(path) - theirs.size() - 1, 0);
    file.read(bytes.data(), bytes.size());
    std::filesystem::remove(path);
    return bytes;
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

struct Call {
    ncclComm* comm;
    cudaStream_t stream_handle;
    const char* traffic;
    std::string signature;

    Stream* stream() const {
        Stream* stream = machine.usable((Stream*)stream_handle);
        require(!comm->aborted && stream->context == comm->context, "a communicator is used after its end, or on another device");
        return stream;
    }

    void send(const std::vector<int>& peers, const void* input, size_t bytes) const {
        if (bytes > 0) machine.check_range(input, bytes, comm->context);
        Operation operation{[=, this] {
            for (const int peer : peers) publish(comm->path_to(traffic, peer), signature, input, bytes);
        }};
        if (bytes > 0) operation.uses.push_back({input, false});
        machine.counts["nccl_bytes"] += bytes;
        // A send runs at once, so the stream must hold no work that could still write its input. Only
        // receives of the same NCCL group may be pending.
        Stream* queue = stream();
        for (const Operation& earlier : queue->pending) require(bool(earlier.is_ready), "NCCL's input may not be written yet");
        for (const Use& use : operation.uses) machine.check_order(queue, use);
        machine.expose(comm->context);
        operation.run();
    }

    void receive(const std::vector<int>& peers, void* output, size_t bytes, Combine combine) const {
        if (bytes > 0) machine.check_range(output, bytes, comm->context);
        std::vector<std::string> paths;
        for (const int peer : peers) paths.push_back(comm->path_from(traffic, peer));
        Operation operation{[=, comm = comm, signature = signature] {
            if (comm->aborted) return;
            std::vector<Bytes> parts;
            for (const std::string& path : paths) parts.push_back(collect(path, signature));
            if (bytes > 0) combine(parts);
        }};
        operation.is_ready = [=, comm = comm] {
            return comm->aborted || (!setting("STANDIN_NCCL_STALLS", 0) && std::ranges::all_of(paths, has_arrived));
        };
        if (bytes > 0) operation.uses.push_back({output, true});
        machine.queue(stream(), operation);
    }

    ncclResult_t among_all(const void* input, size_t sent, void* output, size_t received, Combine combine) const {
        LOCKED;
        std::vector<int> all;
        for (int rank = 0; rank < comm->size; ++rank) all.push_back(rank);
        ++machine.counts["nccl_collectives"];
        return send(all, input, sent), receive(all, output, received, combine), ncclSuccess;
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

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
    ncclComm* comm = new ncclComm{id.internal + NCCL_UNIQUE_ID_BYTES - 17, rank, size};
    {
        LOCKED;
        comm->context = machine.current();
    }
    const char device = comm->context - machine.contexts;
    const std::string signature = "a communicator of " + std::to_string(size);
    for (int peer = 0; peer < size; ++peer) publish(comm->path_to("hello", peer), signature, &device, 1);
    std::string devices;
    for (int peer = 0; peer < size; ++peer) {
        const std::string path = comm->path_from("hello", peer);
        while (!has_arrived(path) || setting("STANDIN_NCCL_NEVER_CONNECTS", 0)) usleep(200);
        devices += collect(path, signature);
    }
    std::ranges::sort(devices);
    if (std::ranges::adjacent_find(devices) != devices.end()) return delete comm, ncclInvalidUsage;
    LOCKED;
    return ++machine.communicators, *made = comm, ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t* made, int size, const int* devices) {
    LOCKED;
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    for (int rank = 0; rank < size; ++rank) {
        if (std::count(devices, devices + size, devices[rank]) > 1) return ncclInvalidUsage;
        made[rank] = new ncclComm{id.internal + NCCL_UNIQUE_ID_BYTES - 17, rank, size, &machine.contexts[devices[rank]]};
    }
    return machine.communicators += size, ncclSuccess;
}

// Communicators are never deleted, since queued work still points to them.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    LOCKED;
    require(!std::exchange(comm->aborted, true), "a communicator is ended twice");
    return --machine.communicators, ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    LOCKED;
    require(!comm->aborted, "a communicator is used after its end");
    return *error = ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++open_groups, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return require(open_groups-- > 0, "no NCCL group is open"), ncclSuccess; }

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
    LOCKED;
    require(peer != comm->rank || open_groups > 0, "a rank sends to itself outside a group");
    ++machine.counts["nccl_sends"];
    return Call{comm, stream, "pair", sign("Send", count, type)}.send({peer}, input, bytes_of(count, type)), ncclSuccess;
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    LOCKED;
    const size_t bytes = bytes_of(count, type);
    const Combine combine = [=](const std::vector<Bytes>& parts) { memcpy(output, parts[0].data(), bytes); };
    return Call{comm, stream, "pair", sign("Send", count, type)}.receive({peer}, output, bytes, combine), ncclSuccess;
}

}  // extern "C"
