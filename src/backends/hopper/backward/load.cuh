// The backward's loading warp.
#pragma once

#include "backends/hopper/backward/shared_memory.cuh"
#include "backends/hopper/ptx/tma.cuh"

namespace clearhead::detail::hopper {

/// Fills a tile's blocks from the `available` ones at `source`, and the rest with zeros.
template <class Block>
__device__ __forceinline__ void copy_query_blocks(Block* target, const Block* source, int available, const Block* zeros,
                                                  Barrier& landed) {
  const auto copy = [&](Block* to, const Block* from, int count) {
    if (count == 0) return;
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, count * sizeof(Block), &landed.state);
  };
  const int count = lesser(greater(available, 0), QueryBlocks::kPerTile);
  copy(target, source, count);
  copy(target + count, zeros, QueryBlocks::kPerTile - count);
}

template <class Shared>
__device__ __forceinline__ void load_backward(Shared& shared, const BackwardArguments& arguments) {
  using Block = typename Shared::Block;
  constexpr uint32_t kStageBytes =
      sizeof(shared.q[0]) + sizeof(shared.notes[0].blocks) + (Shared::kSplitsKeys ? sizeof(shared.grad_out[0]) : 0);
  uint32_t steps = 0;
  uint32_t position = 0;
  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    const WorkItem& item = shared.items[n];
    const auto key_place = [&](const RowsMap& map) {
      return TilePlace(map, item.index, item.sequence.keys, item.head / arguments.head_splits,
                       item.tile * Shared::kKeys);
    };
    if (elected()) {
      prefetch_tile<typename Shared::Keys>(key_place(arguments.k));
      prefetch_tile<typename Shared::Values>(key_place(arguments.v));
    }
    const TilePlace q_start(arguments.q, item.index, item.sequence.queries, 0, 0);
    const TilePlace grad_start(arguments.grad_out, item.index, item.sequence.queries, 0, 0);
    const int first_block = arguments.query_blocks.numbers.first_of(item.index, item.sequence.queries.start);
    const int blocks = ceil_div(item.sequence.queries.length, kBlockColumns);
    const int saved_heads = Shared::kSumsQueries ? 0 : arguments.saved.heads();

    for (bool first = true, last = false; !last; first = false, ++steps) {
      Step step = shared.next_step(position, arguments);
      if (!Shared::kSumsQueries && step.head < saved_heads) step.flags |= Step::kSaved;
      last = agreed(step.is(Step::kLast));
      const int first_query = step.tile * Shared::kQueries;
      Barrier& landed = shared.q_ring.acquire(steps);
      if (elected()) {
        shared.notes_of(steps).step = {step.tile, step.head, {step.flags, step.flags}};
        landed.arrive_expecting(kStageBytes);
        copy_tile(shared.q_of(steps), q_start.moved(first_query, step.head), landed);
        if (Shared::kSplitsKeys) copy_tile(shared.grad_out_of(steps), grad_start.moved(first_query, step.head), landed);
        const int block = step.tile * QueryBlocks::kPerTile;
        copy_query_blocks(shared.notes_of(steps).blocks,
                          arguments.query_blocks.at<Block>(first_block + block, step.head), blocks - block,
                          arguments.query_blocks.zeros<Block>(), landed);
      }
      if (last) shared.items.wanted.warp_arrives();
      if (first) {
        Barrier& k_landed = shared.k_ring(n).acquire(n);
        if (elected()) load_tile<Use::once>(shared.k(n), key_place(arguments.k), k_landed);
      }

      if constexpr (Shared::kStagesBias) {
        if (arguments.bias_mapped) {
          Barrier& bias_landed = shared.bias_ring.acquire(steps);
          if (elected()) {
            load_bias_tile(shared.bias, arguments.bias, item.index, step.head, first_query, item.tile * Shared::kKeys,
                           bias_landed);
          }
        }
      }
      if constexpr (!Shared::kSplitsKeys) {
        Barrier& grad_landed = shared.grad_out_ring.acquire(steps);
        if (elected()) load_tile(shared.grad_out_of(steps), grad_start.moved(first_query, step.head), grad_landed);
      }
      if (first) {
        Barrier& v_landed = shared.v_ring(n).acquire(n);
        if (elected()) load_tile<Use::once>(shared.v(n), key_place(arguments.v), v_landed);
      }
    }
    shared.items.release(n);
  }
}

}  // namespace clearhead::detail::hopper
