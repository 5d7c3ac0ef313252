// Matrix products on the CPU, c = a b, blocked so that each level of cache is reused:
//
//   patch   a rectangle of c, which one task computes;
//   slab    the patch's columns of b, cut short in depth (k) so that they fit the L2 cache;
//   band    a group of the patch's rows of a, which are multiplied by the slab together;
//   tile    the few rows and vectors of c whose sums stay in registers (cpu/microkernel.h).
//
// To pack an operand is to copy it into the dense layout and the compute type that the tiles read.
// Tasks share nothing, so there is no barrier, and no sum is split between threads. Start reading
// at `real_gemm` and `multiply_patch`.
#include "cpu/interpreter.h"
#include "cpu/microkernel.h"

// A stack of matrices, with strides in elements.
struct MatrixStack {
  void* data;
  i64 dtype;
  i64 strides[3];
};

// c[i] = a[i] b[i] scale + bias + addend[i]. Scale, bias and addend are optional, and addend may be
// c itself. With a scale, b holds int8.
struct GemmParams {
  i64 batch;
  i64 m;
  i64 n;
  i64 k;
  MatrixStack a;
  MatrixStack b;
  MatrixStack bias;
  MatrixStack addend;
  MatrixStack scale;
  MatrixStack c;
};

// A product with formulas to run on its result. The formulas have as many columns as c, or half as
// many if they combine the left half of c with the right half, as a gated activation does.
struct EpilogueGemmParams {
  GemmParams gemm;
  InterpreterParams epilogue;
};

namespace {

using namespace matrix;

constexpr i64 kSlabBytes = 256 << 10;
constexpr i64 kMaxSlabDepth = 256;
constexpr i64 kMaxPatchRows = 1024, kMaxPatchColumns = 2048;
constexpr i64 kMaxCachedRows = 528;        // the most in a patch that an epilogue reads again
constexpr i64 kBandRows = 16 * kTileRows;  // rows of a that are fetched or packed together
constexpr i64 kFewRows = 12;               // so few rows do not repay the cost of packing b
constexpr i64 kProductsPerTask = 1 << 18;  // below this, handing work over costs more than doing it

enum Shelf { kSlabShelf, kRowsShelf, kSumsShelf };

// A rectangle of one result matrix, and the parts of the operands that it is computed from.
struct Patch {
  i64 top, left, rows, columns, all_columns;
  Stored a, b, bias, addend, scale, c;

  Patch(const GemmParams& p, i64 matrix, i64 i, i64 j, i64 most_rows, i64 most_columns)
      : top(i),
        left(j),
        rows(std::min(most_rows, p.m - i)),
        columns(std::min(most_columns, p.n - j)),
        all_columns(p.n) {
    const auto pick = [&](const MatrixStack& x) {
      return Stored{x.data, x.dtype, matrix * x.strides[0], x.strides[1], x.strides[2]};
    };
    a = pick(p.a).from(i, 0);
    b = pick(p.b).from(0, j);
    bias = pick(p.bias).from(i, j);
    addend = pick(p.addend).from(i, j);
    scale = pick(p.scale).from(i, j);
    c = pick(p.c).from(i, j);
  }

  // Whether tiles can add the bias and addend themselves, and store straight into c.
  template <class T>
  bool is_direct() const {
    const auto fits = [](const Stored& x) { return !x.data || x.has_dense_rows_of<T>(); };
    // The direct and the staged path add bias and addend at different times, and so round
    // differently. With either term, every patch must therefore choose the same path.
    const i64 width = bias.data || addend.data ? all_columns : columns;
    return width % kLanes<T> == 0 && !scale.data && fits(c) && fits(bias) && fits(addend);
  }

  // Scratch memory for the sums of a patch that is not direct, with a spare row for `finish`.
  template <class T>
  Block<T> staging() const {
    return {scratch<T>((rows + 1) * padded<T>(columns), kSumsShelf), padded<T>(columns)};
  }

  // Applies the scale, bias and addend to staged sums, and stores them in c.
  template <class T>
  void finish(Block<T> sums) const {
    for (i64 i = 0; i < rows; ++i) {
      T* row = sums.row(i);
      for (const Stored* x : {&scale, &bias, &addend}) {
        if (!x->data) continue;
        const T* term =
            read_row(sums.row(rows), x->data, x->dtype, x->index(i, 0), columns, x->column_stride);
        for (i64 j = 0; j < columns; ++j)
          row[j] = x == &scale ? row[j] * term[j] : row[j] + term[j];
      }
    }
    unpack<T>(c, sums, rows, columns, nullptr);
  }
};

// The size of the pieces, each a multiple of `unit`, when `count` is cut into about `pieces`.
i64 piece_size(i64 count, i64 pieces, i64 unit) {
  return ceil_div(ceil_div(count, pieces), unit) * unit;
}

// Calls body(patch) in parallel, on patches of at most about the given size.
template <class Body>
void for_each_patch(const GemmParams& p, i64 most_rows, i64 most_columns, i64 row_unit,
                    i64 column_unit, const Body& body) {
  // Reading b costs as much as a few rows of arithmetic, which matters when a has few rows.
  const i64 work = p.batch * (p.m + 8) * p.n * p.k;
  const i64 threads = std::clamp<i64>(work / kProductsPerTask, 1, pool::thread_count());

  // Choose the grid of patches that leaves the busiest thread the least work. Every patch packs its
  // own columns of b and fetches its own rows of a. The two overheads express those costs as extra
  // rows and columns of arithmetic.
  constexpr i64 kRowsOfOverhead = 8, kColumnsOfOverhead = 8;
  const i64 least_down = ceil_div(p.m, most_rows), least_across = ceil_div(p.n, most_columns);
  i64 rows = 0, columns = 0, best = 0;
  for (i64 more_across = 0; more_across < threads; ++more_across) {
    const i64 width = piece_size(p.n, least_across + more_across, column_unit);
    for (i64 more_down = 0; more_down * (more_across + 1) < threads; ++more_down) {
      const i64 height = piece_size(p.m, least_down + more_down, row_unit);
      const i64 rounds = ceil_div(p.batch * ceil_div(p.m, height) * ceil_div(p.n, width), threads);
      const i64 cost = rounds * (height + kRowsOfOverhead) * (width + kColumnsOfOverhead);
      if (!best || cost < best) best = cost, rows = height, columns = width;
    }
    if (width == column_unit) break;
  }

  const i64 down = ceil_div(p.m, rows), across = ceil_div(p.n, columns);
  const i64 patches = p.batch * down * across;
  const i64 tasks = threads == 1 ? 1 : std::min(patches, 16 * threads);
  parallel_tasks(tasks, [&](i64 task) {
    for (i64 at = patches * task / tasks; at < patches * (task + 1) / tasks; ++at) {
      const i64 i = at / across % down * rows, j = at % across * columns;
      body(Patch(p, at / (down * across), i, j, rows, columns));
    }
  });
}

// Whether tiles can read x in place, in steps of `stride` elements, about as quickly as a packed
// copy. Each vector must use a whole cache line, and the stride must be less than a page, since
// lines that lie a page apart share one cache set.
template <class T>
bool is_walkable(const Stored& x, i64 stride) {
  return x.dtype == dtype_of<T> && kVectorBytes == kLineBytes && stride * sizeof(T) < 4096;
}

// Points the product at a slab of b, first packing it if need be into panels one tile wide.
template <class T>
void set_slab(Product<T>& product, const Stored& b, i64 rows_served, i64 columns, i64 depth) {
  const bool readable = b.has_dense_rows_of<T>() && columns % kLanes<T> == 0;
  if (readable && (rows_served <= kFewRows || is_walkable<T>(b, b.row_stride))) {
    product.b = b.as<T>();
    return;
  }
  constexpr i64 kWidth = kTileColumns<T>;
  product.b = {scratch<T>(depth * ceil_div(columns, kWidth) * kWidth, kSlabShelf), kWidth};
  product.panel_stride = depth;
  // In both layouts b is read along its dense axis, so that the hardware prefetches it.
  const i64 band = b.column_stride == 1 ? 8 : depth;
  for (i64 k = 0; k < depth; k += band) {
    for (i64 j = 0; j < columns; j += kWidth) {
      const Block<T> panel{product.b.row(k) + j * depth, kWidth};
      pack(panel, b.from(k, j), std::min(band, depth - k), std::min(kWidth, columns - j));
    }
  }
}

// Returns a band of a: in place if tiles can read it quickly, or else a dense copy.
template <class T>
Block<T> band_of(const Stored& a, i64 rows, i64 depth) {
  if (a.has_dense_rows_of<T>() || is_walkable<T>(a, a.column_stride)) return a.as<T>();
  // With a pitch of an odd number of vectors, the rows spread over the cache's sets.
  const i64 pitch = padded<T>(depth) | kLanes<T>;
  const Block<T> copied{scratch<T>(rows * pitch, kRowsShelf), pitch};
  pack(copied, a, rows, depth);
  return copied;
}

// Multiplies every band of a by each slab of b in turn, while prefetching the next band and slab.
template <class T>
void multiply_patch(const Patch& patch, i64 k, i64 slab_depth) {
  const bool direct = patch.is_direct<T>();
  const Block<T> sums = direct ? patch.c.as<T>() : patch.staging<T>();
  Block<T> addend = direct ? patch.addend.as<T>() : Block<T>{};
  const T* bias = direct ? patch.bias.as<T>().data : nullptr;
  for (i64 done = 0; done < k; done += slab_depth, addend = sums, bias = nullptr) {
    const i64 depth = std::min(slab_depth, k - done), next = done + depth;
    const i64 next_depth = std::min(slab_depth, k - next);
    Lookahead lookaheads[2];
    auto& [next_band, next_slab] = lookaheads;
    Product<T> product;
    product.bias = bias;
    product.lookaheads = lookaheads;
    set_slab(product, patch.b.from(done, 0), patch.rows, patch.columns, depth);
    for (i64 top = 0; top < patch.rows; top += kBandRows) {
      const i64 rows = std::min(kBandRows, patch.rows - top), left = patch.rows - top - rows;
      if (left) {
        next_band = Lookahead(patch.a.from(top + rows, done), std::min(kBandRows, left), depth);
      } else {
        next_band = Lookahead(patch.a.from(0, next), std::min(kBandRows, patch.rows), next_depth);
      }
      if (left <= kBandRows && !next_slab.row) {  // if fetched sooner, it would be evicted again
        next_slab = Lookahead(patch.b.from(next, 0), next_depth, patch.columns);
      }
      product.a = band_of<T>(patch.a.from(top, done), rows, depth);
      product.c = sums.from(top, 0);
      product.addend = addend.from(top, 0);
      multiply(product, rows, patch.columns, depth);
    }
  }
  if (!direct) patch.finish(sums);
}

// A few rows times a transposed matrix, as in decoding. Reading that matrix takes most of the time.
template <class T>
void dot_patch(const Patch& patch, i64 k) {
  const Block<T> a{scratch<T>(patch.rows * padded<T>(k), kRowsShelf), padded<T>(k)};
  pack(a, patch.a, patch.rows, k);
  const Block<T> sums = patch.staging<T>();
  with_elements<T>(patch.b.transposed(),
                   [&](auto b) { dot_rows(sums, a, b, patch.rows, patch.columns, k); });
  patch.finish(sums);
}

// A slab's depth sets the order of the sums, so it must not depend on the number of threads.
template <class T>
i64 slab_depth(const GemmParams& p) {
  // With few rows the time goes into reading b, and shallow slabs read it in longer runs.
  const i64 deepest = p.m <= kFewRows && p.b.strides[2] == 1 ? 16 : kMaxSlabDepth;
  return piece_size(p.k, ceil_div(p.k, deepest), kLanes<T>);
}

template <class T>
i64 slab_width(i64 depth) {
  return std::min<i64>(kSlabBytes / (depth * sizeof(T)), kMaxPatchColumns);
}

template <class T>
void real_gemm(const GemmParams& p) {
  if (p.m <= kMaxDotRows && p.b.strides[1] == 1) {
    return for_each_patch(p, p.m, kMaxPatchColumns, kTileRows, kLanes<T>,
                          [&](const Patch& x) { dot_patch<T>(x, p.k); });
  }
  const i64 depth = slab_depth<T>(p);
  for_each_patch(p, kMaxPatchRows, slab_width<T>(depth), kTileRows, kTileColumns<T>,
                 [&](const Patch& patch) { multiply_patch<T>(patch, p.k, depth); });
}

// The epilogue may combine two windows (ranges) of c's columns. Patches are cut from the first
// window, and each task also computes the matching patch of the second before it runs the epilogue.
template <class T>
void real_gemm_with_epilogue(const GemmParams& p, const InterpreterParams& epilogue) {
  GemmParams window = p;
  window.n = epilogue.loop.space.width;
  const i64 depth = slab_depth<T>(p);
  const i64 row_unit = epilogue.piece_rows > 1 ? epilogue.piece_rows : kTileRows;
  const auto make = [&](const Patch& x) {
    for (i64 left = x.left; left < p.n; left += window.n) {
      multiply_patch<T>(Patch(p, 0, x.top, left, x.rows, x.columns), p.k, depth);
    }
    MF_ISA::interpret_patch(epilogue, x.top, x.rows, x.left, x.columns);
  };
  for_each_patch(window, kMaxCachedRows, slab_width<T>(depth), row_unit, kTileColumns<T>, make);
}

// Integer products are rare, and get a plain loop.
void integer_gemm(const GemmParams& p) {
  for_each_patch(p, 64, 256, kTileRows, 8, [&](const Patch& patch) {
    const Block<i64> sums = patch.staging<i64>();
    const Stored &a = patch.a, &b = patch.b;
    i64* spare = scratch<i64>(patch.rows + patch.columns, kRowsShelf);
    std::fill(sums.row(0), sums.row(patch.rows), 0);
    for (i64 k = 0; k < p.k; ++k) {
      const i64* left = read_row(spare, a.data, a.dtype, a.index(0, k), patch.rows, a.row_stride);
      const i64* right = read_row(spare + patch.rows, b.data, b.dtype, b.index(k, 0), patch.columns,
                                  b.column_stride);
      for (i64 i = 0; i < patch.rows; ++i) {
        for (i64 j = 0, count = patch.columns; j < count; ++j) sums.row(i)[j] += left[i] * right[j];
      }
    }
    patch.finish(sums);
  });
}

}  // namespace

template void matrix::multiply(const Product<float>&, i64, i64, i64);
template void matrix::multiply(const Product<double>&, i64, i64, i64);

MF_EXPORT(gemm)(const GemmParams& p) {
  if (!p.batch || !p.m || !p.n) return;
  if (p.a.dtype < kF16) return integer_gemm(p);
  with_real_type(p.a.dtype, [&](auto real) { real_gemm<decltype(real)>(p); });
}

MF_EXPORT(gemm_with_epilogue)(const EpilogueGemmParams& p) {
  with_real_type(p.gemm.a.dtype,
                 [&](auto real) { real_gemm_with_epilogue<decltype(real)>(p.gemm, p.epilogue); });
}
