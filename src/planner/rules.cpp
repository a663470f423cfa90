#include "planner/rules.hpp"

#include "backends/ampere/shapes.hpp"
#include "backends/cudnn/support.hpp"
#include "backends/gpu/work_list.hpp"
#include "core/text.hpp"

namespace clearhead::detail {
namespace {

/// A bound on either pass's work items.
int64_t ampere_tiles(const Params& params) {
  const ampere::KernelKey key = ampere::kernel_for(params);
  const gpu::WorkList forward{.tile_rows = forward_shape(key).queries, .heads = params.queries.heads};
  const gpu::WorkList backward{.over_keys = true, .tile_rows = backward_shape(key).keys, .heads = params.keys.heads};
  return greater(forward.most_items(params), params.paged() ? 0 : backward.most_items(params));
}

/// With a spare row for each packed sequence.
int64_t hopper_tokens(const Params& params) {
  const int64_t rows = greater(params.queries.rows, params.paged() ? 0 : params.keys.rows);
  return params.packed ? rows + params.batch : rows * params.batch;
}

using enum BackendId;
using S = const Situation&;

constexpr PerBackend<bool> kAll = of({hopper, ampere, cudnn, cpu, reference});
constexpr int kFewQueries = 64;
constexpr int kManyKeys = 8192;

int architecture(S s) {
  return s.host.machine.compute_capability;
}

bool has_dropout(S s) {
  return s.params.dropout.rate > 0;
}

/// False until the library has been loaded. Versions are written as 919 for every 9.19.x.
bool cudnn_between(S s, int oldest, int newest) {
  const int version = s.host.machine.cudnn_version / 100;
  return oldest <= version && version <= newest;
}

std::string cudnn_name(S s) {
  const int version = s.host.machine.cudnn_version;
  return concatenate("cuDNN ", version / 10000, ".", version / 100 % 100);
}

std::string why_unlisted(S s, BackendId id) {
  const Family& family = closest_family(id, s.params, s.settings, s.host.machine);
  return refusal_by(family, s.params, s.settings, s.known_settings).value_or(s.host.failures[family.id]);
}

std::string why_not_built(S /*s*/, BackendId id) {
  if (id == cpu) return "not built; rebuild with CLEARHEAD_WITH_CPU=ON";
  return concatenate("not built; reinstall Clearhead with nvcc 12.8 or later on the PATH",
                     id == hopper ? ", and with 90 in CLEARHEAD_CUDA_ARCHITECTURES" : "");
}

std::string why_disabled(S s, BackendId id) {
  const Settings settings = s.policy.disabled_for(id, s.settings).value_or(0);
  return "disabled by the policy or CLEARHEAD_DISABLE" + (settings == 0 ? "" : " for " + list_settings(settings, "+"));
}

// clang-format off
constexpr auto kRules = std::to_array<Rule>({
    // What each backend can take.
    {of({hopper, ampere, cudnn}), Effect::unable,
     [](S s, BackendId) { return !s.host.machine.gpu; },
     [](S, BackendId) { return std::string("runs on a GPU, and q is on the CPU"); }},
    {of({cpu}), Effect::unable,
     [](S s, BackendId) { return s.host.machine.gpu; },
     [](S, BackendId) { return std::string("runs on the CPU, and q is on a GPU"); }},
    {of({hopper}), Effect::unable,
     [](S s, BackendId) { return architecture(s) != 90; },
     [](S s, BackendId) { return concatenate("needs an sm_90 GPU, and this one is sm_", architecture(s)); }},
    {of({ampere, cudnn}), Effect::unable,
     [](S s, BackendId) { return architecture(s) < 80; },
     [](S s, BackendId) { return concatenate("needs sm_80 or later, and this GPU is sm_", architecture(s)); }},
    {of({reference}), Effect::unable,
     [](S s, BackendId) { return s.host.machine.gpu && architecture(s) < 75; },
     [](S s, BackendId) {
       return concatenate("needs sm_75 or later, and this GPU is sm_", architecture(s), "; move q, k and v to the CPU");
     }},
    {kAll, Effect::unable,
     [](S s, BackendId id) { return !s.kernels_of(id); },
     why_unlisted},
    {of({hopper}), Effect::unable,
     [](S s, BackendId) { return hopper_tokens(s.params) * s.params.queries.heads > gpu::kMaxWorkItems; },
     [](S s, BackendId) {
       return concatenate("takes up to 2^30 tokens times heads, not ", hopper_tokens(s.params), " times ",
                          s.params.queries.heads, "; split the batch");
     }},
    {of({ampere}), Effect::unable,
     [](S s, BackendId) { return ampere_tiles(s.params) > gpu::kMaxWorkItems; },
     [](S s, BackendId) {
       return concatenate("takes up to 2^30 tiles, not ", ampere_tiles(s.params), "; split the batch");
     }},
    {of({cudnn}), Effect::unable,
     [](S s, BackendId) { return cudnn::refusal(s.params, s.host.machine).has_value(); },
     [](S s, BackendId) { return cudnn::refusal(s.params, s.host.machine).value_or(""); }},

    // What the user allows.
    {kAll, Effect::disabled,
     [](S s, BackendId id) { return s.policy.disabled_for(id, s.settings).has_value(); },
     why_disabled},

    // cuDNN's known faults.
    {of({cudnn}), Effect::slow,
     [](S s, BackendId) {
       return (architecture(s) == 100 || architecture(s) == 103) && s.params.packed && has_dropout(s);
     },
     [](S s, BackendId) {
       return concatenate("on sm_", architecture(s), ", dropout makes cuDNN's packed training 5 to 7 times slower "
                          "(github.com/NVIDIA/TransformerEngine/issues/3312 and pull/3313); ampere has no such cliff");
     }},
    {of({cudnn}), Effect::unsafe,
     [](S s, BackendId) {
       const bool whole_tiles = !s.params.ragged() && s.params.queries.rows % 128 == 0 && s.params.keys.rows % 128 == 0;
       return architecture(s) == 90 && s.params.training && !whole_tiles && cudnn_between(s, 900, 930);
     },
     [](S s, BackendId) {
       return concatenate("on sm_90, ", cudnn_name(s), " can give NaN gradients when a row's logits are all very "
                          "negative and a length is no multiple of 128 (github.com/NVIDIA/cudnn-frontend/pull/628 and "
                          "issues/1072); hopper does not");
     }},
    {of({cudnn}), Effect::unsafe,
     [](S s, BackendId) {
       return architecture(s) == 103 && cudnn_between(s, 900, 924) && !s.params.packed && s.params.band.right == 0 &&
              s.params.keys.rows > kManyKeys;
     },
     [](S s, BackendId) {
       return concatenate("on sm_103, ", cudnn_name(s), " may hang in a causal forward over many keys "
                          "(github.com/NVIDIA/TransformerEngine/issues/3285); use cuDNN 9.25 or later, or ampere");
     }},
    {of({cudnn}), Effect::unsafe,
     [](S s, BackendId) {
       const bool more_queries = s.params.queries.rows > s.params.keys.rows;
       return (s.settings & named({"window"})) != 0 && (has_dropout(s) || more_queries);
     },
     [](S, BackendId) {
       return std::string("cuDNN is not trusted with a window beside dropout or more queries than keys (Transformer "
                          "Engine's fused_attn.cpp rules both out); Clearhead's own kernels take them");
     }},
    {of({cudnn}), Effect::unable,
     [](S s, BackendId) {
       const int key = s.params.key_dim;
       const int value = s.params.value_dim;
       return architecture(s) == 90 && s.params.training && cudnn_between(s, 911, 9999) && key != value &&
              greater(key, value) > 128 && !(key == 192 && value == 128);
     },
     [](S s, BackendId) {
       return concatenate("on sm_90, ", cudnn_name(s), " has a faulty backward for unequal head sizes above 128 "
                          "(Transformer Engine's fused_attn.cpp rules them out); hopper does not");
     }},

    // Where cuDNN would break a promise, or lose.
    {of({cudnn}), Effect::unwanted,
     [](S s, BackendId) { return has_dropout(s) && s.policy.shared_dropout_mask(); },
     [](S, BackendId) {
       return std::string("cannot draw the dropout mask that the other backends share; to waive that, use "
                          "Policy(shared_dropout_mask=False) or CLEARHEAD_SHARED_DROPOUT_MASK=0");
     }},
    {of({cudnn}), Effect::outdone,
     [](S s, BackendId) {
       return !s.params.training && !s.params.packed && s.params.queries.rows < kFewQueries &&
              s.params.keys.rows > s.params.queries.rows && s.policy.preference(cudnn) == 0;
     },
     [](S, BackendId) {
       return std::string("is not meant for decoding, where our kernels split the keys among the multiprocessors");
     }},
    {of({cudnn}), Effect::warning,
     [](S s, BackendId) { return has_dropout(s); },
     [](S, BackendId) {
       return std::string("with cuDNN's dropout, the backward has only the rounded output, so the queries' gradient "
                          "breaks the accuracy rule where keys and values share offsets; Clearhead's kernels keep it");
     }},
    {of({cudnn}), Effect::note,
     [](S s, BackendId) { return has_dropout(s); },
     [](S, BackendId) {
       return std::string("exception: the dropout mask is cuDNN's own. It differs from the other backends' and with "
                          "the layout and the split across devices, and once cuDNN has drawn one, a failure raises");
     }},

    // What a plan costs.
    {of({hopper, ampere}), Effect::note,
     [](S s, BackendId id) {
       const MaskLists& lists = s.params.mask_lists;
       return lists.blocks != nullptr && lists.block_queries == 1 && s.kernels_of(id)->forward != FamilyId::gathered;
     },
     [](S, BackendId id) {
       return concatenate("the chosen keys are not gathered: every tile that holds one is computed, so scattered keys "
                          "cost as much as attention without a mask; ",
                          id == hopper ? "with these heads and this share of the keys, that is the faster way"
                                       : "only hopper, on sm_90, gathers them");
     }},

    // What is there. These come last, so that only a backend which would have run counts as missed.
    {kAll, Effect::unavailable,
     [](S s, BackendId id) { return s.host.families[own_family(id)] == nullptr && !s.host.imagined; },
     why_not_built},
    {kAll, Effect::unavailable,
     [](S s, BackendId id) { return !s.host.failure_of(id).empty(); },
     [](S s, BackendId id) { return s.host.failure_of(id); }},
    {of({cudnn}), Effect::unavailable,
     [](S s, BackendId) { return !cudnn::gives_own_forward(s.params) && !s.host.failure_of(ampere).empty(); },
     [](S s, BackendId) { return "trains behind ampere's forward, and " + s.host.failure_of(ampere); }},

    // Preference. The usual order is BackendId's.
    {of({cudnn}), Effect::promoted,
     [](S s, BackendId) { return architecture(s) >= 100; },
     [](S, BackendId) { return std::string("has kernels written for this GPU"); }},
});
// clang-format on

}  // namespace

std::span<const Rule> rules() {
  return kRules;
}

}  // namespace clearhead::detail
