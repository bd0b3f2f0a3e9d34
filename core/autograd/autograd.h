// Reverse-mode differentiation. Ops record nodes as they run, and backward() visits those in reverse order.
//
// Each gradient that waits for its node is the only owner of its memory. So ops add to it in place, hand on views of
// it and overwrite it, and nothing is copied to be safe.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "berth/runtime/aside.h"
#include "core/autograd/part_sums.h"
#include "core/compute.h"

namespace berth {

class Gradients;
struct UnfinishedGradient;

// Takes the gradient of an op's result, which is now its own. If the graph is retained it runs again, so it must not
// change what it has saved.
using BackwardFunction = std::function<void(const Tensor& dy, Gradients& inputs)>;

struct Node {
  explicit Node(const Tensor& result);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  bool is_leaf() const { return op.empty(); }
  // Makes the packed `memory` a leaf's gradient.
  void set_grad(const Tensor& memory);

  // To be called for each node that has this one among its inputs.
  void note_consumer(const Node& consumer);

  uint64_t sequence;  // Greater than its inputs'.
  // The lowest sequence among the nodes that take this one, which is the last of them to run. A leaf does not keep it.
  std::atomic<uint64_t> first_consumer = UINT64_MAX;
  Device device;
  Shape shape;
  DType dtype;
  std::string_view op;
  std::string_view op_type;
  std::string layer;
  std::vector<std::shared_ptr<Node>> inputs;  // Null for those that need no gradient.
  BackwardFunction backward;                  // Empty once it has run, unless the graph was retained.
  Tensor grad;                                // A leaf's; always packed.
  bool is_paused = false;                     // A leaf that no longer requires a gradient.
  // A parameter, named by `layer`, of a module that nobody has claimed: see Module.
  bool is_unclaimed = false;
  bool takes_addend = false;  // Its backward function adds Gradients::addend() to its gradient.
};

// Null unless `x` is a leaf, or was one until it stopped requiring a gradient.
Node* leaf_of(const Tensor& x);

// Where a backward function leaves the gradients of its op's inputs, which are numbered as they were recorded. Each
// must be issued before the next is asked for, as two inputs may be one tensor.
class Gradients {
 public:
  struct Waiting {
    std::shared_ptr<Node> node;
    Tensor gradient;
    // Set only for a node that expects it: `gradient` has yet to go through the last pass of a batch norm's gradient.
    std::shared_ptr<const UnfinishedGradient> unfinished;
    Tensor addend;  // Optional: a second term of the gradient, which is a matrix.
  };
  using Queue = std::map<uint64_t, Waiting>;

  // What the nodes of one backward() share.
  struct Pass {
    Queue queue;
    // At most one leaf's gradient is computed beside the rest.
    std::optional<Aside> aside;
    const Node* aside_leaf = nullptr;
    uint64_t aside_sequence = 0;  // Of the node that issued it.
    int nodes_since_aside = 0;
    PartSums part_sums;
    int nodes_since_part_sums = 0;
    size_t largest_gradient = 0;  // In bytes, among those that target() has allocated.
    // What the leaves that it has reached include.
    bool has_optimized_leaf = false;
    std::shared_ptr<Node> unclaimed_leaf;
  };

  // `own` is what the node was waiting with, if it is the one that runs.
  Gradients(const Node& node, Pass& pass, const Waiting* own = nullptr) : node_(node), pass_(pass), own_(own) {}

  bool needed(size_t input) const { return node_.inputs[input] != nullptr; }
  // Whether the gradient has memory yet, so that give() would have to add.
  bool started(size_t input) const;

  // Memory for the gradient, in the layout that a kernel needs. Undefined if the gradient is not needed.
  Target target(size_t input) {
    return target(input, [](const Tensor& x) { return x; });
  }
  Target matrix_target(size_t input) { return target(input, as_matrix); }
  Target packed_target(size_t input) { return target(input, as_packed); }

  // Hands over a finished gradient, if it is needed. The caller must not use its memory again.
  void give(size_t input, const Tensor& gradient);

  // `issue` writes an input's target from `operands`. Nothing in the pass waits for a leaf's gradient, so that runs
  // beside the next few nodes, where the device can do so.
  void issue_aside(size_t input, std::initializer_list<Tensor> operands, const std::function<void()>& issue);
  // Adds the rows of the float32 `parts` to an input's gradient. For a leaf that may wait for a few more nodes.
  void give_parts(size_t input, const Tensor& parts);
  // For a backward function that may touch any tensor.
  void join_aside();

  // The rest lets neighbouring nodes share their work.

  // Whether nothing is added to the input's gradient after this node.
  bool completes(size_t input) const;
  // Whether the input's node runs right after this one, and has no gradient so far.
  bool runs_next(size_t input) const;
  // The gradients of the inputs of an input's node, unless an earlier backward() has gone through that.
  std::optional<Gradients> behind(size_t input) const;
  // As Waiting::unfinished, for this node's own gradient and for an input's. No more may then be added to that.
  const UnfinishedGradient* unfinished() const { return own_ != nullptr ? own_->unfinished.get() : nullptr; }
  void leave_unfinished(size_t input, std::shared_ptr<const UnfinishedGradient> rest);
  // As Waiting::addend, for this node's own gradient.
  Tensor addend() const { return own_ != nullptr ? own_->addend : Tensor(); }
  // If the input's gradient so far is a slice and its node takes an addend, the slice becomes that. What follows then
  // goes to packed memory, and no kernel has to add the two by itself.
  void make_slice_an_addend(size_t input);

 private:
  Target target(size_t input, Tensor (*arrange)(const Tensor&));

  const Node& node_;
  Pass& pass_;
  const Waiting* own_;
};

bool grad_enabled();
void run_backward(const Tensor& root, const Tensor& seed, bool retain_graph);

}  // namespace berth
