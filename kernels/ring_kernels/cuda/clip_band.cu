// Prepares a key mask for a main kernel. It makes the mask contiguous, and takes each batch row's
// leading and trailing padding out of the band, so that the main kernel skips those tiles.
// `clip` in `band.py` is the specification.
#include "fragments.cuh"

constexpr int kThreads = 1024;

struct ClipArguments {
  const u8* mask;  // (batch, m), and 0 for padding.
  i64 mask_batch_stride, mask_key_stride;
  const int* ranges;  // (batch or 1, 2, rows). The rows are the n queries, or `by_key` the m keys.
  i64 band_stride;
  u8* kept;        // Receives the mask, contiguous.
  int* clipped;    // Receives the ranges, as a contiguous (batch, 2, rows).
  int2* unpadded;  // Receives each batch row's first key that is not padding, and the last's end.
  int n, m, by_key;
  int blocks_per_row;  // Each of them finds the row's padding, and writes a share of the results.
};

// Threads take the keys in rotation from one end of a mask, `kLoads` each at a time. This returns
// the distance of a thread's first key that is not padding, and stops there. Without one it is `m`.
DEVICE int count_padding(const u8* from, i64 stride, u32 m) {
  constexpr int kLoads = 16;
  u32 found = m;
  for (u32 key = threadIdx.x; key < found; key += kLoads * kThreads) {
    u8 kept[kLoads];
    UNROLL for (int i = 0; i < kLoads; ++i) {
      kept[i] = key + i * kThreads < m ? from[(key + i * kThreads) * stride] : 0;
    }
    UNROLL for (int i = kLoads - 1; i >= 0; --i) found = kept[i] ? key + i * kThreads : found;
  }
  return found;
}

extern "C" __global__ void __launch_bounds__(kThreads) clip_band(const ClipArguments args) {
  const i64 batch = blockIdx.x / args.blocks_per_row;
  const u8* mask = args.mask + batch * args.mask_batch_stride;

  // The keys that are not padding lie in [first, stop). Without any, `stop` is 0.
  const i64 stride = args.mask_key_stride;
  int first = count_padding(mask, stride, args.m);
  int stop = args.m - count_padding(mask + (args.m - 1) * stride, -stride, args.m);
  __shared__ int firsts[kThreads / 32], stops[kThreads / 32];
  first = __reduce_min_sync(kAllLanes, first), stop = __reduce_max_sync(kAllLanes, stop);
  if (lane() == 0) firsts[threadIdx.x / 32] = first, stops[threadIdx.x / 32] = stop;
  __syncthreads();
  first = __reduce_min_sync(kAllLanes, firsts[lane()]);
  stop = __reduce_max_sync(kAllLanes, stops[lane()]);

  const i64 mine = blockIdx.x % args.blocks_per_row * kThreads + threadIdx.x;
  const i64 threads = args.blocks_per_row * kThreads, rows = args.by_key ? args.m : args.n;
  if (mine == 0) args.unpadded[batch] = {first, stop};
  for (i64 key = mine; key < args.m; key += threads) {
    args.kept[batch * args.m + key] = mask[key * args.mask_key_stride];
  }
  for (i64 row = mine; row < rows; row += threads) {
    UNROLL for (int side = 0; side < 2; ++side) {
      int bound = args.ranges[batch * args.band_stride + side * rows + row];
      if (!args.by_key) {
        bound = min(max(bound, first), stop);
      } else if (row >= stop) {
        bound = args.n;  // An empty range at either end keeps the band from falling.
      } else if (row < first) {
        bound = 0;
      }
      args.clipped[(2 * batch + side) * rows + row] = bound;
    }
  }
}
