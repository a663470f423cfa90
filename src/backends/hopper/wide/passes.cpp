#include "backends/hopper/wide/passes.hpp"

#include <algorithm>

#include "backends/gpu/launch.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/hopper/wide/arguments.hpp"

namespace clearhead::detail::hopper::wide {
namespace {

/// A bound on a side's tiles, in all its sequences.
int64_t most_tiles(const Params& params, const Side& side, int size) {
  if (!params.packed) return int64_t{params.batch} * ceil_div(side.rows, size);
  return lesser(side.rows, side.rows / size + params.batch);
}

int64_t most_items(const Params& params, const Tiling& tiling) {
  return most_tiles(params, params.queries, tiling.queries()) * params.keys.heads * tiling.parts;
}

/// The first and the last of a tile's queries may be in different chunks, and its first step may start early.
int most_slots(const Params& params, const Tiling& tiling) {
  const int64_t reach = reach_of(params.band);
  const int64_t span = (params.band.chunk != 0 ? 2 : 1) * reach + 2 * kTile;
  return static_cast<int>(
      lesser<int64_t>(params.keys.rows, tiling.gathers ? lesser(reach, chosen_keys(params)) : span));
}

/// The work in one piece.
Work whole_work(const Params& params, const Tiling& tiling) {
  Work work{};
  work.tiling = tiling;
  work.tile_keys = tiling.gathers ? 1 : Handover::kKeys;
  work.sequences = params.batch;
  work.key_heads = params.keys.heads;
  work.most_slots = most_slots(params, tiling);
  work.piece_count = 1;
  work.piece_size = static_cast<int>(most_items(params, tiling));
  return work;
}

void place_tables(Work& work, const Params& params, WorkspaceCursor& workspace) {
  work.valid = workspace.take<bool>(1);
  work.tiles_before = workspace.take<int2>(params.batch + 1);
  work.items = workspace.take<Item>(most_items(params, work.tiling));
  work.pieces = workspace.take<Piece>(work.piece_count + 1);
}

/// What a piece of the backward may write for the kernel after it. Smaller pieces would leave the GPU idle at their
/// ends.
int64_t piece_bytes(const Params& params, const Machine& machine) {
  constexpr int64_t kLeastForABlock = 8 << 20;
  return greater(kLeastForABlock * machine.multiprocessors,
                 params.row_count() * params.key_dim * size_of(params.dtype));
}

bool values_in_keys(const Params& params) {
  const Rows& k = params.k;
  const Rows& v = params.v;
  const bool whole_panels = params.value_dim == params.key_dim || params.value_dim % kPanelColumns == 0;
  return k.data == v.data && k.batch_stride == v.batch_stride && k.head_stride == v.head_stride &&
         k.row_stride == v.row_stride && params.value_dim <= params.key_dim && whole_panels;
}

constexpr int64_t kCacheBytes = 48 << 20;

/// How many keys neighbouring queries choose from.
int64_t keys_to_choose_from(const Params& params) {
  const int length =
      params.keys.rows / (params.packed && !has_slot_for_every_token(params) ? greater(params.batch, 1) : 1);
  return std::clamp<int64_t>(reach_of(params.band), 1, greater(length, 1));
}

/// How many panels of sums fit in the L2 cache. All do if the blocks choose each key several times between them, since
/// in phase they then need few keys at once.
int panels_in_cache(const Params& params, const Machine& machine) {
  constexpr int kLeastUses = 4;
  const int64_t keys = keys_to_choose_from(params);
  if (machine.multiprocessors * chosen_keys(params) >= kLeastUses * keys) return kUnbounded;
  return static_cast<int>(kCacheBytes / (keys * kPanelColumns * sizeof(float)));
}

int64_t key_count(const Params& params) {
  return most_tiles(params, params.keys, 1) * params.keys.heads;
}

/// The sizes of Copies. A second copy has to be cleared and read, and pays only where additions are the limit.
Copies copies_for(const Params& params, const Work& work, const Scatter& scatter) {
  constexpr int kLeastPanels = 8;
  constexpr int kLeastAdditions = 64;  // to a key, on average
  constexpr int kCausalLengths = 3;    // then a third of the queries choose from few enough keys
  // Each half of the cache holds the keys and values too.
  const int columns = params.key_dim + (scatter.merged ? 0 : params.value_dim);
  const int64_t key_bytes =
      2 * (int64_t{scatter.panels} * kPanelColumns * int64_t{sizeof(float)} + int64_t{columns} * size_of(params.dtype));
  const int64_t most_keys = kCacheBytes / key_bytes;
  const bool pays = scatter.atomic_panels == scatter.panels && scatter.panels >= kLeastPanels &&
                    most_items(params, work.tiling) * work.most_slots >= kLeastAdditions * key_count(params) &&
                    keys_to_choose_from(params) <= most_keys * (params.band.right == 0 ? kCausalLengths : 1);
  Copies copies{};
  copies.groups = pays ? static_cast<int>(ceil_div<int64_t>(key_count(params), Copies::kKeys)) : 0;
  copies.most_keys = pays ? static_cast<int>(most_keys) : 0;
  return copies;
}

int64_t sum_count(const Params& params, const Scatter& scatter) {
  const int64_t rows = scatter.copies.groups > 0 ? scatter.copies.groups : key_count(params);
  return rows * scatter.panels * scatter.panel_pitch();
}

/// Of the table that follows the sums.
int64_t home_count(const Copies& copies) {
  return copies.groups > 0 ? copies.groups + Copies::kMultiprocessors : 0;
}

void place_sums(Scatter& scatter, const Params& params, WorkspaceCursor& workspace) {
  Copies& copies = scatter.copies;
  const int alignment = scatter.panel_pitch();
  scatter.sums = workspace.take<float>(alignment + sum_count(params, scatter) + home_count(copies));
  if (scatter.sums == nullptr) return;
  scatter.sums += -(reinterpret_cast<uintptr_t>(scatter.sums) / sizeof(float)) % alignment;
  copies.homes = reinterpret_cast<uint32_t*>(scatter.sums + sum_count(params, scatter));
  copies.halves = copies.homes + copies.groups;
}

void lay_out_scatter(BackwardArguments& arguments, const Params& params, const Machine& machine, bool may_merge,
                     WorkspaceCursor& workspace) {
  Work& work = arguments.work = whole_work(params, gathered_tiling(params));
  Scatter& scatter = arguments.scatter;
  // float16 lacks the range to take dK's and dV's factors before it is rounded.
  scatter.merged = may_merge && params.dtype == DType::bfloat16 && params.value_dim <= params.key_dim;
  scatter.panels = panels_of(params.key_dim) + (scatter.merged ? 0 : panels_of(params.value_dim));
  scatter.atomic_panels = params.deterministic ? 0 : lesser(scatter.panels, panels_in_cache(params, machine));
  scatter.in_phase = !params.deterministic;
  scatter.copies = copies_for(params, work, scatter);
  place_sums(scatter, params, workspace);
  const int64_t item_shares = int64_t{work.most_slots} * scatter.share_columns();
  if (item_shares == 0 || work.piece_size == 0) return;

  const int64_t items = work.piece_size;
  const int64_t fitting = piece_bytes(params, machine) / (2 * (item_shares + params.keys.rows));
  const int64_t in_rounds = fitting - (fitting >= machine.multiprocessors ? fitting % machine.multiprocessors : 0);
  work.piece_size =
      static_cast<int>(std::clamp<int64_t>(lesser<int64_t>(in_rounds, kUnbounded / work.most_slots), 1, items));
  work.piece_count = static_cast<int>(ceil_div<int64_t>(items, work.piece_size));
  scatter.slots_pitch = round_up(work.piece_size, 8);
  scatter.slots = workspace.take<std::uint16_t>(int64_t{params.keys.rows} * scatter.slots_pitch);
  scatter.shares = workspace.take<std::uint16_t>(work.piece_size * item_shares);
}

void lay_out_handover(BackwardArguments& arguments, const Params& params, const Machine& machine,
                      WorkspaceCursor& workspace) {
  Work& work = arguments.work = whole_work(params, tiling_by_queries(params));
  const int64_t item_steps = greater(ceil_div(work.most_slots, kTile), 1);
  int64_t steps = work.piece_size * item_steps;
  if (params.packed) {  // however the rows are divided
    const int64_t query_tiles = ceil_div(params.queries.rows, kTile);
    const int64_t key_tiles = ceil_div(params.keys.rows, kTile);
    steps = lesser(steps, ((query_tiles + 1) * (key_tiles + 1) + params.batch) * params.queries.heads);
  }
  // The longest item should take no longer than a block's share of its piece.
  constexpr int64_t kLeastStepsOfABlock = 256;
  const int64_t wanted = machine.multiprocessors * greater(item_steps, kLeastStepsOfABlock);
  const int64_t size = greater(lesser(wanted, piece_bytes(params, machine) / Handover::kStepBytes), item_steps);
  work.counts_steps = true;
  work.piece_size = static_cast<int>(lesser(size, steps + 1));
  work.piece_count = static_cast<int>(steps / work.piece_size + 1);

  Handover& handover = arguments.handover;
  handover.key_jobs = ceil_div(params.key_dim, Handover::kColumns);
  handover.jobs = handover.key_jobs + ceil_div(params.value_dim, Handover::kColumns);
  handover.zeros = workspace.take<std::byte>(kPanelBytes);
  const int64_t sums = int64_t{round_up(params.keys.rows, Handover::kKeys)} * handover.jobs * Handover::kColumns;
  for (int parity = 0; parity < lesser(work.piece_count, 2); ++parity) {
    handover.steps[parity] = workspace.take<std::byte>((work.piece_size + item_steps) * Handover::kStepBytes);
    if (work.piece_count > 1) handover.carried[parity] = workspace.take<float>(sums);
  }
}

void lay_out_forward(ForwardArguments& arguments, const Params& params, Walk walk, WorkspaceCursor& workspace) {
  arguments.work = whole_work(params, walk == Walk::all_keys ? forward_tiling(params) : gathered_tiling(params));
  arguments.work.tile_keys = kUnbounded;  // it needs no KeyTiles
  place_tables(arguments.work, params, workspace);
}

void lay_out_backward(BackwardArguments& arguments, const Params& params, const BackwardTensors& tensors,
                      const Machine& machine, Walk walk, WorkspaceCursor& workspace) {
  if (walk == Walk::all_keys) {
    lay_out_handover(arguments, params, machine, workspace);
  } else {
    lay_out_scatter(arguments, params, machine, walk == Walk::chosen_keys_merged, workspace);
  }
  place_tables(arguments.work, params, workspace);
  const bool side_results = tensors.grad_bias.data != nullptr || tensors.grad_sinks.data != nullptr;
  arguments.delta = side_results ? workspace.take<float>(params.row_count()) : nullptr;
}

/// With heads for rows, the two dimensions trade places in the map.
RowsMap map_of_rows(const char* name, const CommonArguments& arguments, Rows tensor, int dim, void* any_address) {
  Side side = arguments.params.queries;
  if (arguments.work.tiling.by_heads && side.rows > 0) {
    std::swap(side.rows, side.heads);
    std::swap(tensor.row_stride, tensor.head_stride);
  }
  return make_rows_map(name, arguments.params, side, tensor, dim, kTile, any_address);
}

void set_inputs(CommonArguments& arguments, const Params& params, void* any_address) {
  static_cast<gpu::ScoreConstants&>(arguments) = gpu::ScoreConstants(params);
  arguments.params = params;
  arguments.key_panels = panels_of(params.key_dim);
  arguments.value_panels = panels_of(params.value_dim);
  arguments.values_in_keys = values_in_keys(params);
  arguments.copies_rows = arguments.work.tiling.gathers || params.paged();
  arguments.adds_terms = params.bias.data != nullptr || params.alibi_slopes.data != nullptr;
  arguments.reads_mask = params.masked() && !arguments.work.tiling.gathers;
  arguments.q = map_of_rows("q", arguments, params.q, params.key_dim, any_address);
  if (arguments.copies_rows) return;
  arguments.k = make_rows_map("k", params, params.keys, params.k, params.key_dim, kTile, any_address);
  arguments.v = make_rows_map("v", params, params.keys, params.v, params.value_dim, kTile, any_address);
}

template <class Arguments>
void start(const Kernel& kernel, Arguments& arguments, int piece, const Launch& launch, const char* action,
           bool early = false) {
  arguments.piece = piece;
  gpu::launch_kernel(kernel.function, {launch.machine.multiprocessors, kernel.threads, kernel.shared_bytes, early},
                     arguments, launch, action);
}

void clear(void* memory, size_t bytes, const Launch& launch) {
  gpu::check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(launch.stream)), "clearing the workspace");
}

void run_scattering(BackwardArguments& arguments, const Launch& launch) {
  const Params& params = arguments.params;
  const Scatter& scatter = arguments.scatter;
  clear(scatter.sums, (sum_count(params, scatter) + home_count(scatter.copies)) * sizeof(float), launch);
  if (scatter.copies.groups > 0) find_homes(scatter, launch);
  for (int piece = 0; piece < arguments.work.piece_count; ++piece) {
    if (scatter.slots != nullptr)
      clear(scatter.slots, int64_t{params.keys.rows} * scatter.slots_pitch * sizeof(*scatter.slots), launch);
    start(kernels_for(arguments).gathered_backward, arguments, piece, launch, "starting the gathered backward");
    if (scatter.slots != nullptr) collect_shares(arguments, launch);
  }
  round_sums(arguments, launch);
}

/// A piece's key gradients start behind the next piece's items, on the multiprocessors that have run out of those.
void run_handing_over(BackwardArguments& arguments, const Launch& launch) {
  const Kernels kernels = kernels_for(arguments);
  const int count = arguments.work.piece_count;
  clear(arguments.handover.zeros, kPanelBytes, launch);
  for (int piece = 0; piece <= count; ++piece) {
    if (piece < count) start(kernels.backward, arguments, piece, launch, "starting the wide backward");
    if (piece > 0)
      start(kernels.key_gradients, arguments, piece - 1, launch, "starting the key gradients", piece < count);
  }
}

}  // namespace

size_t forward_workspace(const Params& params, Walk walk) {
  ForwardArguments arguments{};
  WorkspaceCursor workspace;
  lay_out_forward(arguments, params, walk, workspace);
  return workspace.used();
}

size_t backward_workspace(const Params& params, const BackwardTensors& tensors, const Machine& machine, Walk walk) {
  BackwardArguments arguments{};
  WorkspaceCursor workspace;
  lay_out_backward(arguments, params, tensors, machine, walk, workspace);
  return workspace.used();
}

void run_forward(const Params& params, const ForwardTensors& tensors, const Launch& launch, Walk walk) {
  if (params.row_count() > 0) {
    ForwardArguments arguments{};
    WorkspaceCursor workspace(launch.workspace);
    lay_out_forward(arguments, params, walk, workspace);
    set_inputs(arguments, params, launch.workspace);
    arguments.tensors = tensors;
    list_work(params, arguments.work, tensors, launch);
    start(kernels_for(arguments).forward, arguments, 0, launch, "starting the wide forward");
  }
  gpu::write_max_logit(params, tensors, launch);
}

void run_backward(const Params& params, const BackwardTensors& tensors, const Launch& launch, Walk walk) {
  BackwardArguments arguments{};
  WorkspaceCursor workspace(launch.workspace);
  lay_out_backward(arguments, params, tensors, launch.machine, walk, workspace);
  set_inputs(arguments, params, launch.workspace);
  arguments.grad_out =
      map_of_rows("the output's gradient", arguments, tensors.grad_out, params.value_dim, launch.workspace);
  arguments.tensors = tensors;
  arguments.kept_share = static_cast<float>(1 / arguments.dropout.keep_scale);
  arguments.score_gain = arguments.scale * arguments.keep_scale;
  arguments.weight_gain = arguments.keep_scale;

  list_work(params, arguments.work, tensors, launch);
  if (walk == Walk::all_keys) {
    run_handing_over(arguments, launch);
  } else {
    run_scattering(arguments, launch);
  }
  gpu::write_sink_gradient(params, tensors, arguments.delta, launch);
  gpu::write_bias_gradient(params, tensors, arguments.delta, launch);
}

}  // namespace clearhead::detail::hopper::wide
