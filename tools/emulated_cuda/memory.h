// Device memory, which is poisoned when it is new or freed and finds races, and pinned memory.
#pragma once

#include <map>
#include <memory>
#include <set>

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include "streams.h"

namespace emulated {

constexpr int POISON = 0xFF; // NaN in every floating-point type.

struct Access {
    int stream;
    long tick;
    size_t begin, end;
    bool writes;
    std::string by;

    bool is_before(const Clock &moment) const { return tick <= moment[stream]; }
};

struct Block {
    std::shared_ptr<void> memory; // Late copies share it, so that a free does not hasten them.
    size_t size;
    int stream;                 // It was allocated on this one, whose later work may reuse it.
    std::set<int> recorded;     // The streams that were given to record_stream.
    std::vector<Access> recent; // Those that a later access may yet race with.
};

inline auto &blocks = *new std::map<const void *, Block>;
// For each stream, other streams' uses of the memory that has gone back to it.
inline auto &freed_in_use = *new std::array<std::vector<Access>, STREAMS>;
inline auto &pinned_sizes = *new std::map<const char *, size_t>;

inline void report_race(const std::string &what, int stream, const Access &earlier) {
    state.last_race = c10::str(what, " on stream ", stream, " does not wait for ", earlier.by,
                               " on stream ", earlier.stream);
    if (state.counts.races++ < 5) fprintf(stderr, "EMU RACE: %s\n", state.last_race.c_str());
}

// Notes that the work which was last launched on a stream reads or writes a tensor.
inline void touch(const at::Tensor &tensor, int stream, bool writes, const std::string &by) {
    const auto found = blocks.find(tensor.storage().data());
    if (found == blocks.end() || !tensor.numel()) return;
    const Clock &now = clock_of(stream);
    const size_t begin = tensor.storage_offset() * tensor.itemsize();
    const size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                        tensor.itemsize(), tensor.storage_offset());
    auto &recent = found->second.recent;
    for (const Access &other : recent)
        if ((writes || other.writes) && other.begin < end && begin < other.end &&
            !other.is_before(now))
            report_race(by, stream, other);
    std::erase_if(recent, [&](const Access &other) {
        const bool is_covered = begin <= other.begin && other.end <= end && writes >= other.writes;
        return other.is_before(state.host) || (is_covered && other.is_before(now));
    });
    recent.push_back({stream, now[stream], begin, end, writes, by});
}

inline void release(void *address) {
    Lock lock;
    auto entry = blocks.extract(address);
    if (!entry) return;
    const Block &block = entry.mapped();
    for (const Access &use : block.recent)
        if (use.stream != block.stream && !block.recorded.count(use.stream))
            freed_in_use[block.stream].push_back(use);
    state.counts.live -= block.size;
}

inline std::shared_ptr<void> memory_of(const at::Tensor &tensor) {
    const auto found = tensor.is_cuda() ? blocks.find(tensor.storage().data()) : blocks.end();
    return found == blocks.end() ? nullptr : found->second.memory;
}

struct HostBacked : c10::Allocator {
    void copy_data(void *target, const void *source, size_t size) const override {
        memcpy(target, source, size);
    }
};

inline struct DeviceAllocator : HostBacked {
    c10::DataPtr allocate(size_t size) override {
        const c10::Device device(c10::kCUDA, current_device);
        if (!size) return {nullptr, nullptr, release, device};
        Lock lock;
        call_on(current_device);
        void *address = memset(aligned_alloc(64, (size + 63) / 64 * 64), POISON, size);
        // It counts as a write, since the stream's earlier work may still use the same memory.
        const int stream = current_stream(current_device);
        launch(stream);
        for (const Access &use : std::exchange(freed_in_use[stream], {}))
            if (!use.is_before(clock_of(stream))) report_race("the reuse of memory", stream, use);
        const Access first = {stream, clock_of(stream)[stream], 0, size, true, "an allocation"};
        const auto poison_and_free = [size](void *address) { free(memset(address, POISON, size)); };
        blocks[address] = {{address, poison_and_free}, size, stream, {}, {first}};
        state.counts.live += size;
        state.counts.peak = std::max(state.counts.peak, state.counts.live);
        return {address, address, release, device};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }
} device_allocator;

inline void record_stream(const void *address, int stream) {
    Lock lock;
    if (const auto found = blocks.find(address); found != blocks.end())
        found->second.recorded.insert(stream);
}

inline struct PinnedAllocator : HostBacked {
    c10::DataPtr allocate(size_t size) override {
        Lock lock;
        char *address = static_cast<char *>(malloc(size + 1));
        pinned_sizes[address] = size + 1;
        const auto unpin = [](void *address) {
            Lock lock;
            pinned_sizes.erase(static_cast<char *>(address));
            free(address);
        };
        return {address, address, unpin, c10::Device(c10::kCPU)};
    }
} pinned_allocator;

inline bool is_pinned(const void *pointer) {
    Lock lock;
    const char *address = static_cast<const char *>(pointer);
    auto after = pinned_sizes.upper_bound(address);
    if (after == pinned_sizes.begin()) return false;
    const auto [start, size] = *std::prev(after);
    return address < start + size;
}

} // namespace emulated
