// Registers the emulated devices with torch, under the name "cuda".
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include "collectives.h"

struct Hooks : at::CUDAHooksInterface {
  void init() const override { use(); }
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return state.started; }
  c10::DeviceIndex deviceCount() const override { return state.devices; }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  bool isPinnedPtr(const void* address) const override { return PinnedMemory::holds(address); }
};

// Each device has one stream, on which everything has finished when its call returns.
struct Guard : c10::impl::DeviceGuardImplInterface {
  static c10::Stream only(c10::Device device) { return c10::Stream(c10::Stream::DEFAULT, gpu(device.index())); }
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::Device getDevice() const override { return use(), gpu(current); }
  void setDevice(c10::Device device) const override { use(), uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = gpu(device.index()).index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    return setDevice(device), before;
  }
  // Autograd starts its device threads once, and a test may add devices later.
  c10::DeviceIndex deviceCount() const noexcept override { return MAX_DEVICES; }
  c10::Stream getStream(c10::Device device) const override { return only(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return only(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return only(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return only(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return only(stream.device()); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  bool isStreamCapturing(const c10::Stream&) const override { return use(), false; }
  void synchronizeStream(const c10::Stream&) const override { use(), synced(); }
  void synchronizeEvent(void*) const override { use(); }
  void synchronizeDevice(const c10::DeviceIndex) const override { use(), synced(); }
} guard;

#pragma GCC visibility push(default)
extern "C" {
State* install(c10::GeneratorImpl** default_generators) {
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // `import torch` has chosen the stub.
  c10::impl::DeviceGuardImplRegistrar registered(c10::kCUDA, &guard);
  c10::SetAllocator(c10::kCUDA, &device_memory);
  std::copy_n(default_generators, MAX_DEVICES, generators);
  register_collectives();
  pthread_atfork(nullptr, nullptr, [] { state.bad_fork = state.started.load(); });
  return &state;
}

int current_device() { return current; }
void set_device(int index) { current = index; }

// Returns false if the device has no room.
bool resize_storage(c10::StorageImpl* storage, size_t bytes) {
  try {
    return resize(storage, bytes), true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}
}
#pragma GCC visibility pop
