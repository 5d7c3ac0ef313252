// Unfolds images into a matrix (im2col), which turns convolution into a matrix product.
//
// A tap is one position within the filter, and a place is one output pixel. The matrix has a row
// for each input channel and tap, and a column for each place. It is never stored whole: kernels
// unfold one piece at a time.
#pragma once
#include <vector>

#include "cpu/microkernel.h"

constexpr int kConvolutionBlock = 256;  // the most places that are unfolded together

// Images are (batch, group, channel, y, x), and filters (group, filter, channel, y, x).
struct ConvolutionTensor {
  void* data;
  i64 dtype;
  i64 sizes[5];
  i64 strides[5];
};

// Along each axis, tap t at place i reads x[i stride - padding + t dilation], or zero outside x.
// Padding and dilation may be negative.
struct ConvolutionParams {
  ConvolutionTensor x;
  ConvolutionTensor w;
  ConvolutionTensor y;
  i64 stride[2];
  i64 padding[2];
  i64 dilation[2];
  i64 parts;  // a weight gradient's sum over places is cut into so many, each with its own w
};

namespace MF_ISA::matrix {

// A range of places, numbered through (batch, y, x).
struct Places {
  i64 first, count;

  // Calls body(column, offset, length) for each stretch along which x's elements are evenly spaced.
  template <class Body>
  void for_each_run(const ConvolutionTensor& x, const Body& body) const {
    const i64 width = x.sizes[4], area = x.sizes[3] * width;
    const i64 longest = x.strides[3] == width * x.strides[4] ? area : width;
    for (i64 column = 0, length; column < count; column += length) {
      const i64 image = (first + column) / area, at = (first + column) % area;
      length = std::min(longest - at % longest, count - column);
      body(column, image * x.strides[0] + at / width * x.strides[3] + at % width * x.strides[4],
           length);
    }
  }
};

// Unfolds the columns of some places. `move_to` works out once, for all rows, where each column
// reads and which of its taps fall in the padding.
template <class T>
class Unfolder {
 public:
  explicit Unfolder(const ConvolutionParams& p) : p_(p) {}

  void move_to(Places places) {
    const i64 height = p_.y.sizes[3], width = p_.y.sizes[4];
    columns_ = padded<T>(places.count);
    corners_.resize(columns_);
    positions_.assign(2 * columns_, kNowhere);
    i64 image = places.first / (height * width), y = places.first / width % height;
    for (i64 j = 0, x = places.first % width; j < places.count; ++j) {
      const i64 top = y * p_.stride[0] - p_.padding[0], left = x * p_.stride[1] - p_.padding[1];
      positions_[j] = top, positions_[columns_ + j] = left;
      corners_[j] = image * p_.x.strides[0] + top * p_.x.strides[3] + left * p_.x.strides[4];
      if (++x == width) x = 0, ++y;
      if (y == height) y = 0, ++image;
    }
    std::fill(corners_.begin() + places.count, corners_.end(), corners_[places.count - 1]);
    const auto [lowest, highest] = std::minmax_element(corners_.begin(), corners_.end());
    lowest_ = *lowest, highest_ = *highest;
    is_dense_.assign(columns_ / kLanes<T>, true);
    for (i64 j = 0; j < columns_; ++j) {
      if (j % kLanes<T> && corners_[j] != corners_[j - 1] + 1) is_dense_[j / kLanes<T>] = false;
    }
    find_padding(0);
    find_padding(1);
  }

  // Writes rows of the matrix into panels one tile wide. The panel at column j starts at element j
  // * panel_stride.
  void unfold(Block<T> to, i64 panel_stride, i64 group, i64 first_row, i64 rows) const {
    const i64 height = p_.w.sizes[3], width = p_.w.sizes[4], *strides = p_.x.strides;
    i64 last = 0;
    for (int axis = 0; axis < 5; ++axis) last += (p_.x.sizes[axis] - 1) * strides[axis];
    i64 channel = first_row / (height * width), y = first_row / width % height;
    with_elements<T>(Stored{p_.x.data, p_.x.dtype, 0, 0, 1}, [&](auto elements) {
      for (i64 i = 0, x = first_row % width; i < rows; ++i) {
        const i64 shift = group * strides[1] + channel * strides[2] +
                          y * p_.dilation[0] * strides[3] + x * p_.dilation[1] * strides[4];
        const bool safe = lowest_ + shift >= 0 && highest_ + shift <= last;
        unfold_row(to.row(i), panel_stride, elements.data, shift, y, x, safe ? -1 : last);
        if (++x == width) x = 0, ++y;
        if (y == height) y = 0, ++channel;
      }
    });
  }

 private:
  using Mask = decltype(Vector<T>{} < Vector<T>{});
  using Lane = std::conditional_t<sizeof(T) == 4, int, i64>;
  static constexpr i64 kNowhere = -(i64(1) << 62);

  void find_padding(int axis) {
    const i64 taps = p_.w.sizes[3 + axis], columns = columns_;
    const u64 length = p_.x.sizes[3 + axis];
    const i64* positions = positions_.data() + axis * columns;
    inside_[axis].resize(taps * columns);
    for (i64 tap = 0; tap < taps; ++tap) {
      Lane* inside = inside_[axis].data() + tap * columns;
      const i64 shift = tap * p_.dilation[axis];
#pragma omp simd
      for (i64 j = 0; j < columns; ++j) inside[j] = u64(positions[j] + shift) < length ? -1 : 0;
    }
  }

  // Padding is loaded like any other element, from whatever lies at its address, and then masked to
  // zero. If such a load could leave the tensor, `last` is the tensor's last offset and each vector
  // is checked against it. Otherwise `last` is negative.
  template <class Element>
  void unfold_row(T* row, i64 panel_stride, const Element* data, i64 shift, i64 tap_y, i64 tap_x,
                  i64 last) const {
    const i64 columns = columns_, *corners = corners_.data();
    const Lane *inside_y = &inside_[0][tap_y * columns], *inside_x = &inside_[1][tap_x * columns];
    const int* is_dense = is_dense_.data();
    for (u64 j = 0; j < u64(columns); j += kLanes<T>) {
      const i64 first = corners[j] + shift;
      Vector<T> values;
      if (is_dense[j / kLanes<T>] && (last < 0 || (first >= 0 && first + kLanes<T> <= last))) {
        values = load(data + first);
      } else if (last < 0) {
        MF_UNROLLED
        for (int i = 0; i < kLanes<T>; ++i) values[i] = convert<T>(data[corners[j + i] + shift]);
      } else {
        for (int i = 0; i < kLanes<T>; ++i) {
          values[i] = convert<T>(data[std::clamp<i64>(corners[j + i] + shift, 0, last)]);
        }
      }
      Mask mask_y, mask_x;
      memcpy(&mask_y, inside_y + j, sizeof(Mask));
      memcpy(&mask_x, inside_x + j, sizeof(Mask));
      const u64 within = j % kTileColumns<T>;
      store(row + (j - within) * panel_stride + within, Vector<T>(Mask(values) & mask_y & mask_x));
    }
  }

  const ConvolutionParams& p_;
  i64 columns_ = 0, lowest_ = 0, highest_ = 0;
  std::vector<i64> corners_;     // by column: the offset in x that the first tap reads
  std::vector<i64> positions_;   // the first tap's y for each column, then its x for each column
  std::vector<int> is_dense_;    // by vector: whether its corners are neighbours in memory
  std::vector<Lane> inside_[2];  // by axis, tap and column: all ones, or zero in the padding
};

}  // namespace MF_ISA::matrix
