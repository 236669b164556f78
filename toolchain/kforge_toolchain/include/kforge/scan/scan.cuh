// A scan in one pass over memory, along the rows of a tensor or across them.
//
// A thread group takes its sequences a tile at a time, and carries their state from tile to tile. Where that would
// leave the GPU idle, each tile gets a block of its own, which looks back at the totals of the tiles before it. Either
// way the sizes alone fix the order of the operations, so results are bitwise reproducible.
#pragma once

#include <float.h>

#include "kforge/memory/exchange.cuh"
#include "kforge/scan/operators.cuh"

namespace kforge {

struct ScanGrid {
  static constexpr int THREADS = 256;
  int64_t rows, columns;
  int64_t sequences, length;  // in vectors
  int width, depth;           // a group's threads: across the sequences, and along them. Both are powers of two.
  int64_t tiles, chains;      // along a sequence; and blocks that it takes to cover the sequences
  int64_t totals;             // that a chain publishes; 0 without look-back
  Mailbox mailbox;

  int64_t blocks() const { return totals ? chains * tiles : chains; }
  KFORGE_ANYWHERE int depth_in_warp() const { return least(depth, greatest(32 / width, 1)); }
};

enum class Along { ROWS, COLUMNS };

// A thread has VECTORS vectors of a tile. With ALIGNED, the rows must be a multiple of SPAN long. Without
// LOOKS_BACK it never does, and takes fewer registers.
template <class Op, Along ALONG, bool REVERSE, bool EXCLUSIVE, int VECTORS, bool ALIGNED, bool LOOKS_BACK>
class Scan {
  // Along a row, a vector is a run of one sequence, and a warp takes its vectors in rounds so that they coalesce. Along
  // columns, a vector has an element of SPAN sequences, and a thread's vectors are one run of each.
  static constexpr bool IN_ROW = ALONG == Along::ROWS;
  static constexpr int LANES = IN_ROW ? 1 : SPAN, ROUNDS = IN_ROW ? VECTORS : 1, RUN = IN_ROW ? SPAN : VECTORS;
  using Term = typename Op::Term;
  using State = typename Op::State;
  struct States { State at[LANES]; };

 public:
  using Terms = Values<Term>;
  using Results = Values<typename Op::Result>;

  // `length` counts the steps along columns. `width` and `depth` are upper bounds. It looks back where it would
  // otherwise have under `few_blocks`.
  static ScanGrid divide(Queue& queue, int64_t rows, int64_t columns, int64_t length, int width, int depth,
                         int few_blocks) {
    ScanGrid job = {rows, columns, IN_ROW ? rows : count_spans(rows, columns), IN_ROW ? ceil_div(columns, SPAN) : length};
    for (job.width = 1; !IN_ROW && job.width < width && job.width < job.sequences;) job.width *= 2;
    depth = least(depth, ScanGrid::THREADS / job.width);
    for (job.depth = 1; job.depth < depth && job.depth * VECTORS < job.length;) job.depth *= 2;
    job.tiles = ceil_div(job.length, job.depth * VECTORS);
    job.chains = ceil_div(job.sequences, ScanGrid::THREADS / job.depth);
    const int radix = job.depth_in_warp();
    const bool is_one_group = job.width * job.depth == ScanGrid::THREADS;
    if (LOOKS_BACK && job.chains < few_blocks && job.tiles > 2 && is_one_group && radix > 1) {
      for (int64_t count = job.tiles; count > 1; count = ceil_div(count, radix)) job.totals += count;
      job.mailbox = Mailbox::take(queue, job.chains * job.totals * job.width * WORDS<States>);
    }
    return job;
  }

  KFORGE_DEVICE explicit Scan(const ScanGrid& job)
      : job_(job), width_(IN_ROW ? 1 : job.width), in_warp_(job.depth_in_warp()), lane_(threadIdx.x & (width_ - 1)),
        rank_(threadIdx.x / width_ & (job.depth - 1)), rank_in_warp_(rank_ & (in_warp_ - 1)) {}

  // `load(at, k)` gives the Terms of a vector, and `store(at, k, results)` takes its Results. Along columns, `k` is
  // the step.
  template <class Load, class Store>
  KFORGE_DEVICE void run(const Load& load, const Store& store) const {
    const bool looks_back = LOOKS_BACK && job_.totals;
    const unsigned block = looks_back ? job_.mailbox.ticket() : blockIdx.x, chains = job_.chains;
    const int64_t chain = block % chains, first = block / chains, end = looks_back ? first + 1 : job_.tiles;
    const int64_t group = (chain * ScanGrid::THREADS + threadIdx.x) >> (__ffs(width_ * job_.depth) - 1);
    const int64_t wanted = group * width_ + lane_, sequence = least(wanted, job_.sequences - 1);
    const Span across = IN_ROW ? Span{} : nth_span(sequence, job_.rows, job_.columns);
    States carried = identities();

#pragma unroll 1
    for (int64_t tile = first; tile < end; tile++) {
      // A place past the end reads the last one again, so that no branch lies between the loads
      const auto place = [&](int v) {
        const int own = IN_ROW ? (rank_ - rank_in_warp_) * VECTORS + v * in_warp_ + rank_in_warp_ : rank_ * VECTORS + v;
        return tile * (job_.depth * VECTORS) + own;
      };
      const auto step = [&](int v) {
        const int64_t inside = least(place(v), job_.length - 1);
        return REVERSE ? job_.length - 1 - inside : inside;
      };
      const auto vector = [&](int v) {
        Span at = IN_ROW ? Span::at(sequence, step(v) * SPAN, job_.rows, job_.columns) : across;
        at.whole = false;
        return ALIGNED ? at.as_whole() : at;
      };
      Terms terms[VECTORS];
#pragma unroll
      for (int v = 0; v < VECTORS; v++) terms[v] = load(vector(v), step(v));
      if constexpr (IN_ROW && !ALIGNED) {  // in reverse, the row's short vector comes first
#pragma unroll
        for (int n = 0; n < VECTORS * SPAN; n++)
          if (n % SPAN >= vector(n / SPAN).count) terms[n / SPAN][n % SPAN] = Op::neutral();
      }

      // Within the warp
      States before[ROUNDS], total = identities();
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        States own;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
          Term joined = element(terms, round, lane, 0);
#pragma unroll
          for (int n = 1; n < RUN; n++) joined = Op::join(joined, element(terms, round, lane, n));
          own.at[lane] = Op::lift(joined);
          if constexpr (std::is_same_v<Op, Running<Prod<float>>>) {
            if (!(fabsf(joined) >= FLT_MIN && fabsf(joined) <= FLT_MAX)) {  // even a run may leave float's range
              own.at[lane] = Op::lift(element(terms, round, lane, 0));
#pragma unroll
              for (int n = 1; n < RUN; n++) own.at[lane] = Op::of(own.at[lane], Op::lift(element(terms, round, lane, n)));
            }
          }
        }
        own = scan_warp(own);
        const States earlier = shuffle(own, threadIdx.x - width_);
        before[round] = rank_in_warp_ == 0 ? total : round ? of(total, earlier) : earlier;
        total = round ? of(total, from_last(own)) : from_last(own);
      }

      // Over the group's warps, and the tiles before
      States start = scan_group(total, carried, tile & 1);
      if (looks_back) start = of(look_back(carried, chain, tile), start);

      Results results[VECTORS];
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
          auto value = Op::result(Op::of(start.at[lane], before[round].at[lane]));
#pragma unroll
          for (int n = 0; n < RUN; n++) {
            const auto next = Op::step(value, element(terms, round, lane, n));
            element(results, round, lane, n) = EXCLUSIVE ? value : next;
            value = next;
          }
        }
      }
#pragma unroll
      for (int v = 0; v < VECTORS; v++)
        if (wanted < job_.sequences && place(v) < job_.length) store(vector(v), step(v), results[v]);
    }
  }

 private:
  // The n-th of a run, in the scan's order.
  template <class T>
  static KFORGE_DEVICE T& element(Values<T> (&vectors)[VECTORS], int round, int lane, int n) {
    return IN_ROW ? vectors[round][REVERSE ? SPAN - 1 - n : n] : vectors[n][lane];
  }

  static KFORGE_DEVICE States identities() {
    States states;
#pragma unroll
    for (State& state : states.at) state = Op::lift(Op::neutral());
    return states;
  }

  static KFORGE_DEVICE States of(const States& earlier, States later) {
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) later.at[lane] = Op::of(earlier.at[lane], later.at[lane]);
    return later;
  }

  // Inclusive.
  KFORGE_DEVICE States scan_warp(States own) const {
#pragma unroll(IN_ROW ? 5 : 1)
    for (int apart = 1; apart < 32; apart *= 2) {
      if (apart >= in_warp_) break;
      const States earlier = shuffle(own, threadIdx.x - apart * width_);
      if (rank_in_warp_ >= apart) own = of(earlier, own);
    }
    return own;
  }

  KFORGE_DEVICE States from_last(const States& own) const {
    return shuffle(own, threadIdx.x + (in_warp_ - 1 - rank_in_warp_) * width_);
  }

  // Returns all that comes before this warp, and moves `carried` to the end of the tile. The slots are double-buffered,
  // so one barrier a tile is enough.
  KFORGE_DEVICE States scan_group(const States& of_warp, States& carried, int buffer) const {
    States start = carried;
    if (job_.depth == in_warp_) {
      carried = of(carried, of_warp);
      return start;
    }
    __shared__ State slots[2][LANES][IN_ROW ? ScanGrid::THREADS / 32 : ScanGrid::THREADS];
    const auto slot = [&](int rank) { return (threadIdx.x + (rank - rank_) * width_) / (IN_ROW ? 32 : 1); };
    if (rank_in_warp_ == 0) {
#pragma unroll
      for (int lane = 0; lane < LANES; lane++) slots[buffer][lane][slot(rank_)] = of_warp.at[lane];
    }
    __syncthreads();
#pragma unroll 1
    for (int rank = 0; rank < job_.depth; rank += in_warp_) {
      if (rank == rank_ - rank_in_warp_) start = carried;
#pragma unroll
      for (int lane = 0; lane < LANES; lane++) carried.at[lane] = Op::of(carried.at[lane], slots[buffer][lane][slot(rank)]);
    }
    return start;
  }

  // All that comes before this tile, whose own `total` it publishes. The totals form a tree with a warp's depth as its
  // radix: the last tile under a node publishes that node's. A tile reads the earlier siblings on its path to the root,
  // so the order of the operations does not depend on timing, and no chain of waits is longer than the tree is high.
  KFORGE_DEVICE States look_back(States total, int64_t chain, unsigned tile) const {
    __shared__ States found[IN_ROW ? 1 : 16];
    if (threadIdx.x < 32) {
      const int radix = in_warp_, bits = __ffs(radix) - 1;
      States before = identities();
      int64_t level = chain * job_.totals;
      bool is_last = true;
#pragma unroll 1
      for (unsigned count = job_.tiles; count > 1; level += count, count = (count + radix - 1) >> bits, tile >>= bits) {
        const auto place = [&](unsigned node) { return ((level + node) * width_ + lane_) * WORDS<States>; };
        const int digit = tile & (radix - 1);
        if (is_last && rank_ == 0) job_.mailbox.publish(place(tile), total);
        if (digit) {
          States siblings = identities();
          if (rank_ < digit) siblings = job_.mailbox.template await<States>(place(tile - digit + rank_));
          siblings = from_last(scan_warp(siblings));
          before = of(siblings, before), total = of(siblings, total);
        }
        is_last &= digit == radix - 1;
      }
      if (rank_ == 0) found[lane_] = before;
    }
    __syncthreads();
    return found[lane_];
  }

  const ScanGrid& job_;
  const int width_, in_warp_, lane_, rank_, rank_in_warp_;
};

}  // namespace kforge
