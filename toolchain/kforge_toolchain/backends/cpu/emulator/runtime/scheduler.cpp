// Runs a grid: one block at a time, in it one warp at a time as far as it can go, in that one lane at a time.
// Letting each run as far ahead as the program allows is what makes a missing barrier change the result.
#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include "internal.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace kfemu {

const Launch* running;
Thread* current;
bool reversed;
size_t blocks_left;

namespace {

constexpr unsigned BARRIERS = 16;
constexpr int POLLS_PER_TURN = 64;         // then the next warp runs
constexpr unsigned POLLS_PER_BLOCK = 256;  // of global memory, by one thread; then the next block runs
constexpr size_t MAX_PARKED_THREADS = 16384;
constexpr auto MAX_STANDSTILL = std::chrono::seconds(3);

struct Barrier {
  unsigned warps;  // a mask of those that wait
  unsigned arrived_threads, expected_threads;
  Votes votes;
};

struct Arrival {
  unsigned threads;
  bool vote;
  Votes result;
};

struct Block {
  uint3 index;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Barrier barriers[BARRIERS];
  unsigned live_warps;
  bool stalled;
  std::vector<char> saved_shared;
};

std::unique_ptr<Block> block;
std::vector<std::unique_ptr<Block>> parked;  // blocks that wait for other blocks
Warp* turn;
unsigned lanes_to_run;
bool turn_is_over;

// ---- Threads

void thread_main();

void hand_over(Fiber* from) {
  if (!lanes_to_run) return switch_fiber(from, host_fiber());
  const int lane = reversed ? 31 - __builtin_clz(lanes_to_run) : __builtin_ctz(lanes_to_run);
  lanes_to_run &= ~(1u << lane);
  current = turn->threads + lane;
  threadIdx = current->index;
  if (!current->fiber) current->fiber = take_fiber(thread_main);
  switch_fiber(from, current->fiber);
}

// The fiber released last is taken first, so threads that never wait all run on one, with no switch between them.
void thread_main() {
  for (;;) {
    running->kernel.run(running->kernel.body);
    if (!current->copies.empty()) land_copies(~0u);
    turn->live &= ~(1u << current->lane);
    Fiber* own = std::exchange(current->fiber, nullptr);
    release_fiber(own);
    hand_over(own);
  }
}

// ---- Barriers. As on a GPU, they count warps, and do not wait for threads that have exited.

void release(Barrier& barrier) {
  for_bits(barrier.warps, [&](int index) {
    Warp& warp = block->warps[index];
    for_bits(warp.live, [&](int lane) { warp.slot<Arrival>(lane).result = barrier.votes; });
    warp.ready = warp.live;
  });
  barrier = {};
}

template <bool WAITS>
void finish_arrival(Warp& warp, unsigned lanes) {
  const int first = __builtin_ctz(lanes);
  Barrier& barrier = block->barriers[warp.threads[first].meeting.tag];
  for_bits(lanes, [&](int lane) { barrier.votes.yes += warp.slot<Arrival>(lane).vote, barrier.votes.all++; });
  barrier.arrived_threads += 32;
  barrier.expected_threads = warp.slot<Arrival>(first).threads;
  if (WAITS) {
    barrier.warps |= 1u << (&warp - block->warps.data());
    warp.ready = 0;
    turn_is_over = true;
  }
  if (barrier.arrived_threads == barrier.expected_threads) release(barrier);
}

Votes reach_barrier(Finish finish, unsigned id, unsigned threads, bool vote, const void* site) {
  current->site = site;
  if (id >= BARRIERS || threads % 32) fail(FAULT, "barrier %u for %u threads does not exist", id, threads);
  Arrival arrival{threads, vote, {}};
  meet({finish, ALL_LANES, int(id), &arrival}, site);
  return arrival.result;
}

// ---- Warps

void finish_convergence(Warp& warp, unsigned lanes) {
  for_bits(lanes, [&](int lane) { warp.slot<unsigned>(lane) = lanes; });
}

// A question about convergence has no mask to wait for: it is answered when no other lane could still join it.
void finish_meetings(Warp& warp, bool answer_convergence) {
  for (unsigned left = warp.waiting; left;) {
    current = warp.threads + __builtin_ctz(left);
    const Meeting first = current->meeting;
    unsigned lanes = 0;
    for_bits(left, [&](int lane) {
      const Meeting& other = warp.threads[lane].meeting;
      lanes |= unsigned(other.finish == first.finish && other.mask == first.mask && other.tag == first.tag) << lane;
    });
    left &= ~lanes;
    if (first.finish == finish_convergence ? !answer_convergence : lanes != (first.mask & warp.live)) continue;
    warp.waiting &= ~lanes;
    warp.ready |= lanes;
    first.finish(warp, lanes);
  }
}

void run_warp(Warp& warp) {
  turn = &warp;
  turn_is_over = false;
  for (int polls = 0; warp.ready && !turn_is_over;) {
    lanes_to_run = std::exchange(warp.ready, 0);
    hand_over(host_fiber());
    turn_is_over = warp.ready && ++polls == POLLS_PER_TURN;
    finish_meetings(warp, turn_is_over);
    if (!warp.ready) finish_meetings(warp, true);
  }
  if (!warp.live) block->live_warps &= ~(1u << (&warp - block->warps.data()));
}

// ---- Blocks

[[noreturn]] void report_deadlock() {
  for (Warp& warp : block->warps)
    for_bits(warp.waiting, [&](int lane) {
      current = warp.threads + lane;
      if (current->meeting.finish != finish_arrival<true>)
        fail(FAULT, "deadlock: some lanes of the mask 0x%08x never reach this warp-wide operation",
             current->meeting.mask);
    });
  Warp& warp = block->warps[__builtin_ctz(block->live_warps)];
  current = warp.threads + __builtin_ctz(warp.live);
  fail(FAULT, "deadlock: some threads never reach this barrier");
}

// Returns whether the block has ended. Otherwise it seems to wait for another block.
bool run_block() {
  blockIdx = block->index;
  block->stalled = false;
  const size_t count = block->warps.size();
  while (block->live_warps && !block->stalled) {
    bool any_ran = false;
    for (size_t i = 0; i < count; i++)
      if (Warp& warp = block->warps[reversed ? count - 1 - i : i]; warp.ready) run_warp(warp), any_ran = true;
    if (!any_ran) report_deadlock();
    const unsigned exited_threads = 32 * (count - __builtin_popcount(block->live_warps));
    for (Barrier& barrier : block->barriers)
      if (barrier.warps && barrier.warps == block->live_warps &&
          barrier.arrived_threads + exited_threads >= barrier.expected_threads)
        release(barrier);
  }
  current = nullptr;
  if (!block->live_warps) check_shared_edges();
  return !block->live_warps;
}

uint3 unflatten(size_t flat, dim3 size) {
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y), unsigned(flat / size.x / size.y)};
}

void start_block(uint3 index, unsigned threads) {
  if (!block) {
    block = std::make_unique<Block>();
    block->threads.resize(threads);
    block->warps.resize((threads + 31) / 32);
    for (unsigned i = 0; i < threads; i++) {
      Thread& thread = block->threads[i];
      thread.index = unflatten(i, blockDim), thread.lane = i % 32;
    }
  }
  const auto lowest = [](size_t count) { return count >= 32 ? ALL_LANES : (1u << count) - 1; };
  for (unsigned first = 0; first < threads; first += 32)
    block->warps[first / 32] = {&block->threads[first], lowest(threads - first), lowest(threads - first), 0};
  for (Thread& thread : block->threads) thread.polls = 0;
  std::fill_n(block->barriers, BARRIERS, Barrier{});
  block->index = index;
  block->live_warps = lowest(block->warps.size());
  poison_shared();
}

// Gives parked blocks turns until no more than `allowed` are left. The latest is the likeliest to be able to go on.
void run_parked(size_t allowed) {
  auto last_end = std::chrono::steady_clock::now();
  while (parked.size() > allowed) {
    for (size_t i = parked.size(); i--;) {
      block = std::move(parked[i]);
      restore_shared(block->saved_shared);
      if (run_block()) {
        parked.erase(parked.begin() + i);
        last_end = std::chrono::steady_clock::now();
      } else {
        block->saved_shared = save_shared();
        parked[i] = std::move(block);
      }
    }
    if (std::chrono::steady_clock::now() - last_end > MAX_STANDSTILL)
      fail(UNSUPPORTED, "it waits for another kernel, or for more blocks than the emulator holds at once");
  }
}

}  // namespace

void run_kernel(const Launch& launch) {
  running = &launch;
  gridDim = launch.grid, blockDim = launch.block;
  open_shared(launch);
  const size_t blocks = size_t(gridDim.x) * gridDim.y * gridDim.z;
  const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
  for (size_t i = 0; i < blocks; i++) {
    if (!blocks_left) return reset_scheduler();
    blocks_left--;
    start_block(unflatten(reversed ? blocks - 1 - i : i, gridDim), threads);
    if (!run_block()) {
      block->saved_shared = save_shared();
      parked.push_back(std::move(block));
      run_parked(MAX_PARKED_THREADS / threads);
    } else if (i == 0) {
      check_shared_total(launch);
    }
  }
  run_parked(0);
  reset_scheduler();
}

void reset_scheduler() {
  running = nullptr, current = nullptr;
  block.reset();
  parked.clear();
}

void meet(const Meeting& meeting, const void* site) {
  current->site = site;
  if (!(meeting.mask >> current->lane & 1))
    fail(UNSUPPORTED, "a warp-wide operation whose mask, 0x%08x, leaves out the calling lane", meeting.mask);
  current->meeting = meeting;
  turn->waiting |= 1u << current->lane;
  hand_over(current->fiber);
}

unsigned lane() { return current->lane; }

Votes barrier(unsigned id, unsigned threads, bool vote) {
  return reach_barrier(finish_arrival<true>, id, threads, vote, KFEMU_CALLER);
}

void arrive(unsigned id, unsigned threads) { reach_barrier(finish_arrival<false>, id, threads, false, KFEMU_CALLER); }

unsigned converged_lanes(int line) {
  unsigned lanes;
  meet({finish_convergence, ALL_LANES, line, &lanes}, KFEMU_CALLER);
  return lanes;
}

void poll(const volatile void* address) {
  if (!current || is_on_fiber_stack(address)) return;
  if (!is_shared(address) && ++current->polls % POLLS_PER_BLOCK == 0) block->stalled = true;
  turn->ready |= 1u << current->lane;
  hand_over(current->fiber);
}

}  // namespace kfemu
