// An epilogue in which each element also reads its partner in the same head, as a rotary embedding does. The partner of
// column c is column c ^ DISTANCE. For a DISTANCE of 1, or of 8 and more, the same lane's accumulators hold it, so the
// exchange takes no instruction; see `with_partners` in warp_epilogue.cuh.
//
// The GEMM has no split-K, and sizes under 2^31. A head is a multiple of 8 wide, and of 32 with staged.cuh.
#pragma once

#include "kforge/gemm/warp_epilogue.cuh"

namespace kforge {

// Gives each warp of MmaGemm all the columns of a tile that is up to COLUMNS wide.
template <class Operands, int COLUMNS>
struct WideWarps : Operands {
  static constexpr int WARP_COLUMNS = COLUMNS;
};

// A vector whose column counts within its head. Its results come after FIRST others.
template <class At, int WIDTH, int FIRST>
struct HeadSpan : At {
  int64_t head;

  // A vector past the end has the index 0, so it reads the first head, and no load needs a test. Every vector starts on
  // an even column, and the compiler folds the selects of interleaved pairs if it sees that.
  explicit KFORGE_DEVICE HeadSpan(const At& at) : At(at), head(unsigned(at.index(0)) / WIDTH) {
    this->column = unsigned(at.column) % WIDTH / 2 * 2;
    if constexpr (std::is_base_of_v<Span, At>) this->count = SPAN, this->whole = true;
    else this->pairs = SPAN / 2;
  }

  template <class T, class V>
  KFORGE_DEVICE void store_result(int result, T* head_start, const Values<V>& values) const {
    At::store_result(FIRST + result, head_start, values);
  }
};

// For a GEMM that stores only what is rotated.
struct NothingElse {
  template <class Context>
  KFORGE_DEVICE NothingElse(const Context&) {}
  struct Inputs {};
  template <class At>
  KFORGE_DEVICE Inputs load(const At&) const { return {}; }
  template <class At>
  KFORGE_DEVICE void apply(const At&, const Values<float>&, const Inputs&) const {}
};

// `Plain` is an ordinary epilogue with PLAIN_RESULTS. `Rotated` is given a HeadSpan, the totals and their partners.
template <int DISTANCE, int WIDTH, class Rotated, class Plain = NothingElse, int PLAIN_RESULTS = 0>
struct Rotary {
  static constexpr int PARTNER = DISTANCE;
  static_assert(WIDTH % SPAN == 0 && WIDTH % (2 * DISTANCE) == 0, "vectors and pairs lie within a head");
  template <class At>
  using InHead = HeadSpan<At, WIDTH, PLAIN_RESULTS>;
  Rotated rotated;
  Plain plain;

  // Several vectors' inputs are in flight beside the accumulators, so more than two 16-bit tables would spill. They are
  // then loaded where they are used. Tables are small, and the caches hold them.
  static constexpr bool EARLY = sizeof(typename Rotated::Inputs) <= 32;
  struct Inputs {
    typename Rotated::Inputs rotated;
    typename Plain::Inputs plain;
  };
  template <class At>
  KFORGE_DEVICE Inputs load(const At& at) const {
    return {EARLY ? rotated.load(InHead<At>(at)) : typename Rotated::Inputs{}, plain.load(at)};
  }
  template <class At>
  KFORGE_DEVICE void apply(const At& at, const Values<float>& total, const Values<float>& partner,
                           const Inputs& in) const {
    const InHead<At> own(at);
    const typename Rotated::Inputs tables = EARLY ? in.rotated : rotated.load(own);
    plain.apply(at, total, in.plain);
    rotated.apply(own, total, partner, tables);
  }
};

}  // namespace kforge
