// The device's operators. All but allocation, views and copies run the CPU's kernel in place.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include "memory.h"

namespace emulated {

using at::IntArrayRef, at::Tensor, std::optional;

inline const c10::DispatchKeySet ON_CPU(c10::DispatchKey::CPU), ON_CUDA(c10::DispatchKey::CUDA);

inline at::Generator &generator_of(int device) {
    static auto &generators = *new std::map<int, at::Generator>;
    Lock lock;
    at::Generator &generator = generators[or_current(device)];
    if (!generator.defined()) generator = at::detail::createCPUGenerator();
    return generator;
}

// A CPU tensor on the same memory, which it does not own.
inline Tensor host_view(const Tensor &tensor) {
    c10::DataPtr data(const_cast<void *>(tensor.storage().data()), c10::Device(c10::kCPU));
    c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(),
                         /*resizable=*/true);
    Tensor view =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), ON_CPU, tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
}

// Launches work that uses one tensor, and returns its stream.
inline int launch_on(const Tensor &tensor, bool writes, const std::string &by) {
    const int stream = current_stream(tensor.get_device());
    call_on(tensor.get_device());
    launch(stream);
    touch(tensor, stream, writes, by);
    catch_up(clock_of(stream));
    return stream;
}

// Allocation

inline Tensor empty(IntArrayRef sizes, optional<at::ScalarType> type, optional<at::Layout>,
                    optional<at::Device> device, optional<bool>,
                    optional<at::MemoryFormat> format) {
    const c10::DeviceGuard guard(device.value_or(c10::kCUDA));
    return at::detail::empty_generic(sizes, &device_allocator, ON_CUDA, c10::dtype_or_default(type),
                                     format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> type,
                            optional<at::Layout>, optional<at::Device> device, optional<bool>) {
    const c10::DeviceGuard guard(device.value_or(c10::kCUDA));
    return at::detail::empty_strided_generic(sizes, strides, &device_allocator, ON_CUDA,
                                             c10::dtype_or_default(type));
}

inline void resize_storage(const Tensor &tensor, int64_t size) {
    Lock lock;
    const c10::DeviceGuard guard(tensor.device());
    c10::StorageImpl *storage = tensor.storage().unsafeGetStorageImpl();
    c10::DataPtr data = device_allocator.allocate(size);
    if (const size_t kept = std::min<size_t>(size, storage->nbytes())) {
        launch_on(tensor, false, "resize_");
        memcpy(data.get(), storage->data(), kept);
    }
    storage->set_data_ptr_noswap(std::move(data));
    storage->set_nbytes(size);
}

inline void make_room(const Tensor &tensor) {
    const size_t size = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    if (size > tensor.storage().nbytes()) resize_storage(tensor, size);
}

inline const Tensor &resize(const Tensor &tensor, IntArrayRef sizes,
                            optional<at::MemoryFormat> format) {
    if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    make_room(tensor);
    if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    return tensor;
}

inline Tensor &set_to_view(Tensor &tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                           IntArrayRef strides) {
    c10::TensorImpl *target = tensor.unsafeGetTensorImpl();
    target->set_storage_keep_dtype(std::move(storage));
    target->set_storage_offset(offset);
    if (strides.size() == sizes.size())
        target->set_sizes_and_strides(sizes, strides);
    else
        target->set_sizes_contiguous(sizes);
    make_room(tensor);
    return tensor;
}

inline Tensor &set_to_storage(Tensor &tensor, c10::Storage storage) {
    return set_to_view(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

inline Tensor &set_to_tensor(Tensor &tensor, const Tensor &other) {
    return set_to_view(tensor, other.storage(), other.storage_offset(), other.sizes(),
                       other.strides());
}

// Copies

// A non-blocking copy to or from pinned memory is put off until something waits for it.
inline Tensor &copy(Tensor &target, const Tensor &source, bool non_blocking) {
    if (!target.numel()) return target;
    Lock lock;
    state.counts.copies++;
    if (target.is_cpu()) state.counts.to_host += target.nbytes();

    // Between two devices, torch makes each one's stream wait for the other's.
    const int device = (source.is_cuda() ? source : target).get_device();
    const int stream = current_stream(device);
    const int other = target.is_cuda() ? current_stream(target.get_device()) : stream;
    call_on(device);
    join(clock_of(stream), clock_of(other));
    launch(stream);
    if (source.is_cuda()) touch(source, stream, false, "copy_");
    if (target.is_cuda()) touch(target, stream, true, "copy_");
    join(clock_of(other), clock_of(stream));

    const Tensor &host = target.is_cuda() ? source : target;
    // torch's pinned allocator keeps memory until its copies are done. Nothing keeps other memory.
    const bool is_torchs = host.has_storage() && host.storage().allocator() == &pinned_allocator;
    const auto run = [to = host_view(target),
                      memory = memory_of(target.is_cuda() ? target : source),
                      kept = is_torchs ? host.storage() : c10::Storage(),
                      from = source._is_zerotensor() ? source : host_view(source)] {
        const c10::InferenceMode without_autograd;
        const c10::impl::ExcludeDispatchKeyGuard without_versions(
            c10::DispatchKey::ADInplaceOrView);
        to.copy_(from);
    };
    if (non_blocking && host.is_cpu() && is_pinned(host.const_data_ptr())) {
        state.late.push_back({stream, clock_of(stream)[stream], run});
        return target;
    }
    catch_up(clock_of(stream));
    run();
    if (host.is_cpu() && !non_blocking)
        wait_for_stream(stream);
    else if (target.is_cpu())
        wait_for(clock_of(stream)); // The driver waits for pageable memory.
    return target;
}

inline at::Scalar item(const Tensor &tensor) {
    Lock lock;
    wait_for_stream(launch_on(tensor, false, "item"));
    return host_view(tensor).item();
}

// A tensor as gloo can take it, for a collective on the current stream.
inline Tensor for_collective(const Tensor &tensor, bool writes) {
    if (!tensor.is_cuda()) return tensor;
    Lock lock;
    launch_on(tensor, writes, "a collective");
    return host_view(tensor);
}

// Every other operator

// Replaces each tensor in an argument or a result.
template <typename Function> void map_tensors(c10::IValue &value, const Function &function) {
    if (value.isTensor()) {
        if (value.toTensor().defined()) value = function(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
        c10::impl::GenericList list = value.toList().copy();
        for (size_t index = 0; index < list.size(); index++) {
            c10::IValue element = list.get(index);
            map_tensors(element, function);
            list.set(index, std::move(element));
        }
        value = std::move(list);
    }
}

// One call of an operator, which runs the CPU's kernel on host views of its arguments.
class Call {
  public:
    Call(const c10::OperatorHandle &op, torch::jit::Stack &stack)
        : op(op), name(op.schema().name()), stack(stack) {}

    void run() {
        const auto &arguments = op.schema().arguments();
        for (size_t index = 0; index < arguments.size(); index++)
            lend(stack[stack.size() - arguments.size() + index], arguments[index]);
        device = or_current(device);
        const int stream = current_stream(device);
        call_on(device);
        launch(stream);
        state.counts.kernels++;
        for (const Lent &one : lent) touch(one.tensor, stream, one.is_written, name);
        catch_up(clock_of(stream));
        if (waits || gives_the_host_a_number()) wait_for_stream(stream);

        run_on_cpu();

        for (const Lent &one : lent)
            if (one.is_written) follow_resize(one);
        for (size_t index = stack.size() - op.schema().returns().size(); index < stack.size();
             index++)
            map_tensors(stack[index], [&](const Tensor &result) { return on_device(result); });
    }

  private:
    struct Lent {
        Tensor tensor, view;
        bool is_written;
    };

    const c10::OperatorHandle &op;
    const std::string &name;
    torch::jit::Stack &stack;
    std::vector<Lent> lent;
    int device = -1;
    bool waits = false;

    void lend(c10::IValue &value, const c10::Argument &argument) {
        if (value.isDevice() && value.toDevice().is_cuda()) {
            device = value.toDevice().index();
            value = c10::Device(c10::kCPU);
        }
        const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
        const bool is_index = value.isOptionalTensorList() && argument.name() == "indices";
        map_tensors(value, [&](const Tensor &tensor) {
            // Indices on the host are copied, and the elements of a mask are counted.
            waits |= is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
            const bool is_number =
                !tensor.dim() && !is_written && !name.starts_with("aten::_fused");
            if (tensor.is_cpu() && (is_index || is_number)) return tensor;
            TORCH_CHECK(tensor.is_cuda() && (device < 0 || device == tensor.get_device()),
                        "Expected all tensors to be on the same device, but `", argument.name(),
                        "` of ", name, " is on ", tensor.device());
            device = tensor.get_device();
            lent.push_back({tensor, host_view(tensor), is_written});
            return lent.back().view;
        });
    }

    // That is the result itself, or else the result's size.
    bool gives_the_host_a_number() const {
        static const std::set<std::string> names = {
            "aten::equal",    "aten::nonzero",    "aten::masked_select",     "aten::bincount",
            "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"};
        return names.count(name);
    }

    // The kernel draws from the CPU's generator, so that has the device's state meanwhile.
    void run_on_cpu() {
        if (!op.hasTag(at::Tag::nondeterministic_seeded)) return op.redispatchBoxed(ON_CPU, &stack);
        at::Generator host = at::detail::getDefaultCPUGenerator(), own = generator_of(device);
        const auto swap = [&] {
            const Tensor hosts = host.get_state();
            host.set_state(own.get_state());
            own.set_state(hosts);
        };
        swap();
        const auto swap_back = c10::make_scope_exit(swap);
        op.redispatchBoxed(ON_CPU, &stack);
    }

    // A kernel may give its `out` argument another shape, and new memory.
    static void follow_resize(const Lent &one) {
        one.tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
            one.view.sizes(), one.view.strides(), one.view.storage_offset());
        if (one.view.numel() && one.view.storage().data() != one.tensor.storage().data()) {
            make_room(one.tensor);
            host_view(one.tensor).copy_(one.view);
        }
    }

    Tensor on_device(const Tensor &result) const {
        for (const Lent &one : lent)
            if (one.view.is_same(result)) return one.tensor;
        const Tensor moved = empty_strided(result.sizes(), result.strides(), result.scalar_type(),
                                           {}, c10::Device(c10::kCUDA, device), {});
        if (result.numel())
            memcpy(moved.mutable_data_ptr(), result.const_data_ptr(), moved.storage().nbytes());
        return moved;
    }
};

inline void fallback(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    Lock lock;
    Call(op, *stack).run();
}

} // namespace emulated
