// Gives a collective on device tensors to gloo, on the same memory, and waits for it.
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "operators.h"

// A group that stands for NCCL's has no backend for the CPU, so its own is lent to a group that is made for the call.
c10::intrusive_ptr<c10d::ProcessGroup> for_host(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  auto made = c10::make_intrusive<c10d::ProcessGroup>(group->getRank(), group->getSize());
  made->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, group->getBackend(c10::kCUDA));
  return made;
}

struct FinishedWork : c10d::Work {
  std::vector<Tensor> tensors;
  explicit FinishedWork(std::vector<Tensor> tensors) : tensors(std::move(tensors)) { finish(); }
  std::vector<Tensor> result() override { return tensors; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(tensors);
    return future;
  }
};

void run_collective(const c10::OperatorHandle& op, Stack* stack) {
  use();
  const auto& schema = op.schema();
  Call call(schema.name());
  const size_t first = stack->size() - schema.arguments().size();
  const Stack arguments(stack->begin() + first, stack->end());
  for (size_t i = first; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    const bool is_group = schema.arguments()[i - first].name() == "process_group";
    value = is_group ? c10::IValue(for_host(value.toCustomClass<c10d::ProcessGroup>())) : call.to_host(value);
  }
  op.redispatchBoxed(CPU_KEYS, stack);
  stack->back().toCustomClass<c10d::Work>()->wait();
  for (size_t i = first; i < stack->size() - 1; ++i) (*stack)[i] = call.to_device((*stack)[i]);

  std::vector<Tensor> outputs;
  arguments[0].visit([&](const c10::IValue& value) { return value.isTensor() && (outputs.push_back(value.toTensor()), true); });
  stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<FinishedWork>(outputs));
}

void register_collectives() {
  struct Quiet : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&quiet);
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto* name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_", "_allgather_base_",
                     "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
                     "reduce_scatter_tensor_coalesced_", "reduce_", "gather_", "scatter_", "alltoall_", "alltoall_base_",
                     "barrier"})
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
}
