// The kernels before and after a backward pass. A block handles one tile of 64 queries.
//
// The fp32 sums of dQ are kept in the order in which a warpgroup holds them, so that adding to them
// touches whole lines. For each batch row, head and 64 queries, every thread's first `kDqVector`
// elements come first, then every thread's next, and so on.
//
// A query's statistics are its delta, and the shift that turns its logits into probabilities. They
// take 16 bytes, by (batch, head, padded query): with `kShiftInProducts` the terms that take them
// off a score and off dP, and otherwise the two floats themselves.
#include "key_centres.cuh"

struct DqSums {
  float4* data;
  int* stamps;  // If not null, a tile's sums start unset, and count as zeros while its stamp is 0.
  RowSums* row_sums;
  int slots;  // How many `RowSums` each tile has.
  int n, padded_n, heads;
};

// One tile of dQ.
struct Place {
  i64 unit;  // batch * heads + head
  float4* sums;
  int* stamp;
  RowSums* row_sums;

  DEVICE Place(const DqSums& dq_sums, int batch, int first, int head) {
    unit = i64(batch) * dq_sums.heads + head;
    const i64 tile = unit * (u32(dq_sums.padded_n) / kQueryTile) + u32(first) / kQueryTile;
    sums = dq_sums.data + tile * kDqRuns * kWarpgroup;
    stamp = dq_sums.stamps ? dq_sums.stamps + tile : nullptr;
    row_sums = dq_sums.row_sums + tile * dq_sums.slots;
  }
};

struct StatisticsArguments {
  DqSums dq_sums;
  StridedInput out, dout;
  const float *lse, *dlse;         // `dlse` is null for zeros.
  const float *true_dlse, *sinks;  // Those of the contract's `Totals`, or null.
  uint4* statistics;
  float* deltas;  // (batch, heads, n)
  float logit_scale;
  Signal huge_logits;
};

// Returns three bf16 that add up to exactly `x`, and a zero.
DEVICE uint2 split(float x) {
  const auto top = [](float y) { return __float_as_uint(y) & 0xffff0000; };
  const float rest = x - __uint_as_float(top(x)), last = rest - __uint_as_float(top(rest));
  return {top(x) | top(rest) >> 16, top(last)};
}

// Two infinities of one sign give 1.
DEVICE float weight_of(float sink, float lse) { return __expf(fminf(sink - lse, 0)); }

// A huge log-sum-exp is rounded so coarsely that the largest weight could be 0 or overflow. So it
// is lowered by more than all roundings, and the main kernels cut weights off at 1.
DEVICE bool is_huge(float lse) { return fabsf(lse) >= 1 << 23 && lse != -INFINITY; }

DEVICE float shift_of(float lse) {
  constexpr float kRoundings = 1.0f / (1 << 19);
  if (lse == -INFINITY) return INFINITY;
  const float shift = lse * kLog2E;
  return is_huge(lse) ? shift * (1 - copysignf(kRoundings, shift)) : shift;
}

DEVICE uint4 encode(float shift, float delta, float logit_scale) {
  if (!kShiftInProducts) return {__float_as_uint(shift), 0, __float_as_uint(delta), 0};
  constexpr float kLargest = 3e38f;  // An infinite term would make NaN of the zeros that skip it.
  const uint2 for_scores = split(fmaxf(-kLargest, fminf(-shift / logit_scale, kLargest)));
  const uint2 for_dp = split(-delta);  // Not clamped: an overflow must show in the gradients.
  return {for_scores.x, for_scores.y, for_dp.x, for_dp.y};
}

constexpr int kThreads = 4 * kQueryTile;

// Zeroes the sums of dQ or their stamps, and finds the statistics.
extern "C" __global__ void __launch_bounds__(kThreads)
    row_statistics(const StatisticsArguments args) {
  const u32 tiles = args.dq_sums.padded_n / kQueryTile, index = blockIdx.x / args.dq_sums.heads;
  const int batch = index / tiles, start = index % tiles * kQueryTile;
  const int head = blockIdx.x % args.dq_sums.heads;  // Heads vary fastest, as they do in memory.
  const Place place(args.dq_sums, batch, start, head);
  const int row = threadIdx.x / 4, token = start + row, n = args.dq_sums.n;  // Four lanes to each.
  const float lse = token < n ? args.lse[place.unit * n + token] : -INFINITY;
  float delta = 0;
  const u16* outs = args.out.row(batch, min(token, n - 1), head);
  const u16* douts = args.dout.row(batch, min(token, n - 1), head);
  UNROLL for (int start = 0; start < DV; start += 32) {
    const int first = start + lane() % 4 * 8;
    if (start + 32 > DV && first >= DV) continue;
    const uint4 out = *(const uint4*)(outs + first), dout = *(const uint4*)(douts + first);
    UNROLL for (int i = 0; i < 8; ++i) {
      if (DV % 8 && first + i >= DV) continue;
      delta += ptx::widen(((const u16*)&out)[i]) * ptx::widen(((const u16*)&dout)[i]);
    }
  }
  if (place.stamp) {
    if (threadIdx.x == 0) *place.stamp = 0;
  } else {
    UNROLL for (int i = 0; i < kDqRuns * kWarpgroup; i += kThreads) {
      if (i + threadIdx.x < kDqRuns * kWarpgroup) place.sums[i + threadIdx.x] = {};
    }
  }
  delta = quad_sum(token < n ? delta : 0);
  float* row_sums = place.row_sums->of[0];
  const int floats = args.dq_sums.slots * kRowSums * kQueryTile;
  NO_UNROLL for (int i = kQueryTile + threadIdx.x; i < floats; i += kThreads) row_sums[i] = 0;

  if (lane() % 4) return;
  if (token < n && args.dlse) delta -= args.dlse[place.unit * n + token];
  uint4 statistics = encode(shift_of(lse), delta, args.logit_scale);
  if (is_huge(lse)) {   // `Statistics::cut_off` reads this.
    statistics.y |= 1;  // As a term, it is too small to count.
    if (!kShiftInProducts) statistics.w = statistics.x, statistics.x = 0;
    *args.huge_logits.word = args.huge_logits.token;
  }
  args.statistics[place.unit * args.dq_sums.padded_n + token] = statistics;
  if (token < n) args.deltas[place.unit * n + token] = delta;

  float total = 0;  // What the row of dS should sum to.
  if (lse != -INFINITY && args.true_dlse) total = args.true_dlse[place.unit * n + token];
  if (lse != -INFINITY && args.sinks) total += delta * weight_of(args.sinks[head], lse);
  row_sums[row] = -total;
}

struct RoundingArguments {
  DqSums dq_sums;
  u16* dq;
  // The centres come from the keys of the pass's only step, or else from what its steps `stored`.
  // If both are null, dQ stays as it was summed.
  SeenKeys keys;
  const StoredCentres* stored;
  const float *lse, *sinks;  // `sinks` may be null.
  int batch, group;
  int heads_per_block;  // It divides the group, whose heads share their centres.
  float scale;
};

// One panel of a tile of dQ.
template <int kSize>
struct Panel {
  static constexpr int kCount = (kSize + 7) / 8 * 4;  // The elements that a thread has.
  const RoundingArguments& args;
  const Centres::Place& at;
  const int head;
  const Place place{args.dq_sums, at.batch, at.first, head};

  DEVICE const float* sums() const { return (const float*)place.sums + 32 * at.panel * kWarpgroup; }
  DEVICE int stamp() const { return place.stamp ? *place.stamp : 1; }

  DEVICE void prefetch(int stamp) const {
    if (stamp > 0 && threadIdx.x < 4 * kCount) ptx::prefetch(sums() + 32 * threadIdx.x);
  }

  // Here and below, `uniform` keeps addresses from being held throughout the loop over heads.
  DEVICE float remainder(int row) const {
    const int n = args.dq_sums.n, token = min(uniform(at.first) + row, n - 1);
    const float sink =
        args.sinks ? weight_of(args.sinks[head], args.lse[place.unit * n + token]) : 0;
    return remainder_of(place.row_sums, args.dq_sums.slots, row, 1 - sink);
  }

  // A tile that a main kernel has rounded is read back only if it needs correcting.
  DEVICE void write(int stamp, const Centres& centres, bool corrects) const {
    if (stamp == kRoundedStamp && !corrects) return;
    const GlobalRows<kSize, D> rows(uniform(at.batch), uniform(at.first), head, args.dq_sums.n,
                                    args.dq_sums.heads);
    u16* to = args.dq + 64 * at.panel;
    float dq[kCount] = {}, remainders[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = fragment_row() + 8 * r;
      remainders[r] = corrects ? args.scale * remainder(row) : 0;
    }
    if (stamp > 0) {
      UNROLL for (int i = 0; i < kCount; i += kDqVector) {
        const float* from = sums() + i * kWarpgroup + kDqVector * threadIdx.x;
        if (kDqVector == 4) unpack(dq + i, *(const float4*)from);
        if (kDqVector == 1) dq[i] = *from;
      }
      UNROLL for (float& x : dq) x *= args.scale;
    } else if (stamp == kRoundedStamp) {
      rows.read(dq, to);
    }
    UNROLL for (int i = 0; i < kCount; ++i) dq[i] -= remainders[half(i)] * centres[i];
    rows.write(to, kRounded, dq);
  }
};

template <int kSize>
DEVICE void round_panels(const RoundingArguments& args, const Centres::Place& at, int first_head,
                         SampledKeys& scratch) {
  // Each panel's sums come into the L2 cache while the centres are found, or the one before is
  // done.
  const auto start = [&](int head) {
    const Panel<kSize> panel{args, at, head};
    const int stamp = panel.stamp();
    panel.prefetch(stamp);
    return stamp;
  };
  const int2 common = args.keys.ranges ? args.keys.common_range(at.batch, at.first) : int2{};
  int stamp = start(first_head);
  Centres centres(0);
  if (args.stored) {
    const i64 row = i64(at.kv_head) * args.batch + at.batch;
    const i64 tile = (row * args.dq_sums.padded_n + at.first) / kQueryTile;
    centres.load(args.stored[tile * kPanels + at.panel]);
  } else if (args.keys.ranges) {
    centres.begin(args.keys, at, common, scratch);
  }
  const bool corrects = centres.settle();
  const int stop = first_head + args.heads_per_block;
  NO_UNROLL for (int head = first_head; head < stop; ++head) {
    const int next = head + 1 < stop ? start(head + 1) : 0;
    Panel<kSize>{args, at, head}.write(stamp, centres, corrects);
    stamp = next;
  }
}

// The blocks that a multiprocessor holds. Loading one float at a time takes more registers.
constexpr int kRoundingBlocks = kDqVector == 4 ? 5 : 4;

// Scales, corrects and rounds dQ, and puts it in order. A block handles one panel of a few heads.
extern "C" __global__ void __launch_bounds__(kWarpgroup, kRoundingBlocks)
    round_dq(const RoundingArguments args) {
  __shared__ SampledKeys scratch;
  const u32 tiles = args.dq_sums.padded_n / kQueryTile;
  const u32 runs = u32(args.dq_sums.heads) / args.heads_per_block, index = blockIdx.x / kPanels;
  const int head = index % runs * args.heads_per_block;
  const Centres::Place at = {int(index / runs / tiles), int(index / runs % tiles * kQueryTile),
                             int(u32(head) / args.group), int(blockIdx.x % kPanels)};
  if (D % 64 && at.panel == kPanels - 1) {
    round_panels<(D - 1) % 64 + 1>(args, at, head, scratch);
  } else if (D >= 64) {
    round_panels<64>(args, at, head, scratch);
  }
}
