// The mode of floating-point arithmetic in which the kernels run.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace clearhead::detail::cpu {

/// Tiny probabilities make subnormal products, each of which costs some x86 processors over a hundred cycles.
class FlushSubnormalResults {
#ifdef __x86_64__
 public:
  FlushSubnormalResults() {
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  }
  ~FlushSubnormalResults() {
    _MM_SET_FLUSH_ZERO_MODE(callers_mode_);
  }
  FlushSubnormalResults(const FlushSubnormalResults&) = delete;
  FlushSubnormalResults& operator=(const FlushSubnormalResults&) = delete;

 private:
  unsigned callers_mode_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

}  // namespace clearhead::detail::cpu
