// The tensor core instructions that a single warp issues (mma.sync), on any GPU. Turing lacks some,
// and gets substitutes. cuda/tiles.cuh describes the layout of their operands, called fragments.
#pragma once
#include "cuda/tiles.cuh"

// Loads four 8 x 8 matrices from shared memory. Each lane gives the address of one row.
template <bool TRANSPOSE>
MF_INLINE void load_matrices(u32 (&to)[4], const void* row) {
#define MF_LDMATRIX(modifier)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                           \
               : "r"(shared_address(row))                                                     \
               : "memory")
  if constexpr (TRANSPOSE) {
    MF_LDMATRIX(".trans");
  } else {
    MF_LDMATRIX("");
  }
}

#if __CUDA_ARCH__ >= 800

// c += a @ b, for a 16 x 16 matrix a and a 16 x 8 matrix b.
template <class T>
MF_INLINE void mma(float* c, const u32* a, const u32* b) {
#define MF_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<T, bf16>) {
    MF_MMA("bf16");
  } else {
    MF_MMA("f16");
  }
}

#else

// c += a @ b for bfloat16 and a depth of 8, without tensor cores. Four neighbouring lanes hold a
// row of a, and four a column of b, so each lane fetches its two rows and two columns pair by pair.
__noinline__ float4 multiply_add_by_lanes(float4 c, u32 top, u32 bottom, u32 b) {
  const auto dot = [](u32 x, u32 y, float sum) {
    sum += widen(bf16{u16(x)}) * widen(bf16{u16(y)});
    return sum + widen(bf16{u16(x >> 16)}) * widen(bf16{u16(y >> 16)});
  };
  MF_FOR_EACH(owner, 4) {
    const u32 upper = __shfl_sync(kAllLanes, top, owner, 4);
    const u32 lower = __shfl_sync(kAllLanes, bottom, owner, 4);
    const u32 left = __shfl_sync(kAllLanes, b, 4 * lane_column() + owner);
    const u32 right = __shfl_sync(kAllLanes, b, 4 * (lane_column() + 1) + owner);
    c = {dot(upper, left, c.x), dot(upper, right, c.y), dot(lower, left, c.z),
         dot(lower, right, c.w)};
  }
  return c;
}

// Turing's tensor cores take only float16, and only a depth of 8 at a time.
template <class T>
MF_INLINE void mma(float* c, const u32* a, const u32* b) {
  MF_FOR_EACH(half, 2) {
    const u32 top = a[2 * half], bottom = a[2 * half + 1];
    if constexpr (is_same<T, bf16>) {
      const float4 sum = multiply_add_by_lanes({c[0], c[1], c[2], c[3]}, top, bottom, b[half]);
      c[0] = sum.x, c[1] = sum.y, c[2] = sum.z, c[3] = sum.w;
    } else {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(top), "r"(bottom), "r"(b[half]));
    }
  }
}

#endif
