// Computes the weight and bias gradients of many small linear layers in one launch. The blocks are
// numbered through all the layers. The bias gradient is a product with a matrix of ones, so it runs
// on the tensor cores too.
#include "cuda/mma.cuh"

constexpr int kMaxLayers = 48;
constexpr int kGradientTile = 64;
constexpr int kGradientStep = 256;  // the rows of dy and x that a block loads at a time

// dw = dy.T @ x, and db = the column sums of dy.
struct LayerGradients {
  void* dy;
  void* x;
  float* dw;
  float* db;  // may be null
  i64 dy_pitch;
  i64 x_pitch;
  i64 rows;
  i64 outputs;
  i64 inputs;
};

struct GroupedGradientsParams {
  i64 end_blocks[kMaxLayers];
  LayerGradients layers[kMaxLayers];
};

// A block computes one square tile of one dw, and each of its four warps computes 16 rows of it.
template <class T>
__global__ void __launch_bounds__(128) grouped_gradients(MF_PARAMS(GroupedGradientsParams) p) {
  enter_kernel();
  int number = 0;
  while (blockIdx.x >= p.end_blocks[number]) ++number;
  const LayerGradients& layer = p.layers[number];
  const int rows = layer.rows, outputs = layer.outputs, inputs = layer.inputs;
  const u32 tile = p.end_blocks[number] - 1 - blockIdx.x, across = ceil_div(inputs, kGradientTile);
  const int top = tile / across * kGradientTile, left = tile % across * kGradientTile;
  const Matrix<T> dy = {static_cast<T*>(layer.dy), layer.dy_pitch, 1, rows, outputs};
  const Matrix<T> x = {static_cast<T*>(layer.x), layer.x_pitch, 1, rows, inputs};
  const Tile<T, kGradientStep, kGradientTile> dy_tile = {shared_memory};
  const Tile<T, kGradientStep, kGradientTile> x_tile = {shared_memory + dy_tile.kBytes};
  const int warp_row = threadIdx.x / kWarp * 16;

  float dw[kGradientTile / 2] = {}, db[4] = {};
  const u32 ones[2] = {round_pair<T>(1, 1), round_pair<T>(1, 1)};
  for (int row = 0; row < rows; row += kGradientStep) {
    load_tile<128>(dy_tile, dy.from(row, top));
    load_tile<128>(x_tile, x.from(row, left));
    finish_copies();
    _Pragma("unroll 4") for (int k = 0; k < kGradientStep; k += 16) {
      u32 a[4], b[4];
      load_matrices<true>(a, dy_tile.at(k + lane() / 16 * 8 + lane() % 8, warp_row + (lane() & 8)));
      mma<T>(db, a, ones);
      MF_UNROLL
      for (int n = 0; n < kGradientTile; n += 16) {
        load_matrices<true>(b, x_tile.at(k + lane() % 16, n + lane() / 16 * 8));
        mma<T>(dw + n / 2, a, b);
        mma<T>(dw + n / 2 + 4, a, b + 2);
      }
    }
    __syncthreads();
  }

  const Matrix<float> whole = {layer.dw, inputs, 1, outputs, inputs};
  store_fragment(whole.from(top + warp_row, left), dw, {1.f, 1.f}, x_tile, 0);
  MF_FOR_EACH(half, 2) {
    const int output = top + warp_row + lane_row() + 8 * half;
    if (layer.db && !left && !lane_column() && output < outputs) layer.db[output] = db[2 * half];
  }
}
