// How work items get from the thread that draws them to the warps that do them.
#pragma once

#include "work_item.cuh"

#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER)
#else
#define CLUSTER_DIMS
#endif

// Waits for all threads of the block, or of both blocks of a pair.
DEVICE void sync_cluster() { CLUSTER > 1 ? ptx::cluster_sync() : __syncthreads(); }

// Lets the first block of a pair draw for both.
struct Mailbox {
  Pipe<1> pipe;
  // An acknowledgement can overtake the read of its index. So an index is overwritten only once the
  // next has been acknowledged, by when it has been acted on.
  Stages<u32, 2> indices;

  DEVICE u32 draw_shared(const Inputs& inputs, u32 use) {
    if (CLUSTER == 1) return draw(inputs);
    if (ptx::cluster_rank() == 0) {
      const u32 drawn = draw(inputs);
      ptx::send(1, indices[use], drawn, pipe.full[0]);
      pipe.wait_empty(use + 1);
      return drawn;
    }
    ptx::mbarrier_expect(pipe.full[0], sizeof(u32));
    pipe.wait_full(use);
    const u32 drawn = indices[use];
    ptx::mbarrier_arrive_in(0, pipe.empty[0]);
    return drawn;
  }
};

// Hands items from the thread that takes it to the warps that do it. `Item` is a struct of ints.
template <class Item>
struct Queue {
  Pipe<2> pipe;
  Stages<Item, 2> slots;

  DEVICE void init(int warps) { pipe.init(1, warps); }

  DEVICE const Item& push(u32 use, const Item& item) {
    pipe.wait_empty(use);
    slots[use] = item;
    ptx::mbarrier_arrive(pipe.full[use % 2]);
    return slots[use];
  }

  // Reading an item again after a main loop spares the registers that would hold it meanwhile.
  DEVICE Item front(u32 use) {
    pipe.wait_full(use);
    Item item = slots[use];
    UNROLL for (int& field : (int (&)[sizeof(Item) / 4]) item) field = uniform(field);
    return item;
  }

  DEVICE Item pop(u32 use) {
    const Item item = front(use);
    pipe.mark_empty(use);
    return item;
  }
};
