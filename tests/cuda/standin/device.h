// The stand-in's devices: memory, streams and the checks on both. Test-only.
//
// Nothing runs when it is queued. Work runs only when the host waits for it, and then no more than
// that wait needs, so a missing synchronisation reads poison or stale data. Any misuse aborts.
#pragma once

#include <sys/mman.h>
#include <time.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

[[noreturn]] inline void violation(const std::string& what) {
    fprintf(stderr, "CUDA stand-in: %s\n", what.c_str());
    abort();
}

inline void require(bool holds, const char* what) {
    if (!holds) violation(what);
}

inline size_t setting(const char* name, size_t otherwise) {
    const char* value = getenv(name);
    return value ? strtoull(value, nullptr, 10) : otherwise;
}

inline const bool TIMES_HOST = setting("STANDIN_TIMES_HOST", 0);

struct Context {
    int references = 0;
    size_t bytes = 0;
    // The communicator that has calls in flight here, and their number.
    const void* communicator = nullptr;
    size_t nccl_calls = 0;

    // Device 0 is sm_80 or what STANDIN_CAPABILITY says, and the others are sm_90.
    unsigned capability() const;
};

struct Stream;
// A vector clock: for each stream, how many of its operations are known to happen before this point.
using Clock = std::map<const Stream*, uint64_t>;

struct Allocation {
    char* start;
    size_t bytes;
    Context* context;  // Null for pinned host memory.
    char* mapping;
    size_t mapped;
    Clock reads, writes;
};

struct Use {
    const void* address;
    bool writes;
};

// A kernel, copy or product, or a wait for another stream.
struct Operation {
    std::function<void()> run;
    std::vector<Use> uses;
    Stream* awaited = nullptr;
    uint64_t awaited_count = 0;
    // Set for work that needs other ranks. It says whether their messages have arrived.
    std::function<bool()> is_ready;
};

struct Stream {
    Context* context;
    std::deque<Operation> pending;
    uint64_t queued = 0, done = 0;
    Clock clock;
    std::vector<Operation>* capture = nullptr;
    bool capture_is_invalid = false, destroyed = false;

    bool can_run() const { return !pending.empty() && (!pending.front().is_ready || pending.front().is_ready()); }
};

struct Event {
    Context* context;
    bool timed;
    Stream* stream = nullptr;
    uint64_t count = 0;
    Clock clock;
};

struct Machine {
    static constexpr size_t PAGE = 4096, LARGE = 4 << 20;
    // A NaN as a float and as a double, and far out of range as an index.
    static constexpr uint32_t POISON = 0xFFFBFFFB;

    std::mutex lock;
    Context contexts[4];
    size_t communicators = 0;
    std::map<const char*, Allocation> allocations;
    std::map<std::string, uint64_t> counts;
    std::set<Stream*> capturing_streams;
    // With STANDIN_TIMES_HOST, the processor time that has been spent in the stand-in.
    uint64_t own_nanoseconds = 0;
    bool initialised = false;

    static inline thread_local std::vector<Context*> stack;
    static inline thread_local bool capturing = false;

    ~Machine() {
        const char* path = getenv("STANDIN_LOG");
        FILE* log = path ? fopen(path, "w") : nullptr;
        if (!log) return;
        size_t leaked = allocations.size() + communicators;
        for (const Context& context : contexts) leaked += context.references;
        fprintf(log, "{\"leaked\": %zu", leaked);
        for (const auto& [name, count] : counts) fprintf(log, ", \"%s\": %llu", name.c_str(), (unsigned long long)count);
        fprintf(log, "}\n");
        fclose(log);
    }

    Context* current() {
        require(!stack.empty() && stack.back()->references > 0, "no live context is current");
        return stack.back();
    }

    Stream* usable(Stream* stream) {
        require(stream && !stream->destroyed, "the default stream, or a destroyed one, is used");
        require(stream->context == current(), "a stream is used under another context than its own");
        return stream;
    }

    // Any call that allocates or frees may do this. NVIDIA's rules are that it invalidates a capture,
    // and that it can deadlock with an NCCL call in flight.
    void wait_for_device() {
        for (const Context& context : contexts) require(context.nccl_calls == 0, "a call waits for the device while NCCL is in flight");
        for (Stream* stream : capturing_streams) stream->capture_is_invalid |= stream->context == current();
    }

    Allocation* find(const void* address) {
        auto after = allocations.upper_bound((const char*)address);
        if (after == allocations.begin()) return nullptr;
        Allocation& found = std::prev(after)->second;
        return (const char*)address <= found.start + found.bytes ? &found : nullptr;
    }

    void check_range(const void* address, size_t bytes, Context* context) {
        const Allocation* found = find(address);
        require(found, "an address is in no allocation");
        require(found->context == context, "memory is used under another context than its own");
        require((const char*)address + bytes <= found->start + found->bytes, "an access runs past its allocation");
    }

    // The memory ends as near to a guard page as its alignment allows, so that an overrun faults.
    char* allocate(size_t bytes, Context* context) {
        require(bytes > 0 && !capturing, "an allocation is empty, or made during a capture");
        wait_for_device();
        const size_t padded = (bytes + 255) / 256 * 256, mapped = (padded + PAGE - 1) / PAGE * PAGE;
        char* mapping = (char*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(mapping != MAP_FAILED, "the host is out of memory");
        mprotect(mapping + mapped, PAGE, PROT_NONE);
        char* start = mapping + mapped - padded;
        // Tests use only the start of a large allocation. Timing the host skips most kernels, and wants zeros.
        const size_t poisoned = TIMES_HOST ? 0 : bytes < LARGE ? bytes / 4 : LARGE / 64;
        std::fill_n((uint32_t*)start, poisoned, POISON);
        std::fill((uint32_t*)start + bytes / 4, (uint32_t*)(mapping + mapped), POISON);
        allocations[start] = {start, bytes, context, mapping, mapped, {}, {}};
        ++counts["allocations"];
        return start;
    }

    size_t release(const void* address, Context* context) {
        const auto found = allocations.find((const char*)address);
        require(found != allocations.end() && found->second.context == context && !capturing, "a bad free");
        wait_for_device();
        const Allocation memory = found->second;
        for (const Clock& clock : {memory.reads, memory.writes}) {
            for (const auto& [stream, count] : clock) require(stream->done >= count, "memory is freed while queued work uses it");
        }
        for (auto* word = (uint32_t*)(memory.start + (memory.bytes + 3) / 4 * 4); (char*)word < memory.mapping + memory.mapped; ++word) {
            require(*word == POISON, "a kernel wrote past an allocation");
        }
        munmap(memory.mapping, memory.mapped + PAGE);
        allocations.erase(found);
        return memory.bytes;
    }

    // Runs a kernel while the memory of other devices is inaccessible, so that touching it is a segfault.
    void isolate(Context* context, const std::function<void()>& kernel) {
        const auto protect = [&](int access) {
            for (const auto& [_, memory] : allocations) {
                if (memory.context && memory.context != context) mprotect(memory.mapping, memory.mapped, access);
            }
        };
        protect(PROT_NONE), kernel(), protect(PROT_READ | PROT_WRITE);
    }

    // Two streams' unfinished uses of one allocation, one of them a write, must be ordered by events.
    void check_order(Stream* stream, const Use& use) {
        Allocation* memory = find(use.address);
        require(memory, "queued work uses freed memory");
        const auto after_all_of = [&](const Clock& earlier) {
            for (const auto& [other, count] : earlier) {
                require(other == stream || other->done >= count || stream->clock[other] >= count, "two streams race for an allocation");
            }
        };
        after_all_of(memory->writes);
        if (use.writes) after_all_of(memory->reads);
        (use.writes ? memory->writes : memory->reads)[stream] = stream->queued;
    }

    // Fails if the stream's capture has been invalidated.
    bool queue(Stream* stream, Operation operation) {
        if (stream->capture) return stream->capture->push_back(std::move(operation)), !stream->capture_is_invalid;
        stream->clock[stream] = ++stream->queued;
        for (const Use& use : operation.uses) check_order(stream, use);
        return stream->pending.push_back(std::move(operation)), true;
    }

    // Counts a call that the host makes. Calls that are only captured into a graph do not count.
    void count(const Stream* stream, const char* what) {
        if (!stream->capture) ++counts[what];
    }

    void run_until(Stream* stream, uint64_t count) {
        while (stream->done < count) {
            require(stream->can_run(), "the host waits for NCCL with no deadline");
            const Operation operation = std::move(stream->pending.front());
            stream->pending.pop_front();
            if (operation.awaited) {
                run_until(operation.awaited, operation.awaited_count);
            } else {
                operation.run();
            }
            ++stream->done;
        }
    }
};

inline Machine machine;

inline unsigned Context::capability() const { return this == machine.contexts ? setting("STANDIN_CAPABILITY", 80) : 90; }

inline uint64_t nanoseconds(clockid_t clock) {
    timespec time;
    return clock_gettime(clock, &time), time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

// Holds the machine's lock for one call.
struct Locked {
    const std::lock_guard<std::mutex> guard{machine.lock};
    const uint64_t start = TIMES_HOST ? nanoseconds(CLOCK_THREAD_CPUTIME_ID) : 0;

    ~Locked() { machine.own_nanoseconds += TIMES_HOST ? nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start : 0; }
};

#define LOCKED const Locked locked
