// The forward step. A persistent block takes tiles of queries from a queue. One thread loads; each
// of WARPGROUPS consumers holds a slab of 64 queries of one head, and the keys stream past KEY_TILE
// at a time, last to first. With CLUSTER = 2, a pair of blocks shares its loads of K and V.
//
// The slabs that read one K/V head are numbered with their heads varying fastest, and a work item
// is a run of them. So it spans as few queries as it can, and little of it lies outside the band.
//
// With SPLIT_KV, the keys of some items are split among several blocks. With STAGE_OUT, a rounded
// output takes its queries' place in shared memory, and TMA stores it during the next item.
#include "online_softmax.cuh"
#include "queue.cuh"

using QueryTile = Tile<64, PADDED_D>;
using Queries = HeldRows<QueryTile, HOLD_Q ? PADDED_D : 0>;
using KeyTile = Tile<KEY_TILE, PADDED_D>;
using ValueTile = Tile<KEY_TILE, PADDED_DV>;

// The next item's queries must be able to arrive while an output holds a buffer.
static_assert(!STAGE_OUT || (Q_STAGES > 1 && !HOLD_Q && PADDED_DV == PADDED_D));

// One block's share of a work item. `first` and `head` are those of its first slab.
struct Share : WorkItem {
  int kv_head;

  DEVICE QuerySlab slab(const Inputs& inputs, int consumer) const {
    QuerySlab slab = {batch, first, head};
    UNROLL for (int i = 1; i < WARPGROUPS; ++i) {
      if (i <= consumer && ++slab.head == (kv_head + 1) * inputs.group) {
        slab.head -= inputs.group, slab.first += 64;
      }
    }
    return slab;
  }
};

struct Shared {
  Stages<QueryTile[WARPGROUPS], Q_STAGES> q;
  Stages<KeyTile, STAGES> k;
  Stages<ValueTile, STAGES> v;
  VisibleRows<64 * WARPGROUPS> visible;
  Pipe<Q_STAGES> q_pipe;
  Pipe<STAGES, CLUSTER> k_pipe, v_pipe;
  Mailbox mailbox;
  Queue<Share> queue;
};

// ---- The producer

DEVICE Share find_share(const Inputs& inputs, u32 index) {
  constexpr int kSlabs = CLUSTER * WARPGROUPS;
  if (index >= inputs.items) return {{-1}};
  // The producer has no registers for what the compiler would work out from the group in advance.
  u32 pinned[1] = {u32(inputs.group)};
  ptx::pin(pinned);
  const u32 id = inputs.order[index], group = pinned[0], kv_heads = inputs.heads / group;
  const u32 items = ceil_div(ceil_div(inputs.n, 64) * group, kSlabs);
  const u32 unit = id / items, kv_head = unit % kv_heads, first = id % items * kSlabs;
  const int stop = ((first + kSlabs - 1) / group + 1) * 64;
  WorkItem item = item_on(inputs, unit / kv_heads, 0, first / group * 64, stop, inputs.n);
  const u32 mine = first + (CLUSTER > 1 ? WARPGROUPS * ptx::cluster_rank() : 0);
  item.first = mine / group * 64, item.head = kv_head * group + mine % group;
  return {item, int(kv_head)};
}

#if SPLIT_KV
// Narrows `item` to one split. Splits end at whole tiles from the item's end, so they need no mask.
DEVICE void narrow(WorkItem& item, const Split& split) {
  item.end -= split.skip * KEY_TILE;
  if (split.take) item.begin = max(item.begin, item.end - split.take * KEY_TILE);
  item.inner_begin = max(item.inner_begin, item.begin);
  item.inner_end = min(item.inner_end, item.end);
  item.splits = split.splits, item.first_slot = split.first_slot, item.slot = split.slot;
}
#endif

DEVICE void produce(const ForwardArguments& args, Shared& shared) {
  const Inputs& inputs = args.inputs;
  for (u32 drawn = 0, taken = 0, q_use = 0, use = 0;;) {
    const u32 index = shared.mailbox.draw_shared(inputs, drawn++);
    Share found = find_share(inputs, index);
    if (found.exists() && found.is_empty() && args.carry == args.out)
      continue;  // The output is already right.
#if SPLIT_KV
    if (found.exists()) narrow(found, inputs.splits[index]);
#endif
    const Share& item = shared.queue.push(taken++, found);  // It need not stay in registers.
    if (!item.exists()) {
      shared.k_pipe.drain(use);
      return shared.v_pipe.drain(use);
    }
    if (item.is_empty()) continue;

    const auto load = [&](auto& pipe, auto& tiles, u32 use, auto& map, int token, int head) {
      tiles[use].load_shared(map, pipe.expect(use, sizeof(tiles[use])), item.batch, token, head);
    };
    const int kv_head = item.kv_head, count = count_tiles(item);
    NO_UNROLL for (int i = 0; i < WARPGROUPS; ++i) {
      const QuerySlab slab = item.slab(inputs, i);
      QueryTile::prefetch(inputs.q, slab.batch, slab.first, slab.head);
    }
    load(shared.k_pipe, shared.k, use, inputs.k, first_key(item, 0), kv_head);
    u64& q_full = shared.q_pipe.expect(q_use, WARPGROUPS * sizeof(QueryTile));
    NO_UNROLL for (int i = 0; i < WARPGROUPS; ++i) {
      const QuerySlab slab = item.slab(inputs, i);
      shared.q[q_use][i].load(inputs.q, q_full, slab.batch, slab.first, slab.head);
    }
    ++q_use;
    // K runs a tile ahead of V, as the consumers take them.
    NO_UNROLL for (int tile = 0; tile < count; ++tile, ++use) {
      const int key = first_key(item, tile);
      if (tile + 1 < count)
        load(shared.k_pipe, shared.k, use + 1, inputs.k, key - KEY_TILE, kv_head);
      load(shared.v_pipe, shared.v, use, inputs.v, key, kv_head);
    }
  }
}

// ---- The consumers

// Ping-pong scheduling: the consumers start their products one after another, so that one's softmax
// runs under another's products.
struct PingPong {
  int me;

  DEVICE explicit PingPong(int me) : me(me) {
    if (me == WARPGROUPS - 1) pass();
  }
  DEVICE void wait() const { ptx::named_sync(1 + me, 2 * kWarpgroup); }
  DEVICE void pass() const { ptx::named_arrive(me == WARPGROUPS - 1 ? 1 : 2 + me, 2 * kWarpgroup); }
  DEVICE void forgo() const {
    wait();
    pass();
  }
  // Waits for this consumer's other warps.
  DEVICE void gather() const { ptx::named_sync(1 + WARPGROUPS + me, kWarpgroup); }
};

// A consumer skips the tiles that its own queries do not see. With only two consumers, there are
// too few such tiles for that to pay.
constexpr bool kSkipsTiles = WARPGROUPS > 2;

struct Consumer {
  const ForwardArguments& args;
  Shared& shared;
  const PingPong ping_pong;
  u32 q_use = 0, use = 0;

  DEVICE void run() {
    for (u32 taken = 0;; ++taken) {
      const Share item = shared.queue.front(taken);
      if (!item.exists()) break;
      Output o = {};
      OnlineSoftmax softmax;
      if (args.carry) slab_of(item).prefetch_carry(args);
      if (!item.is_empty()) attend(item, softmax, o);
      const Share done = shared.queue.pop(taken);
#if SPLIT_KV
      if (done.is_split() && !merge_splits(done, softmax, o)) continue;
#endif
      const QuerySlab slab = slab_of(done);
      slab.merge(args, softmax, o);
      // Staging takes all four warps, and splits are merged by whichever warps end last.
      if (STAGE_OUT && args.write == kRounded && !done.is_empty() && !done.is_split()) {
        stage_output(slab, o);
      } else {
        slab.store(args, o);
      }
    }
    if (STAGE_OUT) ptx::bulk_wait_read();
  }

  DEVICE void stage_output(const QuerySlab& slab, const Output& o) const {
    QueryTile& tile = shared.q[q_use - 1][ping_pong.me];
    u32 pairs[PADDED_DV / 4];
    pack(pairs, o);
    ping_pong.gather();  // No warp's product still reads the queries.
    tile.store(0, pairs);
    tile.send_warp_rows(args.staged_out, slab.batch, slab.first, slab.head);
  }

  DEVICE void release_staged_output() const {
    ptx::bulk_wait_read();
    shared.q_pipe.mark_empty(q_use - 1);
  }

  DEVICE QuerySlab slab_of(const Share& item) const { return item.slab(args.inputs, ping_pong.me); }

#if SPLIT_KV
  // Each warp stores its split's result. The warp that does so last merges all splits, and returns
  // true. No warp waits for another, and the merge has a fixed order, so reruns give the same bits.
  DEVICE bool merge_splits(const WorkItem& item, OnlineSoftmax& softmax, Output& o) const {
    constexpr int kRuns = PADDED_DV / 8;  // Each is a float4 from every lane. The softmax follows.
    constexpr int kWarps = CLUSTER * WARPGROUPS * 4;
    const int block = CLUSTER > 1 ? ptx::cluster_rank() : 0;
    const int warp = (block * WARPGROUPS + ping_pong.me) * 4 + threadIdx.x % kWarpgroup / 32;
    const auto partial = [&](int slot) {
      return args.partials + (slot * kWarps + warp) * (kRuns + 1) * 32 + lane();
    };

    float4* mine = partial(item.slot);
    UNROLL for (int i = 0; i < kRuns; ++i) {
      mine[32 * i] = {o[4 * i], o[4 * i + 1], o[4 * i + 2], o[4 * i + 3]};
    }
    mine[32 * kRuns] = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0],
                        softmax.row_sum[1]};
    __threadfence();
    __syncwarp();
    u32* arrivals = args.arrivals + item.first_slot * kWarps + warp;
    const int earlier = lane() == 0 ? atomicInc(arrivals, item.splits - 1) : 0;  // Wraps to zero.
    if (uniform(earlier) != item.splits - 1) return false;
    __syncwarp();
    __threadfence();

    softmax = {};
    UNROLL for (float& x : o) x = 0;
    NO_UNROLL for (int split = 0; split < item.splits; ++split) {
      const float4* theirs = partial(item.first_slot + split);
      float state[4], weight[2];  // Two row maxima, then two row sums.
      unpack(state, __ldcg(theirs + 32 * kRuns));
      UNROLL for (int r = 0; r < 2; ++r) {
        const float row_max = fmaxf(softmax.row_max[r], state[r]);
        softmax.decay[r] = ptx::exp2(softmax.row_max[r] - finite(row_max));
        weight[r] = ptx::exp2(state[r] - finite(row_max));
        softmax.row_max[r] = row_max;
        softmax.row_sum[r] = softmax.row_sum[r] * softmax.decay[r] + state[2 + r] * weight[r];
      }
      UNROLL for (int i = 0; i < kRuns; ++i) {
        float x[4];
        unpack(x, __ldcg(theirs + 32 * i));
        UNROLL for (int j = 0; j < 4; ++j) {
          o[4 * i + j] = o[4 * i + j] * softmax.decay[half(j)] + x[j] * weight[half(j)];
        }
      }
    }
    return true;
  }
#endif

  DEVICE Queries take_queries() {
    shared.q_pipe.wait_full(q_use);
    const Queries q(shared.q[q_use][ping_pong.me], 0);
    if (HOLD_Q) {
      ptx::fence_async();  // The reads must end before TMA may overwrite the buffer.
      shared.q_pipe.mark_empty(q_use);
    }
    return q;
  }

  // Each tile's scores are formed beside the previous tile's product with V.
  DEVICE void attend(const Share& item, OnlineSoftmax& softmax, Output& o) {
    const Inputs& inputs = args.inputs;
    const Visible visible(inputs, item.batch, slab_of(item).first, inputs.n);
    const SeenTiles seen = my_tiles(item);
    const Queries q = take_queries();
    Weights p;

    const auto finish_scores = [&](Scores& s, int tile, bool is_edge, const MaskedKeys& masked) {
      shared.k_pipe.mark_empty(use);
      if (!HOLD_Q && !STAGE_OUT && tile == seen.end - 1) shared.q_pipe.mark_empty(q_use);
      const bool any_masked = masked.any();
      apply_softcap(s, inputs);
      if (is_edge) shared.visible.of(64 * ping_pong.me).hide_outside(s, first_key(item, tile));
      if (any_masked) masked.hide(s);
    };

    const auto fold = [&](int tile, bool is_edge) {
      const MaskedKeys masked(inputs, item.batch, first_key(item, tile));
      Scores s;
      shared.k_pipe.wait_full(use);
      ping_pong.wait();
      start_a_bt<D>(s, q, shared.k[use].at());
      start_values(o, p);
      ping_pong.pass();
      // Beside a held Q there are no registers for weights until the last ones have been used.
      if (HOLD_Q && !is_edge) {
        finish<0>(s);
      } else {
        finish<1>(s);
      }
      finish_scores(s, tile, is_edge, masked);

      if (!is_edge) finish_values(o);
      if (is_edge || !softmax.try_absorb(p, s, inputs.logit_scale)) {
        softmax.absorb(s, inputs.logit_scale);
        if (is_edge) finish_values(o);
        pack(p, s);
        softmax.rescale(o);
      }
      ++use;
    };

    NO_UNROLL for (int tile = 0; tile < seen.begin; ++tile) skip(tile);
    const MaskedKeys masked(inputs, item.batch, first_key(item, seen.begin));
    Scores s;
    if (seen.begin) ping_pong.forgo();  // A consumer's first product does not hold up the others.
    shared.k_pipe.wait_full(use);
    start_a_bt<D>(s, q, shared.k[use].at());
    shared.visible.keep(64 * ping_pong.me, visible);
    finish(s);
    finish_scores(s, seen.begin, true, masked);
    softmax.absorb(s, inputs.logit_scale);
    pack(p, s);
    if (STAGE_OUT && q_use) release_staged_output();
    ++use;

    // The outer loop makes two passes, so that both edges share one copy of the masked code. The
    // first takes the band's right edge and its inside, and the second takes its left edge.
    NO_UNROLL for (int tile = seen.begin + 1, edge_end = seen.inner.begin; tile < seen.end;
                   edge_end = seen.end) {
      NO_UNROLL for (; tile < edge_end; ++tile) fold(tile, true);
      NO_UNROLL for (; tile < seen.inner.end; ++tile) fold(tile, false);
    }
    start_values(o, p);
    finish_values(o);
    NO_UNROLL for (int tile = seen.end; tile < count_tiles(item); ++tile) skip(tile);
    ++q_use;
  }

  DEVICE SeenTiles my_tiles(const Share& item) const {
    if (!kSkipsTiles) return {0, count_tiles(item), inner_tiles(item)};
    const int n = args.inputs.n, first = min(slab_of(item).first, n - 1);
    return seen_tiles(item, item_on(args.inputs, item.batch, item.head, first, first + 64, n));
  }

  // Lets a tile pass that only other consumers' queries see. The ping-pong omits the first tile.
  DEVICE void skip(int tile) {
    if (tile) ping_pong.forgo();
    shared.k_pipe.wait_full(use);
    shared.k_pipe.mark_empty(use);
    shared.v_pipe.wait_full(use);
    shared.v_pipe.mark_empty(use++);
  }

  DEVICE void start_values(Output& o, const Weights& p) {
    shared.v_pipe.wait_full(use - 1);
    start_add_a_b(o, p, shared.v[use - 1].at());
  }

  DEVICE void finish_values(Output& o) {
    finish(o);
    shared.v_pipe.mark_empty(use - 1);
  }
};

// A thread of each warpgroup starts with an equal share of the registers. The producer gives up all
// that it can, which is less if it both draws its own items and splits them.
constexpr int kRegisters = 512 / (WARPGROUPS + 1) / 8 * 8 * (WARPGROUPS + 1);
constexpr int kProducerRegisters = WARPGROUPS > 2 || (SPLIT_KV && CLUSTER == 1) ? 32 : 24;
constexpr int kConsumerRegisters = (kRegisters - kProducerRegisters) / WARPGROUPS / 8 * 8;

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__((WARPGROUPS + 1) * kWarpgroup, 1)
    fold_keys(const __grid_constant__ ForwardArguments args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.q_pipe.init(1, 4 * WARPGROUPS);
    shared.k_pipe.init(1, 4 * WARPGROUPS);
    shared.v_pipe.init(1, 4 * WARPGROUPS);
    shared.queue.init(4 * WARPGROUPS);
    shared.mailbox.pipe.init(1, 1);
  }
  sync_cluster();

  const int role = warpgroup();
  if (role == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    if (is_first_warp() && ptx::elect()) produce(args, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer{args, shared, PingPong(role - 1)}.run();
  }
}
