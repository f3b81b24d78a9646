// Runs a kernel's threads on the CPU, with the barriers, warp-level calls and atomics of CUDA. Test-only.
//
// As on a GPU from Volta on, the lanes of a warp move in step only where they say so. Blocks, and
// threads between their meetings, run in an order that STANDIN_SEED decides.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <bit>
#include <numeric>

#include "device.h"

struct Index {
    unsigned x, y, z;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

// A number below `limit`.
inline uint64_t draw(uint64_t limit) {
    static uint64_t state = setting("STANDIN_SEED", 1);
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 32) * limit >> 32;
}

// The numbers below `count`, from a random one in random steps.
class Shuffle {
    uint64_t count, at, step;

public:
    explicit Shuffle(uint64_t count) : count(count), at(draw(count)), step(draw(count)) {
        while (std::gcd(step, count) != 1) ++step;
    }

    uint64_t next() {
        for (at += step; at >= count;) at -= count;
        return at;
    }
};

extern "C" char __start_shared_memory[], __stop_shared_memory[];

class Block {
public:
    enum Call { SYNC, SHUFFLE, BALLOT, MATCH };

private:
    static constexpr size_t STACK = 64 << 10;
    struct Fiber {
        jmp_buf place;
        std::unique_ptr<char[]> stack{new char[STACK]};
        unsigned thread;
    };
    // A thread's part in a warp-level call.
    struct Lane {
        Fiber* fiber;
        Call call;
        unsigned mask, source;
        uint64_t value, result;
    };
    static inline std::deque<Fiber> fibers;
    static inline std::vector<Fiber*> idle, ready, at_barrier;
    static inline Lane lanes[1024];
    static inline unsigned waiting_lanes[32], unstarted, unended;
    static inline Shuffle order{1};
    static inline jmp_buf scheduler;
    static inline Fiber* running;
    static inline const std::function<void()>* body;

    // Unlike swapcontext, this makes no system call.
    [[gnu::noinline]] static void swap(jmp_buf from, jmp_buf to) {
        if (!_setjmp(from)) _longjmp(to, 1);
    }

    static void suspend() { swap(running->place, scheduler); }

    // A fiber runs one thread after another, so a kernel whose threads never meet needs only one.
    [[gnu::noinline]] static void add_fiber() {
        static ucontext_t context;
        running = &fibers.emplace_back();
        getcontext(&context);
        context.uc_stack = {running->stack.get(), 0, STACK};
        const auto loop = [] {
            while (true) {
                idle.push_back(running), suspend();
                while (unstarted > 0) {
                    --unstarted, running->thread = threadIdx.x = order.next();
                    (*body)(), --unended;
                }
            }
        };
        makecontext(&context, loop, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }

    static Fiber* take(std::vector<Fiber*>& from, size_t place) {
        Fiber* fiber = std::exchange(from[place], from.back());
        return from.pop_back(), fiber;
    }

    static void finish_call(Lane* warp, unsigned mask) {
        const auto each = [&](auto work) {
            for (unsigned rest = mask; rest; rest &= rest - 1) work(warp[std::countr_zero(rest)], rest & -rest);
        };
        unsigned votes = 0;
        each([&](const Lane& lane, unsigned bit) { votes |= lane.value ? bit : 0; });
        each([&](Lane& lane, unsigned) {
            lane.result = lane.call == BALLOT ? votes : 0;
            if (lane.call == SHUFFLE) {
                require(mask >> lane.source & 1, "a shuffle reads a lane that takes no part");
                lane.result = warp[lane.source].value;
            } else if (lane.call == MATCH) {
                each([&](const Lane& other, unsigned bit) { lane.result |= other.value == lane.value ? bit : 0; });
            }
            ready.push_back(lane.fiber);
        });
    }

public:
    static void barrier() {
        at_barrier.push_back(running);
        if (at_barrier.size() == blockDim.x) ready.swap(at_barrier);
        suspend();
    }

    // Waits until all lanes of the mask have made the same call with the same mask.
    static uint64_t meet(Call call, unsigned mask, uint64_t value, unsigned source = 0) {
        static uint64_t& calls = machine.counts["warp_calls"];
        const unsigned own = (++calls, threadIdx.x % 32);
        Lane* warp = &lanes[threadIdx.x - own];
        require(mask >> own & 1, "a lane is not in the mask of its own call");
        warp[own] = {running, call, mask, source % 32, value, 0};
        unsigned& waiting = waiting_lanes[threadIdx.x / 32];
        bool is_complete = ((waiting |= 1u << own) & mask) == mask;
        for (unsigned rest = mask; rest && is_complete; rest &= rest - 1) {
            is_complete = warp[std::countr_zero(rest)].mask == mask && warp[std::countr_zero(rest)].call == call;
        }
        if (is_complete) waiting &= ~mask, finish_call(warp, mask);
        return suspend(), warp[own].result;
    }

    // Now and then lets other threads run.
    static void yield() {
        if (draw(4) == 0) ready.push_back(running), suspend();
    }

    static void run(const std::function<void()>& kernel) {
        std::fill((uint32_t*)__start_shared_memory, (uint32_t*)__stop_shared_memory, Machine::POISON);
        body = &kernel, unstarted = unended = blockDim.x, order = Shuffle(blockDim.x);
        while (unended > 0) {
            require(unstarted > 0 || !ready.empty(), "only some threads reach a barrier or a warp-level call");
            const bool starts = ready.empty() || (unstarted > 0 && draw(2));
            if (starts && idle.empty()) add_fiber();
            running = starts ? take(idle, 0) : take(ready, draw(ready.size()));
            threadIdx.x = running->thread;
            swap(scheduler, running->place);
        }
    }

    static void run_grid(unsigned width, unsigned height, unsigned threads, const std::function<void()>& kernel) {
        gridDim = {width, height, 1}, blockDim = {threads, 1, 1};
        Shuffle blocks((uint64_t)width * height);
        for (uint64_t left = (uint64_t)width * height; left > 0; --left) {
            const uint64_t block = blocks.next();
            blockIdx = {(unsigned)(block % width), (unsigned)(block / width), 0};
            run(kernel);
        }
    }
};

#define __global__
#define __device__
#define __grid_constant__ &
#define __shared__ static __attribute__((section("shared_memory")))
#define __launch_bounds__(threads, blocks)

inline void __syncthreads() { Block::barrier(); }
inline void __syncwarp(unsigned mask) { Block::meet(Block::SYNC, mask, 0); }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return Block::meet(Block::BALLOT, mask, vote); }
inline unsigned __match_any_sync(unsigned mask, unsigned value) { return Block::meet(Block::MATCH, mask, value); }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned source) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = Block::meet(Block::SHUFFLE, mask, bits, source);
    return memcpy(&value, &bits, sizeof value), value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}

template <class T, class Change>
T atomically(T* place, Change change) {
    Block::yield();
    const T old = std::exchange(*place, change(*place));
    return Block::yield(), old;
}

template <class T>
T atomicAdd(T* place, T value) { return atomically(place, [=](T old) { return old + value; }); }
inline unsigned atomicSub(unsigned* place, unsigned value) { return atomicAdd(place, -value); }
inline unsigned atomicExch(unsigned* place, unsigned value) { return atomically(place, [=](unsigned) { return value; }); }

inline unsigned atomicCAS(unsigned* place, unsigned expected, unsigned value) {
    return atomically(place, [=](unsigned old) { return old == expected ? value : old; });
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned min(unsigned a, unsigned b) { return std::min(a, b); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
