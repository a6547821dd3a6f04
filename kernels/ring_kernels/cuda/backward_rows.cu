// The kernels before and after a backward pass. A block handles 64 queries of one head.
//
// The fp32 sums of dQ are kept in the order in which a warpgroup holds them, so that adding to them
// touches whole lines. For each batch row, head and 64 queries, every thread's first `kDqVector`
// elements come first, then every thread's next, and so on.
//
// A query's statistics are its delta, and the shift that turns its logits into probabilities. They
// take 16 bytes, by (batch, head, padded query): with `kShiftInProducts` the terms that take them
// off a score and off dP, and otherwise the two floats themselves.
#include "work_item.cuh"

struct StridedInput {
  const u16* data;
  Strides strides;

  DEVICE uint4 eight(int batch, int token, int head, int first) const {
    return *(const uint4*)(data + batch * strides.batch + token * strides.token +
                           head * strides.head + first);
  }
};

struct DqSums {
  float4* data;
  int* stamps;  // If not null, a tile's sums start unset, and count as zeros while its stamp is 0.
  int n, padded_n, heads;
};

struct Place {
  int batch, first, head;
  i64 unit;  // batch * heads + head
  float4* sums;
  int* stamp;

  DEVICE explicit Place(const DqSums& dq_sums) {  // Heads vary fastest, as they do in memory.
    const u32 tiles = dq_sums.padded_n / kQueryTile, index = blockIdx.x / dq_sums.heads;
    batch = index / tiles, first = index % tiles * kQueryTile, head = blockIdx.x % dq_sums.heads;
    unit = i64(batch) * dq_sums.heads + head;
    sums = dq_sums.data + (unit * dq_sums.padded_n + first) * 2 * kDqRuns;
    stamp = dq_sums.stamps ? dq_sums.stamps + unit * tiles + index % tiles : nullptr;
  }
};

struct StatisticsArguments {
  DqSums dq_sums;
  StridedInput out, dout;
  const float *lse, *dlse;  // `dlse` is null for zeros.
  uint4* statistics;
  float* deltas;  // (batch, heads, n)
  float logit_scale;
};

// Returns three bf16 that add up to exactly `x`, and a zero.
DEVICE uint2 split(float x) {
  const auto top = [](float y) { return __float_as_uint(y) & 0xffff0000; };
  const float rest = x - __uint_as_float(top(x)), last = rest - __uint_as_float(top(rest));
  return {top(x) | top(rest) >> 16, top(last)};
}

DEVICE uint4 encode(float shift, float delta, float logit_scale) {
  if (!kShiftInProducts) return {__float_as_uint(shift), 0, __float_as_uint(delta), 0};
  constexpr float kLargest = 3e38f;  // An infinite term would make NaN of the zeros that skip it.
  const uint2 for_scores = split(fmaxf(-kLargest, fminf(-shift / logit_scale, kLargest)));
  const uint2 for_dp = split(-delta);  // Not clamped: an overflow must show in the gradients.
  return {for_scores.x, for_scores.y, for_dp.x, for_dp.y};
}

// Zeroes the sums of dQ or their stamps, and finds the statistics.
extern "C" __global__ void __launch_bounds__(512) row_statistics(const StatisticsArguments args) {
  const Place place(args.dq_sums);
  const int token = place.first + threadIdx.x / 8, n = args.dq_sums.n;  // Eight lanes to a query.
  float delta = 0;
  UNROLL for (int panel = 0; panel < DV; panel += 64) {
    const int first = panel + lane() % 8 * 8;
    if (token >= n || first >= DV) continue;
    const uint4 out = args.out.eight(place.batch, token, place.head, first);
    const uint4 dout = args.dout.eight(place.batch, token, place.head, first);
    UNROLL for (int i = 0; i < 8; ++i) {
      if (DV % 8 && first + i >= DV) continue;
      delta += ptx::widen(((const u16*)&out)[i]) * ptx::widen(((const u16*)&dout)[i]);
    }
  }
  if (place.stamp) {
    if (threadIdx.x == 0) *place.stamp = 0;
  } else {
    UNROLL for (int i = 0; i < kDqRuns * kWarpgroup; i += 512) {
      if (i + threadIdx.x < kDqRuns * kWarpgroup) place.sums[i + threadIdx.x] = {};
    }
  }
  UNROLL for (int bit = 1; bit < 8; bit *= 2) delta += __shfl_xor_sync(kAllLanes, delta, bit);

  if (lane() % 8) return;
  const float lse = token < n ? args.lse[place.unit * n + token] : -INFINITY;
  if (token < n && args.dlse) delta -= args.dlse[place.unit * n + token];
  const float shift = lse == -INFINITY ? INFINITY : lse * kLog2E;
  args.statistics[place.unit * args.dq_sums.padded_n + token] =
      encode(shift, delta, args.logit_scale);
  if (token < n) args.deltas[place.unit * n + token] = delta;
}

struct RoundingArguments {
  DqSums dq_sums;
  u16* dq;
  float scale;
};

// Scales and rounds the tiles of dQ that no main kernel has rounded, and puts them in order.
extern "C" __global__ void __launch_bounds__(kWarpgroup) round_dq(const RoundingArguments args) {
  const Place place(args.dq_sums);
  if (place.stamp && *place.stamp == kRoundedStamp) return;
  float dq[PADDED_D / 2] = {};
  if (!place.stamp || *place.stamp) {
    UNROLL for (int i = 0; i < 4 * kDqRuns; i += kDqVector) {
      const float* sums = (const float*)place.sums + i * kWarpgroup + kDqVector * threadIdx.x;
      if (kDqVector == 4) unpack(dq + i, *(const float4*)sums);
      if (kDqVector == 1) dq[i] = *sums;
    }
  }
  UNROLL for (float& x : dq) x *= args.scale;
  GlobalRows<D>(place.batch, place.first, place.head, args.dq_sums.n, args.dq_sums.heads)
      .write(args.dq, kRounded, dq);
}
