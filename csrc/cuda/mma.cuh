// The tensor core instructions that one warp issues alone, on any GPU.
#pragma once
#include "cuda/tiles.cuh"

// Four 8 x 8 matrices. Each lane gives the address of one row.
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
