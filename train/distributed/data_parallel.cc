#include "berth/train/data_parallel.h"

#include <fmt/core.h>

#include <map>
#include <utility>

#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"

namespace berth {
namespace {

using kernels::Collective;

// The first layers' gradients are ready last, when nothing is left to hide their transfer behind, so their bucket is
// the smallest. Each one after it is twice as large, up to a size at which latency no longer counts.
constexpr int64_t kRowBytes = kFlatRow * sizeof(float);
constexpr int64_t kSmallestBucketRows = (256 << 10) / kRowBytes;
constexpr int64_t kLargestBucketRows = (16 << 20) / kRowBytes;

}  // namespace

DataParallel::DataParallel(const World& world, const Module& model, optim::Optimizer& optimizer)
    : world_(world), optimizer_(optimizer) {
  if (world.size() == 1) return;
  if (optimizer.parallel_ != nullptr) throw InvalidArgument("DataParallel: the optimizer already has one");
  const Device& device = optimizer.state_.device();
  if (device != world.device().device) {
    throw InvalidArgument(fmt::format("DataParallel: the model is on {}, expected this rank's {}; join the world first",
                                      device.name(), world.device().device.name()));
  }
  const std::vector<Parameter> parameters = model.parameters();
  require_same_model(parameters);
  copy_from_first(parameters);
  watch_.emplace(make_buckets(), [this](size_t leaves) { on_ready(leaves); });
  optimizer.parallel_ = this;
}

DataParallel::~DataParallel() {
  if (watch_) optimizer_.parallel_ = nullptr;
}

void DataParallel::require_same_model(const std::vector<Parameter>& parameters) const {
  std::string own;
  for (const Parameter& parameter : parameters) {
    own += fmt::format("{} {}\n", parameter.name, to_string(parameter.value.shape()));
  }
  for (const auto& [parameter, row, number] : optimizer_.entries_) {
    own += row < 0 ? parameter.name + " frozen\n" : fmt::format("{} in row {} of the optimizer\n", parameter.name, row);
  }
  own += fmt::format("update rule {}\n{} moving average\n{} loss scaling\n", static_cast<int>(optimizer_.rule_),
                     optimizer_.parameters_.average.defined() ? "a" : "no",
                     optimizer_.settings_.adapt_loss_scale ? "float16's" : "no");
  const std::string first = world_.gather_bytes(world_.rank() == 0 ? own : "")[0];
  if (own == first) return;
  const size_t differs = std::mismatch(own.begin(), own.end(), first.begin(), first.end()).first - own.begin();
  const size_t start = own.substr(0, differs).rfind('\n') + 1;
  const auto line = [start](const std::string& text) { return text.substr(start, text.find('\n', start) - start); };
  throw InvalidArgument(
      fmt::format("DataParallel: this rank has {}, where rank 0 has {}; expected the same model and "
                  "optimizer",
                  line(own), line(first)));
}

void DataParallel::copy_from_first(const std::vector<Parameter>& parameters) const {
  const FlatParameters& trained = optimizer_.parameters_;
  const FlatStatistics& tracked = optimizer_.statistics_;
  for (const Tensor& flat : {trained.values, trained.first_moments, trained.second_moments, trained.average,
                             tracked.values, tracked.backups, tracked.average, optimizer_.state_}) {
    if (flat.defined()) world_.start(Collective::kCopyFromFirst, flat);
  }
  for (const Tensor& flat : trained.more_state) world_.start(Collective::kCopyFromFirst, flat);
  world_.finish();
  trained.steps.copy_from(world_.from_first(cast(trained.steps, DType::kFloat32)));
  for (const Parameter& parameter : parameters) {
    const Tensor& value = parameter.value;
    if (overlap(value, trained.values) || overlap(value, tracked.values)) continue;
    value.copy_from(world_.from_first(value.detach()));
  }
  separate_random_states(parameters);
}

void DataParallel::separate_random_states(const std::vector<Parameter>& parameters) const {
  for (const Parameter& parameter : parameters) {
    if (parameter.role != Role::kRandomState) continue;
    const Tensor seed = slice(parameter.value, 0, 0, 1);
    seed.copy_from(seed + static_cast<float>(world_.rank()));
  }
}

// Gives the leaves in the buckets' order. The weights lie first, in the layers' order. The norm scales and biases of
// all layers follow them, and are small, so they are the last bucket.
std::vector<Tensor> DataParallel::make_buckets() {
  std::map<int64_t, Tensor> by_row;
  for (const auto& [parameter, row, number] : optimizer_.entries_) {
    if (row >= 0 && parameter.role != Role::kStatistic && parameter.value.numel() > 0) by_row[row] = parameter.value;
  }
  const Tensor& gradients = optimizer_.parameters_.gradients;
  const int64_t weight_rows = optimizer_.parameters_.group_ends[0];
  std::vector<std::pair<int64_t, int64_t>> ranges{{weight_rows, gradients.size(0)}};
  for (int64_t begin = 0, rows = kSmallestBucketRows; begin < weight_rows;
       rows = std::min(2 * rows, kLargestBucketRows)) {
    const auto next = by_row.lower_bound(begin + rows);
    const int64_t end = next == by_row.end() ? weight_rows : std::min(next->first, weight_rows);
    ranges.emplace_back(std::exchange(begin, end), end);
  }

  std::vector<Tensor> leaves;
  for (auto range = ranges.rbegin(); range != ranges.rend(); ++range) {
    const auto [begin, end] = *range;
    if (begin == end) continue;
    for (auto at = by_row.lower_bound(begin); at != by_row.lower_bound(end); ++at) leaves.push_back(at->second);
    buckets_.push_back({slice(gradients, 0, begin, end), leaves.size()});
  }
  return leaves;
}

float DataParallel::weigh(int64_t own, int64_t total) {
  if (own < 0 || own > total || total == 0) {
    throw InvalidArgument(fmt::format("weigh: got {} of {} examples, expected a part of at least one", own, total));
  }
  if (watch_) examples_ = {examples_.first + own, examples_.second + total};
  return static_cast<float>(static_cast<double>(own) * world_.size() / static_cast<double>(total));
}

void DataParallel::skip_backward() {
  if (!watch_) return;
  on_ready(0);
  on_ready(buckets_.back().leaves);
}

void DataParallel::on_ready(size_t leaves) {
  if (leaves == 0) {
    if (course_.buckets_sent > 0) {
      throw Error("backward: an earlier pass failed after sending part of its gradients, so this rank cannot go on");
    }
    course_.has_passed = true;
    course_.is_averaged = false;
  }
  if (!course_.deferring) send(leaves);
}

// What an earlier pass averaged is the same on all ranks, so averaging it again with what was added is right.
void DataParallel::send(size_t leaves) {
  // Averaging writes whole buckets, which gives no parameter a gradient that it lacked.
  const std::vector<bool> written = optimizer_.written_gradients();
  for (; course_.buckets_sent < buckets_.size() && buckets_[course_.buckets_sent].leaves <= leaves;
       ++course_.buckets_sent) {
    world_.start(Collective::kMean, buckets_[course_.buckets_sent].gradients);
  }
  optimizer_.written_gradients() = written;
  if (course_.buckets_sent < buckets_.size()) return;
  world_.finish();
  course_.buckets_sent = 0;
  course_.is_averaged = true;
}

void DataParallel::end_batch(bool updates) {
  if (!std::exchange(course_.has_passed, false)) {
    throw InvalidArgument(
        fmt::format("{}: no backward() has reached the model in this batch; a rank with no examples calls "
                    "skip_backward() in its place",
                    updates ? "step" : "accumulate"));
  }
  if (updates) average_all();
}

void DataParallel::average_all() {
  if (!course_.is_averaged) send(buckets_.back().leaves);
  average_statistics();
}

// One sum tells all ranks which parameters any of them has reached, which statistics any has moved, and the mean of
// those. The others, such as a frozen layer's, stay exactly as they are.
void DataParallel::average_statistics() {
  const Tensor& reached = optimizer_.parameters_.reached;
  const DeviceScope on(reached.device());
  const Tensor values = flatten(optimizer_.statistics_.values);
  const Tensor backups = flatten(optimizer_.statistics_.backups);
  const auto [own, all] = std::exchange(examples_, {});
  const float share =
      all > 0 ? static_cast<float>(own) / static_cast<float>(all) : 1 / static_cast<float>(world_.size());
  optimizer_.mark_reached();
  const Tensor moved_here = backups != kNoBackup;
  const Tensor sums = world_.sum(concat({values * share, cast(moved_here, DType::kFloat32), reached}, 0));
  const int64_t count = values.numel();
  const Tensor moved = slice(sums, 0, count, 2 * count) > 0;
  backups.copy_from(where(moved > moved_here, values, backups));
  values.copy_from(where(moved, slice(sums, 0, 0, count), values));
  reached.copy_from(slice(sums, 0, 2 * count, sums.numel()) > 0);
}

void DataParallel::synchronize() {
  if (watch_) average_all();
}

}  // namespace berth
