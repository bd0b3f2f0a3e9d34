// Attention as a graph of cuDNN's operations. cuDNN fuses it only if it recognises the pattern, so the operations and
// their order are those of the SDPA nodes of cudnn-frontend 1.35.
#pragma once

#include <deque>
#include <variant>

#include "kernels/cuda/attention/call.h"
#include "kernels/cuda/cudnn/conv_plans.h"

namespace berth::kernels::cuda {

class AttentionGraph {
 public:
  // Reads no address of the call. With `dynamic_shapes`, its kernels also serve other sizes. Throws DeviceError if
  // cuDNN refuses the description.
  AttentionGraph(const AttentionCall& call, const NameCard& name_card, bool dynamic_shapes);

  const DnnDescriptor& get() const { return parts_.back(); }

  // Calls `execute` with the addresses of a call that differs from the constructor's in nothing else but its scale.
  void bind(const AttentionCall& call, void* workspace, const std::function<void(const DnnDescriptor&)>& execute) const;

 private:
  class Builder;

  struct Constant {
    int64_t id;
    std::variant<float, int32_t> value;
  };

  std::deque<DnnDescriptor> parts_;  // The graph is the last. The others must outlive it.
  std::vector<int64_t> operands_;
  std::vector<Constant> constants_;
};

}  // namespace berth::kernels::cuda
