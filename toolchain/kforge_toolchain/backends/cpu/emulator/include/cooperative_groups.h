// Cooperative groups: blocks, tiles of up to a warp, and coalesced groups. Grids and clusters give only their indices.
#pragma once

namespace cooperative_groups {

// Some lanes of one warp, or with no mask the whole block.
class thread_group {
 public:
  explicit thread_group(unsigned mask = 0) : mask_(mask) {}
  unsigned num_threads() const { return mask_ ? __popc(mask_) : blockDim.x * blockDim.y * blockDim.z; }
  unsigned size() const { return num_threads(); }
  unsigned thread_rank() const {
    if (mask_) return __popc(mask_ & ((1u << kfemu::lane()) - 1));
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
  void sync() const { mask_ ? __syncwarp(mask_) : __syncthreads(); }

 protected:
  unsigned mask_;
};

struct thread_block : thread_group {
  static void sync() { __syncthreads(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

inline thread_block this_thread_block() { return thread_block(); }

class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(unsigned mask, unsigned meta_rank = 0, unsigned meta_size = 1)
      : thread_group(mask), meta_rank_(meta_rank), meta_size_(meta_size) {}
  unsigned meta_group_rank() const { return meta_rank_; }
  unsigned meta_group_size() const { return meta_size_; }

  template <class T> T shfl(T value, unsigned rank) const { return from_rank(value, rank % size()); }
  template <class T> T shfl_up(T value, unsigned delta) const { return from_rank(value, thread_rank() - delta); }
  template <class T> T shfl_down(T value, unsigned delta) const { return from_rank(value, thread_rank() + delta); }
  template <class T> T shfl_xor(T value, unsigned bits) const { return from_rank(value, thread_rank() ^ bits); }

  int any(int vote) const { return __any_sync(mask_, vote); }
  int all(int vote) const { return __all_sync(mask_, vote); }
  unsigned ballot(int vote) const { return as_ranks(__ballot_sync(mask_, vote)); }
  template <class T> unsigned match_any(T value) const { return as_ranks(__match_any_sync(mask_, value)); }
  template <class T> unsigned match_all(T value, int& all) const {
    return as_ranks(__match_all_sync(mask_, value, &all));
  }
  template <class T> coalesced_group with_label(T label) const {
    return coalesced_group(__match_any_sync(mask_, label));
  }

 private:
  // A rank outside the group means the caller's own value.
  template <class T>
  T from_rank(T value, unsigned rank) const {
    if (rank >= size()) return kfemu::from_lane(mask_, value, kfemu::lane());
    unsigned lanes = mask_;
    while (rank--) lanes &= lanes - 1;
    return kfemu::from_lane(mask_, value, __builtin_ctz(lanes));
  }

  unsigned as_ranks(unsigned chosen) const {
    unsigned ranks = 0;
    for (unsigned lanes = mask_, rank = 0; lanes; lanes &= lanes - 1, rank++)
      ranks |= (chosen >> __builtin_ctz(lanes) & 1) << rank;
    return ranks;
  }

  unsigned meta_rank_, meta_size_;
};

inline coalesced_group coalesced_threads(int line = __builtin_LINE()) { return coalesced_group(__activemask(line)); }
template <class T> coalesced_group labeled_partition(const coalesced_group& parent, T label) {
  return parent.with_label(label);
}
inline coalesced_group binary_partition(const coalesced_group& parent, bool side) { return parent.with_label(side); }

// The parent must be a block or a tile, whose lanes are consecutive.
inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  const unsigned lanes = kfemu::ALL_LANES >> (32 - size) << kfemu::lane() / size * size;
  return coalesced_group(lanes, parent.thread_rank() / size, (parent.size() + size - 1) / size);
}
coalesced_group tiled_partition(const coalesced_group&, unsigned) = delete;

template <unsigned SIZE, class Parent = void>
struct thread_block_tile : coalesced_group {
  static_assert(SIZE <= 32, "tiles of more than a warp are not emulated");
  explicit thread_block_tile(const coalesced_group& lanes) : coalesced_group(lanes) {}
  template <class Other>
  thread_block_tile(const thread_block_tile<SIZE, Other>& same) : coalesced_group(same) {}
  static constexpr unsigned num_threads() { return SIZE; }
  static constexpr unsigned size() { return SIZE; }
};

template <unsigned SIZE, class Parent>
thread_block_tile<SIZE, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<SIZE, Parent>(tiled_partition(static_cast<const thread_group&>(parent), SIZE));
}

inline thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }

struct grid_group {
  static bool is_valid() { return true; }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 group_dim() { return gridDim; }
  static dim3 block_index() { return blockIdx; }
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return (1ull * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static unsigned long long num_threads() { return num_blocks() * thread_block().size(); }
  static unsigned long long size() { return num_threads(); }
  static unsigned long long thread_rank() {
    return block_rank() * thread_block().size() + thread_block().thread_rank();
  }
  static void sync() { KFEMU_UNSUPPORTED("grid-wide barriers"); }
};

inline grid_group this_grid() { return {}; }

// `this_cluster` ends the run, so these only have to compile.
struct cluster_group : grid_group {
  static void sync() {}
  template <class T> static T* map_shared_rank(T* address, int) { return address; }
};

inline cluster_group this_cluster() {
  KFEMU_UNSUPPORTED("clusters");
  return {};
}

template <class Group>
void sync(const Group& group) {
  group.sync();
}

template <class T> struct plus {
  T operator()(T a, T b) const { return a + b; }
};
template <class T> struct less {
  T operator()(T a, T b) const { return b < a ? b : a; }
};
template <class T> struct greater {
  T operator()(T a, T b) const { return a < b ? b : a; }
};
template <class T> struct bit_and {
  T operator()(T a, T b) const { return a & b; }
};
template <class T> struct bit_or {
  T operator()(T a, T b) const { return a | b; }
};
template <class T> struct bit_xor {
  T operator()(T a, T b) const { return a ^ b; }
};

}  // namespace cooperative_groups
