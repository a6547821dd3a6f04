// The forward step. A persistent block takes tiles of queries from a queue. One thread loads; each
// of WARPGROUPS consumers holds 64 queries, and the keys stream past STEP at a time, last to first.
#include "tiles.cuh"

constexpr int kRows = 64 * WARPGROUPS;

struct Arguments {
  Step step;
  const float* carry;  // Null for zeros.
  void* out;
  float* lse;
  int carries_lse;
  Write write;
};

using QueryTile = Tile<kRows, PADDED_D>;
using KeyTile = Tile<STEP, PADDED_D>;
using ValueTile = Tile<STEP, PADDED_DV>;

struct Shared {
  Stages<QueryTile, Q_STAGES> q;
  Stages<KeyTile, STAGES> k;
  Stages<ValueTile, STAGES> v;
  Pipe<Q_STAGES> q_pipe;
  Pipe<STAGES, CLUSTER> k_pipe, v_pipe;
  Mailbox mailbox;
  Queue<Work> queue;
};

DEVICE int first_key(const Work& work, int tile) { return work.end - (tile + 1) * STEP; }
DEVICE int count_tiles(const Work& work) { return ceil_div(work.end - work.begin, STEP); }

// ---- The producer

DEVICE void produce(const Arguments& args, Shared& shared) {
  const Step& step = args.step;
  for (u32 drawn = 0, taken = 0, q_use = 0, use = 0;;) {
    const u32 index = shared.mailbox.draw_shared(step, drawn++);
    Work work = find_work<kRows>(step, index, step.n, u32(step.heads) / CLUSTER);
    if (CLUSTER > 1) work.head = CLUSTER * work.head + ptx::cluster_rank();
    if (work.exists() && work.is_empty() && args.carry == args.out) continue;
    shared.queue.push(taken++, work);
    if (!work.exists()) return shared.v_pipe.drain(use), shared.k_pipe.drain(use);
    if (work.is_empty()) continue;

    const auto load = [&](auto& pipe, auto& tiles, u32 use, auto& map, int token, int head) {
      tiles[use].load_shared(map, pipe.expect(use, sizeof(tiles[use])), work.batch, token, head);
    };
    const int kv_head = u32(work.head) / step.group, count = count_tiles(work);
    QueryTile::prefetch(step.q, work.batch, work.first, work.head);
    load(shared.k_pipe, shared.k, use, step.k, first_key(work, 0), kv_head);
    shared.q[q_use].load(step.q, shared.q_pipe.expect(q_use, sizeof(QueryTile)), work.batch,
                         work.first, work.head);
    ++q_use;
    NO_UNROLL for (int tile = 0; tile < count;
                   ++tile, ++use) {  // K runs a tile ahead, as it is used.
      const int key = first_key(work, tile);
      if (tile + 1 < count) load(shared.k_pipe, shared.k, use + 1, step.k, key - STEP, kv_head);
      load(shared.v_pipe, shared.v, use, step.v, key, kv_head);
    }
  }
}

// ---- The consumers

// 0 in place of an empty row's -inf, so that subtracting it gives no NaN.
DEVICE float finite(float logit) { return logit == -INFINITY ? 0 : logit; }

template <class Combine>
DEVICE float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(kAllLanes, x, 1));
  return combine(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// The running softmax of a thread's two rows.
struct Softmax {
  // `top` follows the largest logit only when that passes it by this much. Weights then stay under
  // 2^12, which fp16 holds, and most tiles need not rescale the output.
  static constexpr float kSlack = 12, kLimit = 4000;

  float top[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // Of exp2(logit - top), over this thread's columns.
  float decay[2];       // What the last tile multiplies earlier sums by.

  // Turns scores into weights.
  DEVICE void absorb(float (&s)[STEP / 2], float logit_scale) {
    float largest[2] = {-INFINITY, -INFINITY}, shift[2];
    UNROLL for (int i = 0; i < STEP / 2; ++i) largest[half(i)] = fmaxf(largest[half(i)], s[i]);
    UNROLL for (int r = 0; r < 2; ++r) {
      const float logit =
          logit_scale * across_row(largest[r], [](float a, float b) { return fmaxf(a, b); });
      const bool moves = logit > top[r] + kSlack;
      decay[r] = moves ? ptx::exp2(top[r] - logit) : 1;
      top[r] = moves ? logit : top[r];
      shift[r] = finite(top[r]);
      total[r] *= decay[r];
    }
    float sum[2];
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      s[i] = ptx::exp2(s[i] * logit_scale - shift[half(i)]);
      sum[half(i)] = column(i) ? sum[half(i)] + s[i] : s[i];
    }
    UNROLL for (int r = 0; r < 2; ++r) total[r] = __fadd_rn(total[r], sum[r]);
  }

  // The same without finding the largest logit, as long as the weights stay small under the old
  // `top`. Returns false, and changes only `p`, if they do not.
  DEVICE bool try_absorb(u32 (&p)[STEP / 4], const float (&s)[STEP / 2], float logit_scale) {
    float weights[STEP / 2], sum[2];
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      weights[i] = ptx::exp2(s[i] * logit_scale - top[half(i)]);
      sum[half(i)] = column(i) ? sum[half(i)] + weights[i] : weights[i];
    }
    pack(p, weights);
    // A sum within the limit means that `absorb` would not have moved `top` either.
    if (!__all_sync(kAllLanes, sum[0] < kLimit && sum[1] < kLimit)) return false;
    UNROLL for (int r = 0; r < 2; ++r) total[r] += sum[r];
    return true;
  }

  DEVICE void rescale(float (&o)[PADDED_DV / 2]) const {
    if (!__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) return;
    UNROLL for (int i = 0; i < PADDED_DV / 2; ++i) o[i] *= decay[half(i)];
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

  DEVICE void hide(float (&s)[STEP / 2]) const {
    if (!__any_sync(kAllLanes, bits)) return;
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
      float o[PADDED_DV / 2] = {};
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
      shared.q[q_use].fetch(64 * turns.me, q.pairs);
      shared.q_pipe.mark_empty(q_use);
      return q;
    } else {
      return shared.q[q_use].at(64 * turns.me);
    }
  }

  // Each tile's scores are formed beside the previous tile's product with V.
  DEVICE void attend(const Work& work, Softmax& softmax, float (&o)[PADDED_DV / 2]) {
    const Step& step = args.step;
    const Visible visible(step, work.batch, first_query(work), step.n);
    const auto q = take_queries();
    const int count = count_tiles(work);
    u32 p[STEP / 4];

    const auto fold = [&](int tile, bool is_edge, bool is_first) {
      const Padding padding(step, work.batch, first_key(work, tile));
      float s[STEP / 2];
      shared.k_pipe.wait_full(use);
      if (!is_first) turns.wait();
      start_a_bt<D>(s, q, shared.k[use].at());
      if (!is_first) start_values(o, p);
      if (!is_first) turns.pass();

      is_first ? finish<0>(s) : finish<1>(s);
      shared.k_pipe.mark_empty(use);
      if (!HOLD_Q && tile == count - 1) shared.q_pipe.mark_empty(q_use);
      apply_softcap(s, step);
      if (is_edge) visible.hide_outside(s, first_key(work, tile));
      if (KEY_MASK) padding.hide(s);
      if (LAZY && !is_edge) {
        finish_values(o);
        if (!softmax.try_absorb(p, s, step.logit_scale)) {
          softmax.absorb(s, step.logit_scale);
          pack(p, s);
          softmax.rescale(o);
        }
      } else {
        softmax.absorb(s, step.logit_scale);

        if (!is_first) finish_values(o);
        pack(p, s);
        if (!is_first) softmax.rescale(o);
      }
      ++use;
    };

    fold(0, true, true);
    // The band's right edge, its inside, then its left edge, in two copies of the loop.
    const int inside = (work.end - work.inner_begin) / STEP;
    int edge = min(ceil_div(work.end - work.inner_end, STEP), count);
    NO_UNROLL for (int tile = 1; tile < count; edge = count) {
      NO_UNROLL for (; tile < edge; ++tile) fold(tile, true, false);
      NO_UNROLL for (; tile < inside; ++tile) fold(tile, false, false);
    }
    start_values(o, p);
    finish_values(o);
    ++q_use;
  }

  DEVICE void start_values(float (&o)[PADDED_DV / 2], const u32 (&p)[STEP / 4]) {
    shared.v_pipe.wait_full(use - 1);
    start_add_a_b(o, p, shared.v[use - 1].at());
  }

  DEVICE void finish_values(float (&o)[PADDED_DV / 2]) {
    finish(o);
    shared.v_pipe.mark_empty(use - 1);
  }

  // Normalises. The carry counts as one more logit.
  DEVICE void merge_and_store(const Work& work, const Softmax& softmax, float (&o)[PADDED_DV / 2]) {
    const Step& step = args.step;
    const GlobalRows<DV> rows = output_rows(work);
    float* lse = args.lse + (i64(work.batch) * step.heads + work.head) * step.n +
                 first_query(work) + fragment_row();
    float share[2], old_share[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float old = args.carries_lse && rows.exists[r] ? lse[8 * r] * kLog2E : -INFINITY;
      const float top = fmaxf(softmax.top[r], old);
      share[r] = ptx::exp2(softmax.top[r] - finite(top));
      old_share[r] = ptx::exp2(old - finite(top));
      // The shuffles also keep the write below behind every lane's read of `old`.
      const float total = old_share[r] + across_row(softmax.total[r] * share[r],
                                                    [](float a, float b) { return a + b; });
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

  DEVICE int first_query(const Work& work) const { return work.first + 64 * turns.me; }

  DEVICE GlobalRows<DV> output_rows(const Work& work) const {
    return {work.batch, first_query(work), work.head, args.step.n, args.step.heads};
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
