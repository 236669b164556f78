// Loads and stores with cache hints, address spaces and fences.
#pragma once

namespace kfemu {

template <class T>
struct Same {
  using type = T;
};
template <class T>
using NotDeduced = typename Same<T>::type;

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// For an access that is mostly plain data, and now and then the flag of a spin-wait.
inline void poll_seldom(const volatile void* address) {
  static unsigned calls;
  if (++calls % 1024 == 0) poll(address);
}

inline char* from_shared_address(size_t address) { return shared_window + address % SHARED_WINDOW; }

}  // namespace kfemu

template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldca(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> T __ldlu(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) { return kfemu::poll_seldom(from), *from; }
template <class T> T __ldcv(const T* from) { return kfemu::poll_seldom(from), *from; }
template <class T> void __stwb(T* to, kfemu::NotDeduced<T> value) { *to = value; }
template <class T> void __stcg(T* to, kfemu::NotDeduced<T> value) { *to = value; }
template <class T> void __stcs(T* to, kfemu::NotDeduced<T> value) { *to = value; }
template <class T> void __stwt(T* to, kfemu::NotDeduced<T> value) { *to = value; }

inline size_t __cvta_generic_to_shared(const void* pointer) { return uintptr_t(pointer) % kfemu::SHARED_WINDOW; }
inline void* __cvta_shared_to_generic(size_t address) { return kfemu::from_shared_address(address); }
inline size_t __cvta_generic_to_global(const void* pointer) { return uintptr_t(pointer); }
inline void* __cvta_global_to_generic(size_t address) { return reinterpret_cast<void*>(address); }
inline unsigned __isShared(const void* pointer) {
  return uintptr_t(pointer) - uintptr_t(kfemu::shared_window) < kfemu::SHARED_WINDOW;
}

// Memory is always coherent here, but a fence may be all that the loop of a spin-wait contains.
inline void __threadfence() { kfemu::poll(nullptr); }
inline void __threadfence_system() { kfemu::poll(nullptr); }
inline void __threadfence_block() { kfemu::poll(kfemu::shared_window); }
inline void __nanosleep(unsigned) { kfemu::poll(nullptr); }

inline void __trap() { kfemu::trap(); }
