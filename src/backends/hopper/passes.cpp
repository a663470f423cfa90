#include "backends/hopper/passes.hpp"

#include <numeric>

#include "backends/gpu/launch.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/hopper/backward/round_sums.hpp"
#include "backends/hopper/invariant/arguments.hpp"
#include "backends/hopper/kernels.hpp"
#include "backends/hopper/prepare.hpp"
#include "backends/hopper/schedule/mask_pieces.hpp"
#include "backends/hopper/schedule/order.hpp"
#include "backends/hopper/schedule/plan_mask.hpp"
#include "backends/mma/decoding.hpp"

namespace clearhead::detail::hopper {
namespace {

/// Pages are mapped as a batch of sequences.
RowsMap make_keys_map(const char* name, const Params& params, const Rows& tensor, int dim, int box_rows,
                      void* any_address) {
  if (!params.paged()) return make_rows_map(name, params, params.keys, tensor, dim, box_rows, any_address);
  Params pages = params;
  pages.batch = params.pages.count;
  pages.keys.rows = params.pages.size;
  return make_rows_map(name, pages, pages.keys, tensor, dim, box_rows, any_address);
}

/// The most keys that lie together in every tile.
int box_keys(const Params& params, TileShape shape) {
  return params.paged() ? std::gcd(params.pages.size, shape.keys) : shape.keys;
}

void set_score_rule(CommonArguments& arguments, const Params& params) {
  static_cast<gpu::ScoreConstants&>(arguments) = gpu::ScoreConstants(params);
  const float factor = arguments.softcap != 0 ? arguments.softcap : arguments.scale;
  arguments.scales_early = params.bias.data != nullptr || !scale_keeps_order(factor);
  arguments.score_unit = arguments.scales_early ? 1 : factor;
  arguments.only_caps =
      params.softcap != 0 && !arguments.scales_early && params.alibi_slopes.data == nullptr && params.dropout.rate == 0;
  arguments.only_alibi = params.alibi_slopes.data != nullptr && !arguments.scales_early && params.softcap == 0;
  arguments.changes_scores = arguments.scales_early || arguments.softcap != 0 || params.alibi_slopes.data != nullptr;
}

void set_inputs(CommonArguments& arguments, const Params& params, TileShape shape, bool maps_bias, void* any_address) {
  arguments.q = make_rows_map("q", params, params.queries, params.q, params.key_dim, shape.queries, any_address);
  arguments.k = make_keys_map("k", params, params.k, params.key_dim, box_keys(params, shape), any_address);
  arguments.v = make_keys_map("v", params, params.v, params.value_dim, box_keys(params, shape), any_address);
  arguments.bias_mapped = maps_bias && bias_has_map(params);
  if (arguments.bias_mapped) arguments.bias = make_bias_map(params, kGroupRows);
  arguments.params = params;
  set_score_rule(arguments, params);
}

void set_results(ForwardArguments& arguments, const Params& params, const ForwardTensors& tensors) {
  arguments.out =
      make_rows_map("the output", params, params.queries, tensors.out, params.value_dim, kWarpRows, tensors.out.data);
  arguments.lse = static_cast<float*>(tensors.lse);
  arguments.statistics = static_cast<RowStatistics<float>*>(tensors.statistics);
  arguments.remainders = tensors.remainders;
  arguments.needs_maxima = tensors.max_logit != nullptr;
}

int forward_blocks(const Params& params, TileShape shape, const Machine& machine) {
  return machine.multiprocessors * forward_blocks_per_multiprocessor(head_class_of(params), shape);
}

void lay_out_forward(ForwardArguments& arguments, const Params& params, const Machine& machine,
                     WorkspaceCursor& workspace) {
  const TileShape shape = forward_tile(params);
  const int blocks = forward_blocks(params, shape, machine);
  arguments.work = place_query_work(params, shape, blocks, workspace);
  arguments.mask = place_mask_plan(params, shape, /*over_keys=*/false, blocks, workspace);
  if (params.dropout.rate == 0) return;
  arguments.key_words.tiles = TileNumbers<>::of(params, params.keys, shape.keys);
  arguments.key_words.data = workspace.take<ColumnValues<uint32_t>>(arguments.key_words.size());
}

/// Returns the number of blocks.
int lay_out_invariant(InvariantArguments& arguments, const Params& params, const Machine& machine,
                      WorkspaceCursor& workspace) {
  const HeadClass heads = panel_class_of(params);
  const TileShape shape = invariant_tile(heads);
  arguments.work = place_query_work(params, shape, machine.multiprocessors, workspace);
  arguments.page_size = gpu::Divisor(greater(params.pages.size, 1));
  arguments.box_keys = box_keys(params, shape);
  const auto blocks = static_cast<int>(lesser<int64_t>(arguments.work.most_items(params), machine.multiprocessors));
  if (params.deterministic && params.keys.rows > gpu::kSegmentKeys) {
    arguments.segment_tiles = gpu::kSegmentKeys / shape.keys;
    arguments.totals = workspace.take<float>(blocks * kInvariantComputeThreads * 4 * total_fours(heads.value_dim));
  }
  return blocks;
}

void run_invariant_forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  const HeadClass heads = panel_class_of(params);
  const Kernel kernel = invariant_forward_kernel(params);
  InvariantArguments arguments{};
  WorkspaceCursor workspace(launch.workspace);
  const int blocks = lay_out_invariant(arguments, params, launch.machine, workspace);
  set_inputs(arguments, params, invariant_tile(heads), false, tensors.out.data);
  set_results(arguments, params, tensors);

  if (params.paged()) {
    gpu::list_long_sequences(params, arguments.work, launch);
  } else {
    prepare_forward(arguments, tensors, arguments.work.table != nullptr, launch);
  }
  gpu::launch_kernel(kernel.function, {blocks, kernel.threads, kernel.shared_bytes, true}, arguments, launch,
                     "starting the hopper forward");
}

PanelSums place_sums(const Params& params, const Side& side, int dim, int copies, WorkspaceCursor& workspace) {
  const int width = sum_width(head_class_of(params), variant_of(params));
  PanelSums sums{nullptr, params.packed ? 1 : params.batch, side.heads * copies, dim / width, side.rows, width};
  sums.data = workspace.take<float>(sums.size());
  return sums;
}

PanelSums place_key_sums(const BackwardArguments& arguments, const Params& params, int dim,
                         WorkspaceCursor& workspace) {
  const int splits = arguments.head_splits;
  if (!params.masked()) return place_sums(params, params.keys, dim, splits > 1 ? splits : 0, workspace);
  const int width = arguments.grad_q_sums.width;
  PanelSums sums{nullptr, 1, arguments.mask.work.most_slots, dim / width, arguments.work.tile_rows, width};
  sums.data = workspace.take<float>(sums.size());
  return sums;
}

QueryBlocks place_query_blocks(const Params& params, WorkspaceCursor& workspace) {
  QueryBlocks blocks{nullptr, TileNumbers<kBlockColumns>::of(params, params.queries),
                     subtracts_in_products(variant_of(params))};
  const int64_t count = blocks.size(params.queries.heads);
  blocks.data =
      blocks.holds_terms ? static_cast<void*>(workspace.take<QueryTerms>(count)) : workspace.take<QueryBlock>(count);
  return blocks;
}

bool recomputes_scores(const BackwardArguments& arguments) {
  return arguments.summing == Summing::none && !arguments.saved.holds_all;
}

/// Returns where the side results' delta goes, if they need one. `whole` is the problem before MaskPieces packed it.
float* lay_out_backward(BackwardArguments& arguments, const Params& params, const Params& whole,
                        const BackwardTensors& tensors, const Machine& machine, WorkspaceCursor& workspace) {
  const HeadClass heads = head_class_of(params);
  const TileShape shape = backward_tile(heads, variant_of(params));
  const int splits = head_splits_for(params, shape, machine);
  arguments.head_splits = splits;
  arguments.heads_per_item = params.group() / splits;
  arguments.summing = summing_for(params, splits, machine);
  arguments.work = key_work(params, shape, splits, arguments.summing, machine);
  const bool alone = items_stand_alone(params, arguments.work, splits, machine);
  if (!alone) {
    place_tables(arguments.work, params, workspace);
    arguments.overlap = overlap_for(whole, arguments.work, machine);
  }
  arguments.counters =
      alone ? workspace.take<gpu::WorkCounter>(arguments.work.most_items(params)) : arguments.work.table;
  arguments.places = workspace.take<gpu::WorkPlace>(arguments.work.most_numbers(params));
  arguments.mask = place_mask_plan(params, shape, /*over_keys=*/true, machine.multiprocessors, workspace);
  if (params.masked()) {
    arguments.mask.work.leading_units = arguments.overlap.leading_heads;
    arguments.mask.work.leading_steps =
        static_cast<int64_t>(kStepsWhilePreparing * static_cast<double>(params.row_count()) / kGroupRows);
  }

  arguments.query_blocks = place_query_blocks(params, workspace);
  arguments.tallies = {nullptr, TileNumbers<kGroupRows>::of(params, params.queries), params.queries.heads};
  arguments.tallies.data = workspace.take<int>(arguments.tallies.size());
  const bool one_key_tile = params.keys.rows <= shape.keys;
  if (arguments.summing == Summing::none)
    arguments.saved = place_saved_squares(params, arguments.work, machine, workspace);
  if (recomputes_scores(arguments)) {
    arguments.query_work = place_query_work(params, kQueryGradientTile, machine.multiprocessors, workspace);
    arguments.query_mask =
        place_mask_plan(params, kQueryGradientTile, /*over_keys=*/false, machine.multiprocessors, workspace);
  }
  arguments.grad_q_sums = place_sums(params, params.queries, heads.key_dim,
                                     one_key_tile || arguments.summing == Summing::none ? 0 : 1, workspace);
  arguments.grad_k_sums = place_key_sums(arguments, params, heads.key_dim, workspace);
  arguments.grad_v_sums = place_key_sums(arguments, params, heads.value_dim, workspace);
  const bool side_results = tensors.grad_bias.data != nullptr || tensors.grad_sinks.data != nullptr;
  return side_results ? workspace.take<float>(params.row_count()) : nullptr;
}

void run_query_pass(const BackwardArguments& first_pass, const BackwardTensors& tensors, const Launch& launch) {
  BackwardArguments arguments = first_pass;
  const Params& params = arguments.params;
  const auto map = [&](const char* name, const Rows& tensor, int dim, int rows) {
    return make_rows_map(name, params, params.queries, tensor, dim, rows, launch.workspace);
  };
  arguments.work = arguments.query_work;
  arguments.mask = arguments.query_mask;
  arguments.q = map("q", params.q, params.key_dim, kQueryGradientTile.queries);
  arguments.grad_out = map("the output's gradient", tensors.grad_out, params.value_dim, kQueryGradientTile.queries);
  arguments.grad_q = map("q's gradient", tensors.grad_q, params.key_dim, kWarpRows);
  const Kernel kernel = kernel_for(Pass::query_gradient, params);
  const int64_t blocks = lesser<int64_t>(arguments.work.most_items(params), launch.machine.multiprocessors);
  const bool early = arguments.saved.data != nullptr && launch.machine.spare_multiprocessors == 0;
  gpu::launch_kernel(kernel.function, {blocks, kernel.threads, kernel.shared_bytes, early}, arguments, launch,
                     "starting the hopper query gradient");
}

void run_query_product(const BackwardArguments& first_pass, const BackwardTensors& tensors, const Launch& launch) {
  BackwardArguments arguments = first_pass;
  const Params& params = arguments.params;
  arguments.grad_q = make_rows_map("q's gradient", params, params.queries, tensors.grad_q, params.key_dim, kWarpRows,
                                   launch.workspace);
  const Kernel kernel = kernel_for(Pass::query_product, params);
  const int64_t blocks = lesser<int64_t>(arguments.saved.work.most_items(params), launch.machine.multiprocessors);
  gpu::launch_kernel(kernel.function, {blocks, kernel.threads, kernel.shared_bytes, arguments.saved.followers != 0},
                     arguments, launch, "starting the hopper query product");
}

}  // namespace

size_t forward_workspace(const Params& params, const Machine& machine) {
  InvariantArguments arguments{};
  WorkspaceCursor workspace;
  if (takes_invariant_forward(params)) {
    lay_out_invariant(arguments, params, machine, workspace);
  } else {
    lay_out_forward(arguments, place_mask_pieces(params, Pass::forward, workspace).packed(params), machine, workspace);
  }
  return workspace.used();
}

gpu::decoding::Rounding invariant_rounding(const Params& params) {
  CommonArguments arguments{};
  set_score_rule(arguments, params);
  return {.tile_keys = invariant_tile(panel_class_of(params)).keys,
          .unit = arguments.score_unit,
          .changes = arguments.changes_scores,
          .quick = true,
          .scales_early = arguments.scales_early};
}

size_t backward_workspace(const Params& params, const BackwardTensors& tensors, const Machine& machine) {
  BackwardArguments arguments{};
  WorkspaceCursor workspace;
  const MaskPieces pieces = place_mask_pieces(params, Pass::backward, workspace);
  lay_out_backward(arguments, pieces.packed(params), params, tensors, machine, workspace);
  return workspace.used();
}

void run_forward(const Params& whole, const ForwardTensors& results, const Launch& launch) {
  if (whole.row_count() == 0) return;
  if (takes_invariant_forward(whole)) return run_invariant_forward(whole, results, launch);
  WorkspaceCursor workspace(launch.workspace);
  const MaskPieces pieces = place_mask_pieces(whole, Pass::forward, workspace);
  const Params params = pieces.packed(whole);
  const ForwardTensors tensors = pieces.packed(results);
  const Kernel kernel = kernel_for(Pass::forward, params);
  const TileShape shape = forward_tile(params);
  ForwardArguments arguments{};
  lay_out_forward(arguments, params, launch.machine, workspace);
  set_inputs(arguments, params, shape, true, tensors.out.data);
  set_results(arguments, params, tensors);

  find_mask_pieces(whole, pieces, arguments.mask.tiles, launch);
  plan_mask(params, arguments.mask, launch);
  prepare_forward(arguments, tensors, arguments.work.table != nullptr && !pieces.given(), launch);
  const int64_t blocks =
      lesser<int64_t>(arguments.work.most_items(params), forward_blocks(params, shape, launch.machine));
  gpu::launch_kernel(kernel.function, {blocks, kernel.threads, kernel.shared_bytes, true}, arguments, launch,
                     "starting the hopper forward");
}

void run_backward(const Params& whole, const BackwardTensors& given, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace);
  const MaskPieces pieces = place_mask_pieces(whole, Pass::backward, workspace);
  const Params params = pieces.packed(whole);
  const BackwardTensors tensors = pieces.packed(given);
  const Kernel kernel = kernel_for(Pass::backward, params);
  const HeadClass heads = head_class_of(params);
  const TileShape shape = backward_tile(heads, variant_of(params));
  BackwardArguments arguments{};
  float* delta = lay_out_backward(arguments, params, whole, tensors, launch.machine, workspace);
  set_inputs(arguments, params, shape, backward_maps_bias(heads), launch.workspace);
  const auto map = [&](const char* name, const Side& side, const Rows& tensor, int dim) {
    return make_rows_map(name, params, side, tensor, dim, kGroupRows, launch.workspace);
  };
  arguments.sources = {tensors.out,
                       tensors.remainders,
                       tensors.grad_out,
                       static_cast<const RowStatistics<float>*>(tensors.statistics),
                       static_cast<const float*>(tensors.grad_lse),
                       delta,
                       static_cast<float>(1 / arguments.dropout.keep_scale),
                       arguments.score_unit,
                       1 / arguments.score_unit};
  arguments.grad_out = map("the output's gradient", params.queries, tensors.grad_out, params.value_dim);
  arguments.grad_q = map("q's gradient", params.queries, tensors.grad_q, params.key_dim);
  if (const int width = arguments.grad_q_sums.width; halves_query_gradient(heads) && width < kPanelColumns) {
    arguments.left_grad_q = map("q's gradient", params.queries, tensors.grad_q, lesser(params.key_dim, width));
  }
  arguments.grad_k = map("k's gradient", params.keys, tensors.grad_k, params.key_dim);
  arguments.grad_v = map("v's gradient", params.keys, tensors.grad_v, params.value_dim);

  find_mask_pieces(whole, pieces, arguments.mask.tiles, launch);
  plan_mask(params, arguments.mask, launch);
  if (recomputes_scores(arguments)) plan_mask(params, arguments.query_mask, launch);
  if (arguments.work.table != nullptr) prepare_backward(arguments, tensors, launch);
  // Even with no items one block runs, since the next kernel waits for the one before through it.
  const int64_t items = params.masked() ? arguments.mask.work.most_items : arguments.work.most_items(params);
  const int64_t blocks = greater<int64_t>(lesser<int64_t>(items, launch.machine.multiprocessors), 1);
  gpu::launch_kernel(kernel.function, {blocks, kernel.threads, kernel.shared_bytes, true}, arguments, launch,
                     "starting the hopper backward");
  if (arguments.saved.data != nullptr) run_query_product(arguments, tensors, launch);
  if (recomputes_scores(arguments)) run_query_pass(arguments, tensors, launch);
  round_sums(arguments, tensors, launch);
  gpu::write_sink_gradient(whole, given, delta, launch);
  gpu::write_bias_gradient(whole, given, delta, launch);
}

}  // namespace clearhead::detail::hopper
