// Runs each operator with the CPU's kernel, on host tensors that alias the device's memory.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "memory.h"

using at::Tensor;
using torch::jit::Stack;

const c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA), CPU_KEYS(c10::DispatchKey::CPU);
c10::GeneratorImpl* generators[MAX_DEVICES];

Tensor shaped_like(Tensor made, const Tensor& like) {
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return made;
}

Tensor over(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  return shaped_like(at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype()), like);
}

Tensor view_of(const Tensor& base, const Tensor& like) {
  c10::Storage storage(base.storage());
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), base.key_set(), like.dtype());
  return shaped_like(view, like);
}

// The alias does not keep the memory alive, so that the peak does not depend on when another thread lets go of it.
Tensor host_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr data(on_host(tensor.storage().data()), c10::kCPU);
  return over({{}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true}, CPU_KEYS, tensor);
}

Tensor device_copy(const Tensor& tensor) {
  c10::Storage storage({}, tensor.storage().nbytes(), &device_memory, true);
  if (storage.nbytes()) memcpy(on_host(storage.data()), tensor.storage().data(), storage.nbytes());
  return over(storage, CUDA_KEYS, tensor);
}

// The arguments of one call on their way to the CPU's kernel, and its results on their way back.
class Call {
 public:
  std::optional<c10::Device> device;

  explicit Call(const std::string& name) : name(name) {}

  c10::IValue to_host(const c10::IValue& value, bool is_index = false) {
    if (value.isTensor() && value.toTensor().defined()) return tensor_to_host(value.toTensor(), is_index);
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const auto& item : value.toListRef()) list.push_back(to_host(item, is_index));
      return list;
    }
    if (!value.isDevice() || !value.toDevice().is_cuda()) return value;
    device = gpu(value.toDevice().index());
    return c10::Device(c10::kCPU);
  }

  c10::IValue to_device(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      const Tensor& result = value.toTensor();
      for (auto& [given, alias] : pairs)
        if (alias.is_same(result)) return given;
      for (auto& [given, alias] : pairs)
        if (alias.storage().is_alias_of(result.storage())) return view_of(given, result);
      return device_copy(result);
    }
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const auto& item : value.toListRef()) list.push_back(to_device(item));
    return list;
  }

  // A kernel may resize its `out` argument.
  void copy_resizes() {
    for (auto& [given, alias] : pairs) {
      if (alias.storage().data() != on_host(given.storage().data())) {
        resize(given.storage().unsafeGetStorageImpl(), alias.storage().nbytes());
        memcpy(on_host(given.storage().data()), alias.storage().data(), alias.storage().nbytes());
      }
      if (alias.sizes() != given.sizes() || alias.strides() != given.strides()) shaped_like(given, alias);
    }
  }

 private:
  const std::string& name;
  std::vector<std::pair<Tensor, Tensor>> pairs;

  Tensor tensor_to_host(const Tensor& tensor, bool is_index) {
    if (is_index && (tensor.scalar_type() == at::kBool || (tensor.is_cpu() && tensor.dim()))) synced();
    if (!tensor.is_cuda() && (is_index || !tensor.dim())) return tensor;
    if (tensor.is_cuda() && !device) device = tensor.device();
    TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device, but found at least two devices, ",
                device.value_or(gpu(current)), " and ", tensor.device(), "! (", name, ")");
    for (auto& [given, alias] : pairs)
      if (given.is_same(tensor)) return alias;
    return pairs.emplace_back(tensor, host_alias(tensor)).second;
  }
};

// While it lives, the CPU's kernels draw from the current device's random stream.
struct DeviceRandomStream {
  c10::GeneratorImpl* cpu = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
  c10::intrusive_ptr<c10::TensorImpl> saved = cpu->get_state();
  DeviceRandomStream() { cpu->set_state(*generators[current]->get_state()); }
  ~DeviceRandomStream() {
    generators[current]->set_state(*cpu->get_state());
    cpu->set_state(*saved);
  }
};

// Attention is tagged as random even without dropout. Borrowing the CPU's generator for it would race with other threads.
bool draws(const c10::OperatorHandle& op, const Stack& arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  auto dropout = op.schema().argumentIndexWithName("dropout_p");
  return !dropout || arguments[*dropout].toDouble() != 0;
}

bool is_bad_index(const c10::Error& error) {
  for (auto* words : {"out of bounds", "index out of range"})
    if (error.msg().find(words) != std::string::npos) return true;
  return false;
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  static const std::set<std::string> waiting = {
      "aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::_unique2",
      "aten::unique_dim", "aten::unique_consecutive", "aten::bincount", "aten::repeat_interleave"};
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  const bool takes_indices = name == "aten::index" || name == "aten::_index_put_impl_";
  const bool is_view = !schema.is_mutable() && schema.hasAnyAliasInfo();
  if (!is_view) use();
  if (waiting.count(name)) synced();

  Call call(name);
  const size_t first = stack->size() - schema.arguments().size();
  const Stack arguments(stack->begin() + first, stack->end());  // Keeps their memory until the kernel has run.
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = call.to_host((*stack)[i], takes_indices && i == first + 1);
  OnDevice there(call.device.value_or(gpu(current)));
  try {
    std::optional<DeviceRandomStream> stream;
    if (draws(op, arguments)) stream.emplace();
    op.redispatchBoxed(CPU_KEYS, stack);
  } catch (const c10::Error& error) {
    if (!is_view && is_bad_index(error)) state.asserted = 1, use();
    throw;
  }
  call.copy_resizes();
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = call.to_device((*stack)[i]);
}

using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Place = std::optional<at::Device>;
using Sizes = at::IntArrayRef;

Tensor empty(Sizes size, Type type, Layout, Place place, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  OnDevice there(place.value_or(gpu(current)));
  return at::detail::empty_generic(size, &device_memory, CUDA_KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(Sizes size, Sizes stride, Type type, Layout, Place place, std::optional<bool>) {
  OnDevice there(place.value_or(gpu(current)));
  return at::detail::empty_strided_generic(size, stride, &device_memory, CUDA_KEYS, c10::dtype_or_default(type));
}

Tensor& copy_(Tensor& self, const Tensor& source, bool non_blocking) {
  use();
  if (self.is_cuda() != source.is_cuda() && !non_blocking && self.numel()) synced();
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  host_alias(self).copy_(host_alias(source));
  return self;
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, Sizes size, Sizes stride) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  impl->set_storage_offset(offset);
  return self;
}
Tensor& set_whole(Tensor& self, at::Storage storage) {
  return set_storage(self, storage, 0, {int64_t(storage.nbytes() / self.itemsize())}, {});
}
Tensor& set_tensor(Tensor& self, const Tensor& other) {
  return set_storage(self, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}
Tensor& set_nothing(Tensor& self) {
  OnDevice there(self.device());
  return set_whole(self, c10::Storage({}, 0, &device_memory, true));
}
void record_stream(Tensor&, at::Stream) {}

// CUDA's kernels take half precision to float32, and its gradient back, in one step. The CPU's do not.
void softmax(const c10::OperatorHandle& op, Stack* stack) {
  auto* last = &stack->back();
  if (last->isBool() && last->toBool()) last[-2] = last[-2].toTensor().to(at::kFloat), *last = false;
  auto type = last->isBool() ? last[-2].toTensor().scalar_type() : last->toScalarType();
  if (!last->isBool()) *last = last[-3].toTensor().scalar_type();
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(type);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", set_whole);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("set_", set_nothing);
  library.impl("record_stream", record_stream);
  for (auto* name : {"convolution", "convolution_backward"})  // Their generic forms choose kernels that only CUDA has.
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  for (auto* name : {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&softmax>());
}
