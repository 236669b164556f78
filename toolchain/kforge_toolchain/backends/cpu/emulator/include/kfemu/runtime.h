// What a kernel file may call in the runtime library.
#pragma once
#include <cuda_runtime.h>
#include <stddef.h>
#include <stdint.h>

namespace kfemu {

constexpr unsigned ALL_LANES = 0xffffffffu;

// ---- Launches. `configure` comes first; the call of the kernel then hands over its body.

struct Kernel {
  const char* name;
  const void* library;  // any address in the kernel's library
  unsigned max_threads;
  void (*run)(const void* body);
  const void* body;
  size_t body_bytes;
};
void configure(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);
void configure_extended(const cudaLaunchConfig_t& config);
void enqueue(const Kernel& kernel);

// ---- Shared memory. It lies in one window for each library, and a 32-bit shared address is an offset into that.

constexpr size_t SHARED_WINDOW = size_t(32) << 20;
extern char* shared_window;
void* static_shared(const void* library, size_t bytes, size_t alignment, const char* name);
void* dynamic_shared(const void* library);

// ---- Threads that wait for each other.

struct Votes {
  unsigned yes, all;
};
unsigned lane();
Votes barrier(unsigned id = 0, unsigned threads = 0, bool vote = false);  // no count means the whole block
void arrive(unsigned id, unsigned threads);
void sync_warp(unsigned mask);
uint64_t shuffle(unsigned mask, uint64_t value, unsigned from_lane);
Votes ballot(unsigned mask, bool vote);                                  // both as masks of lanes
unsigned gather(unsigned mask, uint64_t value, uint64_t (&values)[32]);  // returns the lanes that took part
unsigned converged_lanes(int line);

// Lets other threads run, as this one may be waiting for them to change `address`.
void poll(const volatile void* address);

// ---- Tensor cores and asynchronous copies.

// `pack` neighbours along K share a register. A lane's elements come in the order of PTX's fragments.
struct MmaShape {
  int m, n, k, pack;
};
void mma(MmaShape shape, const float* a, const float* b, float* sums);
void load_matrices(int count, bool transposed, const void* row, uint32_t* registers);
void store_matrices(int count, bool transposed, void* row, uint32_t* registers);
void copy_async(void* to, const void* from, unsigned bytes, unsigned bytes_read);
void commit_copies();
void wait_for_copies(unsigned groups_left);

// ---- Ends of a run.

void trap();
void misaligned(const volatile void* address, size_t bytes);
void unsupported(const char* marked_feature);

}  // namespace kfemu

// The linker drops the text along with unreachable code, so the texts left in a library name what it cannot run.
#define KFEMU_MARK "kfemu-unsupported:"
#define KFEMU_UNSUPPORTED(feature)                       \
  do {                                                   \
    static const char kfemu_text[] = KFEMU_MARK feature; \
    ::kfemu::unsupported(kfemu_text);                    \
  } while (0)
