// The backward pass of attention over selected latents. Three warpgroups have two roles:
//
// - Two scorers each gather half of a tile's keys, and leave P and dS for them in shared memory.
//   Each then adds dS K to its half of dQ's columns, which stay in registers.
// - The scatterer forms dS^T Q + P^T dO, a panel at a time, and adds it to the latents' gradient.
//
// The additions move twice the bytes that the keys do. So the scatterer does nothing else, and the
// scorers' whole turn, the wait for their keys included, runs under it.
#include "latents.cuh"

struct LatentBackwardArguments {
  LatentInputs inputs;
  Source dout;  // With heads in the place of tokens.
  const u16* out;
  Strides out_strides;
  const float* lse;
  const float* dlse;  // Or null.
  float* delta;
  u16* dq;
  float* dk;      // Contiguous (batch, m, kv_heads, D).
  int* progress;  // Counts the tiles that all blocks have done, from zero.
  int m, kv_heads;
  float scale;
};

using GradientTile = Tile<kHeadTile, DV>;

constexpr int kOwnKeys = KEY_TILE / 2;  // Of one scorer.

struct Shared {
  QueryTile q;
  GradientTile dout;
  KeyTile k;
  WeightTile p, ds;
  float2 statistics[kHeadTile];   // Each head's base-2 log-sum-exp, and its scaled delta.
  alignas(8) int rows[KEY_TILE];  // Of K, for the keys of P and dS.
  Pipe<1> query_pipe, weight_pipe;
  Queue<QueryItem> queue;
};

enum Barrier { kBothScorers = 1, kOneScorer };

struct Scorer {
  const LatentBackwardArguments& args;
  Shared& shared;
  const int me;
  u32 use = 0;

  DEVICE void run() {
    const LatentInputs& inputs = args.inputs;
    NO_UNROLL for (u32 taken = 0;; ++taken) {
      if (is_first_warp() && ptx::elect()) shared.queue.push(taken, draw());
      __syncwarp();
      const QueryItem item = shared.queue.front(taken);
      if (!item.exists()) break;
      Gatherer<2> gatherer(inputs, item, me * kOwnKeys);
      gatherer.look_up(item.first_tile);
      gatherer.copy(inputs, shared.k, me * kOwnKeys);
      load_queries(item, taken);
      find_statistics(item, taken);

      float dq[DV / 4] = {}, dq_rope[16] = {};
      NO_UNROLL for (int tile = item.first_tile;;) {
        form_weights(item.count - tile * KEY_TILE, gatherer.rows);
        tile = (tile + 1) * KEY_TILE < item.count ? tile + 1 : 0;
        gatherer.look_up(tile);
        add_to_dq(dq, dq_rope);
        if (tile == item.first_tile) break;
        gatherer.copy(inputs, shared.k, me * kOwnKeys);
      }
      shared.query_pipe.mark_empty(taken);

      const QueryItem done = shared.queue.pop(taken);
      done.head_rows<DV / 2>(inputs, D, me * DV / 2).write(args.dq, kRounded, dq);
      if (kHasRope) done.head_rows<32>(inputs, D, DV + 32 * me).write(args.dq, kRounded, dq_rope);
    }
  }

  // An item starts as far through its list as the average block is through its own. Blocks then add
  // to the same part of the gradient at the same time, and find much of it in the L2 cache.
  DEVICE QueryItem draw() const {
    QueryItem item = QueryItem::draw(args.inputs);
    item.first_tile = u32(ptx::load_acquire(args.progress)) / gridDim.x % item.tiles();
    return item;
  }

  DEVICE void load_queries(const QueryItem& item, u32 taken) const {
    if (is_first_warp() && ptx::elect()) {
      QueryTile::prefetch(args.inputs.q, item.batch, item.head, item.query);
      GradientTile::prefetch(args.dout, item.batch, item.head, item.query);
      u64& full = shared.query_pipe.expect(taken, sizeof(QueryTile) + sizeof(GradientTile));
      shared.q.load(args.inputs.q, full, item.batch, item.head, item.query);
      shared.dout.load(args.dout, full, item.batch, item.head, item.query);
    }
    __syncwarp();
  }

  // Four lanes find one head's delta. A head past its group gets a log-sum-exp that gives no
  // weight.
  DEVICE void find_statistics(const QueryItem& item, u32 taken) const {
    const int row = threadIdx.x / 4;
    const bool exists = item.head + row < item.end_head;
    const Strides& strides = args.out_strides;
    const u16* out = args.out + item.batch * strides.batch + item.query * strides.token +
                     (item.head + row) * strides.head;
    uint4 outs[DV / 32];
    UNROLL for (int i = 0; i < DV / 32; ++i) {
      outs[i] = exists ? reinterpret_cast<const uint4*>(out)[4 * i + lane() % 4] : uint4{};
    }
    const i64 at = item.statistic(args.inputs, row);
    const float lse = exists ? args.lse[at] : -INFINITY;
    const float dlse = exists && args.dlse ? args.dlse[at] : 0;

    shared.query_pipe.wait_full(taken);
    float delta = 0;
    UNROLL for (int i = 0; i < DV / 32; ++i) {
      const uint4* chunks = reinterpret_cast<const uint4*>(shared.dout.panels[i / 2][row]);
      delta += dot(outs[i], chunks[(i % 2 * 4 + lane() % 4) ^ row % 8]);
    }
    delta += __shfl_xor_sync(kAllLanes, delta, 1);
    delta += __shfl_xor_sync(kAllLanes, delta, 2) - dlse;
    if (lane() % 4 == 0) {
      shared.statistics[row] = {lse == -INFINITY ? INFINITY : lse * kLog2E, delta * args.scale};
      if (exists) args.delta[at] = delta;
    }
    ptx::named_sync(kBothScorers, 2 * kWarpgroup);
  }

  static DEVICE float dot(uint4 a, uint4 b) {
    const u32 x[4] = {a.x, a.y, a.z, a.w}, y[4] = {b.x, b.y, b.z, b.w};
    float sum = 0;
    UNROLL for (int i = 0; i < 8; ++i) {
      sum += ptx::widen(u16(x[i / 2] >> i % 2 * 16)) * ptx::widen(u16(y[i / 2] >> i % 2 * 16));
    }
    return sum;
  }

  // Leaves P and dS, times the scale, in shared memory. The tile has `count` keys, or is full.
  DEVICE void form_weights(int count, const int (&rows)[2]) const {
    float s[kOwnKeys / 2], dp[kOwnKeys / 2];
    ptx::wait_for_copies();
    ptx::fence_async();
    ptx::named_sync(kOneScorer + me, kWarpgroup);
    const auto q = afresh(shared.q.at());
    const auto dout = afresh(shared.dout.at());
    const auto k = afresh(shared.k.at(me * kOwnKeys));
    ptx::wgmma_fence();
    UNROLL for (int i = 0; 16 * i < D; ++i) {
      ptx::wgmma<false>(s, q.columns(i), k.columns(i), i);
      if (16 * i < DV) ptx::wgmma<false>(dp, dout.columns(i), k.columns(i), i);
    }
    ptx::wgmma_commit();

    const float2 statistics[2] = {shared.statistics[fragment_row()],
                                  shared.statistics[fragment_row() + 8]};
    const int own = count - me * kOwnKeys - fragment_column();
    finish(s);
    UNROLL for (int i = 0; i < kOwnKeys / 2; ++i) {
      const float logit = s[i] * args.inputs.logit_scale - statistics[half(i)].x;
      // The rounding of a huge logit must not make a weight overflow.
      s[i] = ptx::exp2(column(i) < own ? fminf(logit, 0) : -INFINITY);
    }
    ptx::pin(dp);
    UNROLL for (int i = 0; i < kOwnKeys / 2; ++i) dp[i] =
        s[i] * (dp[i] * args.scale - statistics[half(i)].y);

    u32 p[kOwnKeys / 4], ds[kOwnKeys / 4];
    pack(p, s);
    pack(ds, dp);
    shared.weight_pipe.wait_empty(use);
    const int first = me * kOwnKeys + threadIdx.x % kWarpgroup / 8;
    if (lane() % 8 < 2) shared.rows[first + lane() % 2 * 16] = lane() % 2 ? rows[1] : rows[0];
    shared.p.store(0, p, me * kOwnKeys);
    shared.ds.store(0, ds, me * kOwnKeys);
    ptx::fence_async();
    shared.weight_pipe.mark_full(use);
  }

  DEVICE void add_to_dq(float (&dq)[DV / 4], float (&dq_rope)[16]) {
    shared.weight_pipe.wait_full(use++);
    const auto ds = afresh(shared.ds.at());
    const auto own = afresh(shared.k.at(0, me * DV / 128));
    auto rope = afresh(shared.k.at(0, KeyTile::kPanels - 1));
    rope.start += me * 32 * sizeof(u16) / 16;
    ptx::pin(dq);
    if (kHasRope) ptx::pin(dq_rope);
    ptx::wgmma_fence();
    issue_add_a_b(dq, ds, own);
    if (kHasRope) issue_add_a_b(dq_rope, ds, rope);
    ptx::wgmma_commit();
    finish(dq);
    if (kHasRope) ptx::pin(dq_rope);
    ptx::named_sync(kBothScorers, 2 * kWarpgroup);  // No product still reads the keys.
  }
};

struct Scatterer {
  static constexpr int kPanels = KeyTile::kPanels;
  using Sums = float[32];

  const LatentBackwardArguments& args;
  Shared& shared;

  DEVICE void run() {
    NO_UNROLL for (u32 taken = 0, use = 0;; ++taken) {
      const QueryItem item = shared.queue.pop(taken);
      if (!item.exists()) break;
      float* dk = args.dk + (i64(item.batch) * args.m * args.kv_heads + item.kv_head) * D;
      shared.query_pipe.wait_full(taken);
      NO_UNROLL for (int left = item.tiles(); left; --left) {
        scatter(dk, use++);
        if (threadIdx.x % kWarpgroup == 0) atomicAdd(args.progress, 1);
        __syncwarp();
      }
      shared.query_pipe.mark_empty(taken);
    }
  }

  DEVICE void scatter(float* dk, u32 use) const {
    shared.weight_pipe.wait_full(use);
    // Eight lanes add to two neighbouring rows together, and to the two that lie eight further.
    const int2 low = *reinterpret_cast<const int2*>(shared.rows + (fragment_row() & ~1));
    const int2 high = *reinterpret_cast<const int2*>(shared.rows + (fragment_row() & ~1) + 8);
    u32 rows[4] = {u32(low.x), u32(low.y), u32(high.x), u32(high.y)};
    Sums x;
    NO_UNROLL for (int panel = 0; panel < DV / 64; ++panel) {
      start_panel<true>(x, panel);
      finish(x);
      if (panel == kPanels - 1) shared.weight_pipe.mark_empty(use);
      add_panel(dk + 64 * panel, rows, x);
    }
    if (kHasRope) {
      start_panel<false>(x, kPanels - 1);
      finish(x);
      shared.weight_pipe.mark_empty(use);
      add_panel(dk + DV, rows, x);
    }
  }

  // The L2 cache adds fastest if each instruction covers whole lines of 32 floats. So the eight
  // lanes that hold a line of two rows swap values, until each has four neighbours of either row.
  DEVICE void add_panel(float* columns, u32 (&rows)[4], const Sums& x) const {
    float fours[2][2][2][4];  // By half of the fragment, line, and row of a pair.
    UNROLL for (int i = 0; i < 32; ++i) {
      fours[half(i)][i / 16][i / 8 % 2][i / 4 % 2 * 2 + i % 2] = x[i];
    }
    UNROLL for (auto& four : (float (&)[8][4])fours) {
      UNROLL for (int i = 0; i < 2; ++i) swap(four[i], four[2 + i], 1);
    }
    UNROLL for (auto& line : (float (&)[4][2][4])fours) {
      UNROLL for (int i = 0; i < 4; ++i) swap(line[0][i], line[1][i], 4);
    }
    columns += (lane() & 4) * 4 + (lane() & 1) * 8 + (lane() & 2) * 2;
    ptx::pin(rows);  // There are no registers to keep the rows' addresses in.
    UNROLL for (int i = 0; i < 4; ++i) {
      float* to = columns + u64(rows[i]) * u32(args.kv_heads * D);
      UNROLL for (int line = 0; line < 2; ++line) {
        ptx::add_if(int(rows[i]) >= 0, to + 32 * line, fours[i / 2][line][i % 2]);
      }
    }
  }

  template <bool kHasValues>
  DEVICE void start_panel(Sums& x, int panel) const {
    const auto q = shared.q.at(0, panel);
    const auto dout = shared.dout.at(0, kHasValues ? panel : 0);
    ptx::wgmma_fence();
    UNROLL for (int i = 0; i < kHeadTile / 16; ++i)
        ptx::wgmma<true>(x, shared.ds.at().rows(i), q.rows(i), i);
    UNROLL for (int i = 0; i < kHeadTile / 16 && kHasValues; ++i) {
      ptx::wgmma<true>(x, shared.p.at().rows(i), dout.rows(i), true);
    }
    ptx::wgmma_commit();
  }

  // Of two lanes that differ in `bit`, the lower one's `second` and the upper one's `first` swap.
  static DEVICE void swap(float& first, float& second, int bit) {
    const bool upper = lane() & bit;
    const float arrived = __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
    first = upper ? arrived : first;
    second = upper ? second : arrived;
  }
};

extern "C" __global__ void __launch_bounds__(3 * kWarpgroup, 1)
    differentiate_latents(const __grid_constant__ LatentBackwardArguments args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.query_pipe.init(1, 12);
    shared.weight_pipe.init(8, 4);
    shared.queue.init(12);
  }
  __syncthreads();

  const int role = warpgroup();
  if (role < 2) {
    ptx::grow_registers<208>();
    Scorer{args, shared, role}.run();
  } else {
    ptx::shrink_registers<88>();
    Scatterer{args, shared}.run();
  }
}
