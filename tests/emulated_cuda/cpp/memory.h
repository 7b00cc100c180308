// Device memory, which the host cannot address, and pinned memory, which a forked child lacks.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

#include "state.h"

constexpr uintptr_t TAG = uintptr_t(1) << 62;  // No address with this bit can be mapped.
constexpr int64_t BLOCK = 512;                 // As torch's caching allocator rounds.

char* on_host(const void* address) { return reinterpret_cast<char*>(uintptr_t(address) & ~TAG); }

struct DeviceMemory : c10::Allocator {
  struct Header {
    int64_t size, device;
  };
  static void release(void* block) {
    auto* header = static_cast<Header*>(block);
    state.allocated[header->device] -= header->size;
    free(block);
  }
  c10::DataPtr allocate(size_t bytes) override {
    use();
    if (!bytes) return {nullptr, gpu(current)};
    int64_t size = (bytes + BLOCK - 1) / BLOCK * BLOCK;
    TORCH_CHECK_WITH(OutOfMemoryError, state.allocated[current] + size <= state.capacity[current],
                     "CUDA out of memory. Tried to allocate ", size, " bytes");
    char* block = static_cast<char*>(aligned_alloc(BLOCK, size + BLOCK));
    new (block) Header{size, current};
    state.peak[current] = std::max<int64_t>(state.peak[current], state.allocated[current] += size);
    return {reinterpret_cast<void*>(uintptr_t(block + BLOCK) | TAG), block, release, gpu(current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(on_host(to), on_host(from), bytes); }
} device_memory;

void resize(c10::StorageImpl* storage, size_t bytes) {
  OnDevice there(storage->device());
  c10::DataPtr data = device_memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) device_memory.copy_data(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

struct PinnedMemory : c10::Allocator {
  static inline std::map<char*, size_t> blocks;
  static inline std::mutex lock;
  static void release(void* block) {
    if (state.bad_fork) return;
    std::lock_guard<std::mutex> held(lock);
    munmap(block, blocks[static_cast<char*>(block)]);
    blocks.erase(static_cast<char*>(block));
  }
  static bool holds(const void* address) {
    if (state.bad_fork) return false;
    std::lock_guard<std::mutex> held(lock);
    auto next = blocks.upper_bound(on_host(address));
    return next != blocks.begin() && (--next, on_host(address) < next->first + next->second);
  }
  c10::DataPtr allocate(size_t bytes) override {
    use();
    void* block = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    madvise(block, bytes + 1, MADV_DONTFORK);
    std::lock_guard<std::mutex> held(lock);
    blocks[static_cast<char*>(block)] = bytes + 1;
    return {block, block, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_memory;
