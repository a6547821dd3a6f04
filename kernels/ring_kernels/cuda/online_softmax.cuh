// What every forward kernel does between its products: the online softmax over tiles of KEY_TILE
// keys, which come last to first, and the merge with the carry.
#pragma once

#include "work_item.cuh"

struct ForwardArguments {
  Inputs inputs;
  Source staged_out;   // With STAGE_OUT, a rounded `out` as TMA sees it, a warp's rows at a time.
  const float* carry;  // Null for zeros.
  void* out;
  float* lse;
  int carries_lse;
  Write write;
  float4* partials;  // With SPLIT_KV, the results of the splits.
  u32* arrivals;  // And how many of an item's splits are done. Zero before and after each launch.
};

DEVICE int first_key(const WorkItem& item, int tile) { return item.end - (tile + 1) * KEY_TILE; }
DEVICE int count_tiles(const WorkItem& item) { return ceil_div(item.end - item.begin, KEY_TILE); }

// The tiles of a work item that need no mask.
struct InnerTiles {
  int begin, end;
};

DEVICE InnerTiles inner_tiles(const WorkItem& item) {
  return {min(ceil_div(item.end - item.inner_end, KEY_TILE), count_tiles(item)),
          (item.end - item.inner_begin) / KEY_TILE};
}

// The tiles of an item that some of its rows see, and those among them that need no mask.
struct SeenTiles {
  int begin, end;
  InnerTiles inner;
};

// `rows` is the item that those rows would be alone. If they see no key, they still get one tile.
DEVICE SeenTiles seen_tiles(const WorkItem& item, const WorkItem& rows) {
  const auto whole_tiles_from = [&](int key) { return max(item.end - key, 0) / KEY_TILE; };
  const auto tiles_from = [&](int key) { return whole_tiles_from(key - KEY_TILE + 1); };
  const int count = count_tiles(item);
  const int begin = uniform(min(whole_tiles_from(rows.end), count - 1));
  const int end = uniform(max(min(tiles_from(rows.begin), count), begin + 1));
  const int inner_begin = uniform(min(tiles_from(rows.inner_end), end));
  const int inner_end = uniform(whole_tiles_from(max(rows.inner_begin, item.begin)));
  return {begin, end, {inner_begin, inner_end}};
}

using Scores = float[KEY_TILE / 2];
using Weights = u32[KEY_TILE / 4];
using Output = float[PADDED_DV / 2];

// 0 in place of an empty row's -inf, so that subtracting it gives no NaN.
DEVICE float finite(float logit) { return logit == -INFINITY ? 0 : logit; }

// A fused multiply-add takes the rounded row max off an unrounded logit. From this size on, the
// difference would soon leave a weight's range. Such a row's scale is rounded up to a power of two,
// whose products are exact. Its scores lie too far apart in fp32 for that to change its weights.
constexpr float kHugeLogit = 1 << 24;

DEVICE float scale_under(float row_max, float logit_scale) {
  const float exact = __uint_as_float(__float_as_uint(logit_scale) + 0x7fffff & 0x7f800000);
  return fabsf(row_max) < kHugeLogit ? logit_scale : exact;
}

// The online softmax of a thread's two rows.
struct OnlineSoftmax {
  // `row_max` follows the largest logit only when that passes it by `kSlack`. Weights then stay
  // well within their type's range, and most tiles need neither rescale the output nor find their
  // largest logit. In bf16 that holds for sharp logits too.
  static constexpr int kSlack = BFLOAT16 ? 50 : 12;
  static constexpr float kLargestWeight = 0.98f * (1ull << kSlack);

  float row_max[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {};  // Sums exp2(logit - row_max) over this thread's columns.
  float decay[2];         // What the last move of `row_max` multiplies earlier sums by.

  // Turns scores into weights.
  DEVICE void absorb(Scores& s, float logit_scale) {
    float largest[2] = {-INFINITY, -INFINITY};
    UNROLL for (int i = 0; i < KEY_TILE / 2; ++i) largest[half(i)] = fmaxf(largest[half(i)], s[i]);
    float scale[2], sum[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float score = quad_max(largest[r]);
      const float logit = __fmul_rn(score, scale_under(score * logit_scale, logit_scale));
      const bool moves = logit - row_max[r] > kSlack;
      decay[r] = moves ? ptx::exp2(row_max[r] - logit) : 1;
      row_max[r] = moves ? logit : row_max[r];
      scale[r] = scale_under(row_max[r], logit_scale);
    }
    weigh(s, sum, s, scale, {finite(row_max[0]), finite(row_max[1])});
    UNROLL for (int r = 0; r < 2; ++r) row_sum[r] = fmaf(row_sum[r], decay[r], sum[r]);
  }

  // Gives the same bits as `absorb` if that would leave `row_max` alone, without finding the
  // largest logit. Returns false, and changes no sum, if `row_max` might have to move.
  DEVICE bool try_absorb(Weights& p, const Scores& s, float logit_scale) {
    Scores weights;
    float sum[2];
    weigh(weights, sum, s, {logit_scale, logit_scale}, row_max);
    pack(p, weights);
    const bool stays = (sum[0] < kLargestWeight) & (sum[1] < kLargestWeight) &
                       (fabsf(row_max[0]) < kHugeLogit) & (fabsf(row_max[1]) < kHugeLogit);
    if (!__all_sync(kAllLanes, stays)) return false;
    UNROLL for (int r = 0; r < 2; ++r) row_sum[r] += sum[r];
    return true;
  }

  // `row_max` at the true scale.
  DEVICE float largest_logit(int r, float logit_scale) const {
    const u32 exact = __float_as_uint(scale_under(INFINITY, logit_scale));
    const float score = row_max[r] * __uint_as_float(0x7f000000 - exact);  // That is its inverse.
    return fabsf(row_max[r]) < kHugeLogit ? row_max[r] : __fmul_rn(score, logit_scale);
  }

  DEVICE void rescale(Output& o) const {
    if (!__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) return;
    UNROLL for (int i = 0; i < PADDED_DV / 2; ++i) o[i] *= decay[half(i)];
  }

  static DEVICE void weigh(Scores& weights, float (&sum)[2], const Scores& s,
                           const float (&scale)[2], const float (&shift)[2]) {
    UNROLL for (int i = 0; i < KEY_TILE / 2; ++i) {
      weights[i] = ptx::exp2(s[i] * scale[half(i)] - shift[half(i)]);
      sum[half(i)] = column(i) ? sum[half(i)] + weights[i] : weights[i];
    }
  }
};

// The key mask of one tile. Bit w of lane l says that key 32 w + l is padding.
struct MaskedKeys {
  u32 bits = 0;

  DEVICE MaskedKeys(const Inputs& inputs, int batch, int first) {
    const u8* kept = inputs.key_mask + i64(batch) * inputs.m;
    UNROLL for (int w = 0; 32 * w < KEY_TILE; ++w) {
      const int key = first + min(32 * w + lane(), KEY_TILE - 1);
      if (KEY_MASK) bits |= u32(!kept[max(key, 0)]) << w;
    }
  }

  DEVICE bool any() const { return KEY_MASK && __any_sync(kAllLanes, bits); }

  DEVICE void hide(Scores& s) const {
    u32 word;
    UNROLL for (int i = 0; i < KEY_TILE / 2; ++i) {
      if (i % 16 == 0) word = __ballot_sync(kAllLanes, bits >> i / 16 & 1) >> fragment_column();
      if (word >> column(i) % 32 & 1) s[i] = -INFINITY;
    }
  }
};

// The 64 queries of one head whose output a warpgroup holds.
struct QuerySlab {
  int batch, first, head;

  // Normalises the output, and stores its log-sum-exp. The carry is merged in as one more logit.
  DEVICE void merge(const ForwardArguments& args, const OnlineSoftmax& softmax, Output& o) const {
    const Inputs& inputs = args.inputs;
    const GlobalRows<DV> rows = output_rows(inputs);
    float* lse =
        args.lse + (i64(batch) * inputs.all_heads + head) * inputs.n + first + fragment_row();
    float share[2], old_share[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      // Neither product may be fused with the subtraction that follows.
      const bool carries = args.carries_lse && rows.exists[r];
      const float old = carries ? __fmul_rn(lse[8 * r], kLog2E) : -INFINITY;
      const float own = softmax.largest_logit(r, inputs.logit_scale), row_max = fmaxf(own, old);
      share[r] = ptx::exp2(own - finite(row_max));
      old_share[r] = ptx::exp2(old - finite(row_max));
      // The shuffles also keep the write below behind every lane's read of `old`.
      const float row_sum = old_share[r] + quad_sum(softmax.row_sum[r] * share[r]);
      const float inverse = row_sum == 0 ? 0 : __fdividef(1, row_sum);
      share[r] *= inverse;
      old_share[r] *= inverse;
      if (rows.exists[r] && lane() % 4 == 0)
        lse[8 * r] = (row_max + __log2f(row_sum)) * (1 / kLog2E);
    }
    UNROLL for (int i = 0; i < PADDED_DV / 2; ++i) o[i] *= share[half(i)];
    if (args.carry) rows.add_to(o, args.carry, old_share);
  }

  DEVICE void store(const ForwardArguments& args, const Output& o) const {
    const GlobalRows<DV> rows = output_rows(args.inputs);
    if (args.write == kRounded) {
      rows.write(args.out, kRounded, o);
    } else {
      rows.write(args.out, kFloat, o);
    }
  }

  DEVICE void prefetch_carry(const ForwardArguments& args) const {
    const GlobalRows<DV> rows = output_rows(args.inputs);
    UNROLL for (int r = 0; r < 2; ++r) {
      for (int at = lane() % 4 * 32; at < DV && rows.exists[r]; at += 128) {
        ptx::prefetch(args.carry + rows.offset[r] + at);
      }
    }
  }

 private:
  DEVICE GlobalRows<DV> output_rows(const Inputs& inputs) const {
    return {batch, first, head, inputs.n, inputs.all_heads};
  }
};
