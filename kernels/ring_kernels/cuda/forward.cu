// The forward step. A persistent block takes tiles of queries from a queue. One thread loads; each
// of WARPGROUPS consumers holds 64 queries, and the keys stream past STEP at a time, last to first.
// With ACROSS_HEADS, the consumers hold the same queries of different heads, so that less of a tile
// lies outside the band. With CLUSTER = 2, a pair of blocks takes the same queries of twice the
// heads, and shares its loads of K and V.
#include "work.cuh"

constexpr int kHeads = ACROSS_HEADS ? WARPGROUPS : 1, kRows = 64 * WARPGROUPS / kHeads;

struct Arguments {
  Step step;
  const float* carry;  // Null for zeros.
  void* out;
  float* lse;
  int carries_lse;
  Write write;
};

static_assert(sizeof(Arguments) == 576, "Keep `_FORWARD` in `__init__.py` in step.");

using QueryTile = Tile<64, PADDED_D>;
using KeyTile = Tile<STEP, PADDED_D>;
using ValueTile = Tile<STEP, PADDED_DV>;

struct Shared {
  Stages<QueryTile[WARPGROUPS], Q_STAGES> q;
  Stages<KeyTile, STAGES> k;
  Stages<ValueTile, STAGES> v;
  VisibleRows<64 * WARPGROUPS> visible;
  Pipe<Q_STAGES> q_pipe;
  Pipe<STAGES, CLUSTER> k_pipe, v_pipe;
  Mailbox mailbox;
  Queue<Work> queue;
};

DEVICE int first_query(const Work& work, int consumer) {
  return work.first + consumer / kHeads * 64;
}
DEVICE int query_head(const Work& work, int consumer) { return work.head + consumer % kHeads; }
DEVICE int first_key(const Work& work, int tile) { return work.end - (tile + 1) * STEP; }
DEVICE int count_tiles(const Work& work) { return ceil_div(work.end - work.begin, STEP); }

// ---- The producer

DEVICE void produce(const Arguments& args, Shared& shared) {
  const Step& step = args.step;
  for (u32 drawn = 0, taken = 0, q_use = 0, use = 0;;) {
    const u32 index = shared.mailbox.draw_shared(step, drawn++);
    Work work = find_work<kRows>(step, index, step.n, u32(step.heads) / (CLUSTER * kHeads));
    work.head = kHeads * (CLUSTER > 1 ? CLUSTER * work.head + ptx::cluster_rank() : work.head);
    if (work.exists() && work.is_empty() && args.carry == args.out) continue;  // Nothing to change.
    shared.queue.push(taken++, work);
    if (!work.exists()) {
      shared.k_pipe.drain(use);
      return shared.v_pipe.drain(use);
    }
    if (work.is_empty()) continue;

    const auto load = [&](auto& pipe, auto& tiles, u32 use, auto& map, int token, int head) {
      tiles[use].load_shared(map, pipe.expect(use, sizeof(tiles[use])), work.batch, token, head);
    };
    const int kv_head = u32(work.head) / step.group, count = count_tiles(work);
    UNROLL for (int i = 0; i < WARPGROUPS; ++i) {
      QueryTile::prefetch(step.q, work.batch, first_query(work, i), query_head(work, i));
    }
    load(shared.k_pipe, shared.k, use, step.k, first_key(work, 0), kv_head);
    u64& q_full = shared.q_pipe.expect(q_use, WARPGROUPS * sizeof(QueryTile));
    UNROLL for (int i = 0; i < WARPGROUPS; ++i) {
      shared.q[q_use][i].load(step.q, q_full, work.batch, first_query(work, i),
                              query_head(work, i));
    }
    ++q_use;
    // K runs a tile ahead of V, as the consumers take them.
    NO_UNROLL for (int tile = 0; tile < count; ++tile, ++use) {
      const int key = first_key(work, tile);
      if (tile + 1 < count) load(shared.k_pipe, shared.k, use + 1, step.k, key - STEP, kv_head);
      load(shared.v_pipe, shared.v, use, step.v, key, kv_head);
    }
  }
}

// ---- The consumers

using Scores = float[STEP / 2];
using Weights = u32[STEP / 4];
using Output = float[PADDED_DV / 2];

// 0 in place of an empty row's -inf, so that subtracting it gives no NaN.
DEVICE float finite(float logit) { return logit == -INFINITY ? 0 : logit; }

// Over the four lanes that share a row.
DEVICE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// The running softmax of a thread's two rows.
struct Softmax {
  // `top` follows the largest logit only when that passes it by `kSlack`. Weights then stay within
  // fp16's range, and most tiles need neither rescale the output nor find their largest logit.
  static constexpr float kSlack = 12, kLargestWeight = 4000;  // Just under 2^kSlack.

  float top[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // Of exp2(logit - top), over this thread's columns.
  float decay[2];       // What the last move of `top` multiplies earlier sums by.

  // Turns scores into weights.
  DEVICE void absorb(Scores& s, float logit_scale) {
    float largest[2] = {-INFINITY, -INFINITY};
    UNROLL for (int i = 0; i < STEP / 2; ++i) largest[half(i)] = fmaxf(largest[half(i)], s[i]);
    UNROLL for (int r = 0; r < 2; ++r) {
      const float logit = logit_scale * row_max(largest[r]);
      const bool moves = logit > top[r] + kSlack;
      decay[r] = moves ? ptx::exp2(top[r] - logit) : 1;
      top[r] = moves ? logit : top[r];
    }
    float sum[2];
    weigh(s, sum, s, logit_scale, {finite(top[0]), finite(top[1])});
    UNROLL for (int r = 0; r < 2; ++r) total[r] = fmaf(total[r], decay[r], sum[r]);
  }

  // The same bits as from `absorb`, if that would leave `top` alone. Returns false if it might not.
  DEVICE bool try_absorb(Weights& p, const Scores& s, float logit_scale) {
    Scores weights;
    float sum[2];
    weigh(weights, sum, s, logit_scale, top);
    pack(p, weights);
    if (!__all_sync(kAllLanes, sum[0] < kLargestWeight && sum[1] < kLargestWeight)) return false;
    UNROLL for (int r = 0; r < 2; ++r) total[r] += sum[r];
    return true;
  }

  DEVICE void rescale(Output& o) const {
    if (!__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) return;
    UNROLL for (int i = 0; i < PADDED_DV / 2; ++i) o[i] *= decay[half(i)];
  }

  static DEVICE void weigh(Scores& weights, float (&sum)[2], const Scores& s, float logit_scale,
                           const float (&shift)[2]) {
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      weights[i] = ptx::exp2(s[i] * logit_scale - shift[half(i)]);
      sum[half(i)] = column(i) ? sum[half(i)] + weights[i] : weights[i];
    }
  }
};

// The key mask of one tile. Bit w of lane l says that key 32 w + l is padding.
struct Padding {
  u32 bits = 0;

  DEVICE Padding(const Step& step, int batch, int first) {
    const u8* counts = step.key_mask + i64(batch) * step.m;
    UNROLL for (int w = 0; 32 * w < STEP; ++w) {
      const int key = first + min(32 * w + lane(), STEP - 1);
      if (KEY_MASK) bits |= u32(!counts[max(key, 0)]) << w;
    }
  }

  DEVICE bool any() const { return KEY_MASK && __any_sync(kAllLanes, bits); }

  DEVICE void hide(Scores& s) const {
    u32 word;
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      if (i % 16 == 0) word = __ballot_sync(kAllLanes, bits >> i / 16 & 1) >> fragment_column();
      if (word >> column(i) % 32 & 1) s[i] = -INFINITY;
    }
  }
};

// The consumers start their products in turn, so that one's softmax runs under another's products.
struct Turns {
  int me;

  DEVICE explicit Turns(int me) : me(me) {
    if (me == WARPGROUPS - 1) pass();
  }
  DEVICE void wait() const { ptx::named_sync(1 + me, 2 * kWarpgroup); }
  DEVICE void pass() const { ptx::named_arrive(me == WARPGROUPS - 1 ? 1 : 2 + me, 2 * kWarpgroup); }
};

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const Turns turns;
  u32 q_use = 0, use = 0;

  DEVICE void run() {
    for (u32 taken = 0;; ++taken) {
      const Work work = shared.queue.front(taken);
      if (!work.exists()) return;
      Output o = {};
      Softmax softmax;
      if (args.carry) prefetch_carry(work);
      if (!work.is_empty()) attend(work, softmax, o);
      merge_and_store(shared.queue.pop(taken), softmax, o);
    }
  }

  // Q as an operand: in registers where they have room, which spares shared memory's bandwidth.
  DEVICE auto take_queries() {
    shared.q_pipe.wait_full(q_use);
    if constexpr (HOLD_Q) {
      Held<PADDED_D> q;
      shared.q[q_use][turns.me].fetch(0, q.pairs);
      ptx::fence_async();  // Before TMA may overwrite what was just read.
      shared.q_pipe.mark_empty(q_use);
      return q;
    } else {
      return shared.q[q_use][turns.me].at();
    }
  }

  // Each tile's scores are formed beside the previous tile's product with V.
  DEVICE void attend(const Work& work, Softmax& softmax, Output& o) {
    const Step& step = args.step;
    const auto q = take_queries();
    const int count = count_tiles(work);
    Weights p;

    const auto finish_scores = [&](Scores& s, int tile, bool is_edge, const Padding& padding) {
      shared.k_pipe.mark_empty(use);
      if (!HOLD_Q && tile == count - 1) shared.q_pipe.mark_empty(q_use);
      const bool is_padded = padding.any();
      apply_softcap(s, step);
      if (is_edge) shared.visible.of(64 * turns.me).hide_outside(s, first_key(work, tile));
      if (is_padded) padding.hide(s);
    };

    const auto fold = [&](int tile, bool is_edge) {
      const Padding padding(step, work.batch, first_key(work, tile));
      Scores s;
      shared.k_pipe.wait_full(use);
      turns.wait();
      start_a_bt<D>(s, q, shared.k[use].at());
      start_values(o, p);
      turns.pass();
      // Beside a held Q there are no registers for weights until the last ones have been used.
      HOLD_Q && !is_edge ? finish<0>(s) : finish<1>(s);
      finish_scores(s, tile, is_edge, padding);

      const bool hopeful = !is_edge && PADDED_DV < 256;  // At 256, trying twice would spill.
      if (hopeful) finish_values(o);
      if (!hopeful || !softmax.try_absorb(p, s, step.logit_scale)) {
        softmax.absorb(s, step.logit_scale);
        if (!hopeful) finish_values(o);
        pack(p, s);
        softmax.rescale(o);
      }
      ++use;
    };

    const Visible visible(step, work.batch, first_query(work, turns.me), step.n);
    const Padding padding(step, work.batch, first_key(work, 0));
    Scores s;
    shared.k_pipe.wait_full(use);
    start_a_bt<D>(s, q, shared.k[use].at());
    shared.visible.keep(64 * turns.me, visible);
    finish(s);
    finish_scores(s, 0, true, padding);
    softmax.absorb(s, step.logit_scale);
    pack(p, s);
    ++use;

    // The band's right edge, its inside, then its left edge, in two copies of the loop.
    const int inner_begin = min(ceil_div(work.end - work.inner_end, STEP), count);
    const int inner_end = (work.end - work.inner_begin) / STEP;
    NO_UNROLL for (int tile = 1, edge_end = inner_begin; tile < count; edge_end = count) {
      NO_UNROLL for (; tile < edge_end; ++tile) fold(tile, true);
      NO_UNROLL for (; tile < inner_end; ++tile) fold(tile, false);
    }
    start_values(o, p);
    finish_values(o);
    ++q_use;
  }

  DEVICE void start_values(Output& o, const Weights& p) {
    shared.v_pipe.wait_full(use - 1);
    start_add_a_b(o, p, shared.v[use - 1].at());
  }

  DEVICE void finish_values(Output& o) {
    finish(o);
    shared.v_pipe.mark_empty(use - 1);
  }

  // Normalises. The carry counts as one more logit.
  DEVICE void merge_and_store(const Work& work, const Softmax& softmax, Output& o) {
    const Step& step = args.step;
    const GlobalRows<DV> rows = output_rows(work);
    float* lse = args.lse + (i64(work.batch) * step.heads + query_head(work, turns.me)) * step.n +
                 first_query(work, turns.me) + fragment_row();
    float share[2], old_share[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float old = args.carries_lse && rows.exists[r] ? lse[8 * r] * kLog2E : -INFINITY;
      const float top = fmaxf(softmax.top[r], old);
      share[r] = ptx::exp2(softmax.top[r] - finite(top));
      old_share[r] = ptx::exp2(old - finite(top));
      // The shuffles also keep the write below behind every lane's read of `old`.
      const float total = old_share[r] + row_sum(softmax.total[r] * share[r]);
      const float inverse = total == 0 ? 0 : __fdividef(1, total);
      share[r] *= inverse;
      old_share[r] *= inverse;
      if (rows.exists[r] && lane() % 4 == 0) lse[8 * r] = (top + __log2f(total)) * (1 / kLog2E);
    }
    UNROLL for (int i = 0; i < PADDED_DV / 2; ++i) o[i] *= share[half(i)];
    if (args.carry) rows.add_to(o, args.carry, old_share);
    args.write == kRounded ? rows.write(args.out, kRounded, o) : rows.write(args.out, kFloat, o);
  }

  DEVICE void prefetch_carry(const Work& work) const {
    const GlobalRows<DV> rows = output_rows(work);
    UNROLL for (int r = 0; r < 2; ++r) {
      for (int at = lane() % 4 * 32; at < DV && rows.exists[r]; at += 128) {
        ptx::prefetch(args.carry + rows.offset[r] + at);
      }
    }
  }

  DEVICE GlobalRows<DV> output_rows(const Work& work) const {
    return {work.batch, first_query(work, turns.me), query_head(work, turns.me), args.step.n,
            args.step.heads};
  }
};

extern "C" __global__ void
#if CLUSTER > 1
__cluster_dims__(CLUSTER)
#endif
    __launch_bounds__((WARPGROUPS + 1) * kWarpgroup, 1)
        fold_keys(const __grid_constant__ Arguments args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.q_pipe.init(1, 4 * WARPGROUPS);
    shared.k_pipe.init(1, 4 * WARPGROUPS);
    shared.v_pipe.init(1, 4 * WARPGROUPS);
    shared.queue.init(4 * WARPGROUPS);
    shared.mailbox.pipe.init(1, 1);
  }
  CLUSTER > 1 ? ptx::cluster_sync() : __syncthreads();

  const int role = warpgroup();
  if (role == 0) {
    ptx::shrink_registers<WARPGROUPS == 2 ? 24 : 32>();
    if (is_first_warp() && ptx::elect()) produce(args, shared);
  } else {
    ptx::grow_registers<WARPGROUPS == 2 ? 240 : 160>();
    Consumer{args, shared, Turns(role - 1)}.run();
  }
}
