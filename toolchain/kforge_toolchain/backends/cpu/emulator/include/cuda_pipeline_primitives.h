// The primitives of asynchronous copies, which are cp.async by other names.
#pragma once

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes, size_t zeros = 0) {
  kfemu::copy_async(to, from, bytes, bytes - zeros);
}
inline void __pipeline_commit() { kfemu::commit_copies(); }
inline void __pipeline_wait_prior(size_t groups_left) { kfemu::wait_for_copies(groups_left); }
