// The project's unchanged .cu sources, and what each launch of them reads and writes. Test-only.
#pragma once

#include <math.h>

#include <tuple>
#include <type_traits>
#include <utility>

#include "threads.h"

// Made by run.sh: an #include of every .cu file, and a list of their kernels.
#include "sources.inc"

// Copies a launch's arguments, as the driver does, and checks the addresses among them.
using Binder = std::function<Operation(void**, Context*)>;

// The check for races between streams takes a table's header for all of the table.
template <class T>
T argument(void* bytes, const std::string& kernel, Context* context, std::vector<Use>& uses) {
    T value;
    memcpy((void*)&value, bytes, sizeof value);
    const auto note = [&](const void* address, bool writes) {
        if (address) machine.check_range(address, 0, context), uses.push_back({address, writes});
    };
    if constexpr (std::is_pointer_v<T>) {
        note(value, !std::is_const_v<std::remove_pointer_t<T>>);
    } else if constexpr (std::is_same_v<T, Grouping>) {
        note(value.ids, true), note(value.keys, true);
    } else if constexpr (std::is_same_v<T, Parts>) {
        note(value.ids, false), note(value.lookups, false), note(value.loss, false), note(value.slots, true);
        const bool writes = kernel.starts_with("table_update") || kernel == "table_write";
        for (const Part& part : value.of) note(part.table, writes), note(part.count * part.dim > 0 ? part.values : nullptr, true);
    }
    return value;
}

template <class... Parameters>
Binder bind_kernel(void (*kernel)(Parameters...), const std::string& name) {
    static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
    return [=](void** arguments, Context* context) {
        Operation operation;
        const auto values = [&]<size_t... At>(std::index_sequence<At...>) {
            return std::tuple{argument<std::decay_t<Parameters>>(arguments[At], name, context, operation.uses)...};
        }(std::index_sequence_for<Parameters...>{});
        operation.run = [=] { std::apply(kernel, values); };
        return operation;
    };
}

inline std::map<std::string, Binder> kernel_table = {
#define LISTED(name) {#name, bind_kernel(name, #name)},
#include "kernels.inc"
};
