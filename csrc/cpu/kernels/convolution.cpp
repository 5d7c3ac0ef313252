// Convolution and its weight gradient, as matrix products with the unfolded images (im2col), which
// cpu/unfold.h describes. The input's gradient is planned as further convolutions.
//
// As in gemm.cpp, a task computes one rectangle of the result (a patch) and shares nothing with
// other tasks. It unfolds the images one slab at a time, where a slab fits its core's L2 cache.
#include "cpu/unfold.h"

namespace {

using namespace matrix;

constexpr i64 kSide = kConvolutionBlock;  // the most rows and columns in a patch or a slab
constexpr i64 kBandRows = 96;  // rows of the left operand that are fetched or packed together

enum Shelf { kSlabShelf, kRowsShelf, kSumsShelf, kUnfoldedShelf };

// [0, length), cut into about `wanted` pieces that are multiples of `unit`.
struct Cut {
  i64 length, size, count;

  Cut(i64 length, i64 wanted, i64 unit)
      : length(length),
        size(ceil_div(ceil_div(length, wanted), unit) * unit),
        count(ceil_div(length, size)) {}
  i64 start(i64 piece) const { return piece * size; }
  i64 size_of(i64 piece) const { return std::min(size, length - start(piece)); }
};

Cut cut_to_fit(i64 length, i64 unit) { return {length, ceil_div(length, kSide), unit}; }

// Cuts the filters into pieces, each of which makes `others` tasks. The pieces get smaller if
// threads would otherwise be idle.
Cut cut_filters(i64 filters, i64 others) {
  const i64 threads = pool::thread_count();
  i64 pieces = ceil_div(filters, kSide);
  while (pieces * others % threads && pieces * others < 4 * threads) ++pieces;
  return {filters, std::min(pieces, ceil_div(filters, 2 * kTileRows)), kTileRows};
}

// The places (output pixels) of y, cut into blocks. A block is part of one image or several images.
struct Blocks {
  i64 area;
  Cut images, within;

  Blocks(const ConvolutionTensor& y, i64 unit)
      : area(y.sizes[3] * y.sizes[4]),
        images(y.sizes[0], ceil_div(y.sizes[0], std::max<i64>(kSide / area, 1)), 1),
        within(cut_to_fit(area, unit)) {}
  i64 count() const { return images.count * within.count; }
  Places operator[](i64 block) const {
    const i64 i = block / within.count, j = block % within.count;
    return {images.start(i) * area + within.start(j), images.size_of(i) * within.size_of(j)};
  }
};

// Views y as a matrix of channels by `places`. Its data is null unless these are evenly spaced.
Stored as_matrix(const ConvolutionTensor& y, i64 group, i64 channel, Places places) {
  Stored matrix{};
  places.for_each_run(y, [&](i64, i64 offset, i64 length) {
    const i64 first = offset + group * y.strides[1] + channel * y.strides[2];
    if (length == places.count) matrix = {y.data, y.dtype, first, y.strides[2], y.strides[4]};
  });
  return matrix;
}

// Cuts `places` into evenly spaced runs, and calls body(column, matrix, columns) on each.
template <class Body>
void for_each_matrix(const ConvolutionTensor& y, i64 group, i64 channel, Places places,
                     const Body& body) {
  places.for_each_run(y, [&](i64 column, i64, i64 length) {
    body(column, as_matrix(y, group, channel, {places.first + column, length}), length);
  });
}

template <class T>
Block<T> spare_rows(i64 rows, i64 columns, Shelf shelf) {
  // With a pitch of an odd number of vectors, the rows spread over the cache's sets.
  const i64 pitch = padded<T>(columns) | kLanes<T>;
  return {scratch<T>(rows * pitch, shelf), pitch};
}

template <class T>
Block<T> spare_slab(i64 depth, i64 columns) {
  constexpr i64 kWidth = kTileColumns<T>;
  return {scratch<T>(depth * ceil_div(columns, kWidth) * kWidth, kSlabShelf), kWidth};
}

// The filters of one group as rows, with a column for each channel and tap.
struct Filters {
  const ConvolutionTensor& w;
  i64 group, taps = w.sizes[3] * w.sizes[4];

  Stored from(i64 filter, i64 channel) const {
    const i64 first = group * w.strides[0] + filter * w.strides[1] + channel * w.strides[2];
    return {w.data, w.dtype, first, w.strides[1], taps == 1 ? w.strides[2] : 1};
  }
  bool is_matrix() const {
    return taps == 1 || (w.strides[4] == 1 && w.strides[3] == w.sizes[4] && w.strides[2] == taps);
  }

  Lookahead lookahead(i64 filter, i64 column, i64 rows, i64 columns) const {
    if (is_matrix()) return {from(filter, 0).from(0, column), rows, columns};
    Stored channels = from(filter, column / taps);  // transposed, as the input's gradient has them
    channels.row_stride = w.strides[2];
    return {channels, columns / taps, std::min(rows * w.strides[1], w.strides[2])};
  }

  // A band of the filters' rows: in place if they are dense, or else a dense copy.
  template <class T>
  Block<T> band(i64 filter, i64 column, i64 rows, i64 columns) const {
    const Stored matrix = from(filter, 0).from(0, column);
    if (is_matrix() && matrix.has_dense_rows_of<T>()) return matrix.as<T>();
    const Block<T> copied = spare_rows<T>(rows, columns, kRowsShelf);
    if (is_matrix()) return pack(copied, matrix, rows, columns), copied;
    i64 offsets[kSide], channel = column / taps, y = column % taps / w.sizes[4];
    for (i64 j = 0, x = column % w.sizes[4]; j < columns; ++j) {
      offsets[j] = channel * w.strides[2] + y * w.strides[3] + x * w.strides[4];
      if (++x == w.sizes[4]) x = 0, ++y;
      if (y == w.sizes[3]) y = 0, ++channel;
    }
    with_elements<T>(from(filter, 0), [&](auto elements) {
      for (i64 i = 0; i < rows; ++i) {
        for (i64 j = 0; j < columns; ++j)
          copied.row(i)[j] = convert<T>(elements.row(i)[offsets[j]]);
      }
    });
    return copied;
  }
};

// Prefetches roughly the memory that these rows and places of the unfolded images come from.
Lookahead images_lookahead(const ConvolutionParams& p, i64 group, i64 row, i64 rows,
                           Places places) {
  const i64 width = p.y.sizes[4], area = p.y.sizes[3] * width, taps = p.w.sizes[3] * p.w.sizes[4];
  if (places.count > area || p.x.strides[4] != 1) return {};
  const i64 at = places.first % area, *strides = p.x.strides;
  const auto offset = [&](i64 place) {
    return place / width * p.stride[0] * strides[3] + place % width * p.stride[1];
  };
  const i64 plane = places.first / area * strides[0] + group * strides[1] + row / taps * strides[2];
  const i64 halo = (p.w.sizes[3] - 1) * strides[3];
  const Stored channels{p.x.data, p.x.dtype, plane + offset(at), strides[2], 1};
  return {channels, ceil_div(rows, taps), offset(at + places.count - 1) - offset(at) + halo + 1};
}

// Computes y = w unfold(x) for some filters and the unfolder's places. Near the end it prefetches
// the images for the places `after`.
template <class T>
void convolve_patch(const ConvolutionParams& p, const Unfolder<T>& unfolder, Places places,
                    i64 group, i64 filter, i64 rows, Places after) {
  const Filters filters{p.w, group};
  const Stored y = as_matrix(p.y, group, filter, places);
  const bool direct = y.data && y.has_dense_rows_of<T>() && places.count % kLanes<T> == 0;
  const Block<T> sums = direct ? y.as<T>() : spare_rows<T>(rows, places.count, kSumsShelf);
  const Cut slabs = cut_to_fit(p.w.sizes[2] * filters.taps, kLanes<T>);
  for (i64 slab = 0; slab < slabs.count; ++slab) {
    const i64 done = slabs.start(slab), depth = slabs.size_of(slab),
              next = (slab + 1) % slabs.count;
    Lookahead lookaheads[2];
    auto& [next_band, next_slab] = lookaheads;
    Product<T> product;
    product.lookaheads = lookaheads;
    product.b = spare_slab<T>(depth, places.count), product.panel_stride = depth;
    unfolder.unfold(product.b, depth, group, done, depth);
    for (i64 top = 0; top < rows; top += kBandRows) {
      const i64 height = std::min(kBandRows, rows - top), left = rows - top - height;
      next_band =
          left ? filters.lookahead(filter + top + height, done, std::min(kBandRows, left), depth)
               : filters.lookahead(filter, slabs.start(next), std::min(kBandRows, rows),
                                   slabs.size_of(next));
      if (left <= kBandRows && !next_slab.row) {
        next_slab = images_lookahead(p, group, slabs.start(next), slabs.size_of(next),
                                     next ? places : after);
      }
      product.a = filters.band<T>(filter + top, done, height, depth);
      product.c = sums.from(top, 0);
      product.addend = slab ? product.c : Block<T>{};
      multiply(product, height, places.count, depth);
    }
  }
  if (direct) return;
  for_each_matrix(p.y, group, filter, places, [&](i64 column, const Stored& part, i64 columns) {
    unpack<T>(part, sums.from(0, column), rows, columns, nullptr);
  });
}

template <class T>
void convolve(const ConvolutionParams& p) {
  const i64 groups = p.w.sizes[0], depth = p.w.sizes[2] * p.w.sizes[3] * p.w.sizes[4];
  const Blocks blocks(p.y, kTileColumns<T>);
  const Cut filters = cut_filters(p.w.sizes[1], blocks.count() * groups);
  const i64 per_block = groups * filters.count;
  const i64 cost = (filters.size + kTileRows) * depth * blocks[0].count / kTileColumns<T>;
  parallel_for(blocks.count() * per_block, cost, [&](i64 begin, i64 end) {
    Unfolder<T> unfolder(p);
    for (i64 at = begin; at < end; ++at) {
      const Places places = blocks[at / per_block];
      if (at == begin || at % per_block == 0) unfolder.move_to(places);
      const i64 group = at % per_block / filters.count, piece = at % filters.count;
      convolve_patch(p, unfolder, places, group, filters.start(piece), filters.size_of(piece),
                     blocks[std::min(at + 1, end - 1) / per_block]);
    }
  });
}

// sums = y unfold(x)^T over the blocks in `span`, for some filters and some rows of unfold(x).
template <class T>
void correlate_patch(const ConvolutionParams& p, Unfolder<T>& unfolder, const Blocks& blocks,
                     Span span, Block<T> sums, i64 group, Span filters, Span taps) {
  constexpr i64 kWidth = kTileColumns<T>;
  const i64 rows = filters.end - filters.begin, columns = taps.end - taps.begin;
  for (i64 block = span.begin; block < span.end; ++block) {
    const Places places = blocks[block], after = blocks[std::min(block + 1, span.end - 1)];
    const i64 depth = places.count;
    Lookahead lookaheads[2];
    auto& [next_band, next_slab] = lookaheads;
    Product<T> product;
    product.lookaheads = lookaheads;
    product.b = spare_slab<T>(depth, columns), product.panel_stride = depth;
    unfolder.move_to(places);
    const Block<T> unfolded = spare_rows<T>(kWidth, depth, kUnfoldedShelf);
    const Stored transposed{unfolded.data, dtype_of<T>, 0, 1, unfolded.row_stride};
    for (i64 j = 0; j < columns; j += kWidth) {
      const i64 width = std::min(kWidth, columns - j);
      unfolder.unfold(unfolded, 1, group, taps.begin + j, width);
      pack(Block<T>{product.b.data + j * depth, kWidth}, transposed, depth, width);
    }
    for (i64 top = 0; top < rows; top += kBandRows) {
      const i64 height = std::min(kBandRows, rows - top), left = rows - top - height;
      const Places ahead = left ? places : after;
      const Stored next = as_matrix(p.y, group, filters.begin + (left ? top + height : 0), ahead);
      next_band = Lookahead(next, std::min(kBandRows, left ? left : rows), ahead.count);
      if (left <= kBandRows && !next_slab.row) {
        next_slab = images_lookahead(p, group, taps.begin, columns, after);
      }
      const Stored y = as_matrix(p.y, group, filters.begin + top, places);
      product.a = y.as<T>();
      if (!y.data || !y.has_dense_rows_of<T>()) {
        product.a = spare_rows<T>(height, depth, kRowsShelf);
        for_each_matrix(
            p.y, group, filters.begin + top, places, [&](i64 j, const Stored& part, i64 count) {
              with_elements<T>(part,
                               [&](auto from) { copy(product.a.from(0, j), from, height, count); });
            });
      }
      product.c = sums.from(top, 0);
      product.addend = block > span.begin ? product.c : Block<T>{};
      multiply(product, height, columns, depth);
    }
  }
}

// The weight gradient. Here w is contiguous, and holds one partial gradient for each part in turn.
template <class T>
void correlate(const ConvolutionParams& p) {
  const i64 groups = p.w.sizes[0], width = p.w.sizes[2] * p.w.sizes[3] * p.w.sizes[4];
  const Blocks blocks(p.y, kTileColumns<T>);
  const Cut taps = cut_to_fit(width, kTileColumns<T>);
  const Cut filters = cut_filters(p.w.sizes[1], p.parts * groups * taps.count);
  const i64 per_matrix = filters.count * taps.count, places = p.y.sizes[0] * blocks.area / p.parts;
  const i64 cost = (filters.size + kTileRows) * taps.size * places / kTileColumns<T>;
  parallel_for(p.parts * groups * per_matrix, cost, [&](i64 begin, i64 end) {
    Unfolder<T> unfolder(p);
    for (i64 at = begin; at < end; ++at) {
      const i64 matrix = at / per_matrix, part = matrix / groups;
      const i64 i = at / taps.count % filters.count, j = at % taps.count;
      const i64 top = filters.start(i), rows = filters.size_of(i);
      const i64 left = taps.start(j), columns = taps.size_of(j);
      const Stored w{p.w.data, p.w.dtype, (matrix * p.w.sizes[1] + top) * width + left, width, 1};
      const bool direct = w.has_dense_rows_of<T>() && columns % kLanes<T> == 0;
      const Block<T> sums = direct ? w.as<T>() : spare_rows<T>(rows, columns, kSumsShelf);
      const Span span{blocks.count() * part / p.parts, blocks.count() * (part + 1) / p.parts};
      correlate_patch(p, unfolder, blocks, span, sums, matrix % groups, {top, top + rows},
                      {left, left + columns});
      if (!direct) unpack<T>(w, sums, rows, columns, nullptr);
    }
  });
}

}  // namespace

// Writes y. No tensor may be empty.
MF_EXPORT(convolution)(const ConvolutionParams& p) {
  with_real_type(p.x.dtype, [&](auto real) { convolve<decltype(real)>(p); });
}

// Writes w's gradient, given y's. `parts` is 1, or at most the number of full blocks of places.
MF_EXPORT(convolution_weight_gradient)(const ConvolutionParams& p) {
  with_real_type(p.x.dtype, [&](auto real) { correlate<decltype(real)>(p); });
}
