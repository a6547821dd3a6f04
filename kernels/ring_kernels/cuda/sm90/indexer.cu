// The indexer with its top-k. A persistent block takes a few queries at a time, and keeps all their
// heads in shared memory. The keys stream past two warpgroups, which have half of the queries each.
//
// Keys are the rows of a product, and heads its columns. They are ordered so that one thread gets
// all heads of a query, and sums them in one order wherever the query and the key lie in their
// tiles. Scores then pass through shared memory to the warp that keeps that query's best keys,
// which looks at them while the next product runs.
//
// The host defines HEADS, which is 16, 32 or 64 and at least the call's, and RELU.
#include "gather_ptx.cuh"
#include "tiles.cuh"
#include "top_k.cuh"

struct IndexerArguments {
  Source k;
  const u16* q;
  Strides q_strides;
  const float* weights;  // Contiguous (batch, n, heads), or null for ones.
  const u8* key_mask;    // Contiguous (batch, m), or null.
  const int* ranges;     // The band.
  i64 band_stride;
  u32* counter;      // The next item. It is zero before and after each launch.
  Candidate* lists;  // `capacity` for each query of each block.
  int* indices;
  float* scores;
  int items, batch, n, m, heads, d, top_k, capacity;
};

constexpr int kKeyTile = 64, kDepth = 128, kColumns = 256, kStages = 4;
constexpr int kSlots = kColumns / 4;        // The columns of a thread.
constexpr int kOwn = kSlots / HEADS;        // The queries of a thread, and also those of a warp.
constexpr int kQueries = kColumns / HEADS;  // Of a warpgroup.
constexpr int kWarps = 8;

// A warp that will soon have to prune names a tile this far ahead, at which all prune together.
// One after another, each would hold up the whole block.
constexpr int kNotice = 3;

using KeyTile = Tile<kKeyTile, kDepth>;
using QueryTile = Tile<kColumns, kDepth>;

// The padding keeps the four queries that a warp writes at once in different banks.
using TileScores = float[kOwn][4][kKeyTile + 8];

struct Query {
  TopK best;
  int start, end;  // The keys that it sees.
};

struct Shared {
  QueryTile q[2];
  Stages<KeyTile, kStages> k;
  Stages<TileScores, 2> scores[2];
  Histogram histograms[kWarps];
  Query queries[kWarps][kOwn];
  Pipe<kStages> k_pipe;
  Stages<u32, 2> drawn;
  u32 prune_at;  // A use of `k_pipe`.
};

struct Indexer {
  const IndexerArguments& args;
  Shared& shared;
  const int me = warpgroup(), warp = uniform(threadIdx.x / 32);
  u32 use = 0;
  int batch, first;  // The item's batch row, and this warpgroup's first query.
  int begin, tiles;  // The item's first key, and its tiles of keys.

  DEVICE void run() {
    NO_UNROLL for (u32 taken = 0; draw(taken); ++taken) {
      if (threadIdx.x == kWarpgroup) {
        for (int tile = 0; tile < kStages - 2; ++tile) load_keys(tile, use + tile);
      }
      __syncwarp();
      float weights[kSlots];
      load_queries(weights);
      NO_UNROLL for (int tile = 0; tile < tiles; ++tile, ++use) fold(tile, weights);
      sync_warpgroup();
      if (tiles) offer(tiles - 1, use - 1);
      write_results();
    }
  }

  // Takes the next item, if there is one. Later queries see more keys, so they go first.
  DEVICE bool draw(u32 taken) {
    // Every block draws one item too many, and the last of those wraps the counter to zero.
    if (threadIdx.x == 0) shared.drawn[taken] = atomicInc(args.counter, args.items + gridDim.x - 1);
    __syncthreads();
    const int index = args.items - 1 - uniform(shared.drawn[taken]);
    if (index < 0) return false;
    batch = index % args.batch, first = index / args.batch * 2 * kQueries;
    begin = uniform(starts()[first]);
    tiles = ceil_div(uniform(ends()[min(first + 2 * kQueries, args.n) - 1]) - begin, kKeyTile);
    first += me * kQueries;
    return true;
  }

  DEVICE const int* starts() const { return args.ranges + batch * args.band_stride; }
  DEVICE const int* ends() const { return starts() + args.n; }

  DEVICE void load_keys(int tile, u32 use) const {
    if (tile >= tiles) return;
    u64& full = shared.k_pipe.expect(use, sizeof(KeyTile));
    shared.k[use].load(args.k, full, batch, begin + tile * kKeyTile, 0);
  }

  // Lane l's slot s is column 8 (s / 2) + 2 (l % 4) + s % 2, and holds head s % HEADS.
  DEVICE void load_queries(float (&weights)[kSlots]) const {
    const int chunk = threadIdx.x % 16;  // Of 16 bytes.
    const Strides& strides = args.q_strides;
    NO_UNROLL for (int row = threadIdx.x % kWarpgroup / 16; row < kColumns; row += 8) {
      const int slot = row / 8 * 2 + row % 2, head = slot % HEADS;
      const int query = first + row % 8 / 2 * kOwn + slot / HEADS;
      const bool exists = query < args.n && head < args.heads && 8 * chunk < args.d;
      const i64 at =
          batch * strides.batch + query * strides.token + head * strides.head + 8 * chunk;
      const u32 target = ptx::address(shared.q[me].panels[chunk / 8][row]);
      ptx::copy(target + 16 * (chunk % 8 ^ row % 8), args.q + (exists ? at : 0), exists);
    }
    UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      const int query = first + lane() % 4 * kOwn + slot / HEADS, head = slot % HEADS;
      const bool exists = query < args.n && head < args.heads;
      const i64 at = (i64(batch) * args.n + query) * args.heads + head;
      weights[slot] = exists && args.weights ? args.weights[at] : exists;
    }
    if (lane() < kOwn) {
      const int query = first + warp % 4 * kOwn + lane();
      const i64 list = (blockIdx.x * kWarps + warp) * kOwn + lane();
      const bool exists = query < args.n;
      shared.queries[warp][lane()] = {{args.lists + list * args.capacity},
                                      exists ? starts()[query] : 0,
                                      exists ? ends()[query] : 0};
    }
    ptx::wait_for_copies();
    ptx::fence_async();
    sync_warpgroup();
  }

  DEVICE void fold(int tile, const float (&weights)[kSlots]) const {
    float products[kColumns / 2];
    shared.k_pipe.wait_full(use);
    sync_warpgroup();  // The last tile's scores are then all written.
    start_a_bt<kDepth>(products, HeldRows<KeyTile, 0>(shared.k[use], 0), shared.q[me].at());
    if (warp == 4 && ptx::elect()) load_keys(tile + kStages - 2, use + kStages - 2);
    __syncwarp();
    const bool prunes = tile && offer(tile - 1, use - 1);
    finish(products);
    shared.k_pipe.mark_empty(use);

    float sums[kOwn][4] = {};  // Two keys, each with its even and its odd heads.
    UNROLL for (int i = 0; i < kColumns / 2; ++i) {
      const int slot = i / 4 * 2 + i % 2;
      float& sum = sums[slot / HEADS][i % 4];
      sum = fmaf(weights[slot], RELU ? fmaxf(products[i], 0) : products[i], sum);
    }
    UNROLL for (int own = 0; own < kOwn; ++own) {
      float* scores = shared.scores[me][use][own][lane() % 4] + fragment_row();
      UNROLL for (int r = 0; r < 2; ++r) scores[8 * r] = sums[own][2 * r] + sums[own][2 * r + 1];
    }
    if (prunes) prune();
  }

  // Offers a tile's keys to this warp's queries. Returns whether it is time to prune.
  DEVICE bool offer(int tile, u32 use) const {
    const int key = begin + tile * kKeyTile + lane();
    bool kept[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      kept[r] =
          !args.key_mask || args.key_mask[i64(batch) * args.m + min(key + 32 * r, args.m - 1)];
    }
    int longest = 0;
    UNROLL for (int own = 0; own < kOwn; ++own) {
      Query query = shared.queries[warp][own];
      UNROLL for (int r = 0; r < 2; ++r) {
        const int at = key + 32 * r;
        const float score = shared.scores[me][use][own][warp % 4][lane() + 32 * r];
        query.best.offer({rank_of(score), at}, kept[r] && query.start <= at && at < query.end);
      }
      keep(own, query.best);
      longest = max(longest, query.best.count);
    }
    // The tile is only advice, so it does not matter who names it first or when others see it.
    const int room = args.capacity - longest;
    const int ahead = uniform(lane() == 0 ? atomicAdd(&shared.prune_at, 0) - use : 0);
    if (room < (kNotice + 1) * kKeyTile && ahead < 0 && lane() == 0) {
      atomicExch(&shared.prune_at, use + kNotice);
    }
    return room < kKeyTile || ahead == 0;
  }

  DEVICE void keep(int own, const TopK& best) const {
    __syncwarp();
    if (lane() == 0) shared.queries[warp][own].best = best;
    __syncwarp();
  }

  // A list that has grown little since it was last pruned is left as it is.
  DEVICE void prune() const {
    const int spare = args.capacity - args.top_k;
    NO_UNROLL for (int own = 0; own < kOwn; ++own) {
      TopK best = shared.queries[warp][own].best;
      if (best.count < args.top_k + spare / 2) continue;
      best.prune(args.top_k, spare / 16, shared.histograms[warp]);
      keep(own, best);
    }
  }

  DEVICE void write_results() const {
    NO_UNROLL for (int own = 0; own < kOwn; ++own) {
      const int query = first + warp % 4 * kOwn + own;
      if (query >= args.n) break;
      const i64 at = (i64(batch) * args.n + query) * args.top_k;
      TopK best = shared.queries[warp][own].best;
      best.prune(args.top_k, 0, shared.histograms[warp]);
      best.write(args.indices + at, args.scores + at, args.top_k);
    }
  }

  DEVICE void sync_warpgroup() const { ptx::named_sync(1 + me, kWarpgroup); }
};

extern "C" __global__ void __launch_bounds__(2 * kWarpgroup, 1)
    select_keys(const __grid_constant__ IndexerArguments args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.k_pipe.init(1, kWarps);
    shared.prune_at = ~0u;
  }
  Indexer{args, shared}.run();
}
