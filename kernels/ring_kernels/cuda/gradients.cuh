// What every backward kernel does around its products. A persistent block takes tiles of ROWS keys,
// and the queries of their heads stream past. Scores are formed transposed, keys by queries, so
// that in registers they are already operands for dK and dV. dQ goes to fp32 sums in global memory.
//
// A backward work item is one K/V tile with all that passes it. An iteration of the main loop takes
// COLUMNS queries of one head.
#pragma once

#include "key_centres.cuh"

// How the items that share a tile of dQ write it. `DqWrites` in `family.py` says more.
enum DqWrites { kAddToZeros, kFirstStores, kInOrder };
#ifndef DQ_WRITES
#define DQ_WRITES kAddToZeros
#endif
constexpr bool kGated = DQ_WRITES != kAddToZeros, kOrdered = DQ_WRITES == kInOrder;

constexpr int kSumSlots = kOrdered ? kOrderedSlots : 1;

struct Gradient {
  void* data;
  Strides strides;
};

struct BackwardArguments {
  Inputs inputs;
  Source dout;
  const uint4* statistics;  // These two are laid out as `backward_rows.cu` says.
  float4* dq;
  RowSums* row_sums;  // `kSumSlots` for each tile of dQ.
  int* stamps;  // With `kGated`, one for each tile of dQ. It is 0 until an item has begun to write.
  Gradient dk, dv;
  int padded_n;
  int heads_per_item;  // It divides the group.
  int period;          // The items after which the waves of `find_backward_item` start anew.
  int first_wave;      // 1 if the first wave is to move as an odd one does, and otherwise 0.
  int first_stamp;     // That of this step's first tile of keys. It is above all earlier ones.
  float scale;
  Write write;      // It must be `kAddFloat` if items share a tile of keys, by heads or by splits.
  u16* rounded_dq;  // The final dQ, if the kernel may write it because no other step adds to it.
  CentreArguments centres;
  Signal huge_logits;
};

// ---- Work items

// One tile of keys, and the `tiles` tiles of queries from `first_query` that pass it. They begin at
// `start`, go `stride` at a time, and wrap round from the first to the last.
struct BackwardItem {
  int batch;  // Negative when no work is left.
  int first_key, kv_head, first_head;
  int first_query, tiles, start, stride;

  DEVICE bool exists() const { return batch >= 0; }

  // Calls `visit(query, head)` for each tile of queries and each head.
  template <class Visit>
  DEVICE void for_each_iteration(const BackwardArguments& args, Visit visit) const {
    int query = start, head = first_head;
    NO_UNROLL for (int left = tiles * args.heads_per_item; left; --left) {
      visit(query, head);
      advance(args, query, head);
    }
  }

  // Moves on to the next head, and after the last one to the next tile of queries.
  DEVICE void advance(const BackwardArguments& args, int& query, int& head) const {
    if (++head == first_head + args.heads_per_item) head = first_head, query += stride;
    if (query < first_query) query += tiles * kQueryTile;
  }

  // Which tile of the statistics and of dQ an iteration has.
  DEVICE int place(const BackwardArguments& args, int query, int head) const {
    return (batch * args.inputs.all_heads + head) * (u32(args.padded_n) / kQueryTile) +
           u32(query) / kQueryTile;
  }
};

// The item at `index` in the order. A pair of blocks has one item, of twice the keys.
//
// Q, dO and dQ stay in the L2 cache only while blocks pass the same queries at the same time.
// - Under a causal mask, a wave of blocks that starts together from the last query ends one by one,
//   each at its diagonal. The next starts one by one from its diagonals, and so moves together.
// - Keys of an earlier shard share their first query under a window, so there the waves swap roles.
// - Within a window no end is shared, so neighbours start from the same multiple of its width.
DEVICE BackwardItem find_backward_item(const BackwardArguments& args, u32 index) {
  constexpr int kKeys = CLUSTER * ROWS;
  const Inputs& inputs = args.inputs;
  const WorkItem item =
      find_item<kKeys>(inputs, index, inputs.m, u32(inputs.heads) / args.heads_per_item);
  const int head = item.head * args.heads_per_item, kv_head = u32(head) / inputs.group;
  int first = item.begin & -kQueryTile, last = (item.end - 1) & -kQueryTile;
  // An order needs the items that add to a tile of dQ to be neighbours, with no idle one between.
  const bool idle = item.is_empty() && (!kOrdered || item.begin == inputs.n);
  int tiles = idle ? 0 : (last - first) / kQueryTile + 1;
  if (inputs.splits && tiles) {
    const Split& split = inputs.splits[index];
    tiles = max(0, tiles - split.skip);
    if (split.take) tiles = min(tiles, split.take);
    last -= split.skip * kQueryTile;
    first = last - (tiles - 1) * kQueryTile;
  }
  const bool odd_wave = (index % args.period / (gridDim.x / CLUSTER) + args.first_wave) % 2;
  // Under a window, the last key's queries end up to a tile later than the first key's.
  const bool window = tiles && item.inner_end < item.end && item.end - item.inner_end <= kKeys;
  int start = last, stride = -kQueryTile;
  if (odd_wave) {
    start = first, stride = kQueryTile;
  } else if (window && !kOrdered) {
    start = last - u32(last) % (tiles * kQueryTile);
  }
  return {item.batch, item.first, kv_head, head, first, tiles, start, stride};
}

// ---- An iteration's scores

using Scores = float[COLUMNS / 2];
using PackedScores = u32[COLUMNS / 4];

struct alignas(128) Statistics {
  uint4 queries[COLUMNS];

  // Lowers the scores of queries with huge logits to where P is at most 1. `shift_of` in
  // `backward_rows.cu` says why. Their shift is taken off here, if the products have not done that.
  DEVICE void cut_off(Scores& s, float logit_scale) const {
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) {
      const uint4& query = queries[fragment_column() + column(i)];
      const float logit = s[i] * logit_scale - __uint_as_float(query.w);
      if (query.y & 1) s[i] = fminf(kShiftInProducts ? s[i] : __fdividef(logit, logit_scale), 0);
    }
  }

  // These read the statistics of a fragment's element `i`, if `kShiftInProducts` is false.
  DEVICE float shift(int i) const {
    return __uint_as_float(queries[fragment_column() + column(i)].x);
  }
  DEVICE float delta(int i) const {
    return __uint_as_float(queries[fragment_column() + column(i)].z);
  }
};

// Which queries see a warpgroup's keys: the slabs of 64 that start at `first_row` of each
// `kStride`. A masked key has none.
template <int kStride>
class KeyEdges {
 public:
  DEVICE KeyEdges(const BackwardArguments& args, VisibleRows<ROWS>& rows, const BackwardItem& item,
                  int first_row)
      : rows(rows) {
    const Inputs& inputs = args.inputs;
    int begin = args.huge_logits.is_raised() ? kNever : 0, end = inputs.n;
    UNROLL for (int slab = 0; kStride * slab < ROWS; ++slab) {
      const int row = first_row + kStride * slab;
      Visible visible(inputs, item.batch, item.first_key + row, inputs.m);
      UNROLL for (int r = 0; r < 2; ++r) {
        const int key = item.first_key + row + fragment_row() + 8 * r;
        const u8* kept = inputs.key_mask + i64(item.batch) * inputs.m;
        if (KEY_MASK && key < inputs.m && !kept[key]) visible.end[r] = 0;
        begin = max(begin, visible.start[r]), end = min(end, visible.end[r]);
      }
      rows.keep(row, visible);
    }
    inner_begin = __reduce_max_sync(kAllLanes, begin);
    inner_end = __reduce_min_sync(kAllLanes, end);
  }

  DEVICE void hide(Scores& s, int query, int row, const Inputs& inputs,
                   const Statistics& by_query) const {
    if (query >= inner_begin && query + COLUMNS <= inner_end) return;
    if (inner_begin == kNever) by_query.cut_off(s, inputs.logit_scale);
    rows.of(row).hide_outside(s, query);
  }

 private:
  // In a pass with huge logits all iterations count as edges, so the others pay for no check.
  static constexpr int kNever = 0x7fffffff;

  VisibleRows<ROWS>& rows;
  int inner_begin, inner_end;  // All of the warp's keys see these queries.
};

DEVICE float probability(float score, const Inputs& inputs, const Statistics& by_query, int i) {
  return ptx::exp2(score * inputs.logit_scale - (kShiftInProducts ? 0 : by_query.shift(i)));
}

// Turns scores into P.
DEVICE void probabilities(Scores& s, const Inputs& inputs, const Statistics& by_query) {
  UNROLL for (int i = 0; i < COLUMNS / 2; ++i) s[i] = probability(s[i], inputs, by_query, i);
}

// Turns dP into the rounded dS, less the factor `scale`, which is applied once at the end.
DEVICE void score_gradients(PackedScores& ds, Scores& dp, const Scores& p,
                            const Statistics& by_query) {
  UNROLL for (int i = 0; i < COLUMNS / 2; ++i) {
    dp[i] = p[i] * (kShiftInProducts ? dp[i] : dp[i] - by_query.delta(i));
  }
  pack(ds, dp);
}

// A thread's share of the `RowSums` of its two columns in a run of eight.
struct RunSums {
  float of[kRowSums][2];
};

// Sums `kRuns` runs from `first` over as many lanes' keys. Each of those lanes ends with one run.
template <int kRuns, class Run>
DEVICE RunSums sum_runs(Run sums_of, int first) {
  if constexpr (kRuns == 1) {
    return sums_of(first);
  } else {
    const RunSums low = sum_runs<kRuns / 2>(sums_of, first);
    const RunSums high = sum_runs<kRuns / 2>(sums_of, first + kRuns / 2);
    const bool keeps_high = lane() & 2 * kRuns;
    RunSums kept;
    UNROLL for (int i = 0; i < 2 * kRowSums; ++i) {
      const float a = low.of[i / 2][i % 2], b = high.of[i / 2][i % 2];
      const float given = __shfl_xor_sync(kAllLanes, keeps_high ? a : b, 2 * kRuns);
      kept.of[i / 2][i % 2] = (keeps_high ? b : a) + given;
    }
    return kept;
  }
}

// Where a warp adds its share of the `RowSums`.
struct SumsPlace {
  RowSums* sums;
  int first;  // The scores' first query within their tile.

  // Sums `sums_of(run)` over the warp's keys, for each of `kRuns` runs.
  template <int kRuns, class Run>
  DEVICE void add(Run sums_of) const {
    RunSums found = sum_runs<kRuns>(sums_of, 0);
    UNROLL for (int i = 0; i < kRowSums; ++i) {
      UNROLL for (int bit = 4 * kRuns; bit < 32; bit *= 2) {
        UNROLL for (float& x : found.of[i]) x += __shfl_xor_sync(kAllLanes, x, bit);
      }
      float* to = sums->of[i] + first + 2 * lane();
      if (lane() < 4 * kRuns) ptx::add(to, found.of[i][0], found.of[i][1]);
    }
  }
};

// Under a softcap, this takes the place of `probabilities` and `score_gradients`, and also adds the
// `RowSums`. `scores(run)` gives a thread's four capped scores in a run. One run at a time is all
// that the registers have room for.
template <class Run>
DEVICE void capped_gradients(PackedScores& p, PackedScores& ds, Run scores, const Scores& dp,
                             const Inputs& inputs, const Statistics& by_query,
                             const SumsPlace& to) {
  to.add<COLUMNS / 8>([&](int run) {
    float s[4], weight[4], gradient[4];
    unpack(s, scores(run));
    RunSums sums;
    const auto add = [&](CappedSum sum, int j, float x) {
      float& total = sums.of[sum % kRowSums][j % 2];
      total = j < 2 ? x : total + x;
    };
    UNROLL for (int j = 0; j < 4; ++j) {
      const int i = 4 * run + j;
      weight[j] = probability(s[j], inputs, by_query, i);
      const float slope = __saturatef(1 - s[j] * s[j]);  // A hidden score is -inf.
      const float uncapped = weight[j] * (dp[i] - by_query.delta(i));
      gradient[j] = uncapped * slope;
      add(kUncapped, j, uncapped);
      add(kSlopes, j, weight[j] * slope);
    }
    pack((u32(&)[2])p[2 * run], weight);
    pack((u32(&)[2])ds[2 * run], gradient);
    UNROLL for (int j = 0; j < 4; ++j) {
      add(kRoundingErrors, j, ptx::widen(ds[2 * run + j / 2], j % 2) - gradient[j]);
    }
    return sums;
  });
}

DEVICE float4 run_of(const Scores& x, int run) {
  return {x[4 * run], x[4 * run + 1], x[4 * run + 2], x[4 * run + 3]};
}

// Where one warpgroup forms P and another dS, the first hands this over in shared memory: P, or
// under a softcap the scores, since the second then needs both P and its slopes.
struct Handover {
  float4 runs[COLUMNS / 8][kWarpgroup];

  // Turns scores into P.
  DEVICE void form(Scores& s, const Inputs& inputs, const Statistics& by_query) {
    if (SOFTCAP) store(s);
    probabilities(s, inputs, by_query);
  }

  // Rounds what `form` has made, and completes the handover.
  DEVICE void give(PackedScores& p, const Scores& s) {
    if (!SOFTCAP) store(s);
    pack(p, s);
  }

  // Turns dP into the rounded dS.
  DEVICE void take(PackedScores& ds, Scores& dp, const Inputs& inputs, const Statistics& by_query,
                   const SumsPlace& to) const {
    const auto load = [&](int run) { return runs[run][threadIdx.x % kWarpgroup]; };
    if (SOFTCAP) {
      PackedScores unused;
      capped_gradients(unused, ds, load, dp, inputs, by_query, to);
    } else {
      Scores p;
      UNROLL for (int run = 0; run < COLUMNS / 8; ++run) unpack(p + 4 * run, load(run));
      score_gradients(ds, dp, p, by_query);
    }
  }

 private:
  DEVICE void store(const Scores& x) {
    UNROLL for (int i = 0; i < COLUMNS / 8; ++i) runs[i][threadIdx.x % kWarpgroup] = run_of(x, i);
  }
};

// ---- Results

// Writes `scale` times the gradients of the 64 keys from `row` of the tile.
template <int kSize, int kCount>
DEVICE void write_gradients(const Gradient& to, float (&x)[kCount], float scale,
                            const BackwardArguments& args, const BackwardItem& item, int row) {
  if (!item.tiles && args.write == kAddFloat) return;
  UNROLL for (float& value : x) value *= scale;
  // With `kOrdered`, items that share a tile of keys each have a head of their own to write.
  const int head = kOrdered ? u32(item.first_head) / args.heads_per_item : item.kv_head;
  GlobalRows<kSize>(item.batch, item.first_key + row, head, args.inputs.m, to.strides)
      .write(to.data, args.write, x);
}
