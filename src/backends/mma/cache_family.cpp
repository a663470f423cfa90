#include "backends/mma/cache_family.hpp"

#include "backends/gpu/aligned.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/mma/decoding.hpp"

namespace clearhead::detail::gpu {
namespace {

class CacheFamily final : public ForwardOnly {
 public:
  explicit CacheFamily(PromptKernel prompts) : prompts_(prompts) {}

  /// Decoding starts only once the prompts are done, so it can have their workspace.
  size_t forward_workspace(const Params& params, const ForwardTensors& /*tensors*/,
                           const Machine& machine) const override {
    const size_t of_prompts = decoding::decodes_alone(params) ? 0 : prompts_.workspace(params, machine);
    return greater(of_prompts, decoding_workspace(params, prompts_.rounding(params), machine));
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    if (!decoding::decodes_alone(params)) prompts_.run(params, tensors, launch);
    decode(params, tensors, prompts_.rounding(params), launch);
    write_max_logit(params, tensors, launch);
  }

 private:
  PromptKernel prompts_;
};

}  // namespace

std::unique_ptr<Backend> cache_family(PromptKernel prompts) {
  return with_aligned_rows(std::make_unique<CacheFamily>(prompts));
}

}  // namespace clearhead::detail::gpu
