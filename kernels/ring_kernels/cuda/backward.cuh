// What the two backward kernels share. A persistent block takes tiles of ROWS keys from a queue,
// and the queries of their heads stream past, 64 at a time. Scores are formed transposed, keys by
// queries, so that in registers they are already operands for dK and dV. Only dS visits shared
// memory, for dQ, which is added to fp32 sums in global memory.
#pragma once

#include "work.cuh"

constexpr int kStep = kQueryTile;

struct Gradient {
  void* data;
  Strides strides;
};

struct Arguments {
  Step step;
  TensorMap dout;
  const uint4* statistics;  // These two are laid out as `backward_rows.cu` says.
  float4* dq;
  Gradient dk, dv;
  int padded_n;
  int heads_per_work;  // A divisor of the group. If less than it, dK and dV are added, not stored.
  int period;          // The works after which the waves of `take_sweep` start anew.
  float scale;
  Write write;
};

static_assert(sizeof(Arguments) == 768, "Keep `_BACKWARD` in `__init__.py` in step.");

using KeyTile = Tile<ROWS, PADDED_D>;
using ValueTile = Tile<ROWS, PADDED_DV>;
using Scores = float[kStep / 2];
using PackedScores = u32[kStep / 4];

struct Queries {
  Tile<kStep, PADDED_D> q;
  Tile<kStep, PADDED_DV> dout;
};

struct alignas(128) Statistics {
  uint4 queries[kStep];

  // Without `kShiftInProducts`, those of a fragment's element `i`.
  DEVICE float shift(int i) const {
    return __uint_as_float(queries[fragment_column() + column(i)].x);
  }
  DEVICE float delta(int i) const {
    return __uint_as_float(queries[fragment_column() + column(i)].z);
  }
};

// One tile of keys, and the `tiles` tiles of queries from `first_query` that pass it. They begin at
// `start`, go `stride` at a time, and wrap round from the first to the last.
struct Sweep {
  int batch;  // Negative when no work is left.
  int first_key, kv_head, first_head;
  int first_query, tiles, start, stride;

  DEVICE bool exists() const { return batch >= 0; }

  // Calls `visit(query, head)` for each step.
  template <class Visit>
  DEVICE void for_each_step(const Arguments& args, Visit visit) const {
    int query = start, head = first_head;
    NO_UNROLL for (int left = tiles * args.heads_per_work; left; --left) {
      visit(query, head);
      if (++head == first_head + args.heads_per_work) head = first_head, query += stride;
      if (query < first_query) query += tiles * kStep;
    }
  }

  // Which tile of the statistics and of dQ a step has.
  DEVICE int place(const Arguments& args, int query, int head) const {
    return (batch * args.step.heads + head) * (u32(args.padded_n) / kStep) + u32(query) / kStep;
  }
};

struct Buffers {
  KeyTile k;
  ValueTile v;
  Stages<Queries, STAGES> queries;
  Stages<Tile<ROWS, kStep>, 2> ds;
  Stages<Statistics, STAGES> statistics;
  VisibleRows<ROWS> visible;
  Pipe<1> key_pipe;
  Pipe<STAGES> query_pipe;
  Pipe<2> ds_pipe;
  Queue<Sweep> queue;
};

// ---- The producer

// Q, dO and dQ stay in the L2 cache only while blocks pass the same queries at the same time.
// - Under a causal mask, a wave of blocks that starts together from the last query ends one by one,
//   each at its diagonal. The next starts one by one from its diagonals, and so moves together.
// - Under a window no end is shared, so neighbours start from the same multiple of its width.
DEVICE Sweep take_sweep(const Arguments& args) {
  const Step& step = args.step;
  const u32 index = draw(step);
  const Work work = find_work<ROWS>(step, index, step.m, u32(step.heads) / args.heads_per_work);
  const int head = work.head * args.heads_per_work, kv_head = u32(head) / step.group;
  const int first = work.begin & -kStep, last = (work.end - 1) & -kStep;
  const int tiles = work.is_empty() ? 0 : u32(last - first) / kStep + 1;
  const bool rises = index % args.period / gridDim.x % 2;
  // Under a window, the last key's queries end up to a tile later than the first key's.
  const bool slides = tiles && work.inner_end < work.end && work.end - work.inner_end <= ROWS;
  const int start = rises ? first : slides ? last - u32(last) % (tiles * kStep) : last;
  return {work.batch, work.first, kv_head, head, first, tiles, start, rises ? kStep : -kStep};
}

DEVICE void produce(const Arguments& args, Buffers& shared) {
  const Step& step = args.step;
  for (u32 taken = 0, key_use = 0, use = 0;; ++taken) {
    const Sweep& sweep = shared.queue.push(taken, take_sweep(args));
    if (!sweep.exists()) return;
    if (!sweep.tiles) continue;

    KeyTile::prefetch(step.k, sweep.batch, sweep.first_key, sweep.kv_head);
    ValueTile::prefetch(step.v, sweep.batch, sweep.first_key, sweep.kv_head);
    const u32 first_use = use;
    sweep.for_each_step(args, [&](int query, int head) {
      u64& full = shared.query_pipe.expect(use, sizeof(Queries) + sizeof(Statistics));
      shared.queries[use].q.load(step.q, full, sweep.batch, query, head);
      shared.queries[use].dout.load(args.dout, full, sweep.batch, query, head);
      const i64 row = i64(sweep.place(args, query, head)) * kStep;
      ptx::bulk_load(&shared.statistics[use], args.statistics + row, sizeof(Statistics), full);
      if (use++ != first_use) return;

      // The previous keys are in use until their last step ends, so the first queries went ahead.
      u64& keys_full = shared.key_pipe.expect(key_use++, sizeof(KeyTile) + sizeof(ValueTile));
      shared.k.load(step.k, keys_full, sweep.batch, sweep.first_key, sweep.kv_head);
      shared.v.load(step.v, keys_full, sweep.batch, sweep.first_key, sweep.kv_head);
    });
  }
}

// ---- The consumers' steps

// Which queries see a consumer's keys: the 64 from `first_row` of each 128. A masked key has none.
class Edges {
 public:
  DEVICE Edges(const Step& step, Buffers& shared, const Sweep& sweep, int first_row)
      : rows(shared.visible) {
    int begin = 0, end = step.n;
    UNROLL for (int slab = 0; 128 * slab < ROWS; ++slab) {
      const int row = first_row + 128 * slab;
      Visible visible(step, sweep.batch, sweep.first_key + row, step.m);
      UNROLL for (int r = 0; r < 2; ++r) {
        const int key = sweep.first_key + row + fragment_row() + 8 * r;
        const u8* counts = step.key_mask + i64(sweep.batch) * step.m;
        if (KEY_MASK && key < step.m && !counts[key]) visible.end[r] = 0;
        begin = max(begin, visible.start[r]), end = min(end, visible.end[r]);
      }
      rows.keep(row, visible);
    }
    inner_begin = __reduce_max_sync(kAllLanes, begin);
    inner_end = __reduce_min_sync(kAllLanes, end);
    const int* starts = step.ranges + sweep.batch * step.band_stride;
    const int second_key = min(sweep.first_key + first_row + 128, step.m - 1);
    if (ROWS > 128) second_begin = uniform(starts[second_key]);
  }

  DEVICE bool hides_second_slab(int query) const { return query + kStep <= second_begin; }

  DEVICE void hide(Scores& s, int query, int row) const {
    if (query < inner_begin || query + kStep > inner_end) rows.of(row).hide_outside(s, query);
  }

 private:
  VisibleRows<ROWS>& rows;
  int inner_begin, inner_end;  // All of the warp's keys see these queries.
  int second_begin;            // No key of the second slab sees an earlier one.
};

template <int kDepth, class A, class B>
DEVICE void start_shifted(Scores& d, A a, B b, const Statistics& by_query, int which) {
  if (!kShiftInProducts) return start_a_bt<kDepth>(d, a, b);
  start_a_bt_plus<kDepth>(d, a, b, by_query.queries, which);
}

// The scores and dP of the 64 keys from `row`. With `kShiftInProducts`, each query's shift is
// already taken off the one, and its delta off the other.
DEVICE void start_scores(Scores& s, Buffers& shared, u32 use, int row) {
  start_shifted<D>(s, shared.k.at(row), shared.queries[use].q.at(), shared.statistics[use], 0);
}

DEVICE void start_dp(Scores& dp, Buffers& shared, u32 use, int row) {
  start_shifted<DV>(dp, shared.v.at(row), shared.queries[use].dout.at(), shared.statistics[use], 1);
}

// Turns scores into P, and gives the slope of P in the score before its softcap.
DEVICE void probabilities(Scores& s, Scores& slope, const Step& step, const Statistics& by_query) {
  UNROLL for (int i = 0; i < kStep / 2; ++i) {
    const float p = ptx::exp2(s[i] * step.logit_scale - (kShiftInProducts ? 0 : by_query.shift(i)));
    slope[i] = SOFTCAP ? p * __saturatef(1 - s[i] * s[i]) : p;  // A hidden score is -inf.
    s[i] = p;
  }
}

// Turns dP into dS, less the factor `scale`, which is applied once at the end.
DEVICE void score_gradients(Scores& dp, const Scores& slope, const Statistics& by_query) {
  UNROLL for (int i = 0; i < kStep / 2; ++i) {
    dp[i] = slope[i] * (kShiftInProducts ? dp[i] : dp[i] - by_query.delta(i));
  }
}

// A step's dQ comes in pieces of 64 columns.
constexpr int kPieces = KeyTile::kPanels;
using Piece = float[32];

DEVICE void start_dq(Piece& dq, Buffers& shared, u32 use, u32 piece) {
  start_at_b<ROWS>(dq, shared.ds[use].at(), shared.k.at(0, piece));
}

DEVICE void add_dq(const Piece& dq, const Arguments& args, int place, u32 piece) {
  const int first = 8 * piece;
  float4* sums = args.dq + (i64(place) * kDqRuns + first) * kWarpgroup + threadIdx.x % kWarpgroup;
  UNROLL for (int i = 0; i < 8; ++i) {
    if (D == PADDED_D || first + i < kDqRuns) ptx::add(sums + i * kWarpgroup, dq + 4 * i);
  }
}

// Writes `scale` times the gradients of the 64 keys from `row` of the tile.
template <int kSize, int kCount>
DEVICE void write_gradients(const Gradient& to, float (&x)[kCount], float scale,
                            const Arguments& args, const Sweep& sweep, int row) {
  if (!sweep.tiles && args.write == kAddFloat) return;
  UNROLL for (float& value : x) value *= scale;
  GlobalRows<kSize>(sweep.batch, sweep.first_key + row, sweep.kv_head, args.step.m, to.strides)
      .write(to.data, args.write, x);
}
