// What convolutions and pools share: their tensors, their windows, and an epilogue that takes one element at a time.
// Each is a class with
//
//   THREADS, BLOCKS, SHARED                                     its launch bounds and its dynamic shared memory
//   static void derive(job)                                     sets what follows from `job.problem` alone
//   static Job divide(queue, problem, image, other, splits)     takes its workspace, and counts its blocks
//   static __device__ void pack(job)                            a first kernel of `job.pack_blocks`, if it PACKS
//   static __device__ void run(job, functor)                    the kernel's body, of `job.blocks`
//
// A window is known when it is compiled. So may be all sizes but the batch: a kernel then derives its job again from
// those constants, and its strides become immediate offsets. Fewer than three axes are the last ones.
#pragma once

#include "kforge/product.cuh"

namespace kforge::conv {

constexpr int PACK_THREADS = 256;

// ---- Tensors

// Its axes are batch, channels, depth, height and width, wherever they lie. A filter's are the same as in PyTorch.
struct Tensor {
  int64_t size[5], stride[5];

  static KFORGE_ANYWHERE Tensor planar(int64_t n, int64_t c, int64_t d, int64_t h, int64_t w) {
    return {{n, c, d, h, w}, {c * d * h * w, d * h * w, h * w, w, 1}};
  }
  static KFORGE_ANYWHERE Tensor channels_last(int64_t n, int64_t c, int64_t d, int64_t h, int64_t w) {
    return {{n, c, d, h, w}, {d * h * w * c, 1, h * w * c, w * c, c}};
  }
  KFORGE_ANYWHERE int64_t plane() const { return size[2] * size[3] * size[4]; }
  KFORGE_DEVICE int64_t offset(int64_t n, int64_t c, int64_t d, int64_t h, int64_t w) const {
    return n * stride[0] + c * stride[1] + d * stride[2] + h * stride[3] + w * stride[4];
  }
  KFORGE_DEVICE bool has(int axis, int index) const { return unsigned(index) < unsigned(size[axis]); }
};

// `other` is the filter, or for a filter's gradient the result's gradient.
struct Problem {
  Tensor image, other, result;
  int64_t groups;

  // Offsets have 64 bits, and coordinates 32, with room for a tile's halo. A longer axis fails the launch, as no grid
  // is this large.
  int64_t checked(int64_t blocks) const {
    for (int axis = 1; axis < 5; axis++)
      if (greatest(image.size[axis], result.size[axis]) > INT32_MAX - (1 << 24)) return UINT32_MAX;
    return blocks;
  }
};

// One digit of a flat index.
struct Radix {
  int64_t value;
  Divisor fast;

  // As `Divisor::of`, but on the device too, where it folds into constants.
  static KFORGE_ANYWHERE Radix of(int64_t value) {
    const uint64_t most = least<int64_t>(value, int64_t(1) << 31);
    unsigned shift = 31;
#pragma unroll
    for (int bit = 0; bit < 31; bit++) shift += uint64_t(1) << bit < most;
    return {value, {unsigned(most), unsigned(((uint64_t(1) << shift) + most - 1) / most), shift}};
  }

  // Returns the digit, and leaves the higher ones in `index`. An unsigned one must be under 2^31.
  KFORGE_DEVICE unsigned take(unsigned& index) const {
    unsigned digit = index;
    index = fast.divmod(digit);
    return digit;
  }
  KFORGE_DEVICE uint64_t take(uint64_t& index) const {
    const uint64_t digit = index % uint64_t(value);
    index /= uint64_t(value);
    return digit;
  }
  KFORGE_DEVICE int64_t take(int64_t& index) const;
};

// Calls `digits` with the index in 32 bits if it fits, which it nearly always does. Returns what that leaves of it.
template <class Digits>
KFORGE_DEVICE int64_t take_apart(int64_t index, const Digits& digits) {
  if (index >> 31) {
    uint64_t wide = index;
    return digits(wide), wide;
  }
  unsigned narrow = unsigned(index);
  return digits(narrow), narrow;
}

KFORGE_DEVICE int64_t Radix::take(int64_t& index) const {
  int64_t digit;
  index = take_apart(index, [&](auto& rest) { digit = take(rest); });
  return digit;
}

// ---- Windows

// A transposed convolution's outputs that are STRIDE apart meet the same taps, and so are an ordinary convolution: a
// phase. Its tap j of output q lies at q * INPUT_STEP + first_input + j * GAP, and is tap first_tap + j * TAP_STEP of
// the filter. Any other convolution has one phase.
struct Phase { int taps, first_input, first_tap; };

constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

template <bool TRANSPOSED_, int TAPS_, int STRIDE_, int DILATION_, int PAD_>
struct Axis {
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr int TAPS = TAPS_, STRIDE = STRIDE_, DILATION = DILATION_, PAD = PAD_;
  static constexpr int PHASES = TRANSPOSED ? STRIDE : 1, INPUT_STEP = TRANSPOSED ? 1 : STRIDE;
  static constexpr int COMMON = gcd(PHASES, DILATION), PERIOD = PHASES / COMMON;
  static constexpr int GAP = DILATION / COMMON, TAP_STEP = TRANSPOSED ? -PERIOD : 1;
  static constexpr int PHASE_TAPS = (TAPS + PERIOD - 1) / PERIOD;  // at most

  // Whether every window lies inside the image
  static KFORGE_DEVICE bool is_unpadded(int64_t size, int64_t windows) {
    return !TRANSPOSED && PAD <= 0 && (windows - 1) * STRIDE + (TAPS - 1) * DILATION - PAD < size;
  }

  // The phase that meets a tap, and how far that tap of output q lies from q * INPUT_STEP
  static KFORGE_ANYWHERE constexpr int phase_of(int tap) { return ((tap * DILATION - PAD) % PHASES + PHASES) % PHASES; }
  static KFORGE_ANYWHERE constexpr int shift(int tap) {
    return TRANSPOSED ? (phase_of(tap) + PAD - tap * DILATION) / STRIDE : tap * DILATION - PAD;
  }
  static KFORGE_ANYWHERE int taps_of(int phase) {
    int count = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) count += PHASES == 1 || phase_of(tap) == phase;
    return count;
  }

  static KFORGE_DEVICE Phase phase(int index) {
    if (!TRANSPOSED) return {TAPS, -PAD, 0};
    int last = TAPS - 1;
    while (last >= 0 && (index + PAD - last * DILATION) % STRIDE) last--;
    if (last < 0) return {};
    return {last / PERIOD + 1, (index + PAD - last * DILATION) / STRIDE, last};
  }
};

struct Point { int64_t n; int d, h, w; };

// RANK counts the axes that the tensors have. The others cost no instruction.
template <int RANK_, class Depth, class Height, class Width>
struct Window {
  using D = Depth;
  using H = Height;
  using W = Width;
  static constexpr int RANK = RANK_, TAPS = D::TAPS * H::TAPS * W::TAPS, PHASES = D::PHASES * H::PHASES * W::PHASES;
  static constexpr bool TRANSPOSED = W::TRANSPOSED;

  static KFORGE_DEVICE bool is_unpadded(const Tensor& image, const Tensor& outputs) {
    return D::is_unpadded(image.size[2], outputs.size[2]) && H::is_unpadded(image.size[3], outputs.size[3]) &&
           W::is_unpadded(image.size[4], outputs.size[4]);
  }

  static KFORGE_ANYWHERE Point phase_index(unsigned phase) {
    return {0, int(phase / W::PHASES / H::PHASES), int(phase / W::PHASES % H::PHASES), int(phase % W::PHASES)};
  }

  // The filter's element that takes channel `c` of a group to its channel `k`.
  static KFORGE_DEVICE int64_t weight(const Problem& problem, int64_t group, int k, int c, int d, int h, int w) {
    const int64_t first = group * (unsigned(problem.other.size[0]) / unsigned(problem.groups));
    return TRANSPOSED ? problem.other.offset(first + c, k, d, h, w) : problem.other.offset(first + k, c, d, h, w);
  }
};

// Numbers the points of a batch in row-major order.
template <int RANK>
struct Points {
  Radix d, h, w;
  int64_t count;

  static KFORGE_ANYWHERE Points of(int64_t n, int64_t d, int64_t h, int64_t w) {
    return {Radix::of(d), Radix::of(h), Radix::of(w), n * d * h * w};
  }
  template <class Index>
  KFORGE_DEVICE Point take_within_image(Index& index) const {
    const int across = int(w.take(index)), down = RANK > 1 ? int(h.take(index)) : 0;
    return {0, RANK > 2 ? int(d.take(index)) : 0, down, across};
  }
  KFORGE_DEVICE Point operator[](int64_t index) const {
    Point point;
    const int64_t n = take_apart(index, [&](auto& rest) { point = take_within_image(rest); });
    return {n, point.d, point.h, point.w};
  }
};

// ---- Epilogues by element
//
// Rows of planar images are seldom aligned, and a phase has only every other element. So lanes take neighbouring
// pixels, and each works on single elements. A thread computes several before it stores one, so that their loads
// overlap.
//
//   struct Results;                                                    one element of each stored value
//   Results compute(const Element& at, float total) const;
//   template <int N> void store(int64_t offset, const Results* results) const;     N aligned neighbours

struct Element { int64_t offset, axis[5]; };

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Neighbours { T at[N]; };

template <int N, class T, class Results, class V>
KFORGE_DEVICE void store(T* to, const Results* results, V Results::*member) {
  Neighbours<T, N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = T(results[i].*member);
  *reinterpret_cast<Neighbours<T, N>*>(to) = values;
}

// ---- A filter's gradient

// Partial sums as [count][filter][tap][channel], where a group's channels are padded to `channels`.
struct Partials {
  static constexpr int THREADS = 256, SLICES = THREADS / 32;
  float* sums;
  int64_t count, channels, each;

  static Partials take(Queue& queue, const Tensor& filter, int64_t count, int64_t channels) {
    const int64_t each = filter.size[0] * filter.plane() * channels;
    return {queue.take<float>(count * each), count, channels, each};
  }
  int64_t blocks() const { return ceil_div(each, 32); }

  // Adds them up in a fixed order. A block takes 32 elements, and each of its warps a slice of the partials.
  template <class Window, class Epilogue>
  KFORGE_DEVICE void finish(const Tensor& filter, const Epilogue& epilogue) const {
    __shared__ float slices[SLICES][32];
    const int lane = threadIdx.x % 32;
    const int64_t index = int64_t(blockIdx.x) * 32 + lane;
    await_earlier();
    float total = 0;
#pragma unroll 8
    for (int64_t i = index < each ? threadIdx.x / 32 : count; i < count; i += SLICES) total += sums[i * each + index];
    slices[threadIdx.x / 32][lane] = total;
    __syncthreads();
    const int64_t c = index % channels, k = index / channels / Window::TAPS;
    if (threadIdx.x >= 32 || index >= each || c >= filter.size[1]) return;
#pragma unroll
    for (int slice = 1; slice < SLICES; slice++) total += slices[slice][lane];
    const int tap = index / channels % Window::TAPS, w = tap % Window::W::TAPS, row = tap / Window::W::TAPS;
    const int h = row % Window::H::TAPS, d = row / Window::H::TAPS;
    const Element at = {filter.offset(k, c, d, h, w), {k, c, d, h, w}};
    const auto results = epilogue.compute(at, total);
    epilogue.template store<1>(at.offset, &results);
  }
};

}  // namespace kforge::conv
