// Turns whatever goes wrong in a kernel file into a report: signals, and the checks that the compiler inserted.
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "internal.h"

namespace kfemu {
namespace {

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

sigjmp_buf way_out;
Report* report;
const void* library_base;
const void* failed_code;  // where that is known better than by the thread's latest call
bool forgave_misalignment;

const void* base_of(const volatile void* address) {
  Dl_info info;
  return dladdr(const_cast<const void*>(address), &info) ? info.dli_fbase : nullptr;
}

[[noreturn]] void leave(Ending ending, const char* format, va_list arguments) {
  char cause[320], place[180] = "";
  vsnprintf(cause, sizeof cause, format, arguments);
  if (!report) fprintf(stderr, "%s\n", cause), abort();
  if (current)
    snprintf(place, sizeof place, "kernel %.60s, block (%u, %u, %u), thread (%u, %u, %u): ", running->kernel.name,
             blockIdx.x, blockIdx.y, blockIdx.z, current->index.x, current->index.y, current->index.z);
  else if (running) snprintf(place, sizeof place, "kernel %.60s: ", running->kernel.name);
  snprintf(report->message, sizeof report->message, "%s%s", place, cause);
  report->ending = ending;
  const void* code = failed_code ? failed_code : current ? static_cast<const char*>(current->site) - 1 : nullptr;
  if (base_of(code) == library_base) report->code_offset = uintptr_t(code) - uintptr_t(library_base);
  siglongjmp(way_out, 1);
}

void blame(const void* return_address) { failed_code = static_cast<const char*>(return_address) - 1; }

const void* code_of([[maybe_unused]] const ucontext_t& context) {
#if defined(__x86_64__)
  return reinterpret_cast<const void*>(context.uc_mcontext.gregs[REG_RIP]);
#elif defined(__aarch64__)
  return reinterpret_cast<const void*>(context.uc_mcontext.pc);
#else
  return nullptr;
#endif
}

void on_signal(int number, siginfo_t* info, void* context) {
  const void *code = code_of(*static_cast<ucontext_t*>(context)), *address = info->si_addr;
  if (base_of(code) != base_of(&way_out)) failed_code = code;
  if (number == SIGFPE && current) fail(UNSUPPORTED, "an integer division by zero, whose result on a GPU is undefined");
  if (number == SIGFPE) fail(FAULT, "the host code divides by zero");
  if (number == SIGILL || number == SIGTRAP) fail(UNSUPPORTED, "code whose behaviour is undefined");
  if (is_on_fiber_stack(address)) fail(UNSUPPORTED, "a thread needs more local memory than the emulator has");
  if (info->si_code == SI_KERNEL) {  // the processor names no address for a misaligned or an impossible one
    if (forgave_misalignment) fail(UNSUPPORTED, "a vector access to a local variable that is not aligned for it");
    fail(FAULT, "illegal memory access");
  }
  if (is_shared(address)) fail_at(address, "access outside the bounds of %s", nearest_shared(address));
  fail_at(address, "illegal memory access at %p", address);
}

}  // namespace

void fail(Ending ending, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  leave(ending, format, arguments);
}

void fail_at(const volatile void* address, const char* format, ...) {
  if (report) report->has_address = true, report->address = uintptr_t(address);
  va_list arguments;
  va_start(arguments, format);
  leave(FAULT, format, arguments);
}

bool is_guarded() { return report; }

void guarded(Report& result, const void* library, void (*work)(void*), void* argument) {
  static char signal_stack[256 << 10];
  stack_t stack{signal_stack, 0, sizeof signal_stack}, old_stack;
  struct sigaction action = {}, old_actions[std::size(SIGNALS)];
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaltstack(&stack, &old_stack);
  for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &action, old_actions + i);

  result = {};
  report = &result, library_base = base_of(library), failed_code = nullptr, forgave_misalignment = false;
  if (sigsetjmp(way_out, true)) {
    reset_scheduler();
    reset_fibers();
  } else {
    work(argument);
  }
  report = nullptr;

  for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], old_actions + i, nullptr);
  sigaltstack(&old_stack, nullptr);
}

void trap() {
  blame(KFEMU_CALLER);
  fail(FAULT, "it executed a trap");
}

void unsupported(const char* marked_feature) {
  blame(KFEMU_CALLER);
  fail(UNSUPPORTED, "the emulator does not run %s", marked_feature + sizeof KFEMU_MARK - 1);
}

// nvcc keeps locals in registers, and aligns variables as it sees fit, so only other memory is held to the rule.
static void judge_alignment(const volatile void* address, size_t bytes, const void* caller) {
  bytes = std::min<size_t>(bytes, 16);
  if (!current || uintptr_t(address) % bytes == 0) return;
  if (is_on_fiber_stack(address) || base_of(address)) {
    forgave_misalignment = true;
    return;
  }
  blame(caller);
  fail_at(address, "misaligned address: an access of %zu bytes at %p", bytes, const_cast<const void*>(address));
}

void misaligned(const volatile void* address, size_t bytes) { judge_alignment(address, bytes, KFEMU_CALLER); }

// ---- What the compiler's instrumentation calls. No sanitizer library is linked.

struct TypeMismatch {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log_alignment, kind;
};

extern "C" {

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* check, const void* address) {
  enum { LOAD, STORE, MEMBER_ACCESS = 3 };
  if (check->kind == LOAD || check->kind == STORE || check->kind == MEMBER_ACCESS)
    judge_alignment(address, size_t(1) << check->log_alignment, KFEMU_CALLER);
}

void __ubsan_handle_shift_out_of_bounds(void*, void*, void*) {
  if (!current) return;
  blame(KFEMU_CALLER);
  fail(UNSUPPORTED, "a shift by a negative count or by the whole width, where a GPU and a CPU differ");
}

void __ubsan_handle_missing_return(void*) {
  blame(KFEMU_CALLER);
  fail(UNSUPPORTED, "a function ends without returning its value");
}

void __wrap___assert_fail(const char* condition, const char*, unsigned, const char*) {
  blame(KFEMU_CALLER);
  fail(FAULT, "the assertion `%s` failed", condition);
}

}  // extern "C"
}  // namespace kfemu
