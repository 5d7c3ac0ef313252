// The two halves of gradient clipping: the joint norm of a list of tensors, and scaling them all.
#include "cpu/tensor_list.h"

namespace {

template <NormKind KIND, class T>
double chunk_norm(const ListNormParams& p, const ListChunk& chunk) {
  constexpr int kLanes = 4 * kVectorBytes / sizeof(T);
  const T factor = p.factor ? *static_cast<const T*>(p.factor) : 1, order = p.order;
  const auto with = [=](T total, T x) {
    return norm_combine<KIND>(total, norm_term<KIND>(x * factor, order));
  };
  T lanes[kLanes] = {}, spare[kListTile];
  for (i64 first = chunk.begin; first < chunk.end; first += kListTile) {
    const i64 count = std::min(kListTile, chunk.end - first), whole = count / kLanes * kLanes;
    const T* x = read_row(spare, p.list.spans[chunk.tensor].data, p.list.dtype, first, count);
    for (i64 i = 0; i < whole; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = with(lanes[lane], x[i + lane]);
    }
    for (i64 i = whole; i < count; ++i) lanes[i - whole] = with(lanes[i - whole], x[i]);
  }
  double total = 0;
  for (const T lane : lanes) total = norm_combine<KIND>(total, double(lane));
  return total;
}

template <class Body>
void with_norm_kind(double order, const Body& body) {
  if (order == 2) return body(std::integral_constant<NormKind, kEuclideanNorm>());
  if (order == INFINITY) return body(std::integral_constant<NormKind, kMaxNorm>());
  body(std::integral_constant<NormKind, kPowerNorm>());
}

template <class T>
void scale(const ListScaleParams& p) {
  const T factor = *static_cast<const T*>(p.factor);
  if (factor == 1) return;  // most steps clip nothing
  for_each_chunk(p.list, [&](i64, const ListChunk& chunk) {
    void* data = p.list.spans[chunk.tensor].data;
    ListTile<T> tile;
    for (i64 first = chunk.begin; first < chunk.end; first += kListTile) {
      const i64 count = std::min(kListTile, chunk.end - first);
      tile.open(data, p.list.dtype, first, count);
#pragma omp simd
      for (i64 i = 0; i < count; ++i) tile.at[i] *= factor;
      tile.store(data, p.list.dtype, first, count);
    }
  });
}

}  // namespace

MF_EXPORT(list_norm)(const ListNormParams& p) {
  with_norm_kind(p.order, [&](auto kind) {
    with_real_type(p.list.dtype, [&](auto zero) {
      for_each_chunk(p.list, [&](i64 number, const ListChunk& chunk) {
        p.partials[number] = chunk_norm<decltype(kind)::value, decltype(zero)>(p, chunk);
      });
    });
  });
}

MF_EXPORT(finish_norm)(const NormFinishParams& p) {
  with_norm_kind(p.order, [&](auto kind) {
    constexpr NormKind kKind = decltype(kind)::value;
    double total = 0;
    for (i64 i = 0; i < p.count; ++i) total = norm_combine<kKind>(total, p.partials[i]);
    store_norm<kKind>(p, total);
  });
}

MF_EXPORT(list_scale)(const ListScaleParams& p) {
  with_real_type(p.list.dtype, [&](auto zero) { scale<decltype(zero)>(p); });
}
