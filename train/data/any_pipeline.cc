#include "berth/train/any_pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

#include "berth/allocator/allocator.h"
#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/precision.h"
#include "berth/host/error.h"
#include "berth/placement/scope.h"
#include "train/data/source.h"

namespace berth {
namespace {

// One epoch of a stage. Both functions are thread-safe.
struct Pass {
  std::function<std::any(int64_t)> make;
  std::function<int64_t(int64_t)> origin;  // The source's number for the item, or for the first one in a batch.
};

using Opener = std::function<Pass(uint32_t epoch)>;

// A part of a batch that does not go with the others.
struct Misfit : InvalidArgument {
  Misfit(size_t place, const std::string& message) : InvalidArgument(message), place(place) {}

  size_t place;
};

// Throws the exception that is being handled again, with a sample's name in front.
[[noreturn]] void blame(const PipelineSource& source, int64_t sample) {
  const std::string name = source.name(sample);
  const auto named = [&](const std::exception& error) {
    const std::string_view cause = error.what();
    return cause.starts_with(name + ':') ? std::string(cause) : fmt::format("{}: {}", name, cause);
  };
  try {
    throw;
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(named(error));
  } catch (const FileError& error) {
    throw FileError(named(error));
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(named(error));
  } catch (const DeviceError& error) {
    throw DeviceError(named(error));
  } catch (const std::exception& error) {
    std::throw_with_nested(Error(named(error)));
  }
}

void require_at_least(std::string_view what, int64_t value, int64_t least) {
  if (value < least) throw InvalidArgument(fmt::format("{} is {}, expected {} or more", what, value, least));
}

// Item i is the inner pass's item pick(i).
template <class Pick>
Pass select(Pass inner, const Pick& pick) {
  return {[make = std::move(inner.make), pick](int64_t index) { return make(pick(index)); },
          [origin = std::move(inner.origin), pick](int64_t index) { return origin(pick(index)); }};
}

// The numbers below `count`, each drawn from a buffer of the next `buffer` ones.
std::vector<int64_t> shuffled(int64_t count, int64_t buffer, Random random) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 0; i < count; ++i) std::swap(order[i], order[i + random.below(std::min(buffer, count - i))]);
  return order;
}

Opener stride(Opener inner, int64_t first, int64_t step) {
  return [inner = std::move(inner), first, step](uint32_t epoch) {
    return select(inner(epoch), [first, step](int64_t index) { return first + index * step; });
  };
}

}  // namespace

struct AnyPipeline::Stage {
  int64_t size = 0;
  Opener open;
  std::shared_ptr<PipelineSource> source;
  std::string chain;  // Spells out the stages, so that equal chains count their epochs together.
  LoaderOptions loading{.workers = 0, .prefetch = 0};
  // Of the stages so far. They keep apart the random numbers of stages that have one seed.
  uint64_t maps = 0;
  uint64_t shuffles = 0;
  bool reshuffles = false;  // Each epoch has another order.
  Seeding seeding = Seeding::kNone;
  std::string splits;  // Their part of the chain.

  void draws_with(std::optional<uint64_t> seed) {
    seeding = std::max(seeding, seed ? Seeding::kGiven : Seeding::kDefault);
  }
};

AnyPipeline::AnyPipeline(Stage stage) {
  stage.loading.depth();
  stage_ = std::make_shared<Stage>(std::move(stage));
}

AnyPipeline::AnyPipeline(const std::type_info& kind, int64_t count, std::function<std::any(int64_t)> make,
                         std::function<std::string(int64_t)> name, std::function<uint64_t(int64_t)> hash) {
  require_at_least("Pipeline: the count", count, 0);
  const auto source = std::make_shared<PipelineSource>(kind, count, std::move(name), std::move(hash));
  // Shared, as stages are copied and the function may hold much.
  const auto make_named = [source, make = std::make_shared<decltype(make)>(std::move(make))](int64_t index) {
    try {
      return (*make)(index);
    } catch (...) {
      blame(*source, index);
    }
  };
  const auto open = [make_named](uint32_t /*epoch*/) { return Pass{make_named, [](int64_t index) { return index; }}; };
  stage_ = std::make_shared<Stage>(Stage{count, open, source});
}

AnyPipeline::Stage AnyPipeline::followed_by(std::string_view name, int64_t first, int64_t second) const {
  Stage next = *stage_;
  next.chain += fmt::format(".{}({},{})", name, first, second);
  return next;
}

int64_t AnyPipeline::size() const { return stage_->size; }

AnyPipeline::Description AnyPipeline::describe() const {
  return {stage_->source->count(), stage_->source->fingerprint(), stage_->splits, stage_->chain};
}

AnyPipeline AnyPipeline::map(Transform transform, const MapOptions& options) const {
  require_at_least("map: the number of workers", options.workers, 0);
  Stage next = followed_by("map", static_cast<int64_t>(options.seed.value_or(0)));
  next.draws_with(options.seed);
  next.loading.workers = std::max(next.loading.workers, options.workers);
  next.open = [before = stage_, transform = std::make_shared<Transform>(std::move(transform)),
               seed = options.seed.value_or(0), stream = ++next.maps << 48](uint32_t epoch) {
    const Pass inner = before->open(epoch);
    const auto make = [inner, transform, seed, stream, epoch, source = before->source](int64_t index) {
      std::any item = inner.make(index);
      const int64_t sample = inner.origin(index);
      Random random(seed, epoch, stream + sample);
      try {
        return (*transform)(item, random);
      } catch (...) {
        blame(*source, sample);
      }
    };
    return Pass{make, inner.origin};
  };
  return AnyPipeline(std::move(next));
}

AnyPipeline AnyPipeline::shuffle(int64_t buffer, std::optional<uint64_t> seed) const {
  require_at_least("shuffle: the buffer's size", buffer, 1);
  Stage next = followed_by("shuffle", buffer, static_cast<int64_t>(seed.value_or(0)));
  next.draws_with(seed);
  next.reshuffles |= buffer > 1;
  next.open = [before = stage_, buffer, seed = seed.value_or(0),
               stream = UINT64_MAX - ++next.shuffles](uint32_t epoch) {
    const auto order =
        std::make_shared<std::vector<int64_t>>(shuffled(before->size, buffer, Random(seed, epoch, stream)));
    return select(before->open(epoch), [order](int64_t index) { return (*order)[index]; });
  };
  return AnyPipeline(std::move(next));
}

AnyPipeline AnyPipeline::batch(int64_t size, LastBatch last, Collate collate) const {
  require_at_least("batch: the size", size, 1);
  Stage next = followed_by("batch", size, static_cast<int64_t>(last));
  next.size = stage_->size / size + (last == LastBatch::kKeep && stage_->size % size != 0 ? 1 : 0);
  next.open = [before = stage_, size, collate](uint32_t epoch) {
    const Pass inner = before->open(epoch);
    const auto make = [inner, before, size, collate](int64_t index) {
      const int64_t first = index * size;
      std::vector<std::any> items(std::min(size, before->size - first));
      for (int64_t i = 0; i < std::ssize(items); ++i) items[i] = inner.make(first + i);
      try {
        return collate(items);
      } catch (const Misfit& misfit) {
        blame(*before->source, inner.origin(first + static_cast<int64_t>(misfit.place)));
      }
    };
    return Pass{make, [origin = inner.origin, size](int64_t index) { return origin(index * size); }};
  };
  return AnyPipeline(std::move(next));
}

AnyPipeline AnyPipeline::shard(int64_t shards, int64_t index) const {
  if (index < 0 || index >= shards) {
    throw InvalidArgument(
        fmt::format("shard: got shard {} of {}, expected 0 or more and below the count", index, shards));
  }
  Stage next = followed_by("shard", shards, index);
  next.size = size() / shards + (index < size() % shards ? 1 : 0);
  next.open = stride(stage_->open, index, shards);
  return AnyPipeline(std::move(next));
}

AnyPipeline AnyPipeline::take(int64_t count) const {
  require_at_least("take: the count", count, 0);
  Stage next = followed_by("take", count);
  next.size = std::min(size(), count);
  return AnyPipeline(std::move(next));
}

AnyPipeline AnyPipeline::skip(int64_t count) const {
  require_at_least("skip: the count", count, 0);
  if (count > 0 && stage_->reshuffles) {
    throw InvalidArgument(
        "skip: after shuffle() it would leave out other items in each epoch, so training and validation data would "
        "mix. Use split() before shuffle(), or epoch(e).skip(k) to resume an epoch");
  }
  Stage next = followed_by("skip", count);
  next.size = size() - std::min(size(), count);
  next.open = stride(stage_->open, count, 1);
  return AnyPipeline(std::move(next));
}

std::pair<AnyPipeline, AnyPipeline> AnyPipeline::split(double fraction, uint64_t seed) const {
  const int64_t count = fraction > 0 && fraction < 1 ? std::llround(fraction * static_cast<double>(size())) : 0;
  if (count == 0 || count == size()) {
    throw InvalidArgument(fmt::format(
        "split: got a fraction of {} of {} items, expected one between 0 and 1 that leaves each part an item", fraction,
        size()));
  }
  if (stage_->reshuffles) {
    throw InvalidArgument("split: after shuffle() the parts would trade items between epochs. Split first");
  }
  // No shuffle has this stream.
  const std::vector<int64_t> order = shuffled(size(), size(), Random(seed, 0, UINT64_MAX));
  const auto part = [&](std::string_view name, int64_t begin, int64_t end) {
    const auto items = std::make_shared<std::vector<int64_t>>(order.begin() + begin, order.begin() + end);
    std::ranges::sort(*items);
    Stage next = followed_by(name, count, static_cast<int64_t>(seed));
    next.splits += next.chain.substr(stage_->chain.size());
    next.size = end - begin;
    next.open = [before = stage_, items](uint32_t epoch) {
      return select(before->open(epoch), [items](int64_t index) { return (*items)[index]; });
    };
    return AnyPipeline(std::move(next));
  };
  return {part("first_part", 0, count), part("second_part", count, size())};
}

AnyPipeline AnyPipeline::cache() const {
  struct Slot {
    std::mutex mutex;
    std::any item;
  };
  Pass pass = stage_->open(0);
  pass.make = [make = pass.make, slots = std::make_shared<std::vector<Slot>>(size())](int64_t index) {
    Slot& slot = (*slots)[index];
    const std::lock_guard lock(slot.mutex);
    if (!slot.item.has_value()) slot.item = make(index);
    return slot.item;
  };
  Stage next = followed_by("cache");
  next.seeding = Seeding::kNone;
  next.reshuffles = false;
  next.open = [pass = std::move(pass)](uint32_t /*epoch*/) { return pass; };
  return AnyPipeline(std::move(next));
}

AnyPipeline AnyPipeline::prefetch(int count) const {
  require_at_least("prefetch: the count", count, 1);
  Stage next = *stage_;
  next.loading = {std::max(next.loading.workers, 1), std::max(next.loading.prefetch, count)};
  return AnyPipeline(std::move(next));
}

AnyPipeline AnyPipeline::epoch(uint32_t number) const {
  Stage next = followed_by("epoch", number);
  next.seeding = Seeding::kNone;
  next.reshuffles = false;
  next.open = [before = stage_, number](uint32_t /*epoch*/) { return before->open(number); };
  return AnyPipeline(std::move(next));
}

Loader<std::any> AnyPipeline::start() const {
  const uint32_t epoch = stage_->source->begin_epoch(stage_->chain, stage_->seeding);
  const auto make = [make = stage_->open(epoch).make, cpu = Device("cpu")](int64_t index) {
    const DeviceScope on(cpu);
    const NoGradScope no_grad;
    const MixedPrecisionScope whatever_the_loop_uses(DType::kFloat32);
    return make(index);
  };
  return {size(), make, stage_->loading};
}

Tensor collation::join(const std::vector<Tensor>& tensors) {
  const auto describe = [](const Tensor& x) {
    return x.defined() ? fmt::format("{} {}", to_string(x.dtype()), to_string(x.shape())) : "undefined";
  };
  const Tensor& first = tensors[0];
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined() || tensors[i].shape() != first.shape() || tensors[i].dtype() != first.dtype()) {
      throw Misfit(i, fmt::format("batch: its tensor is {}, expected a defined one like the batch's first, {}",
                                  describe(tensors[i]), describe(first)));
    }
  }
  const size_t each = first.numel() * size_of(first.dtype());
  std::vector<std::byte> bytes(tensors.size() * each);
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].read(std::span(bytes).subspan(i * each, each));
  Shape shape{std::ssize(tensors)};
  for (const int64_t size : first.shape()) shape.push_back(size);
  return from_bytes(bytes, shape, first.dtype());
}

Tensor collation::join(const std::vector<float>& numbers) { return constant(numbers, {std::ssize(numbers)}); }

Tensor collation::join(const std::vector<int64_t>& numbers) {
  std::vector<int32_t> narrow;
  for (const int64_t number : numbers) {
    if (!std::in_range<int32_t>(number)) {
      throw Misfit(narrow.size(), fmt::format("batch: its number is {}, expected one that fits int32", number));
    }
    narrow.push_back(static_cast<int32_t>(number));
  }
  return from_bytes(std::as_bytes(std::span(narrow)), {std::ssize(narrow)}, DType::kInt32);
}

void collation::deliver(Tensor& tensor) {
  if (tensor.defined()) tensor = to(tensor, current_device());
}

}  // namespace berth
