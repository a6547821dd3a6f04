// One query's best keys so far, which a warp keeps in global memory.
//
// Keys are offered in ascending order. One is appended only if its score is above a threshold that
// `top_k` earlier keys have reached. A list that grows long is pruned in place, which raises the
// threshold. So a list always ascends, and the earlier key wins a tie without being compared.
#pragma once

#include "fragments.cuh"

constexpr int kBins = 256;
using Histogram = u32[kBins];

// A score as an integer with the same order. It is never 0, and -0.0 has the rank of 0.0.
DEVICE u32 rank_of(float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

DEVICE float score_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

struct alignas(8) Candidate {
  u32 rank;
  int key;
};

// All lanes of a warp call each member together, and hold the same fields.
struct TopK {
  Candidate* list;
  int count = 0;
  u32 threshold = 0, highest = 0;  // The ranks in the list lie between these.

  // Each lane may offer a key, later lanes later ones. The list must have room for them.
  DEVICE void offer(Candidate candidate, bool exists) {
    const bool enters = exists && candidate.rank > threshold;
    count += append(count, candidate, enters);
    highest = max(highest, __reduce_max_sync(kAllLanes, enters ? candidate.rank : 0));
  }

  // Keeps the best `top_k`, and at most `slack` more.
  DEVICE void prune(int top_k, int slack, Histogram& histogram) {
    if (count <= top_k + slack) return;
    __syncwarp();
    // Narrow down the ranks among which the last key to be kept lies.
    u32 low = threshold, high = highest;
    int inside = count, wanted = top_k;
    while (inside > wanted + slack && low < high) {
      const int shift = 32 - __clz((high - low) / kBins);
      UNROLL for (int i = 0; i < kBins; i += 32) histogram[i + lane()] = 0;
      __syncwarp();
      for_each([&](Candidate x) {
        if (x.rank - low <= high - low && x.rank) atomicAdd(&histogram[x.rank - low >> shift], 1);
      });
      __syncwarp();
      const Bin bin = find_bin(histogram, wanted);
      inside = bin.size, wanted -= bin.above;
      low += bin.index << shift;
      high = low + min(high - low, (1u << shift) - 1);
    }

    int kept = 0, quota = low == high ? wanted : inside;  // Of those inside, the earliest stay.
    for_each([&](Candidate x) {
      const bool is_inside = x.rank - low <= high - low && x.rank;
      const u32 insiders = __ballot_sync(kAllLanes, is_inside);
      kept += append(kept, x, is_inside ? __popc(insiders & lower_lanes()) < quota : x.rank > high);
      quota -= __popc(insiders);
    });
    count = kept, threshold = low;
  }

  // Writes a list of at most `top_k`.
  DEVICE void write(int* keys, float* scores, int top_k) const {
    __syncwarp();
    int at = lane();
    for_each([&](Candidate x) {
      if (x.rank) keys[at] = x.key, scores[at] = score_of(x.rank);
      at += 32;
    });
    for (at = count + lane(); at < top_k; at += 32) keys[at] = -1, scores[at] = -INFINITY;
  }

 private:
  struct Bin {
    u32 index;
    int size, above;
  };

  static DEVICE u32 lower_lanes() { return (1u << lane()) - 1; }

  // Stores the candidates that enter from `at` on, and returns how many they are.
  DEVICE int append(int at, Candidate candidate, bool enters) const {
    const u32 entering = __ballot_sync(kAllLanes, enters);
    if (enters) list[at + __popc(entering & lower_lanes())] = candidate;
    return __popc(entering);
  }

  // Calls `visit` with 32 candidates after another. Past the end of the list their rank is 0.
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    constexpr int kBatch = 16;  // So many reads hide each other's latency.
    NO_UNROLL for (int first = lane(); first - lane() < count; first += 32 * kBatch) {
      Candidate batch[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        batch[i] = first + 32 * i < count ? list[first + 32 * i] : Candidate{};
      }
      __syncwarp();  // A visit may overwrite what has been read.
      UNROLL for (const Candidate& x : batch) visit(x);
    }
  }

  // The bin of the `wanted`-th highest rank.
  static DEVICE Bin find_bin(const Histogram& histogram, int wanted) {
    constexpr int kOwn = kBins / 32;
    int sizes[kOwn], total = 0;
    UNROLL for (int i = 0; i < kOwn; ++i) total += sizes[i] = histogram[kOwn * lane() + i];
    int from_here = total;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const int higher = __shfl_down_sync(kAllLanes, from_here, step);
      if (lane() + step < 32) from_here += higher;
    }
    Bin bin = {};  // One lane finds it, and the others add nothing.
    int above = from_here - total;
    UNROLL for (int i = kOwn - 1; i >= 0; above += sizes[i--]) {
      if (above < wanted && wanted <= above + sizes[i])
        bin = {u32(kOwn * lane() + i), sizes[i], above};
    }
    __syncwarp();
    return {__reduce_add_sync(kAllLanes, bin.index), __reduce_add_sync(kAllLanes, bin.size),
            __reduce_add_sync(kAllLanes, bin.above)};
  }
};
