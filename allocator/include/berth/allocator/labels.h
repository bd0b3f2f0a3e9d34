// What the calling thread is doing, for out-of-memory reports and traces.
#pragma once

#include <string_view>

namespace berth {

enum class LabelKind { kOp, kLayer };

// Sets this thread's label of one kind until destroyed, so the innermost wins. The caller keeps the text alive.
template <LabelKind Kind>
class Label {
 public:
  explicit Label(std::string_view text) noexcept;
  ~Label();
  Label(const Label&) = delete;
  Label& operator=(const Label&) = delete;

  // Empty outside any label.
  static std::string_view current() noexcept;

 private:
  std::string_view outer_;
};

using OpLabel = Label<LabelKind::kOp>;
using LayerLabel = Label<LabelKind::kLayer>;

}  // namespace berth
