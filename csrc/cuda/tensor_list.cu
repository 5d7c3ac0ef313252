// The two halves of gradient clipping: the joint norm of a list of tensors, which is summed in a
// fixed order, and scaling them all.
#include "cuda/tensor_list.cuh"

template <NormKind KIND, class X>
__global__ void list_norm(MF_PARAMS(ListNormParams) p) {
  enter_kernel();
  using T = Compute<X>;
  const ListChunk chunk = find_chunk(p.list, blockIdx.x);
  const void* data = p.list.spans[chunk.tensor].data;
  const T factor = p.factor ? *static_cast<const T*>(p.factor) : 1;
  T total = 0;
  for_each_pack<X, 4>(p.list, chunk, [&](i64 i, auto width) {
    constexpr int N = decltype(width)::value;
    const Pack<T, N> x = convert_pack<T>(load_pack<X, N>(data, i));
#pragma unroll
    for (int k = 0; k < N; ++k) {
      total = norm_combine<KIND>(total, norm_term<KIND>(x.at[k] * factor, T(p.order)));
    }
  });
  total = block_reduce(total, [](T a, T b) { return norm_combine<KIND>(a, b); });
  if (threadIdx.x == 0) p.partials[blockIdx.x] = total;
}

template <NormKind KIND>
__global__ void finish_norm(MF_PARAMS(NormFinishParams) p) {
  enter_kernel();
  double total = 0;
#pragma unroll 4
  for (i64 i = threadIdx.x; i < p.count; i += blockDim.x) {
    total = norm_combine<KIND>(total, p.partials[i]);
  }
  total = block_reduce(total, [](double a, double b) { return norm_combine<KIND>(a, b); });
  if (threadIdx.x == 0) store_norm<KIND>(p, total);
}

template <class X>
__global__ void list_scale(MF_PARAMS(ListScaleParams) p) {
  enter_kernel();
  using T = Compute<X>;
  const T factor = *static_cast<const T*>(p.factor);
  if (factor == 1) return;  // most steps clip nothing
  const ListChunk chunk = find_chunk(p.list, blockIdx.x);
  void* data = p.list.spans[chunk.tensor].data;
  for_each_pack<X, 1>(p.list, chunk, [&](i64 i, auto width) {
    constexpr int N = decltype(width)::value;
    Pack<T, N> x = convert_pack<T>(load_pack<X, N>(data, i));
#pragma unroll
    for (int k = 0; k < N; ++k) x.at[k] *= factor;
    store_pack(data, i, convert_pack<X>(x));
  });
}
