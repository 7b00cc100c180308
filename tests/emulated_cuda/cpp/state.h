// What the emulated devices count, and the checks that every use of one goes through.
#pragma once
#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <atomic>

constexpr int MAX_DEVICES = 4;
using Counter = std::atomic<int64_t>;

// library.py has the same layout.
struct State {
  Counter devices, syncs, warns, started, bad_fork, asserted;
  Counter allocated[MAX_DEVICES], peak[MAX_DEVICES], capacity[MAX_DEVICES];
} state;

thread_local c10::DeviceIndex current = 0;

c10::Device gpu(c10::DeviceIndex index) { return {c10::kCUDA, index < 0 ? current : index}; }

void use() {
  TORCH_CHECK(!state.bad_fork, "CUDA error: initialization error");
  TORCH_CHECK(!state.asserted, "CUDA error: device-side assert triggered");
  state.started = 1;
}

void synced() {
  ++state.syncs;
  if (state.warns) TORCH_WARN("called a synchronizing CUDA operation");
}

struct OnDevice {
  const c10::DeviceIndex before = current;
  explicit OnDevice(c10::Device device) {
    TORCH_CHECK(device.index() < state.devices, "CUDA error: invalid device ordinal");
    current = gpu(device.index()).index();
  }
  ~OnDevice() { current = before; }
};
