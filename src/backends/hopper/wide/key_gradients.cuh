// dK = dSᵀ · Q and dV = Pᵀ · dO as plain matrix products, from what a piece of the backward handed over. A job is 128
// keys by 256 columns of one of them, summed over all the piece's items that see those keys, in their order.
#pragma once

#include "backends/hopper/wide/load.cuh"
#include "backends/hopper/wide/store.cuh"

namespace clearhead::detail::hopper::wide {

template <class T>
struct KeyGradients {
  static constexpr int kThreads = 2 * kGroupThreads + kWarpSize;
  static constexpr uint32_t kStages = 4;
  using Sums = Fragment<Handover::kColumns>;

  struct Job {
    int steps;  // -1 ends a block's work
    int keys;
    int first_column;
    int dim;
    float factor;
    int64_t row_stride;
    T* rows;
    const float4* carried_in;  // optional
    float4* carried_out;       // if set, the sums go here and not to `rows`
  };

  struct Stage {
    Panel weights[2];
    SharedTile<kTile, Handover::kColumns> rows;
  };

  struct Memory {
    Stage stages[kStages];
    Job jobs[2];
    Ring<kStages> stage_ring;
    Ring<2> job_ring;
  };

  Memory& shared;
  const BackwardArguments& arguments;

  __device__ __forceinline__ void run() const {
    const int warp = uniform(threadIdx.x / kWarpSize);
    if (threadIdx.x == 0) {
      shared.stage_ring.init(1, kSummingWarps);
      shared.job_ring.init(kWarpArrivals, kSummingWarps);
      publish_shared_stores();
    }
    __syncthreads();
    if (warp < kSummingWarps) return multiply_jobs(warp / kGroupWarps);
    load_jobs();
    // It may have started beside the next piece, for which the kernels after it then wait through it.
    if (blockIdx.x == 0) cudaGridDependencySynchronize();
  }

 private:
  __device__ __forceinline__ void load_jobs() const {
    const Work& work = arguments.work;
    const Range tiles = work.key_tiles_of(arguments.piece);
    const int jobs = arguments.handover.jobs;
    uint32_t loaded = 0;
    for (uint32_t n = 0;; ++n) {
      int number = 0;
      if (lane_index() == 0) number = atomicAdd(&work.pieces[arguments.piece].claimed_jobs, 1);
      number = uniform(number);
      if (number / jobs >= tiles.size()) return announce(n, {.steps = -1});
      load_job(work.key_tile(tiles.begin + number / jobs), number % jobs, n, loaded);
    }
  }

  __device__ __forceinline__ void announce(uint32_t n, const Job& job) const {
    Barrier& filled = shared.job_ring.acquire(n);
    if (lane_index() == 0) shared.jobs[n % 2] = job;
    filled.warp_arrives();
  }

  __device__ __forceinline__ void load_job(const KeyTile& tile, int part, uint32_t n, uint32_t& loaded) const {
    const Params& params = arguments.params;
    const Handover& handover = arguments.handover;
    const Sequence sequence = sequence_of(params, tile.index);
    const Range keys{tile.tile * Handover::kKeys, (tile.tile + 1) * Handover::kKeys};
    const Range piece = arguments.work.items_of(arguments.piece);
    const Range seeing = Visibility(params.band, sequence).queries_of_any(keys).tiles(kTile);
    const int query_tiles = ceil_div(sequence.queries.length, kTile);
    const auto items_of = [&](int head) {  // as make_item orders them
      const int end = tile.items.begin + (head + 1) * query_tiles;
      return Range{greater(end - seeing.end, piece.begin), lesser(end - seeing.begin, piece.end)};
    };
    int steps = 0;
    for (int head = lane_index(); head < params.group(); head += kWarpSize) steps += items_of(head).size();

    const bool of_keys = part < handover.key_jobs;
    const Rows& gradient = of_keys ? arguments.tensors.grad_k : arguments.tensors.grad_v;
    const int first_column = (of_keys ? part : part - handover.key_jobs) * Handover::kColumns;
    const auto carried = [&](int boundary, int giver) {
      if (tile.items.begin >= boundary || tile.items.end <= boundary) return static_cast<float4*>(nullptr);
      return reinterpret_cast<float4*>(handover.carried[giver % 2] + int64_t{tile.tile * handover.jobs + part} *
                                                                         Handover::kKeys * Handover::kColumns);
    };
    announce(n, {__reduce_add_sync(kWholeWarp, steps), sequence.keys.length - keys.begin, first_column,
                 of_keys ? params.key_dim : params.value_dim, of_keys ? arguments.score_gain : arguments.weight_gain,
                 gradient.row_stride, gradient.at<T>(tile.index, tile.head, sequence.keys.start + keys.begin),
                 carried(piece.begin, arguments.piece + 1), carried(piece.end, arguments.piece)});

    const std::byte* weights = handover.steps[arguments.piece % 2] + (of_keys ? 0 : kPanelBytes);
    for (int head = 0; head < params.group(); ++head) {
      const Range items = items_of(head);
      for (int first = items.begin; first < items.end; first += kWarpSize) {
        // Each lane looks up one item, and later loads its stage.
        const Item& item = arguments.work.items[lesser(first + lane_index(), items.end - 1)];
        const TilePlace rows(of_keys ? arguments.q : arguments.grad_out, tile.index, sequence.queries, item.head,
                             item.query);
        const std::byte* sources[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int step = (keys.begin - item.first) / kTile + half;
          sources[half] = Range{0, item.steps()}.contains(step)
                              ? weights + int64_t{item.place + step} * Handover::kStepBytes
                              : handover.zeros;
        }
        for (int lane = 0; lane < lesser(items.end - first, kWarpSize); ++lane, ++loaded) {
          Barrier& landed = shared.stage_ring.acquire(loaded);
          if (lane_index() == lane) load_stage(shared.stages[loaded % kStages], sources, rows, first_column, landed);
          __syncwarp();
        }
      }
    }
  }

  __device__ __forceinline__ static void load_stage(Stage& stage, const std::byte* const (&weights)[2],
                                                    const TilePlace& rows, int first_column, Barrier& landed) {
    landed.arrive_expecting(sizeof(Stage));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, stage.weights[half].bytes, weights[half], kPanelBytes,
                         &landed.state);
    }
#pragma unroll
    for (int panel = 0; panel < Handover::kColumns / kPanelColumns; ++panel) {
      copy_panel(reinterpret_cast<Panel*>(&stage.rows)[panel], rows, first_column / kPanelColumns + panel, landed);
    }
  }

  __device__ __forceinline__ void multiply_jobs(int group) const {
    uint32_t used = 0;
    for (uint32_t n = 0;; ++n) {
      shared.job_ring.wait(n);
      const Job& job = shared.jobs[n % 2];
      const int steps = uniform(job.steps);
      if (steps < 0) return;
      Sums sums{};
      if (const float4* carried = job.carried_in) {
#pragma unroll
        for (int i = 0; i < Sums::kSize; i += 4) {
          const float4 four = __ldcs(carried + i / 4 * 2 * kGroupThreads + threadIdx.x);
          sums[i] = four.x, sums[i + 1] = four.y, sums[i + 2] = four.z, sums[i + 3] = four.w;
        }
      }
      pin(sums);

      if (steps > 0) {
        const auto start_step = [&] {
          const Stage& stage = shared.stages[used % kStages];
          shared.stage_ring.wait(used++);
          multiply<T>(sums, columns_of(stage.weights[group]), columns_of(stage.rows), true);
        };
        start_step();
#pragma unroll 1
        for (int step = 1; step < steps; ++step) {
          start_step();
          await_products<1>();
          shared.stage_ring.release(used - 2);
        }
        await_products<0>(sums);
        shared.stage_ring.release(used - 1);
      }

      if (float4* carried = job.carried_out) {
#pragma unroll
        for (int i = 0; i < Sums::kSize; i += 4) {
          __stcs(carried + i / 4 * 2 * kGroupThreads + threadIdx.x,
                 float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        }
      } else {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const int key = group * kTile + first_row() + 8 * h;
          store_row(key < job.keys ? job.rows + key * job.row_stride : nullptr, job.first_column, job.dim, sums, h,
                    kFoldsGains<T> ? 1 : job.factor);
        }
      }
      shared.job_ring.release(n);
    }
  }
};

}  // namespace clearhead::detail::hopper::wide
