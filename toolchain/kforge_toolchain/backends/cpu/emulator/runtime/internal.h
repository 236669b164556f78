// What the parts of the runtime share.
#pragma once
#include <kfemu/runtime.h>

#include <cstring>
#include <vector>

// Kernel files declare these as constants, which they are to any one thread.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

#define KFEMU_CALLER __builtin_return_address(0)
#define KFEMU_FOR_PYTHON __attribute__((visibility("default")))
#pragma GCC visibility push(hidden)

namespace kfemu {

// ---- failures.cpp

enum Ending { FINISHED, FAULT, UNSUPPORTED };

// Leaves the innermost `guarded` call. The message gains the kernel, block and thread, where there are any.
[[noreturn]] void fail(Ending ending, const char* format, ...) __attribute__((format(printf, 2, 3)));
[[noreturn]] void fail_at(const volatile void* address, const char* format, ...) __attribute__((format(printf, 2, 3)));

struct Report {
  int ending, has_address;
  uintptr_t address;
  uintptr_t code_offset;  // in the kernel's library, or 0
  char message[512];
};
void guarded(Report& report, const void* library, void (*work)(void*), void* argument);
bool is_guarded();

// ---- fibers.cpp

struct Fiber;
Fiber* host_fiber();
Fiber* take_fiber(void (*main)());  // an idle fiber goes on where it stopped; a new one starts in `main`
void release_fiber(Fiber* fiber);
void switch_fiber(Fiber* from, Fiber* to);
void reset_fibers();
bool is_on_fiber_stack(const volatile void* address);

// ---- scheduler.cpp

struct Launch {
  Kernel kernel;
  dim3 grid, block;
  size_t dynamic_bytes;
  size_t shared_limit;  // on static and dynamic shared memory together
};

struct Copy {
  void* to;
  unsigned bytes, group;
  char data[16];
};

struct Warp;
using Finish = void (*)(Warp& warp, unsigned lanes);

// A warp-wide operation. Lanes take part in the same one if they agree on the first three members.
struct Meeting {
  Finish finish;
  unsigned mask;
  int tag;
  void* slot;  // the lane's operands and results
};

struct Thread {
  uint3 index;
  unsigned lane;
  Fiber* fiber;
  const void* site;  // its latest call into the runtime
  Meeting meeting;
  unsigned polls, copy_groups;
  std::vector<Copy> copies;
};

// The masks are of lanes: those that have not exited, those that can run, and those at a meeting.
struct Warp {
  Thread* threads;
  unsigned live, ready, waiting;
  template <class T>
  T& slot(int lane) {
    return *static_cast<T*>(threads[lane].meeting.slot);
  }
};

template <class Action>
void for_bits(unsigned mask, Action action) {
  for (; mask; mask &= mask - 1) action(__builtin_ctz(mask));
}

extern const Launch* running;
extern Thread* current;
extern bool reversed;
extern size_t blocks_left;  // a replay starts no block after these

void run_kernel(const Launch& launch);
void meet(const Meeting& meeting, const void* site);  // returns once `finish` has run for all lanes in the mask
void reset_scheduler();

// ---- shared.cpp

void open_shared(const Launch& launch);
void poison_shared();
void check_shared_edges();
void check_shared_total(const Launch& launch);
std::vector<char> save_shared();
void restore_shared(const std::vector<char>& saved);
bool is_shared(const volatile void* address);
const char* nearest_shared(const volatile void* address);

// ---- tensor.cpp

void land_copies(unsigned before_group);

// ---- device.cpp

constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

struct Device {
  int capability, multiprocessors, shared_bytes_per_block, l2_bytes;
  size_t memory_bytes;
};
struct Function {
  int dynamic_bytes = -1;  // as raised by its attribute
  bool limits_were_asked = false;
};
extern Device device;
Function& function_at(const void* address);

}  // namespace kfemu

#pragma GCC visibility pop
