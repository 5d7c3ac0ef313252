// Moves the running statistics of several batch norms towards those of their batches.
#include "common/batch_norm.h"
#include "cuda/rowwise.cuh"

// blockIdx.y picks the layer, and each thread takes a channel.
__global__ void track_statistics(MF_PARAMS(TrackParams) p) {
  enter_kernel();
  const TrackedLayer& layer = p.layers[blockIdx.y];
  const i64 channel = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (channel == 0 && layer.counter) ++*layer.counter;
  MF_FOR_EACH(which, 2) {
    const StridedRows& running = layer.running[which];
    if (!running.data || channel >= layer.channels) continue;
    const double old = read_element<double>(running, channel);
    const double latest = read_element<double>(layer.statistics, which * layer.channels + channel);
    write_element(old + real_of(layer.momentum) * (latest - old), running, channel);
  }
}
