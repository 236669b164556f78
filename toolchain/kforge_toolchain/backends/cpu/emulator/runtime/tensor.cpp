// Tensor-core products, and the loads and copies that feed them.
#include "internal.h"

namespace kfemu {
namespace {

struct Fragments {
  const float *a, *b;
  float* sums;
};

struct Matrices {
  uint16_t* row;
  uint32_t* registers;
};

void require_whole_warp(unsigned lanes) {
  if (lanes != ALL_LANES) fail(FAULT, "a tensor-core operation needs all 32 lanes, and has only 0x%08x", lanes);
}

// A matrix is cut into cores of 8 rows. In each core a lane holds PACK neighbours of row lane / 4.
template <int M, int N, int K, int PACK>
void finish_mma(Warp& warp, unsigned lanes) {
  require_whole_warp(lanes);
  float a[M][K], b[K][N], products[M][N] = {};
  for (int lane = 0; lane < 32; lane++) {
    const Fragments& own = warp.slot<Fragments>(lane);
    const int row = lane / 4, first = lane % 4 * PACK;
    for (int i = 0; i < M * K / 32; i++)
      a[i / PACK % (M / 8) * 8 + row][i / PACK / (M / 8) * 4 * PACK + first + i % PACK] = own.a[i];
    for (int i = 0; i < K * N / 32; i++)
      b[i / PACK % (K / 4 / PACK) * 4 * PACK + first + i % PACK][i / (K / 4) * 8 + row] = own.b[i];
  }
  for (int m = 0; m < M; m++)
    for (int k = 0; k < K; k++)
#pragma GCC unroll 1  // left whole, this is the loop that gets vectorised
      for (int n = 0; n < N; n++) products[m][n] += a[m][k] * b[k][n];
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < M * N / 32; i++)
      warp.slot<Fragments>(lane).sums[i] +=
          products[i / 2 % (M / 8) * 8 + lane / 4][i / (M / 4) * 8 + lane % 4 * 2 + i % 2];
}

Finish mma_of(MmaShape shape) {
  static constexpr struct {
    MmaShape shape;
    Finish finish;
  } known[] = {
      {{16, 8, 16, 2}, finish_mma<16, 8, 16, 2>},   {{16, 8, 8, 2}, finish_mma<16, 8, 8, 2>},
      {{16, 8, 8, 1}, finish_mma<16, 8, 8, 1>},     {{16, 8, 4, 1}, finish_mma<16, 8, 4, 1>},
      {{16, 16, 16, 2}, finish_mma<16, 16, 16, 2>}, {{16, 16, 8, 1}, finish_mma<16, 16, 8, 1>},
      {{32, 8, 16, 2}, finish_mma<32, 8, 16, 2>},   {{8, 32, 16, 2}, finish_mma<8, 32, 16, 2>},
  };
  for (const auto& each : known)
    if (each.shape.m == shape.m && each.shape.n == shape.n && each.shape.k == shape.k && each.shape.pack == shape.pack)
      return each.finish;
  fail(UNSUPPORTED, "a tensor-core product of the shape m%dn%dk%d", shape.m, shape.n, shape.k);
}

// Lanes 8i to 8i + 7 name the rows of matrix i. Each lane holds two neighbours of one row, or of one column.
template <bool STORE, bool TRANSPOSED>
void finish_matrices(Warp& warp, unsigned lanes) {
  require_whole_warp(lanes);
  for (int i = 0; i < warp.threads->meeting.tag; i++)
    for (int row = 0; row < 8; row++) {
      current = warp.threads + 8 * i + row;
      uint16_t* memory = warp.slot<Matrices>(8 * i + row).row;
      if (uintptr_t(memory) % 16) fail_at(memory, "a row of ldmatrix or stmatrix is not aligned to 16 bytes");
      for (int column = 0; column < 8; column++) {
        const int at = TRANSPOSED ? column * 8 + row : row * 8 + column;
        uint16_t& held = reinterpret_cast<uint16_t*>(warp.slot<Matrices>(at / 2).registers + i)[at % 2];
        STORE ? memory[column] = held : held = memory[column];
      }
    }
}

}  // namespace

void mma(MmaShape shape, const float* a, const float* b, float* sums) {
  Fragments own{a, b, sums};
  meet({mma_of(shape), ALL_LANES, 0, &own}, KFEMU_CALLER);
}

void load_matrices(int count, bool transposed, const void* row, uint32_t* registers) {
  Matrices own{static_cast<uint16_t*>(const_cast<void*>(row)), registers};
  meet({transposed ? finish_matrices<false, true> : finish_matrices<false, false>, ALL_LANES, count, &own},
       KFEMU_CALLER);
}

void store_matrices(int count, bool transposed, void* row, uint32_t* registers) {
  Matrices own{static_cast<uint16_t*>(row), registers};
  meet({transposed ? finish_matrices<true, true> : finish_matrices<true, false>, ALL_LANES, count, &own}, KFEMU_CALLER);
}

// In one order a copy lands at once, which shows a buffer refilled too early. In the other it lands only when it is
// waited for, which shows a missing wait.
void copy_async(void* to, const void* from, unsigned bytes, unsigned bytes_read) {
  current->site = KFEMU_CALLER;
  if (bytes_read > bytes) fail(FAULT, "cp.async of %u bytes is told to read %u", bytes, bytes_read);
  if (uintptr_t(to) % bytes) fail_at(to, "the target of cp.async is not aligned to %u bytes", bytes);
  if (bytes_read && uintptr_t(from) % bytes) fail_at(from, "the source of cp.async is not aligned to %u bytes", bytes);
  Copy copy{to, bytes, current->copy_groups, {}};
  if (bytes_read) (void)*static_cast<const volatile char*>(from);  // a bad address faults here, where the line is known
  (void)*static_cast<volatile char*>(to);
  std::memcpy(copy.data, from, bytes_read);
  if (reversed) current->copies.push_back(copy);
  else std::memcpy(to, copy.data, bytes);
}

void commit_copies() { current->copy_groups++; }

void wait_for_copies(unsigned groups_left) {
  if (current->copy_groups > groups_left) land_copies(current->copy_groups - groups_left);
}

void land_copies(unsigned before_group) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < before_group; ++copy) std::memcpy(copy->to, copy->data, copy->bytes);
  copies.erase(copies.begin(), copy);
}

}  // namespace kfemu
