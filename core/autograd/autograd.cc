#include "core/autograd/autograd.h"

#include <fmt/core.h>

#include <atomic>
#include <utility>

#include "core/autograd/watched_pass.h"
#include "kernels/tuning.h"
#include "runtime/placed_op.h"

namespace berth {
namespace {

thread_local bool recording = true;
std::atomic<uint64_t> nodes_made = 0;

}  // namespace

NoGradScope::NoGradScope() : was_enabled_(std::exchange(recording, false)) {}

NoGradScope::~NoGradScope() { recording = was_enabled_; }

bool grad_enabled() { return recording; }

Node::Node(const Tensor& result)
    : sequence(++nodes_made), device(result.device()), shape(result.shape()), dtype(result.dtype()) {}

// Iterative, so that a long chain of ops does not overflow the stack.
Node::~Node() {
  while (!inputs.empty()) {
    const std::shared_ptr<Node> input = std::move(inputs.back());
    inputs.pop_back();
    if (input.use_count() != 1) continue;
    for (auto& next : input->inputs) inputs.push_back(std::move(next));
    input->inputs.clear();
  }
}

void Node::note_consumer(const Node& consumer) {
  if (is_leaf()) return;
  uint64_t first = first_consumer;
  while (consumer.sequence < first && !first_consumer.compare_exchange_weak(first, consumer.sequence)) continue;
}

void Node::set_grad(const Tensor& memory) {
  grad = internal_view(memory);
  grad.impl().is_internal = false;
  grad.impl().undifferentiable = Undifferentiable::kGradient;
}

Node* leaf_of(const Tensor& x) {
  const TensorImpl& impl = x.impl();
  return impl.node && impl.node->is_leaf() ? impl.node.get() : impl.paused_leaf.get();
}

bool Gradients::started(size_t input) const {
  const Node& node = *node_.inputs[input];
  const auto waiting = pass_.queue.find(node.sequence);
  return node.is_leaf() || (waiting != pass_.queue.end() && waiting->second.gradient.defined());
}

Target Gradients::target(size_t input, Tensor (*arrange)(const Tensor&)) {
  if (!needed(input)) return {};
  const std::shared_ptr<Node>& node = node_.inputs[input];
  if (node->is_leaf()) {
    // It was paused after the forward pass, so its gradient is dropped.
    if (node->is_paused) return allocate(node->device, node->shape, node->dtype, MemoryUse::kGradients);
    if (node.get() == pass_.aside_leaf) pass_.aside.reset();
    if (pass_.part_sums.has(node.get())) pass_.part_sums.issue();
    if (!node->grad.defined()) {
      const Tensor grad = allocate(node->device, node->shape, node->dtype, MemoryUse::kGradients);
      clear(grad);
      node->set_grad(grad);
    }
    pass_.has_optimized_leaf |= node->grad.impl().storage->written_parts() != nullptr;
    if (node->is_unclaimed) pass_.unclaimed_leaf = node;
    note_write(node->grad);
    return {node->grad, true};
  }
  Waiting& waiting = pass_.queue[node->sequence];
  const bool accumulate = waiting.gradient.defined();
  waiting.gradient =
      accumulate ? arrange(waiting.gradient) : allocate(node->device, node->shape, node->dtype, MemoryUse::kGradients);
  waiting.node = node;
  pass_.largest_gradient = std::max(pass_.largest_gradient, waiting.gradient.impl().storage->bytes());
  return {waiting.gradient, accumulate};
}

void Gradients::give(size_t input, const Tensor& gradient) {
  if (!needed(input)) return;
  if (started(input)) return copy(target(input), gradient);
  Waiting& waiting = pass_.queue[node_.inputs[input]->sequence];
  waiting.node = node_.inputs[input];
  waiting.gradient = gradient;
}

void Gradients::issue_aside(size_t input, std::initializer_list<Tensor> operands, const std::function<void()>& issue) {
  const Node& leaf = *node_.inputs[input];
  if (!leaf.is_leaf() || leaf.is_paused || !leaf.device.has_side_stream()) return issue();
  pass_.aside.reset();
  std::vector<std::shared_ptr<const void>> memory{leaf.grad.impl().storage};
  for (const Tensor& x : operands) memory.push_back(x.impl().storage);
  pass_.aside.emplace(leaf.device, issue, std::move(memory));
  pass_.aside_leaf = &leaf;
  pass_.aside_sequence = node_.sequence;
  pass_.nodes_since_aside = 0;
}

void Gradients::give_parts(size_t input, const Tensor& parts) {
  const Node& node = *node_.inputs[input];
  PartSums& sums = pass_.part_sums;
  const Target out = packed_target(input);
  if (sums.empty()) pass_.nodes_since_part_sums = 0;
  sums.add(out, parts, &node, node_.sequence);
  // The parts that wait take memory in proportion to the model's activations.
  if (!node.is_leaf() || sums.is_full() || sums.bytes() > pass_.largest_gradient) sums.issue();
}

void Gradients::join_aside() {
  pass_.aside.reset();
  pass_.part_sums.issue();
}

bool Gradients::completes(size_t input) const {
  const Node& node = *node_.inputs[input];
  const auto waiting = pass_.queue.find(node.sequence);
  return node.first_consumer == node_.sequence && (waiting == pass_.queue.end() || !waiting->second.addend.defined());
}

void Gradients::make_slice_an_addend(size_t input) {
  if (!needed(input) || !node_.inputs[input]->takes_addend || !started(input)) return;
  Waiting& waiting = pass_.queue.at(node_.inputs[input]->sequence);
  if (waiting.addend.defined() || waiting.gradient.is_contiguous() || !is_matrix(waiting.gradient)) return;
  waiting.addend = std::exchange(waiting.gradient, {});
}

bool Gradients::runs_next(size_t input) const {
  const uint64_t own = node_.inputs[input]->sequence;
  for (size_t other = 0; other < node_.inputs.size(); ++other) {
    const Node* node = node_.inputs[other].get();
    if (other != input && node != nullptr && !node->is_leaf() && node->sequence >= own) return false;
  }
  return pass_.queue.empty() || pass_.queue.rbegin()->first < own;
}

std::optional<Gradients> Gradients::behind(size_t input) const {
  const Node& node = *node_.inputs[input];
  return node.backward ? std::optional(Gradients(node, pass_)) : std::nullopt;
}

void Gradients::leave_unfinished(size_t input, std::shared_ptr<const UnfinishedGradient> rest) {
  pass_.queue.at(node_.inputs[input]->sequence).unfinished = std::move(rest);
}

void run_backward(const Tensor& root, const Tensor& seed, bool retain_graph) {
  const NoGradScope no_grad;
  const kernels::TrainingScope training;
  Gradients::Pass pass;
  Gradients::Queue& queue = pass.queue;
  Node caller(root);
  caller.inputs = {root.impl().node};
  if (seed.defined()) {
    copy(Gradients(caller, pass).target(0), seed.device() == root.device() ? seed : transfer(seed, root.device()));
  } else {
    compute(Gradients(caller, pass).target(0), kernels::Fill{1});
  }

  WatchedPass watched(caller);
  while (!queue.empty()) {
    const Gradients::Waiting next = std::move(queue.extract(std::prev(queue.end())).mapped());
    Node& node = *next.node;
    const BackwardFunction freed = retain_graph ? nullptr : std::exchange(node.backward, nullptr);
    const BackwardFunction& backward = retain_graph ? node.backward : freed;
    if (!backward) {
      throw InvalidArgument(
          fmt::format("backward: an earlier backward() went through this {} and freed what it had saved; run the "
                      "forward pass again, or give that call retain_graph",
                      node.op));
    }
    const OpLabel op(node.op);
    const LayerLabel layer(node.layer);
    const PlacedOp placed({node.op, node.op_type}, node.device, Pass::kGradient);
    Gradients inputs(node, pass, &next);
    backward(next.gradient, inputs);
    if (!retain_graph) node.inputs.clear();
    // Any longer, and it would only hold memory and keep the watches waiting.
    constexpr int kMaxNodesBeside = 8;
    if (++pass.nodes_since_aside > kMaxNodesBeside || queue.empty()) pass.aside.reset();
    constexpr int kMaxNodesBeforeSums = 32;
    if (++pass.nodes_since_part_sums > kMaxNodesBeforeSums || queue.empty()) pass.part_sums.issue();
    watched.passed(std::max(pass.aside ? pass.aside_sequence + 1 : node.sequence,
                            pass.part_sums.empty() ? 0 : pass.part_sums.sequence() + 1));
  }
  if (pass.has_optimized_leaf && pass.unclaimed_leaf) {
    throw InvalidArgument(fmt::format(
        "backward: reached a {} of shape {} that no optimizer can have, as its layer is not part of the model. Make "
        "the layer with add<>(), or call freeze(\"\") on it if it is not to be trained",
        pass.unclaimed_leaf->layer, to_string(pass.unclaimed_leaf->shape)));
  }
}

}  // namespace berth
