// The forward pass of attention over selected latents. Each of four warpgroups has one role:
//
// - The producer gathers tiles of keys.
// - The scorer forms S and the online softmax, and leaves P in shared memory.
// - Two adders each hold half of the output's columns, and add P V to them.
//
// The tensor cores alternate between one tile's S and the previous tile's P V, which hides the
// softmax. The kernel then runs at the GPU's power limit.
#include "latents.cuh"
#include "online_softmax.cuh"

struct LatentForwardArguments {
  LatentInputs inputs;
  const float* sinks;  // One for each head, or null.
  u16* out;
  float* lse;
};

// A tile stays in shared memory for two turns, and the next must be on its way meanwhile. To make
// room for almost three, most of Q stays in registers, and tiles come and go in quarters of V.
constexpr int kQuarter = DV / 4, kHeld = 3 * kQuarter, kSlots = kHasRope ? 11 : 12;
using Quarter = Tile<64, kQuarter>;

struct Shared {
  Quarter slots[kSlots];         // A ring, through which the held columns of Q pass as well.
  Tile<kHeadTile, D - kHeld> q;  // The other columns.
#if D > DV
  Tile<KEY_TILE, 64> rope;
#endif
  Stages<WeightTile, 2> p;
  // What the output is multiplied by before P V is added, and after an item's last tile.
  Stages<float2[kHeadTile / 2], 2> decays, shares;
  u64 slot_empty[kSlots], rope_empty, q_full;
  Stages<u64, 2> held_full;
  Stages<u64, 4> head_full, tail_full;  // A tile's first three quarters, and the rest.
  Pipe<2> p_pipe;
  Queue<QueryItem> queue;
};

// A place in the ring of slots. Every role passes all of them.
struct Cursor {
  u32 slot = 0, lap = 0;

  DEVICE u32 ahead(int slots) const { return slot + slots - (slot + slots < kSlots ? 0 : kSlots); }
  DEVICE void advance(int slots) {
    lap ^= slot + slots >= kSlots;
    slot = ahead(slots);
  }
};

// One arrival for the warp.
DEVICE void arrive(u64& barrier) {
  __syncwarp();
  ptx::mbarrier_arrive_if(lane() == 0, barrier);
}

// Loads an item's heads from `column` on, as one arrival at `full`. One thread calls this.
template <class Part>
DEVICE void load_heads(Part& part, int column, const LatentInputs& inputs, const QueryItem& item,
                       u64& full) {
  ptx::mbarrier_expect(full, sizeof(Part));
  UNROLL for (int i = 0; i < Part::kPanels; ++i) {
    ptx::tma_load(part.panels[i], inputs.q, full, column + 64 * i, item.head, item.query,
                  item.batch);
  }
}

// The index of a thread's two rows among the decays and the shares.
DEVICE int row_pair() { return threadIdx.x % kWarpgroup / 4; }

DEVICE void produce(const LatentInputs& inputs, Shared& shared) {
  Cursor cursor;
  const auto next_slot = [&]() -> Quarter& {
    Quarter& slot = shared.slots[cursor.slot];
    ptx::mbarrier_wait(shared.slot_empty[cursor.slot], cursor.lap ^ 1);
    cursor.advance(1);
    return slot;
  };

  NO_UNROLL for (u32 taken = 0, use = 0;; ++taken) {
    if (threadIdx.x == 0) {
      const QueryItem& item = shared.queue.push(taken, QueryItem::draw(inputs));
      if (item.exists()) QueryTile::prefetch(inputs.q, item.batch, item.head, item.query);
    }
    __syncwarp();
    const QueryItem item = shared.queue.pop(taken);
    if (!item.exists()) break;
    Gatherer<4> gatherer(inputs, item, 0);
    gatherer.look_up(0);

    NO_UNROLL for (int column = 0; column < kHeld; column += kQuarter) {
      Quarter& slot = next_slot();
      if (threadIdx.x == 0) load_heads(slot, column, inputs, item, shared.held_full[taken]);
      __syncwarp();
    }
    arrive(shared.held_full[taken]);  // Or a slow warp could miss a whole use of those slots.

    NO_UNROLL for (int left = item.tiles(); left; ++use) {
      UNROLL for (int column = 0; column < 3 * kQuarter; column += kQuarter) {
        gatherer.copy(inputs, next_slot(), 0, column);
      }
      ptx::mbarrier_arrive_after_copies(shared.head_full[use]);
      const Gatherer<4> last = gatherer;
      if (--left) gatherer.look_up_next();  // The answer comes during the waits below.
#if D > DV
      ptx::mbarrier_wait(shared.rope_empty, ~use & 1);
      last.copy(inputs, shared.rope, 0, DV);
#endif
      last.copy(inputs, next_slot(), 0, 3 * kQuarter);
      ptx::mbarrier_arrive_after_copies(shared.tail_full[use]);
    }
  }
  ptx::wait_for_copies();
}

struct Scorer {
  using Held = u32[kHeld / kQuarter][kQuarter / 4];

  const LatentForwardArguments& args;
  Shared& shared;
  Cursor cursor;
  u32 use = 0;

  DEVICE void run() {
    const LatentInputs& inputs = args.inputs;
    load_queries(0);
    NO_UNROLL for (u32 taken = 0; shared.queue.front(taken).exists(); ++taken) {
      int left = shared.queue.front(taken).count;
      Held held;
      hold_queries(held, taken);
      OnlineSoftmax softmax;
      bool withheld = false;
      NO_UNROLL do {
        const bool is_last = left <= KEY_TILE;
        Scores s;
        form_scores(s, held, taken, withheld);
        if (is_last) {
          ptx::named_sync(1, kWarpgroup);  // No warp still reads the queries.
          load_queries(taken + 1);
          UNROLL for (int i = 0; i < KEY_TILE / 2; ++i) {
            if (column(i) >= left - fragment_column()) s[i] = -INFINITY;
          }
        }
        softmax.absorb(s, inputs.logit_scale);
        Weights p;
        pack(p, s);
        shared.p_pipe.wait_empty(use);
        shared.p[use].store(0, p);
        if (lane() % 4 == 0) shared.decays[use][row_pair()] = {softmax.decay[0], softmax.decay[1]};
        if (is_last) normalise(shared.queue.pop(taken), softmax);
        ptx::fence_async();
        withheld = !is_last;
        __syncwarp();
        publish_if(!withheld, use++);
      }
      while ((left -= KEY_TILE) > 0);
    }
  }

  DEVICE void publish_if(bool wanted, u32 use) const {
    ptx::mbarrier_arrive_if(wanted && lane() == 0, shared.p_pipe.full[use % 2]);
  }

  DEVICE void hold_queries(Held& held, u32 taken) {
    ptx::mbarrier_wait(shared.held_full[taken], taken / 2 & 1);
    UNROLL for (int i = 0; i < 3; ++i) shared.slots[cursor.ahead(i)].fetch(0, held[i]);
    ptx::fence_async();  // The reads must end before TMA may overwrite the slots.
    UNROLL for (int i = 0; i < 3; ++i) arrive(shared.slot_empty[cursor.ahead(i)]);
    cursor.advance(3);
  }

  // The previous tile's P is `withheld` from the adders until these products have been issued.
  // Otherwise both would share the tensor cores, end together, and leave them idle in the softmax.
  DEVICE void form_scores(Scores& s, const Held& held, u32 taken, bool withheld) {
    ptx::mbarrier_wait(shared.head_full[use], use / 4 & 1);
    ptx::wgmma_fence();
    UNROLL for (int quarter = 0; quarter < 3; ++quarter) {
      const auto k = shared.slots[cursor.ahead(quarter)].at();
      UNROLL for (int i = 0; i < kQuarter / 16; ++i) {
        ptx::wgmma<false>(s, held[quarter] + 4 * i, k.columns(i), quarter || i);
      }
    }
    ptx::mbarrier_wait(shared.q_full, taken & 1);
    ptx::mbarrier_wait(shared.tail_full[use], use / 4 & 1);
    ptx::wgmma_fence();
    const auto q = shared.q.at();
    const auto k = shared.slots[cursor.ahead(3)].at();
#if D > DV
    UNROLL for (int i = 0; i < 4; ++i) {
      ptx::wgmma<false>(s, q.columns(kQuarter / 16 + i), shared.rope.at().columns(i), true);
    }
#endif
    UNROLL for (int i = 0; i < kQuarter / 16; ++i) {
      ptx::wgmma<false>(s, q.columns(i), k.columns(i), true);
    }
    ptx::wgmma_commit();
    publish_if(withheld, use - 1);
    finish(s);
    if (kHasRope) arrive(shared.rope_empty);
    cursor.advance(4);
  }

  // Stores the log-sum-exp, and what turns the adders' sums into the output.
  DEVICE void normalise(const QueryItem& item, const OnlineSoftmax& softmax) const {
    float share[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = fragment_row() + 8 * r;
      const bool exists = item.head + row < item.end_head;
      const float sink = args.sinks && exists ? args.sinks[item.head + row] * kLog2E : -INFINITY;
      const float own = softmax.largest_logit(r, args.inputs.logit_scale);
      const float row_max = fmaxf(own, sink);
      share[r] = ptx::exp2(own - finite(row_max));
      const float row_sum =
          ptx::exp2(sink - finite(row_max)) + quad_sum(softmax.row_sum[r] * share[r]);
      share[r] *= row_sum == 0 ? 0 : __fdividef(1, row_sum);
      if (exists && lane() % 4 == 0) {
        args.lse[item.statistic(args.inputs, row)] = (row_max + __log2f(row_sum)) * (1 / kLog2E);
      }
    }
    if (lane() % 4 == 0) shared.shares[use][row_pair()] = {share[0], share[1]};
  }

  // Starts to load the columns of an item's Q that stay in shared memory.
  DEVICE void load_queries(u32 taken) const {
    const QueryItem item = shared.queue.front(taken);
    if (item.exists() && uniform(threadIdx.x / 32) % 4 == 0 && ptx::elect()) {
      load_heads(shared.q, kHeld, args.inputs, item, shared.q_full);
    }
    __syncwarp();
  }
};

// Adder `me` holds the quarters `me` and `me + 2` of the output.
DEVICE void add_values(const LatentForwardArguments& args, Shared& shared, int me) {
  const LatentInputs& inputs = args.inputs;
  Cursor cursor;
  NO_UNROLL for (u32 taken = 0, use = 0; shared.queue.front(taken).exists(); ++taken) {
    float o[2][kQuarter / 2] = {};
    const auto multiply = [&](float2 factor) {
      UNROLL for (auto& part : o) {
        UNROLL for (int i = 0; i < kQuarter / 2; ++i) part[i] *= half(i) ? factor.y : factor.x;
      }
    };
    cursor.advance(3);
    NO_UNROLL for (int left = shared.queue.front(taken).tiles(); left; --left) {
      shared.p_pipe.wait_full(use);
      const float2 decay = shared.decays[use][row_pair()];
      if (__any_sync(kAllLanes, decay.x != 1 || decay.y != 1)) multiply(decay);
      ptx::pin(o[0]);
      ptx::pin(o[1]);
      ptx::wgmma_fence();
      UNROLL for (int i = 0; i < 2; ++i) {
        issue_add_a_b(o[i], shared.p[use].at(), shared.slots[cursor.ahead(me + 2 * i)].at());
        ptx::wgmma_commit();
      }
      finish<1>(o[0]);
      arrive(shared.slot_empty[cursor.ahead(me)]);
      finish(o[1]);
      arrive(shared.slot_empty[cursor.ahead(me + 2)]);
      cursor.advance(4);
      if (left == 1) multiply(shared.shares[use][row_pair()]);
      shared.p_pipe.mark_empty(use++);
    }
    const QueryItem item = shared.queue.pop(taken);
    UNROLL for (int i = 0; i < 2; ++i) {
      item.head_rows<kQuarter>(inputs, DV, (me + 2 * i) * kQuarter).write(args.out, kRounded, o[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(4 * kWarpgroup, 1)
    attend_latents(const __grid_constant__ LatentForwardArguments args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(shared.q_full, 1);
    ptx::mbarrier_init(shared.rope_empty, 4);
    UNROLL for (u64& empty : shared.slot_empty) ptx::mbarrier_init(empty, 4);
    UNROLL for (u64& full : shared.held_full.buffers) ptx::mbarrier_init(full, 3 + 4);
    UNROLL for (u64& full : shared.head_full.buffers) ptx::mbarrier_init(full, kWarpgroup);
    UNROLL for (u64& full : shared.tail_full.buffers) ptx::mbarrier_init(full, kWarpgroup);
    shared.p_pipe.init(4, 8);
    shared.queue.init(16);
  }
  __syncthreads();

  const int role = warpgroup();
  if (role == 0) {
    ptx::shrink_registers<32>();
    produce(args.inputs, shared);
  } else if (role == 1) {
    ptx::grow_registers<160>();
    Scorer{args, shared}.run();
  } else {
    ptx::grow_registers<160>();
    add_values(args, shared, role - 2);
  }
}
