// Matrix products on Hopper's tensor cores (wgmma). Four warps, called a warpgroup, start a product
// together, with 16 rows for each warp. It runs in the background until they wait for it.
#pragma once
#include "cuda/tiles.cuh"

// Operand lists for 32, 64 and 96 accumulators.
#define MF_8(c, i)                                                                            \
  "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), \
      "+f"(c[i + 6]), "+f"(c[i + 7])
#define MF_32(c, i) MF_8(c, i), MF_8(c, i + 8), MF_8(c, i + 16), MF_8(c, i + 24)
#define MF_64(c, i) MF_32(c, i), MF_32(c, i + 32)
#define MF_96(c, i) MF_64(c, i), MF_32(c, i + 64)
#define MF_NAMES_32                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MF_NAMES_64                                                                    \
  MF_NAMES_32                                                                          \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MF_NAMES_96                                                                  \
  MF_NAMES_64                                                                        \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

// One product of depth 16 into c. The result has `wide` columns, which is `count` floats a thread.
#define MF_WGMMA_AS(type, wide, count, operands, ...)                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #wide "k16.f32." type "." type \
               " {" MF_NAMES_##count "}, " operands ";"                           \
               : MF_##count(c, 0)                                                 \
               : __VA_ARGS__)
#define MF_WGMMA(...)                 \
  if constexpr (is_same<T, bf16>) {   \
    MF_WGMMA_AS("bf16", __VA_ARGS__); \
  } else {                            \
    MF_WGMMA_AS("f16", __VA_ARGS__);  \
  }

// The descriptor by which wgmma finds a swizzled tile, from `offset` bytes on. It holds the
// address, the distance between panels, and the distance between groups of 8 rows, all in units of
// 16 bytes.
template <class Tile>
MF_INLINE u64 descriptor(Tile tile, u32 offset) {
  constexpr u64 kSwizzle128 = u64(1) << 62, kGroupStride = u64(8 * 128 / 16) << 32;
  constexpr u32 kPanelStride = Tile::kPanelBytes / 16 << 16;
  const u32 address = shared_address(tile.data) % (1 << 18);  // drop the block's rank in a cluster
  return kSwizzle128 | kGroupStride | (address / 16 + kPanelStride + offset / 16);
}

// Stops the compiler from moving any use of these registers across this point.
template <int N>
MF_INLINE void pin(float (&x)[N]) {
  MF_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i]));
}

template <int N>
MF_INLINE void pin(u32 (&x)[N]) {
  MF_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i]));
}

MF_INLINE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MF_INLINE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the latest LEFT products are still running.
template <int LEFT>
MF_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Waits for the product into c, given that LATER more products were started after it.
template <int LATER, int N>
MF_INLINE void finish_product(float (&c)[N]) {
  wait_for_products<LATER>();
  pin(c);
}

// Starts a product of depth 16 on two tiles in shared memory. An operand is ACROSS if it is stored
// transposed, so that its contiguous rows run across the depth and not along it.
template <class T, int ADD, int A_ACROSS = false, int B_ACROSS = false, int N>
MF_INLINE void multiply_slice(float (&c)[N], u64 left, u64 right) {
  // After the operands: whether to add to c, two signs, and whether to transpose each.
#define MF_OPERANDS "l"(left), "l"(right), "n"(ADD), "n"(A_ACROSS), "n"(B_ACROSS)
  if constexpr (N == 32) {
    MF_WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36", MF_OPERANDS)
  } else if constexpr (N == 64) {
    MF_WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68", MF_OPERANDS)
  } else {
    MF_WGMMA(192, 96, "%96, %97, %98, 1, 1, %99, %100", MF_OPERANDS)
  }
}

// Starts c = (64 rows of a, from `first_row`) @ b.T
template <class T, int A_ROWS, int B_ROWS, int DEPTH>
MF_INLINE void start_multiply_rows(float (&c)[B_ROWS / 2], Tile<T, A_ROWS, DEPTH> a, int first_row,
                                   Tile<T, B_ROWS, DEPTH> b) {
  a.data += first_row * 128;
  begin_product();
  MF_UNROLL
  for (int k = 0; k < DEPTH; k += 16) {
    const u64 left = descriptor(a, k / 64 * a.kPanelBytes + k % 64 * 2);
    const u64 right = descriptor(b, k / 64 * b.kPanelBytes + k % 64 * 2);
    if (k == 0) {
      multiply_slice<T, false>(c, left, right);
    } else {
      multiply_slice<T, true>(c, left, right);
    }
  }
  end_product();
}

// Starts c += a @ b, where a comes from round_fragment.
template <class T, int DEPTH, int COLUMNS>
MF_INLINE void start_accumulate(float (&c)[COLUMNS / 2], u32 (&a)[DEPTH / 4],
                                Tile<T, DEPTH, COLUMNS> b) {
  pin(c);
  pin(a);
  begin_product();
  MF_UNROLL
  for (int k = 0; k < DEPTH; k += 16) {
    const u32* left = a + k / 4;
    const u64 right = descriptor(b, k * 128);
#define MF_INPUTS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)
    if constexpr (COLUMNS == 64) {
      MF_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", MF_INPUTS)
    } else {
      MF_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", MF_INPUTS)
    }
  }
  end_product();
}

// Stores 16 x 16 of a warp's rounded fragment, which is four words in each lane.
template <class Tile>
MF_INLINE void store_matrices(Tile tile, int row, int column, const u32* four) {
  const u32 to = shared_address(tile.at(row + lane() % 16, column + lane() / 16 * 8));
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
               : "memory");
}
