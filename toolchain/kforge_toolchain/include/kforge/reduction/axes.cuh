// Reductions over any axes, with what follows them, as in a norm over channels or over whole images. A tensor is seen
// as rows x steps x columns, with vectors along the columns. The steps are reduced; in an INNER reduction the columns
// are too.
//
//   Group group(job);
//   const auto x = group.hold([&](const At& at, int64_t k) { return at.load(...); });    `k` is the step
//   auto sum = Group::totals<Sum<float>>();
//   group.pass([&](const At& at, int64_t k, auto x) { ... sum.add(at, terms); }, x);
//   if (!group.reduce(sum)) return;
//   group.pass(... sum[i] ...);
//
// A resident group keeps what it holds in registers, and so reads it once. Otherwise each pass reads it again. Either
// way several blocks may split one reduction. Resident ones wait for each other's partials. The others run one pass a
// launch. The sizes alone fix the order of the terms, so results are bitwise reproducible.
#pragma once

#include "kforge/memory/exchange.cuh"
#include "kforge/memory/spread.cuh"
#include "kforge/reduction/one_pass.cuh"

namespace kforge {

struct AxesGrid {
  static constexpr int THREADS = 256;
  int64_t rows, columns, steps;
  int width, slices;  // a group's threads: along the columns, and along the steps. Both are powers of two.
  unsigned tiles;     // of `width` vectors, in a row
  unsigned turns;     // the vectors of each thread, in each split
  unsigned splits;
  int64_t groups;
  int64_t ahead = 0;  // in rows, to those of the blocks that will take these ones' place
  int words = 0;  // of a group's totals
  int level = 0;  // the pass that this launch runs
  bool folded = false;  // many partials are added up once, by a launch with one block for each group
  bool folds = false, is_last = false;  // of this launch
  Mailbox partials;

  KFORGE_ANYWHERE int64_t blocks_a_split() const { return ceil_div(groups * width * slices, THREADS); }
};

enum class Holding { NONE, IN_GROUP, ACROSS_BLOCKS };

// A thread has VECTORS vectors in flight. Without STEPS there is only one step. With ALIGNED, the rows must be a
// multiple of SPAN long. HALVED is as in spread.cuh.
template <bool INNER, bool STEPS, int VECTORS, Holding HOLDING, bool ALIGNED, bool HALVED = false>
class AxesReduction {
  static constexpr bool RESIDENT = HOLDING != Holding::NONE;
  static constexpr int THREADS = AxesGrid::THREADS, LANES = INNER ? 1 : SPAN, BATCH = RESIDENT ? least(VECTORS, 2) : VECTORS;

 public:
  using At = Spread<HALVED>;

  // One result of an inner reduction, or else one for each element of a vector.
  template <class Op>
  struct Totals {
    typename Op::Value at[LANES];

    // With no branch, which would keep the vectors from overlapping.
    template <class T>
    KFORGE_DEVICE void add(const At& vector, const Values<T>& terms) {
      constexpr bool IS_PLAIN = std::is_same_v<T, typename Op::Value>;
      if constexpr (INNER && !IS_PLAIN) {
        const auto own = Op::of_vector(vector, terms);
        at[0] = Op::of(at[0], vector.live ? own : Op::identity());
      } else {
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
          typename Op::Value own;
          if constexpr (IS_PLAIN) own = terms[i];
          else own = Op::single(terms[i]);
          at[i % LANES] = Op::of(at[i % LANES], (INNER ? vector.has(i) : vector.live) ? own : Op::identity());
        }
      }
    }

    KFORGE_DEVICE const typename Op::Value& operator[](int i) const { return at[i % LANES]; }
  };

  // ---- The host

  // A `width` of 0 leaves the group's shape to the sizes. `splits` is an upper bound; a resident reduction takes as
  // many as it needs.
  static AxesGrid divide(int64_t rows, int64_t columns, int64_t steps, int width, int slices, int splits) {
    const int64_t vectors = ceil_div(columns, SPAN);
    if (!width) {
      width = covering(INNER ? ceil_div(vectors, VECTORS) : vectors, INNER ? THREADS : 8);
      slices = covering(INNER ? steps : ceil_div(steps, VECTORS), THREADS / width);
    }
    const int64_t tiles = ceil_div(vectors, width), groups = INNER ? rows : rows * tiles;
    const int64_t turns = ceil_div(steps, slices) * (INNER ? tiles : 1), batches = ceil_div(turns, VECTORS);
    const int64_t wanted = width * slices < THREADS ? 1 : least(least<int64_t>(splits, 1056 / groups), batches);
    const int64_t each = RESIDENT ? VECTORS : ceil_div(batches, greatest<int64_t>(wanted, 1)) * VECTORS;
    return {rows, columns, steps, width, slices, unsigned(tiles), unsigned(each), unsigned(ceil_div(turns, each)), groups};
  }

  // Blocks that wait for each other must all be on the GPU at once, even beside such kernels on every other stream.
  static bool fits(int64_t rows, int64_t columns, int64_t steps, int width, int slices) {
    const AxesGrid job = divide(rows, columns, steps, width, slices, 1);
    if (job.splits == 1 || HOLDING == Holding::IN_GROUP) return job.splits == 1;
    return job.width * job.slices == THREADS && job.splits * Queue::STREAMS <= unsigned(Queue::multiprocessors());
  }

  // `Ops` are those of all its totals, in `levels` passes. With `stores`, one more pass follows.
  template <class... Ops, class Kernel, class Pass>
  static void launch(Queue& queue, Kernel kernel, const Pass& p, AxesGrid job, int levels, bool stores) {
    const auto run = [&](int64_t splits) { queue.launch(kernel, job.blocks_a_split() * splits, THREADS, 0, p, job); };
    if (job.splits == 1) return run(1);
    job.words = (WORDS<Totals<Ops>> + ...);
    const int64_t in_group = job.splits * (INNER ? 1 : job.width), words = job.groups * in_group * job.words;
    job.partials = RESIDENT ? Mailbox::take(queue, words) : Mailbox::take_for_later(queue, words);
    job.ahead = ceil_div(Queue::multiprocessors() * 2, job.splits * (INNER ? 1 : job.tiles));
    if (RESIDENT) return run(job.splits);
    job.folded = in_group > 2 * THREADS;
    while (job.level < levels) {
      run(job.splits);
      job.folds = (++job.level < levels || stores) && job.folded;
      if (job.folds) run(1);
      job.folds = false;
    }
    job.folds = !stores, job.is_last = true;
    run(stores ? job.splits : 1);
  }

  // ---- The device

  // nvcc shows a constructor's initializers to the host's compiler, which has no __ffs.
  static KFORGE_DEVICE int log2_of(int power) { return __ffs(power) - 1; }

  KFORGE_DEVICE explicit AxesReduction(const AxesGrid& job)
      : job_(job), lane_(threadIdx.x & (job.width - 1)), slice_(threadIdx.x >> log2_of(job.width) & (job.slices - 1)) {
    // Each launch begins where the last one ended, which is likeliest to be in L2
    unsigned block = !RESIDENT && job.level % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    if (is_split() && RESIDENT) {
      block = job.partials.ticket();
      split_ = block % job.splits, block /= job.splits;
    } else if (is_split()) {  // neighbours take the same part of different rows, and so share their weights
      split_ = block / unsigned(job.groups), block %= unsigned(job.groups);
    }
    const int64_t wanted = (int64_t(block) * THREADS + threadIdx.x) >> (__ffs(job.width * job.slices) - 1);
    live_ = wanted < job.groups, group_ = least(wanted, job.groups - 1);
    row_ = INNER ? group_ : group_ / job.tiles;
  }

  // The thread's place among the results.
  KFORGE_DEVICE At across() const { return vector(INNER ? 0 : group_ - row_ * job_.tiles, live_); }

  template <class Load>
  using Loaded = decltype(std::declval<Load>()(At{}, int64_t{}));
  template <class Load>
  struct Held { Loaded<Load> vectors[VECTORS]; };

  // An input of a pass is a function that loads a vector, or what this makes of one.
  template <class Load>
  KFORGE_DEVICE auto hold(const Load& load) const {
    if constexpr (RESIDENT) {
      Held<Load> held;
#pragma unroll
      for (int v = 0; v < VECTORS; v++) held.vectors[v] = read(load, place(v), v);
      __syncwarp();  // or ptxas puts some of the loads off until others have landed
      // Blocks that wait for each other have no loads in flight, so these keep memory busy meanwhile. Unaligned rows
      // lose by it
      if (ALIGNED && is_split() && row_ + job_.ahead < job_.rows) {
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
          Prefetched<HALVED> later = {place(v).at};
          later.row += job_.ahead;
          load(later, place(v).step);
        }
      }
      return held;
    } else {
      return load;
    }
  }

  template <class Op>
  static KFORGE_DEVICE Totals<Op> totals() {
    Totals<Op> fresh;
#pragma unroll
    for (auto& each : fresh.at) each = Op::identity();
    return fresh;
  }

  template <class Body, class... Inputs>
  KFORGE_DEVICE void pass(const Body& body, const Inputs&... inputs) const {
    if constexpr (RESIDENT) {
#pragma unroll
      for (int first = 0; first < VECTORS; first += BATCH) run_batch(body, first, read_batch(inputs, first)...);
    } else if (!is_split() || level_ == job_.level) {
      // Passes alternate in direction, so each begins with what is likeliest to be in the cache
#pragma unroll 1
      for (unsigned turn = 0; turn < job_.turns; turn += BATCH) {
        const unsigned first = level_ % 2 ? job_.turns - BATCH - turn : turn;
        run_batch(body, first, read_batch(inputs, first)...);
      }
    }
  }

  // Gives each thread the group's totals. False if this launch ends here.
  template <class... Ops>
  KFORGE_DEVICE bool reduce(Totals<Ops>&... totals) {
    const int level = level_++, first = offset_;
    offset_ += (WORDS<Totals<Ops>> + ...);
    const auto each = [&](const auto& visit) {
      int offset = first;
      ((visit(totals, offset), offset += WORDS<Totals<Ops>>), ...);
    };
    const bool is_own = RESIDENT || !is_split() || level == job_.level;
    const bool folds = !RESIDENT && job_.folds && level + 1 == job_.level;
    const auto publish = [&](const auto& own, int offset) {
      if (threadIdx.x < apart()) job_.partials.publish(slot(offset, split_), own, in_group());
    };
    // Over the block's own terms, and then over the splits' partials
#pragma unroll 1
    for (bool of_partials = !is_own;; of_partials = true) {
      if (of_partials) each([&](auto& own, int offset) { gather(own, offset, job_.folded && !folds ? 1 : job_.splits); });
      (combine(totals), ...);
      if (!is_split() || (of_partials && !folds)) return true;
      each(publish);
      if (!RESIDENT) return folds && job_.is_last;
    }
  }

  // `results` is where the group's go.
  template <class T, class V>
  KFORGE_DEVICE void store_results(T* results, const Values<V>& values) const {
    if (split_ || slice_) return;
    if (!INNER) across().store(results, values);
    else if (live_ && lane_ == 0) Span{0, 0, 1, false}.store(results, values);
  }

 private:
  static int covering(int64_t count, int most) {
    int power = 1;
    while (power < most && power < count) power *= 2;
    return power;
  }

  KFORGE_DEVICE bool is_split() const { return HOLDING != Holding::IN_GROUP && job_.splits > 1; }

  KFORGE_DEVICE At vector(int64_t tile, bool live) const {
    return At::at(row_, tile * job_.width * SPAN, lane_, job_.width, job_.columns, ALIGNED, live);
  }

  struct Place { At at; int64_t step; };

  KFORGE_DEVICE Place place(unsigned turn) const {
    turn += split_ * (RESIDENT ? VECTORS : job_.turns);
    if (!STEPS) return {vector(turn, live_), 0};
    const unsigned round = INNER ? turn / job_.tiles : turn;
    const int64_t step = int64_t(round) * job_.slices + slice_;
    At at = INNER ? vector(turn - round * job_.tiles, live_) : across();
    at.live &= step < job_.steps;
    return {at, least(step, job_.steps - 1)};
  }

  // ---- A batch is loaded before any of it is stored, since the compiler moves no load past a store that may alias it

  template <class Load>
  static KFORGE_DEVICE auto read(const Load& load, const Place& own, unsigned) { return load(own.at, own.step); }
  template <class Load>
  static KFORGE_DEVICE auto read(const Held<Load>& held, const Place&, unsigned turn) {
    auto vector = held.vectors[turn];
    if constexpr (Loaded<Load>::BYTES < 4) {  // or the compiler keeps one pass's floats for the next, and spills
#pragma unroll
      for (uint32_t& word : vector.words.at) asm volatile("mov.b32 %0, %0;" : "+r"(word));
    }
    return vector;
  }

  template <class T>
  struct Batch { T vectors[BATCH]; };

  template <class Input>
  KFORGE_DEVICE auto read_batch(const Input& input, unsigned first) const {
    Batch<decltype(read(input, place(0), 0))> batch;
#pragma unroll
    for (int v = 0; v < BATCH; v++) batch.vectors[v] = read(input, place(first + v), first + v);
    return batch;
  }

  template <class Body, class... Batches>
  KFORGE_DEVICE void run_batch(const Body& body, unsigned first, const Batches&... batches) const {
#pragma unroll
    for (int v = 0; v < BATCH; v++) {
      const Place own = place(first + v);
      body(own.at, own.step, batches.vectors[v]...);
    }
  }

  // ---- Between threads. Those with the same results lie `apart`.

  KFORGE_DEVICE int apart() const { return INNER ? 1 : job_.width; }

  static constexpr int MOST_WORDS = 3;
  static KFORGE_DEVICE uint32_t* exchange() {
    __shared__ uint32_t words[MOST_WORDS * LANES * THREADS];
    return words;
  }

  template <class Op>
  static KFORGE_DEVICE void merge(Totals<Op>& own, const Totals<Op>& other) {
#pragma unroll
    for (int i = 0; i < LANES; i++) own.at[i] = Op::of(own[i], other[i]);
  }

  template <class Op>
  KFORGE_DEVICE void combine(Totals<Op>& own) const {
    static_assert(WORDS<typename Op::Value> <= MOST_WORDS, "a value must fit in its slots");
    const int size = job_.width * job_.slices, far = greatest(apart(), 32);
#pragma unroll 1
    for (int gap = apart(); gap < least(size, 32); gap *= 2) merge(own, shuffle(own, threadIdx.x ^ gap));
    if (size <= far) return;
    uint32_t* to = exchange() + threadIdx.x;
    __syncthreads();  // the last totals may still be read
    move_words(own, [&](uint32_t word) { return *to = word, to += THREADS, word; });
    __syncthreads();
    const auto of_thread = [&](int thread) {
      const uint32_t* from = exchange() + thread;
      return move_words(own, [&](uint32_t) { return from += THREADS, from[-THREADS]; });
    };
    const int first = (threadIdx.x & -size) + (threadIdx.x & (far - 1));
    own = of_thread(first);
#pragma unroll 1
    for (int other = far; other < size; other += far) merge(own, of_thread(first + other));
  }

  // A group's partials lie word by word, so that a warp's reads coalesce.
  KFORGE_DEVICE int in_group() const { return job_.splits * apart(); }
  KFORGE_DEVICE int64_t slot(int offset, unsigned split) const {
    return (group_ * job_.words + offset) * in_group() + split * apart() + (INNER ? 0 : lane_);
  }

  template <class Op>
  KFORGE_DEVICE void gather(Totals<Op>& own, int offset, unsigned count) const {
    own = totals<Op>();
#pragma unroll(RESIDENT || INNER || WORDS<Totals<Op>> > SPAN ? 1 : 4)
    for (unsigned split = INNER ? threadIdx.x : slice_; split < count; split += INNER ? THREADS : job_.slices) {
      if constexpr (RESIDENT) merge(own, job_.partials.template await<Totals<Op>>(slot(offset, split), in_group()));
      else merge(own, job_.partials.template read<Totals<Op>>(slot(offset, split), in_group()));
    }
  }

  const AxesGrid& job_;
  const int lane_, slice_;
  int64_t group_, row_;
  unsigned split_ = 0;
  int level_ = 0, offset_ = 0;
  bool live_;
};

}  // namespace kforge
