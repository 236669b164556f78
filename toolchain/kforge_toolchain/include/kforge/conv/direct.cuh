// Direct kernels, on FMAs: depthwise and few-channel convolutions, pools, and any convolution without tensor cores.
//
// A thread keeps a tile of outputs in registers, and loads each input under it once, halo included. Neighbouring
// threads share their halos through L1, so there is no barrier, and a small image leaves no lane idle. Lanes run along
// the contiguous axis: the width of a planar image, or else the channels.
#pragma once

#include <utility>

#include "kforge/conv/window.cuh"

namespace kforge::conv {

// Calls `body` with each index as a type. Under `#pragma unroll`, nvcc would copy the branches that it then removes.
template <class Body, int... INDEX>
KFORGE_DEVICE void unrolled(std::integer_sequence<int, INDEX...>, const Body& body) {
  (body(std::integral_constant<int, INDEX>{}), ...);
}

// A thread's TILE outputs along one axis, which lie SPACING apart. If ROLLED, a loop goes over the taps, and they share
// no loads.
template <class Axis, int TILE_, bool ROLLED, int SPACING = 1>
struct Blocking {
  static constexpr int TILE = TILE_, INNER = ROLLED ? 1 : Axis::TAPS, OUTER = ROLLED ? Axis::TAPS : 1;
  static_assert(Axis::PHASES == 1 || (SPACING == 1 && (ROLLED ? TILE == 1 : TILE % Axis::PHASES == 0)),
                "which taps meet an output is the same for all threads, or is found for one output");
  using Single = Blocking<Axis, 1, ROLLED>;

  static KFORGE_ANYWHERE int64_t tiles(int64_t outputs) { return ceil_div(outputs, TILE * SPACING) * SPACING; }
  static KFORGE_DEVICE bool divides(int outputs) { return outputs % (TILE * SPACING) == 0; }

  // The last tile moves back until it is whole, if it can, so that nothing tests for the edge. The outputs that it then
  // shares with its neighbour are not stored.
  static KFORGE_DEVICE bool can_move(int outputs) { return Axis::PHASES == 1 && SPACING == 1 && outputs >= TILE; }
  static KFORGE_DEVICE bool is_whole(int outputs) { return divides(outputs) || can_move(outputs); }
  static KFORGE_DEVICE int moved(int first, int outputs) {
    return !divides(outputs) && can_move(outputs) ? least(first, outputs - TILE) : first;
  }

  static KFORGE_DEVICE int first(unsigned tile) { return tile / SPACING * (TILE * SPACING) + tile % SPACING; }
  static KFORGE_DEVICE int output(int first, int t) { return first + t * SPACING; }

  // The input from which the offsets count, and whether this outer tap meets one.
  static KFORGE_DEVICE bool origin(int first, int outer, int& input) {
    if (!Axis::TRANSPOSED) return input = first * Axis::STRIDE - Axis::PAD + outer * Axis::DILATION, true;
    const int place = ROLLED ? first + Axis::PAD - outer * Axis::DILATION : first;
    return input = place / Axis::STRIDE, !ROLLED || place % Axis::STRIDE == 0;
  }

  // Of output t and inner tap r
  static KFORGE_ANYWHERE constexpr int place(int t, int r) {
    if (!Axis::TRANSPOSED) return t * SPACING * Axis::STRIDE + r * Axis::DILATION;
    return t * SPACING + (ROLLED ? 0 : Axis::PAD - r * Axis::DILATION);
  }
  static KFORGE_ANYWHERE constexpr bool meet(int t, int r) { return place(t, r) % Axis::PHASES == 0; }
  static KFORGE_ANYWHERE constexpr int offset(int t, int r) { return place(t, r) / Axis::PHASES; }

  // Pairs that meet the same input have the same register, unless the halo is mostly gaps.
  static constexpr int LOW = offset(0, Axis::TRANSPOSED ? INNER - 1 : 0);
  static constexpr int EXTENT = offset(TILE - 1, Axis::TRANSPOSED ? 0 : INNER - 1) - LOW + 1;
  static constexpr int SLOTS = EXTENT < TILE * INNER ? EXTENT : TILE * INNER;
  static KFORGE_ANYWHERE constexpr int slot(int t, int r) {
    return SLOTS == EXTENT ? offset(t, r) - LOW : t * INNER + r;
  }
  static KFORGE_ANYWHERE constexpr int offset_of(int slot) {
    return SLOTS == EXTENT ? LOW + slot : offset(slot / INNER, slot % INNER);
  }
  static KFORGE_ANYWHERE constexpr bool is_first_use(int t, int r) {
    for (int pair = 0; pair < r * TILE; pair++)
      if (meet(pair % TILE, pair / TILE) && slot(pair % TILE, pair / TILE) == slot(t, r)) return false;
    return meet(t, r);
  }
};

template <class Depth, class Height, class Width>
struct Tiling {
  using D = Depth;
  using H = Height;
  using W = Width;
  using Single = Tiling<typename D::Single, typename H::Single, typename W::Single>;
  static constexpr int TILE = D::TILE * H::TILE * W::TILE, INNER = D::INNER * H::INNER * W::INNER;
  static constexpr int OUTER = D::OUTER * H::OUTER * W::OUTER;
  static_assert((D::INNER == 1 || H::OUTER * W::OUTER == 1) && (H::INNER == 1 || W::OUTER == 1),
                "rolled axes come first, so that a tap's number is outer * INNER + inner");

  template <int RANK>
  static KFORGE_ANYWHERE Points<RANK> tiles(const Tensor& outputs) {
    return Points<RANK>::of(outputs.size[0], D::tiles(outputs.size[2]), H::tiles(outputs.size[3]),
                            W::tiles(outputs.size[4]));
  }
  static KFORGE_DEVICE bool divides(const Tensor& outputs) {
    return D::divides(int(outputs.size[2])) && H::divides(int(outputs.size[3])) && W::divides(int(outputs.size[4]));
  }
  static KFORGE_DEVICE bool is_whole(const Tensor& outputs) {
    return D::is_whole(int(outputs.size[2])) && H::is_whole(int(outputs.size[3])) && W::is_whole(int(outputs.size[4]));
  }
  static KFORGE_DEVICE Point moved(const Point& first, const Tensor& outputs) {
    return {first.n, D::moved(first.d, int(outputs.size[2])), H::moved(first.h, int(outputs.size[3])),
            W::moved(first.w, int(outputs.size[4]))};
  }
  static KFORGE_DEVICE Point first(const Point& tile) {
    return {tile.n, D::first(tile.d), H::first(tile.h), W::first(tile.w)};
  }
  static KFORGE_DEVICE Point output(const Point& first, int t) {
    return {first.n, D::output(first.d, t / W::TILE / H::TILE), H::output(first.h, t / W::TILE % H::TILE),
            W::output(first.w, t % W::TILE)};
  }
  static KFORGE_DEVICE bool origin(const Point& first, int outer, Point& input) {
    input.n = first.n;
    return D::origin(first.d, outer / W::OUTER / H::OUTER, input.d) &
           H::origin(first.h, outer / W::OUTER % H::OUTER, input.h) & W::origin(first.w, outer % W::OUTER, input.w);
  }

  // Calls `use(tap(r), input, r, t)` for each inner tap r and output t that meet. A row of inputs is loaded at its
  // first use, and so is live only while the taps pass over it.
  template <class Load, class Tap, class Use>
  static KFORGE_DEVICE void sweep(const Load& load, const Tap& tap, const Use& use) {
    constexpr int ROWS = D::TILE * H::TILE;
    decltype(load(0, 0, 0)) inputs[D::SLOTS][H::SLOTS][W::SLOTS];
    unrolled(std::make_integer_sequence<int, D::INNER * H::INNER>{}, [&](auto filter_row) {
      constexpr int ROW = decltype(filter_row)::value, RD = ROW / H::INNER, RH = ROW % H::INNER;
      unrolled(std::make_integer_sequence<int, ROWS>{}, [&](auto row) {
        constexpr int TD = decltype(row)::value / H::TILE, TH = decltype(row)::value % H::TILE;
        if constexpr (D::is_first_use(TD, RD) && H::is_first_use(TH, RH)) {
#pragma unroll
          for (int slot = 0; slot < W::SLOTS; slot++)
            inputs[D::slot(TD, RD)][H::slot(TH, RH)][slot] =
                load(D::offset(TD, RD), H::offset(TH, RH), W::offset_of(slot));
        }
      });
#pragma unroll
      for (int rw = 0; rw < W::INNER; rw++) {
        const auto weights = tap(ROW * W::INNER + rw);
#pragma unroll
        for (int t = 0; t < TILE; t++) {
          const int td = t / W::TILE / H::TILE, th = t / W::TILE % H::TILE, tw = t % W::TILE;
          if (D::meet(td, RD) && H::meet(th, RH) && W::meet(tw, rw))
            use(weights, inputs[D::slot(td, RD)][H::slot(th, RH)][W::slot(tw, rw)], ROW * W::INNER + rw, t);
        }
      }
    });
  }
};

// The taps of a window's first ROLLED axes are a loop. A thread's columns lie SPACING apart.
template <class Window, int DEPTH, int HEIGHT, int WIDTH, int ROLLED, int SPACING = 1>
using Tiled = Tiling<Blocking<typename Window::D, DEPTH, (ROLLED > 0)>,
                     Blocking<typename Window::H, HEIGHT, (ROLLED > 1)>,
                     Blocking<typename Window::W, WIDTH, (ROLLED > 2), SPACING>>;

// N channels of one pixel. Outside the image they are zero.
template <int N>
struct Pixel {
  float at[N];
  bool inside;
};

// An image's pixels around an origin. Its layout makes one stride a constant.
template <int RANK, bool CHANNELS_LAST, int N>
struct Around {
  const Tensor& tensor;
  Point origin;
  int64_t channel;
  bool is_whole = false;  // all that is asked for lies inside

  KFORGE_DEVICE int64_t along(int d, int h, int w) const {
    return (RANK > 2 ? d * tensor.stride[2] : 0) + (RANK > 1 ? h * tensor.stride[3] : 0) +
           (CHANNELS_LAST ? int64_t(w) * int(tensor.stride[4]) : w);
  }
  KFORGE_DEVICE int64_t across(int i) const {
    return origin.n * tensor.stride[0] + (CHANNELS_LAST ? channel + i : (channel + i) * tensor.stride[1]);
  }
  KFORGE_DEVICE bool has(int d, int h, int w) const {
    if (is_whole) return true;
    return (RANK < 3 || tensor.has(2, origin.d + d)) & (RANK < 2 || tensor.has(3, origin.h + h)) &
           tensor.has(4, origin.w + w);
  }

  // The nearest element that the tensor has, so that a functor needs no branch around its loads.
  KFORGE_DEVICE Element nearest(int i, int d, int h, int w) const {
    const auto clamp = [&](int axis, int index) {
      return is_whole ? index : least(greatest(index, 0), int(tensor.size[axis]) - 1);
    };
    d = RANK > 2 ? clamp(2, origin.d + d) : 0, h = RANK > 1 ? clamp(3, origin.h + h) : 0, w = clamp(4, origin.w + w);
    return {across(i) + along(d, h, w), {origin.n, channel + i, d, h, w}};
  }

  // `source` is a pointer, or a functor that computes an Element.
  template <class Source>
  KFORGE_DEVICE Pixel<N> load(const Source& source, int d, int h, int w) const {
    Pixel<N> pixel;
    pixel.inside = has(d, h, w);
    if constexpr (std::is_pointer_v<Source>) {
      using T = std::remove_cv_t<std::remove_pointer_t<Source>>;
      using Bits = std::conditional_t<sizeof(T) == 2 && N == 1, uint16_t, uint32_t>;
      using Words = Neighbours<Bits, N * sizeof(T) / sizeof(Bits)>;
      const T* from = source + (across(0) + along(origin.d, origin.h, origin.w)) + along(d, h, 0) + along(0, 0, w);
      Words words = {};
      if (pixel.inside) words = *reinterpret_cast<const Words*>(from);
      Packed<T> packed;
#pragma unroll
      for (int i = 0; i < int(sizeof(Words) / sizeof(Bits)); i++) packed.words.at[i] = words.at[i];
#pragma unroll
      for (int i = 0; i < N; i++) pixel.at[i] = packed[i];
    } else {
#pragma unroll
      for (int i = 0; i < N; i++) {
        const float value = source(nearest(i, d, h, w));
        pixel.at[i] = pixel.inside ? value : 0;
      }
    }
    return pixel;
  }
};

// What a thread does with each input. A DEPTHWISE convolution, like a pool, takes each channel to itself.
enum class Direct { DENSE, DEPTHWISE, SUM_POOL, MAX_POOL, ARGPOOL };

// A thread has CHANNELS output channels. Where those lie last, they divide a dense group's, or else all.
template <class Window, class Tiling, Direct OP, bool CHANNELS_LAST, int CHANNELS, class Image, class Filter = float>
struct DirectConv {
  static constexpr int THREADS = 128, SHARED = 0, RANK = Window::RANK, TILE = Tiling::TILE;
  static constexpr int BLOCKS = TILE * CHANNELS * Tiling::INNER > 1600 * Window::PHASES ? 2 : 3;  // as registers allow
  static constexpr bool DENSE = OP == Direct::DENSE, WEIGHTED = DENSE || OP == Direct::DEPTHWISE, PACKS = WEIGHTED;
  static constexpr int INPUTS = DENSE ? 1 : CHANNELS;  // channels that are loaded at once
  static_assert(INPUTS == 1 || CHANNELS_LAST, "channels that are loaded at once are neighbours");
  using Weights = Neighbours<float, CHANNELS>;

  struct Job {
    Problem problem;
    const Image* image;
    const Filter* filter;
    Weights* weights;  // [vector][input channel][tap], or with the vector last where lanes run along channels
    Points<RANK> tiles;
    Radix vectors, group_vectors;  // of CHANNELS: in all, and in a group
    int inputs, outputs;           // channels of a group
    int64_t blocks, pack_blocks;
  };

  static KFORGE_ANYWHERE void derive(Job& job) {
    const int64_t groups = DENSE ? job.problem.groups : 1;
    job.inputs = DENSE ? int(job.problem.image.size[1] / groups) : 1;
    job.outputs = int(job.problem.result.size[1] / groups);
    job.group_vectors = Radix::of(ceil_div(job.outputs, CHANNELS));
    job.vectors = Radix::of(groups * job.group_vectors.value);
    job.tiles = Tiling::template tiles<RANK>(job.problem.result);
  }

  static Job divide(Queue& queue, const Problem& problem, const Image* image, const Filter* filter, int) {
    Job job = {problem, image, filter};
    derive(job);
    const int64_t weights = WEIGHTED ? job.vectors.value * job.inputs * Window::TAPS : 0;
    job.weights = queue.take<Weights>(weights);
    job.blocks = problem.checked(ceil_div(job.tiles.count * job.vectors.value, THREADS));
    job.pack_blocks = ceil_div(weights * CHANNELS, PACK_THREADS);
    return job;
  }

  static KFORGE_DEVICE void pack(const Job& job) {
    const int64_t index = int64_t(blockIdx.x) * PACK_THREADS + threadIdx.x, terms = int64_t(job.inputs) * Window::TAPS;
    await_earlier();
    if (index >= job.vectors.value * terms * CHANNELS) return;
    const int64_t place = index / CHANNELS;
    int64_t group = CHANNELS_LAST ? place % job.vectors.value : place / terms;
    const int64_t term = CHANNELS_LAST ? place / job.vectors.value : place % terms;
    const int k = int(job.group_vectors.take(group)) * CHANNELS + index % CHANNELS, tap = term % Window::TAPS;
    const int w = tap % Window::W::TAPS, h = tap / Window::W::TAPS % Window::H::TAPS;
    const int d = tap / Window::W::TAPS / Window::H::TAPS;
    const int64_t from = Window::weight(job.problem, DENSE ? group : k, DENSE ? k : 0, term / Window::TAPS, d, h, w);
    reinterpret_cast<float*>(job.weights)[index] = k < job.outputs ? widen(job.filter[from]) : 0.0f;
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Job& job, const Epilogue& epilogue) { run(job, epilogue, job.image); }

  template <class Epilogue, class Source>
  static KFORGE_DEVICE void run(const Job& job, const Epilogue& epilogue, const Source& source) {
    // This thread's tile and channels. One image's vectors run together, so a dense one's input stays in L2
    Point tile;
    unsigned vector;
    const int64_t n = take_apart(int64_t(blockIdx.x) * THREADS + threadIdx.x, [&](auto& index) {
      if (CHANNELS_LAST) vector = job.vectors.take(index);
      tile = job.tiles.take_within_image(index);
      if (!CHANNELS_LAST) vector = job.vectors.take(index);
    });
    const Point own = Tiling::first({n, tile.d, tile.h, tile.w}), first = Tiling::moved(own, job.problem.result);
    unsigned group = DENSE ? vector : 0;
    const int k = (DENSE ? job.group_vectors.take(group) : vector) * CHANNELS;
    const bool is_whole = Tiling::is_whole(job.problem.result);
    const bool is_unpadded = is_whole && Window::is_unpadded(job.problem.image, job.problem.result);
    await_earlier();
    if (first.n >= job.problem.result.size[0]) return;

    // Mainloop
    float acc[TILE][CHANNELS];
    [[maybe_unused]] float best[TILE][CHANNELS] = {};
#pragma unroll
    for (int i = 0; i < TILE * CHANNELS; i++)
      acc[i / CHANNELS][i % CHANNELS] = OP == Direct::MAX_POOL ? -INFINITY : OP == Direct::ARGPOOL ? -1 : 0;
    const int pitch = CHANNELS_LAST ? int(job.vectors.value) : 1;
    const Weights* weights = job.weights + (CHANNELS_LAST ? vector : int64_t(vector) * job.inputs * Window::TAPS);
#pragma unroll 1
    for (int c = 0; c < (DENSE ? job.inputs : 1); c++) {
#pragma unroll 1
      for (int outer = 0; outer < Tiling::OUTER; outer++, weights += int64_t(Tiling::INNER) * pitch) {
        const int channel = DENSE ? int(group) * job.inputs + c : k;
        Around<RANK, CHANNELS_LAST, INPUTS> around = {job.problem.image, {}, channel, is_unpadded};
        if (!Tiling::origin(first, outer, around.origin)) continue;
        Tiling::sweep([&](int d, int h, int w) { return around.load(source, d, h, w); },
                      [&](int r) { return WEIGHTED ? weights[int64_t(r) * pitch] : Weights{}; },
                      [&](const Weights& weight, const Pixel<INPUTS>& input, int r, int t) {
#pragma unroll
          for (int i = 0; i < CHANNELS; i++) {
            const float value = input.at[i % INPUTS];
            float& to = acc[t][i];
            if constexpr (WEIGHTED) to = fmaf(value, weight.at[i], to);
            else if constexpr (OP == Direct::SUM_POOL) to += value;
            else if constexpr (OP == Direct::MAX_POOL) to = maximum(to, input.inside ? value : -INFINITY);
            else if (input.inside && (value > best[t][i] || value != value || to < 0))
              best[t][i] = value, to = outer * Tiling::INNER + r;
          }
        });
      }
    }

    // Epilogue
    const Around<RANK, CHANNELS_LAST, 1> out = {job.problem.result, first, int(group) * job.outputs + k, is_whole};
    const int count = CHANNELS_LAST || job.outputs % CHANNELS == 0 ? CHANNELS : least(job.outputs - k, CHANNELS);
    constexpr int RUN = CHANNELS_LAST ? CHANNELS : 1;
    typename Epilogue::Results results[TILE][CHANNELS];
#pragma unroll
    for (int t = 0; t < TILE; t++) {
      const Point at = Tiling::output({}, t);
#pragma unroll
      for (int i = 0; i < CHANNELS; i++)
        results[t][i] = epilogue.compute(out.nearest(i ? least(i, count - 1) : 0, at.d, at.h, at.w), acc[t][i]);
    }
    const int64_t corner = out.along(first.d, first.h, first.w);
#pragma unroll
    for (int i = 0; i < CHANNELS; i += RUN) {
      if (i >= count) break;
#pragma unroll
      for (int t = 0; t < TILE; t++) {
        const Point at = Tiling::output({}, t);
        if (out.has(at.d, at.h, at.w) & (at.d >= own.d - first.d) & (at.h >= own.h - first.h) &
            (at.w >= own.w - first.w))
          epilogue.template store<RUN>(out.across(i) + corner + out.along(at.d, at.h, at.w), results[t] + i);
      }
    }
  }
};

// A filter's gradient. A thread keeps the inner taps of CHANNELS pairs of an output and an input channel, and goes
// through its share of the tiles. More than one pair needs a depthwise convolution, with channels last.
template <class Window, class Tiling, bool CHANNELS_LAST, int CHANNELS, class Image, class Gradient>
struct DirectWeightGradient {
  static constexpr int THREADS = 128, BLOCKS = 2, SHARED = 0, RANK = Window::RANK, WARPS = THREADS / 32;
  static constexpr int LANES = CHANNELS_LAST ? 16 : 1, SLICES = THREADS / LANES;  // threads along pairs, along tiles
  static constexpr bool PACKS = false;
  static_assert(!Window::TRANSPOSED && (CHANNELS == 1 || CHANNELS_LAST));

  struct Job {
    Problem problem;
    const Image* image;
    const Gradient* gradient;
    Points<RANK> tiles;
    Radix columns, inputs, outputs;  // blocks along the pairs; channels of a group
    Partials partials;               // one for each warp
    int64_t blocks;
  };

  static KFORGE_ANYWHERE void derive(Job& job) {
    const Tensor& filter = job.problem.result;
    job.tiles = Tiling::template tiles<RANK>(job.problem.other);
    job.columns = Radix::of(ceil_div(filter.size[0] * filter.size[1], LANES * CHANNELS));
    job.inputs = Radix::of(filter.size[1]), job.outputs = Radix::of(filter.size[0] / job.problem.groups);
  }

  static Job divide(Queue& queue, const Problem& problem, const Image* image, const Gradient* gradient, int splits) {
    Job job = {problem, image, gradient};
    derive(job);
    const int64_t blocks = job.columns.value * Tiling::OUTER;
    splits = limit_splits(splits, ceil_div(blocks, 2), ceil_div(job.tiles.count, SLICES));
    job.partials = Partials::take(queue, problem.result, splits * WARPS, job.inputs.value);
    job.blocks = problem.checked(blocks * splits);
    return job;
  }

  static KFORGE_DEVICE void run(const Job& job) {
    const Tensor &image = job.problem.image, &outputs = job.problem.other;
    const int outer = blockIdx.x % Tiling::OUTER;
    unsigned split = blockIdx.x / Tiling::OUTER;
    int64_t k = (int64_t(job.columns.take(split)) * LANES + threadIdx.x % LANES) * CHANNELS;
    const int64_t c = job.inputs.take(k);
    unsigned group = unsigned(k);
    job.outputs.take(group);
    const bool live = k < outputs.size[1], is_unpadded = Window::is_unpadded(image, outputs);
    await_earlier();

    float acc[Tiling::INNER][CHANNELS] = {};
    const auto add = [&](auto tiling, const Point& first) {
      using Own = decltype(tiling);
      const Around<RANK, CHANNELS_LAST, CHANNELS> out = {outputs, first, k, true};
      Pixel<CHANNELS> gradients[Own::TILE];
#pragma unroll
      for (int t = 0; t < Own::TILE; t++) {
        const Point at = Own::output({}, t);
        gradients[t] = out.load(job.gradient, at.d, at.h, at.w);
      }
      Around<RANK, CHANNELS_LAST, CHANNELS> around = {image, {}, group * job.inputs.value + c, is_unpadded};
      Own::origin(first, outer, around.origin);
      Own::sweep([&](int d, int h, int w) { return around.load(job.image, d, h, w); }, [](int r) { return r; },
                 [&](int, const Pixel<CHANNELS>& input, int r, int t) {
#pragma unroll
        for (int i = 0; i < CHANNELS; i++) acc[r][i] = fmaf(input.at[i], gradients[t].at[i], acc[r][i]);
      });
    };
    const auto is_output = [&](const Point& at) {
      return outputs.has(2, at.d) && outputs.has(3, at.h) && outputs.has(4, at.w);
    };
    const int64_t step = job.partials.count / WARPS * SLICES;
#pragma unroll 1
    for (int64_t tile = split * SLICES + threadIdx.x / LANES; live && tile < job.tiles.count; tile += step) {
      const Point first = Tiling::first(job.tiles[tile]);
      if (Tiling::divides(outputs) || is_output(Tiling::output(first, Tiling::TILE - 1))) {
        add(Tiling{}, first);
      } else if constexpr (Tiling::TILE > 1) {  // one by one, since a zero for a missing output times infinity is NaN
#pragma unroll 1
        for (int t = 0; t < Tiling::TILE; t++)
          if (const Point at = Tiling::output(first, t); is_output(at)) add(typename Tiling::Single{}, at);
      }
    }

    float* to = job.partials.sums + (split * WARPS + threadIdx.x / 32) * job.partials.each + c;
#pragma unroll
    for (int i = 0; i < CHANNELS; i++) {
#pragma unroll
      for (int r = 0; r < Tiling::INNER; r++) {
        float sum = acc[r][i];
#pragma unroll
        for (int apart = 16; apart >= LANES; apart /= 2) sum += __shfl_xor_sync(~0u, sum, apart);
        if (live && threadIdx.x % 32 < LANES)
          to[((k + i) * Window::TAPS + outer * Tiling::INNER + r) * job.inputs.value] = sum;
      }
    }
  }
};

}  // namespace kforge::conv
