// Compares the fused attention on a card with plain loops on the host.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/route.h"

namespace berth::kernels::cuda {

// A small problem of one kind, with several tiles each way, and gaps between its tokens.
class AttentionCheck {
 public:
  // How much `memory` it needs.
  static size_t bytes(const AttentionKind& kind);

  // `backend` copies in the order in which `executor` runs.
  AttentionCheck(const AttentionKind& kind, Executor& executor, Backend& backend, std::span<std::byte> memory);

  const AttentionBackward& operands() const { return operands_; }
  // Empty if every value agrees. It waits for the device.
  std::string find_fault();

 private:
  // Packed [samples, heads, tokens, depth].
  using Values = std::vector<float>;

  // Fills a tensor with value(token, column), and gives what it then holds.
  Values write(const Heads& to, bool is_per_key, int64_t depth, const std::function<float(int64_t, int64_t)>& value);
  Values read(const Heads& from, bool is_per_key, int64_t depth);
  // For each score, whether dropout keeps it.
  std::vector<bool> find_kept(uint32_t stream);

  Executor& executor_;
  Backend& backend_;
  AttentionBackward operands_;
  std::span<std::byte> scratch_;
};

}  // namespace berth::kernels::cuda
