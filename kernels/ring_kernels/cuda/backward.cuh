// What the two backward kernels share. A persistent block takes tiles of ROWS keys from a queue,
// and the queries of their heads stream past, STEP at a time. Scores are formed transposed, keys by
// queries, so that in registers they are already operands for dK and dV. Only dS visits shared
// memory, for dQ, which is added to fp32 sums in global memory.
#pragma once

#include "work.cuh"

struct Arguments {
  Step step;
  TensorMap dout;
  const float *shifts, *deltas;  // (batch, heads, padded_n), from `row_statistics`.
  float4* dq;                    // Laid out as `backward_rows.cu` says.
  void *dk, *dv;
  int padded_n;
  int heads_per_work;  // A divisor of the group. If less than it, dK and dV are added, not stored.
  int period;          // The works after which the waves of `take_sweep` start anew.
  float scale;
  Write write;
};

static_assert(sizeof(Arguments) == 704, "Keep `_BACKWARD` in `__init__.py` in step.");

using KeyTile = Tile<ROWS, PADDED_D>;
using ValueTile = Tile<ROWS, PADDED_DV>;
using Scores = float[STEP / 2];
using PackedScores = u32[STEP / 4];

struct Queries {
  Tile<STEP, PADDED_D> q;
  Tile<STEP, PADDED_DV> dout;
};

struct alignas(16) Statistics {
  float shift[STEP], delta[STEP];
};

// One tile of keys, and the queries that pass it: `tiles` tiles from `query`, `stride` apart.
struct Sweep {
  int batch;  // Negative when no work is left.
  int first_key, kv_head, first_head;
  int query, stride, tiles;

  DEVICE bool exists() const { return batch >= 0; }

  // Calls `visit(query, head)` for each step.
  template <class Visit>
  DEVICE void for_each_step(const Arguments& args, Visit visit) const {
    const int end = query + tiles * stride;
    NO_UNROLL for (int at = query, head = first_head; at != end;) {
      visit(at, head);
      if (++head == first_head + args.heads_per_work) head = first_head, at += stride;
    }
  }

  // Where a step starts in the statistics and in dQ.
  DEVICE i64 row(const Arguments& args, int query, int head) const {
    return i64(batch * args.step.heads + head) * args.padded_n + query;
  }
};

struct Buffers {
  KeyTile k;
  ValueTile v;
  Stages<Queries, STAGES> queries;
  Stages<Tile<ROWS, STEP>, 2> ds;
  Stages<Statistics, STAGES> statistics;
  VisibleRows<ROWS> visible;
  Pipe<1> key_pipe;
  Pipe<STAGES> query_pipe;
  Pipe<2> ds_pipe;
  Queue<Sweep> queue;
};

// ---- The producer

// Q, dO and dQ stay in the L2 cache only while blocks pass the same queries at the same time. Under
// a causal mask a wave of blocks that starts together from the last query ends one by one, each at
// its diagonal. The next wave starts one by one from its diagonals, and so moves together again.
DEVICE Sweep take_sweep(const Arguments& args) {
  const Step& step = args.step;
  const u32 index = draw(step);
  const Work work = find_work<ROWS>(step, index, step.m, u32(step.heads) / args.heads_per_work);
  const int head = work.head * args.heads_per_work, kv_head = u32(head) / step.group;
  const int first = work.begin & -STEP, last = (work.end - 1) & -STEP;
  const int tiles = work.is_empty() ? 0 : u32(last - first) / STEP + 1;
  const int wave = index % args.period / gridDim.x;
  const bool rises = wave % 2;
  return {work.batch, work.first, kv_head, head, rises ? first : last, rises ? STEP : -STEP, tiles};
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
      const i64 row = sweep.row(args, query, head);
      ptx::bulk_load(shared.statistics[use].shift, args.shifts + row, 4 * STEP, full);
      ptx::bulk_load(shared.statistics[use].delta, args.deltas + row, 4 * STEP, full);
      if (use++ != first_use) return;

      // The previous keys are in use until their last step ends, so the first queries went ahead.
      u64& keys_full = shared.key_pipe.expect(key_use++, sizeof(KeyTile) + sizeof(ValueTile));
      shared.k.load(step.k, keys_full, sweep.batch, sweep.first_key, sweep.kv_head);
      shared.v.load(step.v, keys_full, sweep.batch, sweep.first_key, sweep.kv_head);
    });
  }
}

// ---- The consumers' steps

// Which queries see the 64 keys from `row` of the tile. A masked key has none.
class Edges {
 public:
  DEVICE Edges(const Step& step, Buffers& shared, const Sweep& sweep, int row)
      : rows(shared.visible), row(row) {
    Visible visible(step, sweep.batch, sweep.first_key + row, step.m);
    UNROLL for (int r = 0; r < 2; ++r) {
      const int key = sweep.first_key + row + fragment_row() + 8 * r;
      const u8* counts = step.key_mask + i64(sweep.batch) * step.m;
      if (KEY_MASK && key < step.m && !counts[key]) visible.end[r] = 0;
    }
    inner_begin = __reduce_max_sync(kAllLanes, max(visible.start[0], visible.start[1]));
    inner_end = __reduce_min_sync(kAllLanes, min(visible.end[0], visible.end[1]));
    rows.keep(row, visible);
  }

  DEVICE void hide(Scores& s, int query) const {
    if (query < inner_begin || query + STEP > inner_end) rows.of(row).hide_outside(s, query);
  }

 private:
  VisibleRows<ROWS>& rows;
  int row;
  int inner_begin, inner_end;  // All of the warp's keys see these queries.
};

// One statistic of each of a thread's columns.
struct ByColumn {
  float2 pairs[STEP / 8];

  DEVICE explicit ByColumn(const float (&values)[STEP]) {
    UNROLL for (int i = 0; i < STEP / 8; ++i) {
      pairs[i] = *(const float2*)(values + 8 * i + fragment_column());
    }
  }
  DEVICE float operator[](int i) const { return i % 2 ? pairs[i / 4].y : pairs[i / 4].x; }
};

// Turns scores into P, and gives the slope of P in the score before its softcap.
DEVICE void probabilities(Scores& s, Scores& slope, const Step& step, const ByColumn& shift) {
  UNROLL for (int i = 0; i < STEP / 2; ++i) {
    const float p = ptx::exp2(s[i] * step.logit_scale - shift[i]);
    slope[i] = SOFTCAP ? p * __saturatef(1 - s[i] * s[i]) : p;  // A hidden score is -inf.
    s[i] = p;
  }
}

// Turns dP into dS, less the factor `scale`, which is applied once at the end.
DEVICE void score_gradients(Scores& dp, const Scores& slope, const ByColumn& delta) {
  UNROLL for (int i = 0; i < STEP / 2; ++i) dp[i] = slope[i] * (dp[i] - delta[i]);
}

// A step's dQ comes in pieces of 64 queries by 64 columns.
constexpr int kPieces = STEP / 64 * KeyTile::kPanels;
using Piece = float[32];

DEVICE void start_dq(Piece& dq, Buffers& shared, u32 use, u32 piece) {
  constexpr int kAcross = KeyTile::kPanels;
  start_at_b<ROWS>(dq, shared.ds[use].at(0, piece / kAcross), shared.k.at(0, piece % kAcross));
}

DEVICE void add_dq(const Piece& dq, const Arguments& args, i64 row, u32 piece) {
  const int down = piece / KeyTile::kPanels, first = piece % KeyTile::kPanels * 8;
  float4* sums = args.dq + row * 2 * kDqRuns + (down * kDqRuns + first) * kWarpgroup +
                 threadIdx.x % kWarpgroup;
  UNROLL for (int i = 0; i < 8; ++i) {
    if (D == PADDED_D || first + i < kDqRuns) ptx::add(sums + i * kWarpgroup, dq + 4 * i);
  }
}

// Writes `scale` times the gradients of the 64 keys from `row` of the tile.
template <int kSize, int kCount>
DEVICE void write_gradients(void* to, float (&x)[kCount], float scale, const Arguments& args,
                            const Sweep& sweep, int row) {
  if (!sweep.tiles && args.write == kAddFloat) return;
  UNROLL for (float& value : x) value *= scale;
  const int kv_heads = u32(args.step.heads) / args.step.group;
  const GlobalRows<kSize> rows(sweep.batch, sweep.first_key + row, sweep.kv_head, args.step.m,
                               kv_heads);
  rows.write(to, args.write, x);
}
