// WMMA. Fragments are laid out as on sm_80 and later, since some kernels index them although CUDA promises no layout.
#pragma once

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static constexpr bool IS_A = std::is_same_v<Use, matrix_a>, IS_B = std::is_same_v<Use, matrix_b>;
  static constexpr bool IS_TF32 = std::is_same_v<T, precision::tf32>;
  static constexpr int ROWS = IS_B ? K : M, COLUMNS = IS_A ? K : N, PACK = IS_TF32 ? 1 : 2;
  static constexpr int DISTINCT = ROWS * COLUMNS / 32;

  using element_type = T;
  using storage_element_type = std::conditional_t<IS_TF32, float, T>;
  // An operand of __half always has 16 elements, some of them repeats.
  static constexpr int num_elements = (IS_A || IS_B) && std::is_same_v<T, __half> ? 16 : DISTINCT;
  static constexpr int num_storage_elements = num_elements;
  alignas(8) storage_element_type x[num_elements];

  static size_t offset(int i, int lane, size_t stride, bool by_rows) {
    const int core = i % DISTINCT / PACK, group = lane / 4, within = lane % 4 * PACK + i % PACK;
    constexpr int DOWN = IS_B ? K / 4 / PACK : ROWS / 8;  // cores in a column
    const int row = IS_B ? core % DOWN * 4 * PACK + within : core % DOWN * 8 + group;
    const int column = IS_B ? core / DOWN * 8 + group : core / DOWN * 4 * PACK + within;
    return by_rows ? row * stride + column : column * stride + row;
  }
};

inline float __float_to_tf32(float x) { return kfemu::round_tf32_away(x); }

template <class Use, int M, int N, int K, class T, class Layout, class Value>
void fill_fragment(fragment<Use, M, N, K, T, Layout>& to, const Value& value) {
  const std::remove_reference_t<decltype(to.x[0])> converted = value;
  for (auto& element : to.x) element = converted;
}

template <class Fragment, class Element>
void load_matrix_sync(Fragment& to, const Element* from, unsigned stride, layout_t layout) {
  // CUDA asks for more alignment, and a GPU sometimes does without it. It never does without this.
  if (sizeof(Element) == 2)
    for (const Element* row : {from, from + stride}) kfemu::aligned((char*)row, 4);
  __syncwarp();
  const int lane = kfemu::lane();
  for (int i = 0; i < to.num_elements; i++) to.x[i] = from[to.offset(i, lane, stride, layout == mem_row_major)];
  __syncwarp();
}

template <class Use, int M, int N, int K, class T, class Layout, class Element>
void load_matrix_sync(fragment<Use, M, N, K, T, Layout>& to, const Element* from, unsigned stride) {
  load_matrix_sync(to, from, stride, std::is_same_v<Layout, row_major> ? mem_row_major : mem_col_major);
}

template <int M, int N, int K, class T>
void store_matrix_sync(T* to, const fragment<accumulator, M, N, K, T>& from, unsigned stride, layout_t layout) {
  __syncwarp();
  const int lane = kfemu::lane();
  for (int i = 0; i < from.num_elements; i++) to[from.offset(i, lane, stride, layout == mem_row_major)] = from.x[i];
  __syncwarp();
}

template <int M, int N, int K, class D, class A, class B, class C>
void mma_sync(fragment<accumulator, M, N, K, D>& d, const A& a, const B& b,
              const fragment<accumulator, M, N, K, C>& c) {
  if constexpr (std::is_integral_v<D> || std::is_same_v<D, double>) {
    KFEMU_UNSUPPORTED("WMMA on integers or doubles");
  } else {
    float left[A::DISTINCT], right[B::DISTINCT], sums[M * N / 32];
    for (int i = 0; i < A::DISTINCT; i++) left[i] = A::IS_TF32 ? kfemu::truncate_tf32(a.x[i]) : float(a.x[i]);
    for (int i = 0; i < B::DISTINCT; i++) right[i] = B::IS_TF32 ? kfemu::truncate_tf32(b.x[i]) : float(b.x[i]);
    for (int i = 0; i < M * N / 32; i++) sums[i] = c.x[i];
    kfemu::mma({M, N, K, A::PACK}, left, right, sums);
    for (int i = 0; i < M * N / 32; i++) d.x[i] = sums[i];
  }
}

}  // namespace nvcuda::wmma
