// Stable sort and top-k on the CPU. A thread takes whole rows, and sorts (key, position) pairs.
#include "common/sort.h"

#include <numeric>

#include "cpu/kernel.h"

namespace {

struct Entry {
  i64 key, origin;
  bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && origin < other.origin);
  }
};

// Sorts by one byte at a time, from the lowest, for as many bytes as the keys' range needs. Returns
// whichever of the two arrays holds the result.
Entry* radix_sort(Entry* entries, Entry* spare, i64 count) {
  i64 least = entries[0].key, most = least;
  for (i64 i = 0; i < count; ++i) {
    least = std::min(least, entries[i].key), most = std::max(most, entries[i].key);
  }
  for (int shift = 0; shift < 64 && u64(most - least) >> shift; shift += 8) {
    const auto digit = [=](const Entry& entry) { return u64(entry.key - least) >> shift & 255; };
    i64 next[257] = {};
    for (i64 i = 0; i < count; ++i) ++next[digit(entries[i]) + 1];
    if (next[digit(entries[0]) + 1] == count) continue;
    std::partial_sum(next, next + 256, next);
    for (i64 i = 0; i < count; ++i) spare[next[digit(entries[i])]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

template <class T>
void sort_row(const SortParams& p, i64 row) {
  auto* entries = static_cast<Entry*>(pool::scratch(2 * p.length * sizeof(Entry)));
  T* spare = reinterpret_cast<T*>(entries + p.length);
  const T* x = read_row(spare, p.x, p.dtype, row * p.strides[0], p.length, p.strides[1]);
  // For a top-k, the candidates are cut back to the best k whenever they pile up. Most later
  // elements are then rejected by one comparison with the worst of those k.
  const i64 most = 4 * p.keep + 32;
  i64 count = 0, worst = highest<i64>();
  for (i64 i = 0; i < p.length; ++i) {
    const i64 key = sort_key(x[i], p.descending);
    if (key > worst) continue;
    entries[count++] = {key, i};
    if (count == most) {
      std::nth_element(entries, entries + p.keep - 1, entries + count);
      count = p.keep, worst = entries[count - 1].key;
    }
  }
  if (count < 128) {
    std::sort(entries, entries + count);
  } else if (p.length < most) {
    entries = radix_sort(entries, entries + p.length, count);
  } else {  // cutting back has lost the order of ties, which a radix sort relies on
    std::partial_sort(entries, entries + p.keep, entries + count);
  }
  for (i64 i = 0; i < p.keep; ++i) {
    p.keys[row * p.keep + i] = entries[i].key;
    p.origins[row * p.keep + i] = entries[i].origin;
  }
}

}  // namespace

MF_EXPORT(sort)(const SortParams& p) {
  const auto sort = p.dtype < kF16    ? sort_row<i64>
                    : p.dtype == kF64 ? sort_row<double>
                                      : sort_row<float>;
  parallel_for(p.rows, 4 * p.length, [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) sort(p, row);
  });
}
