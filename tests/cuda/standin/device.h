// The stand-in's devices: memory, streams and the checks on both. Test-only.
//
// Nothing runs when it is queued. Work runs only when the host waits for it, and then no more than
// that wait needs, so a missing synchronisation reads poison or stale data. Any misuse aborts.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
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

struct Context {
    int references = 0;
    size_t bytes = 0;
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
    bool crosses_devices = false;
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
    bool destroyed = false;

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
    static constexpr size_t PAGE = 4096;
    // A NaN as a float and as a double, and far out of range as an index.
    static constexpr uint32_t POISON = 0xFFFBFFFB;

    std::mutex lock;
    Context contexts[4];
    size_t communicators = 0;
    std::map<const char*, Allocation> allocations;
    std::map<std::string, uint64_t> counts;
    // The device whose memory is accessible, or null for all. Touching another's memory is a segfault.
    Context* exposed = nullptr;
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
        const size_t padded = (bytes + 255) / 256 * 256, mapped = (padded + PAGE - 1) / PAGE * PAGE;
        char* mapping = (char*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(mapping != MAP_FAILED, "the host is out of memory");
        mprotect(mapping + mapped, PAGE, PROT_NONE);
        // Huge pages make `expose` many times quicker.
        madvise(mapping, mapped, MADV_HUGEPAGE);
        std::fill((uint32_t*)mapping, (uint32_t*)(mapping + mapped), POISON);
        if (context && exposed && exposed != context) mprotect(mapping, mapped, PROT_NONE);
        char* start = mapping + mapped - padded;
        allocations[start] = {start, bytes, context, mapping, mapped, {}, {}};
        ++counts["allocations"];
        return start;
    }

    size_t release(const void* address, Context* context) {
        const auto found = allocations.find((const char*)address);
        require(found != allocations.end() && found->second.context == context && !capturing, "a bad free");
        const Allocation memory = found->second;
        for (const Clock& clock : {memory.reads, memory.writes}) {
            for (const auto& [stream, count] : clock) require(stream->done >= count, "memory is freed while queued work uses it");
        }
        mprotect(memory.mapping, memory.mapped, PROT_READ);
        for (auto* word = (uint32_t*)(memory.start + (memory.bytes + 3) / 4 * 4); (char*)word < memory.mapping + memory.mapped; ++word) {
            require(*word == POISON, "a kernel wrote past an allocation");
        }
        munmap(memory.mapping, memory.mapped + PAGE);
        allocations.erase(found);
        return memory.bytes;
    }

    // Makes this device's memory accessible, and that of the others inaccessible.
    void expose(Context* context) {
        if (exposed == context) return;
        exposed = context;
        for (const auto& [_, memory] : allocations) {
            if (!memory.context) continue;
            mprotect(memory.mapping, memory.mapped, !context || memory.context == context ? PROT_READ | PROT_WRITE : PROT_NONE);
        }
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

    void queue(Stream* stream, Operation operation) {
        if (stream->capture) return stream->capture->push_back(std::move(operation));
        stream->clock[stream] = ++stream->queued;
        for (const Use& use : operation.uses) check_order(stream, use);
        stream->pending.push_back(std::move(operation));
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
                expose(operation.crosses_devices ? nullptr : stream->context);
                operation.run();
            }
            ++stream->done;
        }
    }
};

inline Machine machine;

#define LOCKED const std::lock_guard guard(machine.lock)
