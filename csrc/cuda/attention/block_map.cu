// Computes a mask's block map (see common/block_map.h). A thread block takes 64 queries, and each
// of its warps takes one block of keys at a time. A first pass finds each block's kind, and a
// second writes the bits.
#include "cuda/attention/masks.cuh"

// A temporary kind, for a block with far keys. They count as hidden only if every query has a near
// key, which is known once all the keys have been read.
constexpr u32 kSomeFar = 8;

template <class Bias>
MF_INLINE Compute<Bias> bias_of(Bias element) {
  return convert<Compute<Bias>>(element);
}
MF_INLINE float bias_of(bool is_seen) { return is_seen ? 0 : -math::infinity<float>(); }

// Returns a block's kind, and sets a bit of `near_rows` for each row that has a near key.
template <int WIDTH, class Bias>
MF_INLINE u32 kind_of(Matrix<Bias> block, u64& near_rows) {
  constexpr int kLanesInRow = kMaskBlock / WIDTH < kWarp ? kMaskBlock / WIDTH : kWarp;
  const int rows = min(block.rows, kMaskBlock);
  u32 kind = 0;
  for (int column = lane() % kLanesInRow * WIDTH; column < min(block.columns, kMaskBlock);
       column += kLanesInRow * WIDTH) {
    _Pragma("unroll 8") for (int first = 0; first < rows; first += kWarp / kLanesInRow) {
      const int row = first + lane() / kLanesInRow;
      const auto pack = load_pack<Bias, WIDTH>(block.at(min(row, rows - 1), column), 0);
      bool is_near = false;
      MF_FOR_EACH(i, WIDTH) {
        const auto bias = bias_of(pack.at[i]);
        const u32 far = bias == -math::infinity<float>() ? kSomeHidden : kSomeFar;
        kind |= bias == 0 ? kSomeSeen : bias <= kFarBias ? far : kSomeSeen | kSomeAdded;
        is_near |= bias >= kNearBias;
      }
      near_rows |= u64(is_near) << row;
    }
  }
  return warp_or(kind);
}

// This lane's word of mask bits, for the fragment whose first row is `row`.
template <class Bias>
MF_INLINE u32 word_of(Matrix<Bias> block, int row, float hidden_from) {
  u32 word = 0;
  MF_FOR_EACH(i, kMaskBlock / 2) {
    const int own_row = min(row + lane_row() + 8 * half_of(i), block.rows - 1);
    const int column = min(lane_column() + column_of(i), block.columns - 1);
    word |= u32(!(bias_of(*block.at(own_row, column)) <= hidden_from))
            << 16 * half_of(i) + bit_of(i);
  }
  return word;
}

// The mask's rows are read WIDTH elements at a time.
template <class Bias, int WIDTH>
__global__ void __launch_bounds__(512) attention_block_map(MF_PARAMS(BlockMapParams) p) {
  enter_kernel();
  __shared__ u64 near_rows;
  const u32 strips = p.map.query_blocks, heads = p.heads, blocks = p.map.key_blocks;
  const u32 matrix = blockIdx.x / strips, query = blockIdx.x % strips * kMaskBlock;
  Bias* data = static_cast<Bias*>(p.bias.data);
  const Matrix<Bias> strip = {data + offset_of(p.bias, matrix / heads, query, matrix % heads),
                              p.bias.row_stride, p.bias.column_stride, int(p.queries - query),
                              int(p.keys)};
  const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, first = blockIdx.x * blocks;

  if (threadIdx.x == 0) near_rows = strip.rows < kMaskBlock ? ~0ull << strip.rows : 0;
  __syncthreads();
  u64 own_near_rows = 0;
  for (u32 block = warp; block < blocks; block += warps) {
    const u32 kind = kind_of<WIDTH>(strip.from(0, block * kMaskBlock), own_near_rows);
    if (lane() == 0) p.map.kinds[first + block] = kind;
  }
  own_near_rows = warp_reduce(own_near_rows, [](u64 a, u64 b) { return a | b; });
  if (lane() == 0) atomicOr(&near_rows, own_near_rows);
  __syncthreads();

  const bool hides_far = p.is_only_mask && !~near_rows;
  const float hidden_from = hides_far ? kFarBias : -math::infinity<float>();
  for (u32 block = warp; block < blocks; block += warps) {
    u32 kind = same_in_warp(lane() == 0 ? p.map.kinds[first + block] : 0);
    if (kind & kSomeFar)
      kind = kind - kSomeFar | (hides_far ? kSomeHidden : kSomeSeen | kSomeAdded);
    if (lane() == 0) p.map.kinds[first + block] = kind;
    const Matrix<Bias> part = strip.from(0, block * kMaskBlock);
    MF_NO_UNROLL
    for (int fragment = 0; fragment < 8; ++fragment) {
      const bool transposed = fragment / 4, mixed = kind & kSomeSeen && kind & kSomeHidden;
      const int row = fragment % 4 * 16;
      u32 word = kind & kSomeSeen ? ~0u : 0;
      if (mixed) word = word_of(transposed ? part.transposed() : part, row, hidden_from);
      bits_at(p.map, first + block, transposed, row) = word;
    }
  }
}
