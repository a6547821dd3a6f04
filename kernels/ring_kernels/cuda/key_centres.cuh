// What makes dQ immune to an offset that a query's keys share.
//
// A row of dS has a known sum, usually zero. Its rounding and an inexact delta leave a remainder,
// and dQ = dS K gains that remainder times the offset. So the main kernels also sum each row of the
// rounded dS, and `round_dq` takes the remainder times the query's centre off dQ. The centre is the
// mean of a sample of the keys that the query sees.
#pragma once

#include "work_item.cuh"

// ---- The sums of the rows of dS

// Under a softcap the sum is known only before the slopes, so the remainder is put together from
// these sums over the keys. Without one, there is only the sum of the rounded dS.
enum CappedSum { kUncapped, kRoundingErrors, kSlopes, kCappedSums };
constexpr int kRowSums = SOFTCAP ? kCappedSums : 1;

// Those of one tile of dQ. The first starts at minus its true value. To keep the order of additions
// fixed, a deterministic pass has one of these for each of the `kOrderedSlots` warps that add.
struct RowSums {
  float of[kRowSums][kQueryTile];

  // Adds a product of dS with ones, for the 16 queries from `first`. Half of the lanes add zeros,
  // which costs less than a branch.
  DEVICE void add(int first, const float* product) {
    const u32 r = lane() % 2, row = first + lane() / 4 + 8 * r;
    atomicAdd(of[0] + row, lane() & 2 ? 0 : r ? product[2] : product[0]);
  }
};
constexpr int kOrderedSlots = 8;

// `weight` is that of all of the row's keys. An error of delta reaches dQ only in that proportion.
DEVICE float remainder_of(const RowSums* sums, int slots, int row, float weight) {
  float total[kCappedSums];
  UNROLL for (int i = 0; i < kRowSums; ++i) total[i] = sums[0].of[i][row];
  if (slots > 1) {
    UNROLL for (int slot = 1; slot < kOrderedSlots; ++slot) {
      UNROLL for (int i = 0; i < kRowSums; ++i) total[i] += sums[slot].of[i][row];
    }
  }
  return SOFTCAP ? total[kRoundingErrors] + total[kSlopes] * total[kUncapped] : weight * total[0];
}

// ---- The centres

constexpr int kPanels = (D + 63) / 64;  // Each 64 columns of K have a centre of their own.

struct StridedInput {
  const u16* data;
  Strides strides;

  DEVICE const u16* row(int batch, int token, int head) const {
    return data + batch * strides.batch + token * strides.token + head * strides.head;
  }
};

// One step's keys, and which of them each query sees.
struct SeenKeys {
  StridedInput k;
  const int* ranges;  // The band, by query.
  i64 band_stride;
  const u8* key_mask;  // These two are null, or as `clip_band.cu` writes them.
  const int2* unpadded;
  int n, m;

  DEVICE int2 range(int batch, int query) const {
    if (query >= n) return {};
    const int* starts = ranges + batch * band_stride;
    const int2 within = unpadded ? unpadded[batch] : int2{0, m};
    return {max(starts[query], within.x), min((starts + n)[query], within.y)};
  }

  // The keys that all of the tile of queries from `first` see.
  DEVICE int2 common_range(int batch, int first) const {
    return {range(batch, min(first + kQueryTile, n) - 1).x, range(batch, first).y};
  }
};

// One panel of the centres of a tile of queries, between the steps of a pass.
struct StoredCentres {
  uint4 means[4][kWarpgroup];
  float noise[kQueryTile], counts[kQueryTile];
};

// One key out of each run of a power of two. Neighbouring tiles of queries thus share their samples
// in the L2 cache.
struct Samples {
  int log_stride, first, stop;

  // They cover `range`, and some of the keys before it that rows from `earliest` on see. A range
  // of under 32 keys is taken whole, and of a long one at most a quarter is read.
  DEVICE Samples(int2 range, int earliest, int log_most) {
    const int length = range.y - range.x, start = max(earliest, range.x - max(length, 32));
    const int to_fit = 32 - __clz(range.y - start - 1 >> log_most);
    log_stride = max(to_fit, min(31 - __clz(length / 16), 2));
    first = from(start), stop = range.y >> log_stride;
  }

  // Its place in the run follows the golden ratio, so no period of the keys or their mask matches.
  DEVICE int key(int sample) const {
    return __funnelshift_l(sample * 0x9e3779b9u, sample, log_stride);
  }

  // Whether a query with `range` sees enough of them.
  DEVICE bool serve(int2 range) const {
    const int seen = min(range.y >> log_stride, stop) - max(from(range.x), first);
    return seen >= min(range.y - range.x, 8);
  }

  // Bit i says that `range` has the sample `first + i`.
  DEVICE u64 within(int2 range) const {
    const auto below = [&](int sample) {
      return sample - first >= 64 ? ~0ull : (1ull << max(sample - first, 0)) - 1;
    };
    return below(range.y >> log_stride) & ~below(from(range.x));
  }

 private:
  DEVICE int from(int key) const { return (u32(key) + (1 << log_stride) - 1) >> log_stride; }
};

struct SampledKeys {
  uint4 rows[64][9];  // The ninth keeps `ldmatrix` from bank conflicts.

  // Where all rows have the same samples: the sum of each column, and then that with signs.
  float by_warp[4][128], totals[128];

  // 16 samples by 16 columns, as two second operands of `mma`.
  DEVICE void fetch(u32* x, int first, int slice) const {
    ptx::load_transposed(ptx::address(&rows[first + lane() % 16][2 * slice + lane() / 16]), x);
  }
};

// A warpgroup's centres for one panel of one tile of queries, as a fragment. Beside the sum of its
// samples, each row has their noise: the squared norm of sums in which half of them are negated.
class Centres {
 public:
  struct Place {
    int batch, first, kv_head, panel;
  };

  // No other warpgroup may use the named `barrier` meanwhile.
  DEVICE explicit Centres(int barrier) : barrier(barrier) {}

  // Takes the first samples of a pass. `common` is the tile's `common_range`.
  DEVICE void begin(const SeenKeys& keys, const Place& place, int2 common, SampledKeys& scratch) {
    if (common.y - common.x >= kEnough) {
      sample_for_all(keys, place, Samples(common, common.x, kLogMostForAll), scratch);
    } else {
      sample_by_rows(keys, place, nullptr, scratch);
    }
  }

  // Adds samples to the rows that had too few after `earlier` steps. Returns whether any did.
  DEVICE bool sample_by_rows(const SeenKeys& keys, const Place& place, const StoredCentres* earlier,
                             SampledKeys& scratch) {
    // Every warp holds all ranges, so that all come to the same samples.
    int2 ranges[2];
    bool wants[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = 32 * i + lane();
      ranges[i] = keys.range(place.batch, place.first + row);
      wants[i] = !(earlier && earlier->counts[row] >= kEnough) && ranges[i].x < ranges[i].y;
    }
    u64 wanting = rows_where(wants[0], wants[1]);
    if (!wanting) return false;
    if (earlier) load(*earlier);
    const auto range_of = [&](int row) {  // A warp's rows all lie in one half.
      const int2 range = row < 32 ? ranges[0] : ranges[1];
      return int2{__shfl_sync(kAllLanes, range.x, row), __shfl_sync(kAllLanes, range.y, row)};
    };

    // The last row that is left decides the next samples.
    while (wanting) {
      const int earliest = range_of(__ffsll(wanting) - 1).x;
      const Samples samples(range_of(63 - __clzll(wanting)), earliest, kLogMostByRows);
      const u64 served = wanting & rows_where(samples.serve(ranges[0]), samples.serve(ranges[1]));
      wanting &= ~served;
      const u64 kept = kept_samples(keys, place, samples, samples.first);
      fetch(keys, place, samples, scratch);
      u64 seen[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        const int row = fragment_row() + 8 * r;
        const u64 in_range = samples.within(range_of(row));
        seen[r] = served >> row & 1 ? in_range & kept : 0;
      }
      add_by_rows(scratch, seen, samples.stop - samples.first);
    }
    return true;
  }

  // Turns the sums into centres. A mean that chance explains would only add noise to dQ, so that
  // row's centre is zero. Returns whether any of the warp's is not.
  DEVICE bool settle() {
    float norm[2] = {};
    UNROLL for (int i = 0; i < 32; ++i) norm[half(i)] += sums[i] * sums[i];
    bool is_centre[2];
    float share[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      // For keys about zero, the two are about equal. One or two keys always count.
      is_centre[r] = quad_sum(norm[r]) > fminf(2, 0.45f * counts[r]) * noise[r];
      share[r] = __fdividef(1, counts[r]);
    }
    UNROLL for (int i = 0; i < 32; ++i) {
      sums[i] = is_centre[half(i)] ? sums[i] * share[half(i)] : 0;
    }
    return __any_sync(kAllLanes, is_centre[0] || is_centre[1]);
  }

  DEVICE float operator[](int i) const { return sums[i]; }

  DEVICE void load(const StoredCentres& from) {
    UNROLL for (int r = 0; r < 2; ++r) {
      counts[r] = from.counts[fragment_row() + 8 * r];
      noise[r] = counts[r] ? from.noise[fragment_row() + 8 * r] : 0;
    }
    UNROLL for (int run = 0; run < 4; ++run) {
      const uint4 means = from.means[run][threadIdx.x % kWarpgroup];
      UNROLL for (int i = 0; i < 8; ++i) {
        const float count = counts[half(i)];
        sums[8 * run + i] = count ? count * ptx::widen(((const u16*)&means)[i]) : 0;
      }
    }
  }

  // Rows without samples leave their means unset.
  DEVICE void store(StoredCentres& to) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      if (lane() % 4) continue;
      to.counts[fragment_row() + 8 * r] = counts[r];
      to.noise[fragment_row() + 8 * r] = noise[r];
    }
    if (!counts[0] && !counts[1]) return;
    const float share[2] = {__fdividef(1, counts[0]), __fdividef(1, counts[1])};
    UNROLL for (int run = 0; run < 4; ++run) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float* x = sums + 8 * run + 2 * i;
        pairs[i] = ptx::pack(x[0] * share[i % 2], x[1] * share[i % 2]);
      }
      to.means[run][threadIdx.x % kWarpgroup] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

 private:
  static constexpr int kEnough = 32, kLogMostForAll = 8, kLogMostByRows = 6;
  static constexpr int kLoads = 8;  // Of a thread, in flight at a time.
  const int barrier;
  float sums[32] = {}, noise[2] = {}, counts[2] = {};

  // A bit for each of 64 rows. A lane speaks for the row of its number, and for that 32 later.
  static DEVICE u64 rows_where(bool low, bool high) {
    return __ballot_sync(kAllLanes, low) | u64(__ballot_sync(kAllLanes, high)) << 32;
  }

  DEVICE void gather() const { ptx::named_sync(barrier, kWarpgroup); }

  // Which of the 64 samples from `base` exist and are not padding.
  static DEVICE u64 kept_samples(const SeenKeys& keys, const Place& place, const Samples& samples,
                                 int base) {
    const auto is_kept = [&](int sample) {
      const i64 key = i64(place.batch) * keys.m + samples.key(sample);
      return sample < samples.stop && (!keys.key_mask || keys.key_mask[key]);
    };
    return rows_where(is_kept(base + lane()), is_kept(base + 32 + lane()));
  }

  // Loads up to 64 samples, and zeros up to a multiple of 16. Eight lanes load each.
  DEVICE void fetch(const SeenKeys& keys, const Place& place, const Samples& samples,
                    SampledKeys& to) const {
    const int row = threadIdx.x % kWarpgroup / 8, first = 64 * place.panel + lane() % 8 * 8;
    const int bytes = D % 64 ? 2 * max(min(D - first, 8), 0) : 16;
    const int count = samples.stop - samples.first;
    const u16* from = keys.k.row(place.batch, 0, place.kv_head) + (bytes ? first : 0);
    gather();  // The samples before these have been read.
    NO_UNROLL for (int i = row; i - row < count; i += 16) {
      const int key = samples.key(samples.first + min(i, count - 1));
      ptx::start_copy(ptx::address(&to.rows[i][lane() % 8]), from + key * keys.k.strides.token,
                      i < count ? bytes : 0);
    }
    ptx::finish_copies();
    gather();
  }

  // The sign bits of the `i`-th pair of a first operand, by the parity of each sample's number.
  // Any run of samples, and every second or fourth one, then has about as many of each sign.
  static DEVICE u32 signs(int i) { return __popc(lane() % 4) + i / 2 & 1 ? 0x8000 : 0x80000000; }

  // Most tiles have keys that all rows see. A lane loads eight columns of a sample, which serve as
  // a first operand just as they are. The product sums the samples of four neighbouring lanes. Its
  // columns 0 to 3 each pick one element of a row of that operand, and 4 to 7 do so with signs.
  DEVICE void sample_for_all(const SeenKeys& keys, const Place& place, const Samples& samples,
                             SampledKeys& scratch) {
    const int thread = threadIdx.x % kWarpgroup, warp = thread / 32, n = lane() / 4;
    const u32 pick = (n >= 4 && lane() % 2 ? kOne | 0x8000 : kOne) << n % 2 * 16;
    const u32 picks[2] = {n & 2 ? 0 : pick, n & 2 ? pick : 0};
    const int first = 64 * place.panel + 8 * n;
    const u16* from = keys.k.row(place.batch, 0, place.kv_head) + first;
    float product[4] = {};
    NO_UNROLL for (int base = samples.first; base < samples.stop; base += 16 * kLoads) {
      uint4 found[kLoads] = {};
      UNROLL for (int i = 0; i < kLoads; ++i) {
        if (base + 16 * i >= samples.stop) break;
        const int sample = base + 16 * i + 4 * warp + lane() % 4;
        const u16* row = from + samples.key(sample) * keys.k.strides.token;
        if (sample < samples.stop && first < D) found[i] = *(const uint4*)row;
      }
      UNROLL for (uint4& x : found) {
        UNROLL for (int j = D % 8; j % 8; ++j) {
          if (first + j >= D) ((u16*)&x)[j] = 0;
        }
        ptx::mma(product, &x.x, picks);
      }
    }
    int count = samples.stop - samples.first;
    if (keys.key_mask) {
      count = 0;
      NO_UNROLL for (int base = samples.first; base < samples.stop; base += 64) {
        count += __popcll(kept_samples(keys, place, samples, base));
      }
    }
    (float4&)scratch.by_warp[warp][lane() / 2 % 2 * 64 + 8 * n + lane() % 2 * 4] = {
        product[0], product[1], product[2], product[3]};
    gather();
    float total = 0;
    UNROLL for (const auto& x : scratch.by_warp) total += x[thread];
    scratch.totals[thread] = total;
    gather();
    UNROLL for (int i = 0; i < 32; ++i) sums[i] = scratch.totals[fragment_column() + column(i)];
    const float2 pair = (const float2&)scratch.totals[64 + 2 * lane()];
    float square = pair.x * pair.x + pair.y * pair.y;
    UNROLL for (int bit = 1; bit < 32; bit *= 2) square += __shfl_xor_sync(kAllLanes, square, bit);
    noise[0] = noise[1] = square;
    counts[0] = counts[1] = count;
  }

  // Adds the samples that each row has `seen`, as a product with ones and zeros.
  DEVICE void add_by_rows(const SampledKeys& keys, u64 (&seen)[2], int fetched) {
    UNROLL for (int r = 0; r < 2; ++r) counts[r] += __popcll(seen[r]),
        seen[r] >>= fragment_column();
    float square[2] = {};
    NO_UNROLL for (int first = 0; first < fetched; first += 16) {
      u32 weights[4], negated[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 bits = u32(seen[i % 2]) >> i / 2 * 8;
        weights[i] = (bits & 1) * kOne | (bits & 2) * (kOne << 15);
        negated[i] = weights[i] ^ signs(i);
      }
      UNROLL for (u64& bits : seen) bits >>= 16;
      UNROLL for (int slice = 0; slice < 4; ++slice) {
        u32 k[4];
        float x[8] = {};
        keys.fetch(k, first, slice);
        add_square(sums + 8 * slice, weights, k);
        add_square(x, negated, k);
        UNROLL for (int i = 0; i < 8; ++i) square[half(i)] += x[i] * x[i];
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) noise[r] += quad_sum(square[r]);
  }
};

// A pass of several steps samples each step's keys while it has them.
struct CentreArguments {
  SeenKeys keys;
  StoredCentres* stored;  // By K/V head, batch row, tile and panel. Null if there is nothing to do.
  int units;              // How many of those this step has.
  int batch, is_first;    // The first step on its heads finds `stored` unset.
};

// A main kernel's warpgroups do this first, each with its share of the block's shared memory.
template <int kWarpgroups>
DEVICE void note_centres(const CentreArguments& args) {
  if (!args.stored) return;
  const int me = warpgroup();
  SampledKeys& scratch = shared_memory<SampledKeys[kWarpgroups]>()[me];
  const u32 tiles = ceil_div(args.keys.n, kQueryTile);
  NO_UNROLL for (u32 unit = me * gridDim.x + blockIdx.x; unit < args.units;
                 unit += kWarpgroups * gridDim.x) {
    const u32 tile = unit / kPanels, row = tile / tiles;
    const Centres::Place place = {int(row % args.batch), int(tile % tiles * kQueryTile),
                                  int(row / args.batch), int(unit % kPanels)};
    StoredCentres& stored = args.stored[unit];
    Centres centres(1 + me);
    if (args.is_first) {
      centres.begin(args.keys, place, args.keys.common_range(place.batch, place.first), scratch);
    } else if (!centres.sample_by_rows(args.keys, place, &stored, scratch)) {
      continue;
    }
    centres.store(stored);
  }
  __syncthreads();
}
