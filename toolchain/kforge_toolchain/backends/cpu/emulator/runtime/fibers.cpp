// Stacks for threads, and the switch between them. Fibers are kept for the life of the process.
#include <sys/mman.h>
#include <ucontext.h>

#include "internal.h"

namespace kfemu {

// The guard is a multiple of every page size.
constexpr size_t STACK_BYTES = 256 << 10, STACK_GUARD = 64 << 10;

#if defined(__x86_64__) && !defined(KFEMU_PORTABLE_FIBERS)

using Context = void*;

extern "C" __attribute__((visibility("hidden"))) void kfemu_swap(Context* from, Context* to);
asm(R"(
  .pushsection .text
  .globl kfemu_swap
  .hidden kfemu_swap
  .type kfemu_swap, @function
kfemu_swap:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

static void prepare(Context& context, char* stack, size_t bytes, void (*main)()) {
  void** top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;  // where a call would have left its return address
  top[-2] = reinterpret_cast<void*>(main);
  context = top - 8;
}

#else

using Context = ucontext_t;

static void kfemu_swap(Context* from, Context* to) { swapcontext(from, to); }

static void prepare(Context& context, char* stack, size_t bytes, void (*main)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, bytes};
  context.uc_link = nullptr;
  makecontext(&context, main, 0);
}

#endif

struct Fiber {
  Context context;
  char* mapping;
  size_t stack_bytes;
  bool started;
};

static Fiber host;
static std::vector<Fiber*> all_fibers, idle_fibers;

static Fiber* new_fiber() {
  void* mapping = mmap(nullptr, STACK_GUARD + STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, STACK_GUARD, PROT_NONE))
    fail(UNSUPPORTED, "there is no memory for another thread's stack");
  // Stacks that all ended on a page boundary would compete for the same cache sets.
  const size_t stagger = all_fibers.size() % 61 * 320;
  all_fibers.push_back(new Fiber{{}, static_cast<char*>(mapping), STACK_BYTES - stagger, false});
  return all_fibers.back();
}

Fiber* host_fiber() { return &host; }

Fiber* take_fiber(void (*main)()) {
  if (idle_fibers.empty()) idle_fibers.push_back(new_fiber());
  Fiber* fiber = idle_fibers.back();
  idle_fibers.pop_back();
  if (!fiber->started) prepare(fiber->context, fiber->mapping + STACK_GUARD, fiber->stack_bytes, main);
  fiber->started = true;
  return fiber;
}

void release_fiber(Fiber* fiber) { idle_fibers.push_back(fiber); }

void switch_fiber(Fiber* from, Fiber* to) {
  if (from != to) kfemu_swap(&from->context, &to->context);
}

void reset_fibers() {
  for (Fiber* fiber : all_fibers) fiber->started = false;
  idle_fibers = all_fibers;
}

bool is_on_fiber_stack(const volatile void* address) {
  return current && current->fiber &&
         uintptr_t(address) - uintptr_t(current->fiber->mapping) < STACK_GUARD + STACK_BYTES;
}

}  // namespace kfemu
