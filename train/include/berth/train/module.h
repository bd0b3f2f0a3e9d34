#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "berth/allocator/labels.h"
#include "berth/core/random.h"
#include "berth/core/tensor.h"

namespace berth {

// Optimizers keep a group for each of the first three. A random state is dropout's.
enum class Role : uint8_t { kWeight, kNormScale, kBias, kStatistic, kConstant, kRandomState };

// One of a module's float32 tensors. Copies share its memory.
struct Parameter {
  std::string name;
  Role role = Role::kWeight;
  Tensor value;
  // The order in which files hold its axes, if not their own.
  Shape file_axes;
  // Only a statistic has one: its value before the passes since the optimizer's last step, or kNoBackup if there were
  // none. A step that is skipped or discarded restores that.
  Tensor backup;

  // A view of `tensor`, which has the value's shape, in the layout of files.
  Tensor as_stored(const Tensor& tensor) const;
};

// Tensors under PyTorch's names and in its layouts.
using StateDict = std::map<std::string, Tensor>;

// A tree of layers that names its tensors. They live on the device that was current when it was built. Each kind of
// module declares its own call operator, which starts with `const auto label = enter();` so that errors name the layer.
//
// A module's layers must be made with add<>(), as one that is a plain member would be neither trained nor saved. To
// find those, a tree counts as claimed once parameters(), set_training(), set_requires_grad() or freeze() has been
// called on a part of it. It is an error to call an unclaimed tree from another, or to train a model through one.
class Module {
 public:
  Module() = default;
  virtual ~Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  // With statistics and constants, named by their path from this module: "model.0.conv.weight".
  std::vector<Parameter> parameters() const;

  // Modules start in training mode.
  void set_training(bool training);
  bool training() const { return training_; }
  // The tensors named `path` or `path.*` stop requiring a gradient, and the modules there stay out of training mode, so
  // that batch norm keeps its statistics. Returns the number of those tensors. Throws InvalidArgument unless has(path).
  int64_t freeze(std::string_view path);
  // Whether a tensor or a module has this path. The empty path is this module's own.
  bool has(std::string_view path) const;
  // For all weights, scales and biases, as a GAN's discriminator needs in the generator's turn. True also undoes
  // freeze().
  void set_requires_grad(bool required);

  // Views of the live values, for reading. Random states are left out, as PyTorch has no place for them.
  StateDict state_dict() const;
  // Copies in every tensor whose name and shape match, from any device and dtype. Returns the names of this module's
  // tensors that had no match. If `strict`, it throws InvalidArgument and changes nothing if there are any, or if
  // `state` has other tensors than these, a checkpoint's own and PyTorch's num_batches_tracked.
  std::vector<std::string> load_state_dict(const StateDict& state, bool strict = true);

 protected:
  template <class M, class... Arguments>
  M& add(const std::string& name, Arguments&&... arguments) {
    auto child = std::make_unique<M>(std::forward<Arguments>(arguments)...);
    M& result = *child;
    adopt(name, std::move(child));
    return result;
  }
  // Takes a copy of `initial`, so compute with the result's value. If that is trained, a backward() through `initial`
  // itself throws.
  Parameter add_parameter(const std::string& name, Role role, const Tensor& initial, const Shape& file_axes = {});

  // A call of a module, while it lasts.
  class [[nodiscard]] Call {
   public:
    explicit Call(const Module& module);
    ~Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

   private:
    LayerLabel label_;
    const Module* caller_;
  };
  Call enter() const { return Call(*this); }

 private:
  const Module& root() const;
  std::vector<Parameter> list_parameters() const;
  void claim() const;
  void set_mode(bool training);
  int64_t freeze_under(std::string_view path);
  // The module with this path, or null.
  const Module* find(std::string_view path) const;
  void adopt(const std::string& name, std::unique_ptr<Module> child);
  void prefix_paths(const std::string& prefix);

  const Module* parent_ = nullptr;
  mutable std::atomic<bool> is_claimed_ = false;  // The root's counts.
  std::string path_;                              // From the root.
  bool training_ = true;
  bool frozen_ = false;
  std::vector<Parameter> parameters_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
};

// The numbers from which this thread's new layers draw their weights. They start from seed 0.
Random& weight_random();
// Starts an experiment: this thread's new pipelines also start at epoch 0 again.
void seed_weights(uint64_t seed);

}  // namespace berth
