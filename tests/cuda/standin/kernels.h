// Runs the project's unchanged .cu sources on the CPU. Test-only.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <tuple>
#include <type_traits>
#include <utility>

#include "device.h"

struct Index {
    unsigned x, y, z;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

// Runs a block's threads one after the other, as fibers where they meet at a barrier.
class Block {
    static constexpr size_t STACK = 64 << 10;
    struct Fiber {
        jmp_buf place;
        std::unique_ptr<char[]> stack{new char[STACK]};
        bool ended = true;
    };
    static inline std::deque<Fiber> fibers;
    static inline jmp_buf scheduler;
    static inline Fiber* running;
    static inline const std::function<void()>* body;

    // Unlike swapcontext, this makes no system call.
    [[gnu::noinline]] static void swap(jmp_buf from, jmp_buf to) {
        if (!_setjmp(from)) _longjmp(to, 1);
    }

    // A fiber is made once, and then runs one thread each time that it has ended and is resumed.
    [[gnu::noinline]] static void add_fiber() {
        static ucontext_t context;
        running = &fibers.emplace_back();
        getcontext(&context);
        context.uc_stack = {running->stack.get(), 0, STACK};
        const auto loop = [] {
            while (true) {
                swap(running->place, scheduler);
                running->ended = false, (*body)(), running->ended = true;
            }
        };
        makecontext(&context, loop, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }

    // Returns whether the thread stopped at a barrier.
    static bool resume(unsigned thread) {
        while (fibers.size() <= thread) add_fiber();
        threadIdx.x = thread;
        running = &fibers[thread];
        swap(scheduler, running->place);
        running = nullptr;
        return !fibers[thread].ended;
    }

public:
    static void barrier() {
        require(running, "only some threads of a block reach a barrier");
        swap(running->place, scheduler);
    }

    // Thread 0 runs first, so a kernel in which it gathers the others' results fails without a barrier.
    static void run(const std::function<void()>& kernel) {
        body = &kernel;
        bool waiting = resume(0);
        if (!waiting) {
            for (threadIdx.x = blockDim.x - 1; threadIdx.x > 0; --threadIdx.x) kernel();
            return;
        }
        while (true) {
            for (unsigned thread = 1; thread < blockDim.x; ++thread) {
                require(resume(thread) == waiting, "only some threads of a block reach a barrier");
            }
            if (!waiting) return;
            waiting = resume(0);
        }
    }
};

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
inline void __syncthreads() { Block::barrier(); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// Made by run.sh: an #include of every .cu file, and a list of their kernels.
#include "sources.inc"

// Copies a launch's arguments, as the driver does, and checks the addresses among them.
using Binder = std::function<Operation(void**, Context*)>;

template <class T>
T argument(void* bytes, Context* context, std::vector<Use>& uses) {
    T value;
    memcpy(&value, bytes, sizeof value);
    if constexpr (std::is_pointer_v<T>) {
        if (value) {
            machine.check_range(value, 0, context);
            uses.push_back({value, !std::is_const_v<std::remove_pointer_t<T>>});
        }
    } else if constexpr (std::is_same_v<T, Rows>) {
        if (value.pulled) uses.push_back({value.pulled, false});
        if (value.ids) uses.push_back({value.ids, false});
    }
    return value;
}

template <class... Parameters>
Binder bind_kernel(void (*kernel)(Parameters...), const std::string& name) {
    return [=](void** arguments, Context* context) {
        Operation operation;
        const auto values = [&]<size_t... At>(std::index_sequence<At...>) {
            return std::tuple{argument<Parameters>(arguments[At], context, operation.uses)...};
        }(std::index_sequence_for<Parameters...>{});
        // A kernel reaches a table's rows through a list of segments. The check for races between
        // streams treats a use of any of them as a use of the first.
        const auto note_table = [&](const auto& value) {
            if constexpr (std::is_same_v<std::decay_t<decltype(value)>, Rows>) {
                if (!value.segments) return;
                machine.check_range(value.segments, 0, context);
                machine.expose(context);
                // Given `out`, its last argument, a merge leaves the table alone.
                const bool stores_sums = name == "table_merge" && *(void**)arguments[sizeof...(Parameters) - 1];
                const bool writes = name != "table_gather" && name != "table_read";
                if (machine.find(value.segments[0]) && !stores_sums) operation.uses.push_back({value.segments[0], writes});
            }
        };
        std::apply([&](const auto&... each) { (note_table(each), ...); }, values);
        operation.run = [=] { std::apply(kernel, values); };
        return operation;
    };
}

inline std::map<std::string, Binder> kernel_table = {
#define LISTED(name) {#name, bind_kernel(name, #name)},
#include "kernels.inc"
};
