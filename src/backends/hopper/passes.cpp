#include "backends/hopper/passes.hpp"

#include "backends/gpu/launch.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/hopper/kernels.hpp"
#include "backends/hopper/prepare.hpp"
#include "backends/hopper/round_sums.hpp"

namespace clearhead::detail::hopper {
namespace {

/// Two items for each multiprocessor let a section's long and short tiles pair up, and what they share fits in L2.
int section_items(const Machine& machine) {
  return 2 * machine.multiprocessors;
}

HeadClass heads_of(const Params& params) {
  return head_class_of(params.key_dim, params.value_dim);
}

void place_work_list(gpu::WorkList& work, const Params& params, WorkspaceCursor& workspace) {
  work.table = workspace.take<gpu::WorkTable>(1);
  if (params.ragged()) work.sorted = workspace.take<gpu::ListedSequence>(params.batch);
}

void set_inputs(CommonArguments& arguments, const Params& params, TileShape shape, bool maps_bias, void* any_address) {
  arguments.q = make_rows_map("q", params, params.queries, params.q, params.key_dim, shape.queries, any_address);
  arguments.k = make_rows_map("k", params, params.keys, params.k, params.key_dim, shape.keys, any_address);
  arguments.v = make_rows_map("v", params, params.keys, params.v, params.value_dim, shape.keys, any_address);
  arguments.bias_mapped = maps_bias && bias_has_map(params);
  if (arguments.bias_mapped) arguments.bias = make_bias_map(params, kGroupRows);
  arguments.params = params;
  static_cast<gpu::ScoreConstants&>(arguments) = gpu::ScoreConstants(params);
  const float factor = arguments.softcap != 0 ? arguments.softcap : arguments.scale;
  arguments.scales_early = params.bias.data != nullptr || !scale_keeps_order(factor);
  arguments.score_unit = arguments.scales_early ? 1 : factor;
  arguments.scale_over_cap = params.softcap != 0 ? static_cast<float>(params.scale / params.softcap) : 0;
  arguments.only_caps =
      params.softcap != 0 && !arguments.scales_early && params.alibi_slopes.data == nullptr && params.dropout.rate == 0;
  arguments.only_alibi = params.alibi_slopes.data != nullptr && !arguments.scales_early && params.softcap == 0;
  arguments.changes_scores = arguments.scales_early || arguments.softcap != 0 || params.alibi_slopes.data != nullptr;
}

void lay_out_forward(ForwardArguments& arguments, const Params& params, const Machine& machine,
                     WorkspaceCursor& workspace) {
  const TileShape shape = forward_tile(params);
  // Query heads that share their keys take no more of the cache than one does.
  const int sharing = lesser(params.group(), 64);
  arguments.work = {
      .tile_rows = shape.queries, .heads = params.queries.heads, .section_items = section_items(machine) * sharing};
  place_work_list(arguments.work, params, workspace);
  arguments.mask = gpu::place_mask_summary(params, shape, false, workspace);
}

/// The fewest items into which to split each key head's query heads, so that a section can be filled.
int head_splits_for(const Params& params, TileShape shape, const Machine& machine) {
  const int64_t key_tiles = int64_t{params.packed ? 1 : params.batch} * ceil_div(params.keys.rows, shape.keys);
  const int64_t enough = 15 * machine.multiprocessors / 8;
  for (int splits = 1; splits < params.group(); ++splits) {
    if (params.group() % splits == 0 && key_tiles * params.keys.heads * splits >= enough) return splits;
  }
  return params.group();
}

PanelSums place_sums(const Params& params, const Side& side, int dim, int copies, WorkspaceCursor& workspace) {
  PanelSums sums{nullptr, params.packed ? 1 : params.batch, side.heads * copies, dim / kPanelColumns, side.rows};
  sums.data = workspace.take<float>(sums.size());
  return sums;
}

/// Returns where the side results' delta goes, if they need one.
float* lay_out_backward(BackwardArguments& arguments, const Params& params, const BackwardTensors& tensors,
                        const Machine& machine, WorkspaceCursor& workspace) {
  const HeadClass heads = heads_of(params);
  const TileShape shape = backward_tile(heads);
  const int splits = head_splits_for(params, shape, machine);
  arguments.head_splits = splits;
  arguments.heads_per_item = params.group() / splits;
  arguments.work = {.over_keys = true,
                    .tile_rows = shape.keys,
                    .heads = params.keys.heads * splits,
                    .section_items = section_items(machine)};
  place_work_list(arguments.work, params, workspace);
  arguments.mask = gpu::place_mask_summary(params, shape, true, workspace);

  arguments.query_blocks = {nullptr, TileNumbers<kBlockColumns>::of(params, params.queries)};
  arguments.query_blocks.data = workspace.take<QueryBlock>(arguments.query_blocks.size(params.queries.heads));
  arguments.tallies = {nullptr, TileNumbers<kGroupRows>::of(params, params.queries), params.queries.heads};
  arguments.tallies.data = workspace.take<int>(arguments.tallies.size());
  const bool one_key_tile = params.keys.rows <= shape.keys && stored_directly(params, {0, 1});
  // Waiting for the first part costs something on every step, and zeroing only once for each row.
  arguments.sums_zeroed =
      !params.deterministic && !one_key_tile && typical_reach(params) >= (heads.key_dim > 128 ? 512 : 2048);
  arguments.grad_q_sums = place_sums(params, params.queries, heads.key_dim, one_key_tile ? 0 : 1, workspace);
  arguments.grad_k_sums = place_sums(params, params.keys, heads.key_dim, splits > 1 ? splits : 0, workspace);
  arguments.grad_v_sums = place_sums(params, params.keys, heads.value_dim, splits > 1 ? splits : 0, workspace);
  const bool side_results = tensors.grad_bias.data != nullptr || tensors.grad_sinks.data != nullptr;
  return side_results ? workspace.take<float>(params.row_count()) : nullptr;
}

}  // namespace

size_t forward_workspace(const Params& params, const Machine& machine) {
  ForwardArguments arguments{};
  WorkspaceCursor workspace;
  lay_out_forward(arguments, params, machine, workspace);
  return workspace.used();
}

size_t backward_workspace(const Params& params, const BackwardTensors& tensors, const Machine& machine) {
  BackwardArguments arguments{};
  WorkspaceCursor workspace;
  lay_out_backward(arguments, params, tensors, machine, workspace);
  return workspace.used();
}

void run_forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  if (params.row_count() == 0) return;
  const Kernel kernel = kernel_for(Pass::forward, params);
  const TileShape shape = forward_tile(params);
  ForwardArguments arguments{};
  WorkspaceCursor workspace(launch.workspace);
  lay_out_forward(arguments, params, launch.machine, workspace);
  set_inputs(arguments, params, shape, true, launch.workspace);
  arguments.out =
      make_rows_map("the output", params, params.queries, tensors.out, params.value_dim, kWarpRows, launch.workspace);
  arguments.lse = static_cast<float*>(tensors.lse);
  arguments.statistics = static_cast<RowStatistics<float>*>(tensors.statistics);
  arguments.needs_maxima = tensors.max_logit != nullptr;

  const int64_t items = arguments.work.most_items(params);
  const bool needs_list = params.ragged() || items > launch.machine.multiprocessors;
  gpu::summarise_mask(params, shape, arguments.mask, launch);
  if (needs_list) {
    prepare_forward(arguments, tensors, launch);
  } else {
    arguments.work.table = nullptr;
  }
  const int64_t blocks = lesser<int64_t>(items, launch.machine.multiprocessors);
  gpu::launch_kernel(kernel.function, {blocks, kernel.threads, kernel.shared_bytes, needs_list}, arguments, launch,
                     "starting the hopper forward");
}

void run_backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) {
  const Kernel kernel = kernel_for(Pass::backward, params);
  const TileShape shape = backward_tile(heads_of(params));
  BackwardArguments arguments{};
  WorkspaceCursor workspace(launch.workspace);
  float* delta = lay_out_backward(arguments, params, tensors, launch.machine, workspace);
  set_inputs(arguments, params, shape, backward_maps_bias(heads_of(params)), launch.workspace);
  const auto map = [&](const char* name, const Side& side, const Rows& tensor, int dim) {
    return make_rows_map(name, params, side, tensor, dim, kGroupRows, launch.workspace);
  };
  arguments.statistics = static_cast<const RowStatistics<float>*>(tensors.statistics);
  arguments.grad_out = map("the output's gradient", params.queries, tensors.grad_out, params.value_dim);
  arguments.grad_q = map("q's gradient", params.queries, tensors.grad_q, params.key_dim);
  arguments.grad_k = map("k's gradient", params.keys, tensors.grad_k, params.key_dim);
  arguments.grad_v = map("v's gradient", params.keys, tensors.grad_v, params.value_dim);

  gpu::summarise_mask(params, shape, arguments.mask, launch);
  prepare_backward(arguments, tensors, delta, launch);
  // Even with no items one block runs, since the next kernel waits for the one before through it.
  const int64_t blocks =
      greater<int64_t>(lesser<int64_t>(arguments.work.most_items(params), launch.machine.multiprocessors), 1);
  gpu::launch_kernel(kernel.function, {blocks, kernel.threads, kernel.shared_bytes, true}, arguments, launch,
                     "starting the hopper backward");
  round_sums(arguments, tensors, launch);
  gpu::write_sink_gradient(params, tensors, delta, launch);
  gpu::write_bias_gradient(params, tensors, delta, launch);
}

}  // namespace clearhead::detail::hopper
