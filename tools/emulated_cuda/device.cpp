// Registers the device where torch's own CUDA library would, and exports what Python calls.

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "kernels.h"

namespace emulated {

using c10::Device, c10::DeviceIndex;

// An event is its place in `state.events` plus one, and null until it is recorded.
static const Clock &moment_of(void *event) { return state.events[size_t(event) - 1]; }

static c10::Stream as_torchs(Device device, int stream) {
    return c10::Stream(c10::Stream::UNSAFE, Device(c10::kCUDA, or_current(device.index())), stream);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return c10::kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return device_count(); }
    Device getDevice() const override { return Device(c10::kCUDA, current_device); }

    void setDevice(Device device) const override {
        TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
        if (or_current(device.index()) != current_device) call_on(device.index());
        uncheckedSetDevice(device);
    }

    // A guard ends with this one, which makes no context.
    void uncheckedSetDevice(Device device) const noexcept override {
        current_device = or_current(device.index());
    }

    Device exchangeDevice(Device device) const override {
        const Device before = getDevice();
        setDevice(device);
        return before;
    }

    c10::Stream getStream(Device device) const override {
        return as_torchs(device, current_stream(or_current(device.index())));
    }

    c10::Stream getDefaultStream(Device device) const override {
        return as_torchs(device, or_current(device.index()));
    }

    c10::Stream getNewStream(Device device, int) const override {
        Lock lock;
        return as_torchs(device, MOST_DEVICES + state.side_streams++ % (STREAMS - MOST_DEVICES));
    }

    c10::Stream exchangeStream(c10::Stream stream) const override {
        const c10::Stream before = getStream(stream.device());
        current_side_stream[stream.device_index()] = stream.id();
        return before;
    }

    void record(void **event, const c10::Stream &stream, DeviceIndex,
                c10::EventFlag) const override {
        Lock lock;
        call_on(stream.device_index());
        join(clock_of(stream.id()), state.host);
        state.events.push_back(clock_of(stream.id()));
        *event = reinterpret_cast<void *>(state.events.size());
    }

    void block(void *event, const c10::Stream &stream) const override {
        Lock lock;
        if (event) join(clock_of(stream.id()), moment_of(event));
    }

    // The device has always just got there. torch has no device guard here or in the next one.
    bool queryEvent(void *event) const override {
        Lock lock;
        call_on(current_device);
        if (event) reach(moment_of(event));
        return true;
    }

    void synchronizeEvent(void *event) const override {
        Lock lock;
        call_on(current_device);
        if (event) wait_for(moment_of(event));
    }

    void synchronizeStream(const c10::Stream &stream) const override {
        Lock lock;
        call_on(stream.device_index());
        wait_for_stream(stream.id());
    }

    void synchronizeDevice(DeviceIndex device) const override {
        Lock lock;
        call_on(or_current(device));
        wait_for_all_streams();
    }

    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        record_stream(data.get(), stream.id());
    }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
static const c10::AllocatorRegisterer<c10::kCUDA> allocator(&device_allocator);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("resize_", resize);
    library.impl("set_.source_Storage_storage_offset", set_to_view);
    library.impl("set_.source_Storage", set_to_storage);
    library.impl("set_.source_Tensor", set_to_tensor);
    library.impl("copy_", copy);
    library.impl("_local_scalar_dense", item);
    library.impl("record_stream", [](Tensor &tensor, c10::Stream stream) {
        record_stream(tensor.storage().data(), stream.id());
    });
    // Its generic kernel would call the CPU's `out` variant with a shape that makes that warn.
    library.impl("mse_loss", torch::CppFunction::makeFromBoxedFunction<&fallback>());
    library.impl("as_strided", at::native::as_strided_tensorimpl);
    library.impl("view", at::native::view);
    library.impl("_reshape_alias", at::native::_reshape_alias);
    library.impl("unfold", at::native::unfold);
    library.impl("view_as_real", at::native::view_as_real);
    library.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY(emulated, library) {
    library.def("generator", [](int64_t device) { return generator_of(device); });
    library.def("resize_storage", resize_storage);
    library.def("for_collective", for_collective);
}

extern "C" {

const Counts *emu_counts() { return &state.counts; }
void emu_note_call() { call_on(current_device); }
long emu_calls_on(int device) { return state.calls[device]; }
long emu_calls_after_fork() { return state.calls_after_fork ? *state.calls_after_fork : 0; }
const char *emu_last_race() { return state.last_race.c_str(); }
void emu_reset_peak() { state.counts.peak = state.counts.live; }
void emu_forbid_waits(bool forbids) { state.forbids_waits = forbids; }

// Like the end of a guard. A negative device changes nothing.
int emu_exchange_device(int device) { return std::exchange(current_device, or_current(device)); }

int emu_host_register(const char *address, size_t size) {
    Lock lock;
    call_on(current_device);
    pinned_sizes[address] = size;
    return 0;
}

int emu_host_unregister(const char *address) {
    Lock lock;
    call_on(current_device);
    wait_for_all_streams();
    pinned_sizes.erase(address);
    return 0;
}

} // extern "C"
} // namespace emulated

namespace at {

struct CUDAHooks : CUDAHooksInterface {
    CUDAHooks(CUDAHooksArgs) {}
    void init() const override {}
    bool hasCUDA() const override { return true; }
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    DeviceIndex deviceCount() const override { return emulated::device_count(); }
    int getNumGPUs() const override { return emulated::device_count(); }
    DeviceIndex getCurrentDevice() const override { return emulated::current_device; }
    DeviceIndex current_device() const override { return emulated::current_device; }
    bool hasPrimaryContext(DeviceIndex device) const override {
        return emulated::state.calls[device];
    }
    bool isPinnedPtr(const void *pointer) const override { return emulated::is_pinned(pointer); }
    Allocator *getPinnedMemoryAllocator() const override { return &emulated::pinned_allocator; }
    Allocator *getCUDADeviceAllocator() const override { return &emulated::device_allocator; }
    const Generator &getDefaultGenerator(DeviceIndex device) const override {
        return emulated::generator_of(device);
    }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

} // namespace at
