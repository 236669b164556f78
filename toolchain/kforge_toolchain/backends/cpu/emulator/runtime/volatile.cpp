// A file that uses `volatile` is built with ThreadSanitizer's instrumentation, which tells volatile accesses from
// others. Each one lets the other threads run: spin-waits then end, and the lanes of a warp move in step.
#include "internal.h"

#define KFEMU_ACCESSES(bytes)                                               \
  void __tsan_read##bytes(void*) {}                                         \
  void __tsan_write##bytes(void*) {}                                        \
  void __tsan_volatile_read##bytes(void* address) { kfemu::poll(address); } \
  void __tsan_volatile_write##bytes(void* address) { kfemu::poll(address); }

extern "C" {
KFEMU_ACCESSES(1)
KFEMU_ACCESSES(2)
KFEMU_ACCESSES(4)
KFEMU_ACCESSES(8)
KFEMU_ACCESSES(16)
void __tsan_read_range(void*, size_t) {}
void __tsan_write_range(void*, size_t) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}
}
