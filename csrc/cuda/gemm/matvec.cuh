// A few rows times a transposed matrix of weights, as in decoding, with formulas before the product
// (the prologue) and after it (the epilogues). miniflow/primitives/gemm/matvec.py generates the
// kernel from these pieces.
//
// Most of the time goes into reading the weights and waiting for the previous kernel. So a block
// first starts to load its weights. It then runs the prologue, such as a norm, which every block
// repeats for itself and keeps in shared memory. Each warp multiplies eight columns (an octet) over
// one slice of the depth (k). The epilogue adds up the slices' sums as it reads them.
#pragma once
#include "cuda/loop.cuh"
#include "cuda/mma.cuh"

constexpr int kMaxParts = 4;
constexpr int kMaxMatvecOperands = 36;

// A part is the columns of the result that share one epilogue, such as q, k or v of a joint
// projection. A part has one window (a range of columns), or two whose columns pair up. A window is
// divided into stretches, such as heads, which start `space.width` apart. A block takes one segment
// of one stretch, in each window.
struct Part {
  Space space;
  i64 first_block;
  i64 stretches;
  i64 span;  // the columns of a stretch, or half a head if its halves are the two windows
  i64 windows;
  i64 first_columns[2];
};

struct MatvecHead {
  const void* weights;
  i64 pitch;
  Space prologue;  // the rows of the left operand, and the depth
  Part parts[kMaxParts];
};

struct MatvecParams {
  MatvecHead head;
  StridedOperand operands[kMaxMatvecOperands];
};

// The left operand has at most ROWS rows of T. A thread keeps LOADS loads of weights in flight.
template <class T, class Weight, int ROWS, int PARTS, int OCTETS, int SLICES, int LOADS>
struct Matvec {
  static constexpr int kColumns = 8 * OCTETS, kPack = kChunk<Weight>;
  static constexpr int kStep = 4 * kPack;  // the depth of a load; four lanes share a column

  const MatvecHead& p;
  const int rows = p.prologue.rows, depth = p.prologue.width, warp = threadIdx.x / kWarp;
  int part = 0, stretch, segment;
  const Weight* column;
  int k, end;  // this lane's next place in the depth, and where its slice ends
  uint4 weights[LOADS];

  // Shared memory holds the slices' sums, and then the left operand, whose rows are padded to avoid
  // bank conflicts.
  static MF_INLINE float* sums(int slice, int row) {
    return reinterpret_cast<float*>(shared_memory) + (slice * ROWS + row) * kColumns;
  }
  MF_INLINE T* left(int row) const {
    return reinterpret_cast<T*>(sums(SLICES, 0)) + row * ((depth + 63) / 64 * 64 + 32);
  }

  MF_INLINE explicit Matvec(const MatvecHead& p) : p(p) {
    MF_FOR_EACH(i, PARTS - 1) part += blockIdx.x >= p.parts[i + 1].first_block;
    const Part& own = p.parts[part];
    const u32 block = blockIdx.x - own.first_block, segments = own.space.segments;
    stretch = block / segments, segment = block % segments;
    const u32 j = warp % OCTETS * 8 + lane_row(), window = kColumns / u32(own.windows);
    const int within = min(segment * window + j % window, u32(own.span) - 1);
    const i64 number = own.first_columns[j / window] + stretch * own.space.width + within;
    column = static_cast<const Weight*>(p.weights) + number * p.pitch;
    const int share = ceil_div(depth, kStep * SLICES) * kStep, first = warp / OCTETS * share;
    k = first + lane() % 4 * kPack, end = min(first + share, depth);
  }

  // Each weight is read once, so it is marked as the first to leave the caches.
  MF_INLINE void load_weights() {
    MF_FOR_EACH(i, LOADS) {
      uint4& to = weights[i] = {};
      if (k + i * kStep >= end) continue;
      asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                   : "l"(column + k + i * kStep));
    }
  }

  // Waits for the previous kernel. The first weights are loaded before that wait, or only
  // prefetched if the graph may write them. Prefetching more would slow the previous kernel's own
  // loads.
  template <bool IS_CONSTANT, class Prefetch>
  MF_INLINE void enter(Prefetch prefetch_operands) {
    enter_kernel([&] {
      if (IS_CONSTANT) {
        load_weights();
      } else {
        MF_FOR_EACH(i, LOADS) if (k + i * kStep < end) prefetch(column + k + i * kStep);
      }
      prefetch_operands();
    });
    if (!IS_CONSTANT) load_weights();
  }

  // Calls body(at, row) in each row.
  template <class At, class Body>
  MF_INLINE void prologue(const StridedOperand* operands, Body body) const {
    At at(p.prologue, operands, threadIdx.x);
    at.stores = blockIdx.x == 0;
    MF_NO_UNROLL
    for (int row = at.team.index; row < rows; row += At::kTeams) at.go_to(row), body(at, row);
  }

  // The Loop of one part's epilogue, with a team of threads for each row. In a block that belongs
  // to another part its width is zero, so it does nothing.
  template <class At>
  MF_INLINE At epilogue(int number, const StridedOperand* operands) const {
    At at(p.parts[number].space, operands, threadIdx.x);
    at.segment = segment;
    at.go_to(at.team.index * int(p.parts[number].stretches) + stretch);
    if (number != part) at.width = 0;
    return at;
  }

  // Whether any team of this warp has work in a part. Teams that share a warp must branch alike.
  template <class At>
  MF_INLINE bool is_in(int number, const At&) const {
    return number == part && warp * kWarp / At::kLanes < rows;
  }

  // Stores the prologue's result in shared memory, where value(i) is this thread's element i.
  template <class At, class Value>
  MF_INLINE void keep_left(const At& at, int row, Value value) const {
    MF_FOR_EACH(pack, At::kCount / At::kSize) {
      Pack<decltype(value(0)), At::kSize> values;
      MF_FOR_EACH(i, At::kSize) values.at[i] = value(pack * At::kSize + i);
      if (at.has(pack * At::kSize)) store_rounded(left(row) + at.column(pack), values);
    }
  }

  // Gives an epilogue this thread's elements of the product, unrounded, by adding up the slices.
  template <int WINDOW, class At>
  MF_INLINE auto product(const At& at) const {
    const int row = min(at.team.index, rows - 1);
    struct {
      float at[At::kCount] = {};
      MF_INLINE float operator[](int i) const { return at[i]; }
    } totals;
    MF_FOR_EACH(i, At::kCount) {
      const int j = (i / At::kSize * At::kLanes + at.team.lane) * At::kSize + i % At::kSize;
      MF_FOR_EACH(slice, SLICES) totals.at[i] += sums(slice, row)[WINDOW * At::kChunk + j];
    }
    return totals;
  }

  static MF_INLINE float weight(const uint4& pack, int i) {
    const u32 word = bit_cast<Pack<u32, 4>>(pack).at[i / (kPack / 4)];
    if constexpr (sizeof(Weight) == 4) return __uint_as_float(word);
    // Putting an int8 into the low bits of the float 2^23 is quicker than a conversion.
    return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7650 + i % 4)) - 8388736.f;
  }

  // Calls add(position in the depth, pack of weights, number of the load) for each load. The
  // position is -1 beyond the end of the slice.
  template <class Add>
  MF_INLINE void for_each_load(Add add) {
    MF_NO_UNROLL
    for (;; load_weights()) {
      MF_FOR_EACH(i, LOADS) add(k + i * kStep < end ? k + i * kStep : -1, weights[i], i);
      if ((k += LOADS * kStep) - int(lane() % 4 * kPack) >= end) return;
    }
  }

  MF_INLINE void multiply() {
    __syncthreads();
    float* octet = sums(warp / OCTETS, 0) + warp % OCTETS * 8;
    if constexpr (is_half<T>) {
      multiply_on_tensor_cores(octet);
    } else {
      multiply_floats(octet);
    }
    __syncthreads();
  }

  // A dot product may take the depth in any order that both operands share. So the pack that a lane
  // has loaded serves as its tensor core fragment, with no shuffling.
  MF_INLINE void multiply_on_tensor_cores(float* octet) {
    float totals[4][4] = {};  // four chains of products hide one another's latency
    const T* row = left(min(lane_row(), rows - 1));
    for_each_load([&](int at, const uint4& pack, int count) {
      const auto x = at < 0 ? Pack<u32, kPack / 2>{} : load_pack<u32, kPack / 2>(row + at, 0);
      Pack<u32, kPack / 2> pairs;
      if constexpr (is_same<Weight, T>) {
        pairs = bit_cast<Pack<u32, 4>>(pack);
      } else {
        MF_FOR_EACH(i, 8) pairs.at[i] = round_pair<T>(weight(pack, 2 * i), weight(pack, 2 * i + 1));
      }
      MF_FOR_EACH(i, kPack / 4) {
        const u32 fragment[4] = {x.at[2 * i], 0, x.at[2 * i + 1], 0};
        mma<T>(totals[(2 * count + i) % 4], fragment, pairs.at + 2 * i);
      }
    });
    if (lane_row() >= rows) return;
    MF_FOR_EACH(i, 2) {
      const float total = (totals[0][i] + totals[1][i]) + (totals[2][i] + totals[3][i]);
      octet[lane_row() * kColumns + lane_column() + i] = total;
    }
  }

  MF_INLINE void multiply_floats(float* octet) {
    float totals[ROWS] = {};
    for_each_load([&](int at, const uint4& pack, int) {
      if (at < 0) return;
      MF_FOR_EACH(row, ROWS) {
        const auto x = load_pack<float, kPack>(left(min(row, rows - 1)), at);
        MF_FOR_EACH(i, kPack) totals[row] += x.at[i] * weight(pack, i);
      }
    });
    MF_FOR_EACH(row, ROWS) {
      const float total = warp_reduce<4>(totals[row], Sum());
      if (lane() % 4 == 0) octet[row * kColumns + lane_row()] = total;
    }
  }
};
