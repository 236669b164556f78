// Shared memory. Each variable has pages of its own between guards; what it leaves of them is watched for writes.
// A static variable ends with its pages. Dynamic memory starts with them, as its address must outlast a launch.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "internal.h"

namespace kfemu {

char* shared_window;

namespace {

constexpr int POISON = 0xff;  // a NaN in every floating-point type
constexpr size_t SHARED_GUARD = 64 << 10, MAX_DYNAMIC = 512 << 10;

struct Region {
  const char* name;
  char *pages, *start;
  size_t mapped, bytes;
};

struct Window {
  char* base;
  size_t used;
  std::vector<Region> regions;  // the dynamic one first
};

Window* window;

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

size_t whole_pages(size_t bytes) { return round_up(bytes, getpagesize()); }

void set_access(char* pages, size_t bytes, int access) {
  if (bytes && mprotect(pages, bytes, access)) fail(UNSUPPORTED, "there is no memory for a block's shared memory");
}

// Aligned to its size, so that the low bits of a pointer are its shared address, as on a GPU.
Window& window_of(const void* library) {
  static std::map<const void*, Window> windows;
  Window& found = windows[library];
  if (found.base) return found;
  void* mapping = mmap(nullptr, 2 * SHARED_WINDOW, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail(UNSUPPORTED, "there is no memory for a block's shared memory");
  char* base = reinterpret_cast<char*>(round_up(uintptr_t(mapping), SHARED_WINDOW));
  const size_t skipped = base - static_cast<char*>(mapping);
  if (skipped) munmap(mapping, skipped);
  munmap(base + SHARED_WINDOW, SHARED_WINDOW - skipped);
  char* dynamic = base + SHARED_GUARD;
  return found = {base, SHARED_GUARD + MAX_DYNAMIC, {{"dynamic shared memory", dynamic, dynamic, 0, 0}}};
}

bool is_poison(const char* from, const char* to) {
  return from == to || (*from == char(POISON) && !std::memcmp(from, from + 1, to - from - 1));
}

}  // namespace

void* static_shared(const void* library, size_t bytes, size_t alignment, const char* name) {
  Window& own = window_of(library);
  const size_t room = round_up(bytes, std::max<size_t>(alignment, 16)), mapped = whole_pages(room);
  if (own.used + mapped + 2 * SHARED_GUARD > SHARED_WINDOW) fail(UNSUPPORTED, "too many __shared__ variables");
  char* pages = own.base + own.used + SHARED_GUARD;
  set_access(pages, mapped, PROT_READ | PROT_WRITE);
  std::memset(pages, POISON, mapped);
  own.used += SHARED_GUARD + mapped;
  own.regions.push_back({name, pages, pages + mapped - room, mapped, bytes});
  return own.regions.back().start;
}

void* dynamic_shared(const void* library) { return window_of(library).regions[0].start; }

void open_shared(const Launch& launch) {
  window = &window_of(launch.kernel.library);
  shared_window = window->base;
  Region& dynamic = window->regions[0];
  if (const size_t mapped = whole_pages(launch.dynamic_bytes); mapped != dynamic.mapped) {
    set_access(dynamic.pages, dynamic.mapped, PROT_NONE);
    set_access(dynamic.pages, mapped, PROT_READ | PROT_WRITE);
    dynamic.mapped = mapped;
  }
  dynamic.bytes = launch.dynamic_bytes;
  for (Region& region : window->regions) std::memset(region.pages, POISON, region.mapped);
}

void poison_shared() {
  for (Region& region : window->regions) std::memset(region.start, POISON, region.bytes);
}

void check_shared_edges() {
  for (Region& region : window->regions) {
    const bool before = !is_poison(region.pages, region.start);
    if (before || !is_poison(region.start + region.bytes, region.pages + region.mapped))
      fail(FAULT, "a block wrote %s the %zu bytes of %s", before ? "before" : "past", region.bytes, region.name);
  }
}

// Which variables a kernel has is not known, but those that a block has written are certainly among them.
void check_shared_total(const Launch& launch) {
  size_t fixed = 0;
  for (size_t i = 1; i < window->regions.size(); i++)
    if (const Region& region = window->regions[i]; !is_poison(region.start, region.start + region.bytes))
      fixed += region.bytes;
  if (launch.dynamic_bytes && fixed + launch.dynamic_bytes > launch.shared_limit)
    fail(FAULT, "%zu bytes of static and %zu of dynamic shared memory are together over its limit of %zu", fixed,
         launch.dynamic_bytes, launch.shared_limit);
}

std::vector<char> save_shared() {
  std::vector<char> saved;
  for (Region& region : window->regions) saved.insert(saved.end(), region.start, region.start + region.bytes);
  return saved;
}

void restore_shared(const std::vector<char>& saved) {
  poison_shared();  // for variables first reached since then
  size_t at = 0;
  for (Region& region : window->regions) {
    if (at == saved.size()) break;
    std::memcpy(region.start, saved.data() + at, region.bytes);
    at += region.bytes;
  }
}

bool is_shared(const volatile void* address) {
  return running && uintptr_t(address) - uintptr_t(shared_window) < SHARED_WINDOW;
}

const char* nearest_shared(const volatile void* address) {
  for (Region& region : window->regions)
    if (uintptr_t(address) - uintptr_t(region.pages - SHARED_GUARD / 2) < region.mapped + SHARED_GUARD)
      return region.name;
  return "shared memory";
}

}  // namespace kfemu
