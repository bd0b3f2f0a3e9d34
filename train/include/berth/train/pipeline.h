// Input pipelines in the manner of tf.data:
//
//   const auto dataset = from_tensors(all_images, all_labels);
//   for (auto [images, labels] : dataset.shuffle(1000).batch(32).prefetch(2)) ...
#pragma once

#include <filesystem>

#include "berth/train/any_pipeline.h"

namespace berth {

// A recipe for a known number of items, which must be copyable. It is a cheap, immutable, thread-safe handle, and each
// call gives a longer recipe. Nothing is made until a loop runs over it.
//
// Stages run with the CPU as their device and record no gradients. The tensors in an item, also those in a tuple or
// pair, reach the loop on the loop's current device. They may share memory with the source or a cache.
//
// Each loop is the next epoch of this chain of stages over its source, also if the chain was written out anew. The
// items depend on the seeds and that number alone, and never on the threads.
//
// A source that is made anew goes on with the epochs of the last one like it that this thread has destroyed since
// seed_weights(). It starts at epoch 0 only if a shuffle() or map() of the chain is given a seed.
template <class Item>
class Pipeline {
 public:
  // Items make(0) to make(count - 1). Errors call them by `name`, or else "sample 0" and so on. `make` may run on
  // several threads at once. `hash` gives a number that changes if an item does, so that fit() can refuse to resume on
  // other data.
  Pipeline(int64_t count, std::function<Item(int64_t)> make, std::function<std::string(int64_t)> name = {},
           std::function<uint64_t(int64_t)> hash = {})
      : stages_{make.target_type(), count, [make = std::move(make)](int64_t index) { return std::any(make(index)); },
                std::move(name), std::move(hash)} {}

  int64_t size() const { return stages_.size(); }
  // Hashes every item of the source.
  AnyPipeline::Description describe() const { return stages_.describe(); }

  // `function` takes an item or the parts of a tuple and, if it wants one, a Random& that is keyed by the seed, the
  // epoch and the sample. It may run on several threads at once. What it throws reaches the loop, in that item's turn,
  // with the sample's name in front: as the same type if that is one of Berth's, and else nested in an Error.
  template <class Function>
  auto map(Function function, const MapOptions& options = {}) const {
    auto apply = [function = std::move(function)](std::any& item, Random& random) {
      return collation::call(function, std::any_cast<Item&>(item), random);
    };
    return Pipeline<std::invoke_result_t<decltype(apply), std::any&, Random&>>(stages_.map(std::move(apply), options));
  }

  // Draws each item from a buffer of the next `buffer` ones. Only their numbers are held, so any size is cheap.
  Pipeline shuffle(int64_t buffer = INT64_MAX, std::optional<uint64_t> seed = std::nullopt) const {
    return Pipeline(stages_.shuffle(buffer, seed));
  }

  // Tensors get a new first axis, integers become an int32 tensor and other numbers a float32 one, tuples and pairs a
  // tuple of batches, and anything else a vector.
  auto batch(int64_t size, LastBatch last = LastBatch::kKeep) const {
    const auto collate = [](std::vector<std::any>& items) {
      return collation::collate(items, [](std::any& item) -> Item& { return std::any_cast<Item&>(item); });
    };
    using Collate = decltype(collate);
    return Pipeline<std::invoke_result_t<Collate, std::vector<std::any>&>>(
        stages_.batch(size, last, [](std::vector<std::any>& items) { return std::any(Collate()(items)); }));
  }

  // Divides the items at random into two parts that are the same in every epoch, with `fraction` of them in the first:
  // `const auto [train, validation] = data.split(0.8);`. Each keeps its order. Split before shuffle(), or it throws.
  std::pair<Pipeline, Pipeline> split(double fraction, uint64_t seed = 0) const {
    auto [first, second] = stages_.split(fraction, seed);
    return {Pipeline(std::move(first)), Pipeline(std::move(second))};
  }

  // In these three, the items left out are never made. skip() throws after a shuffle that epoch() or cache() has not
  // fixed, since it and take() would trade items between epochs.
  Pipeline shard(int64_t shards, int64_t index) const { return Pipeline(stages_.shard(shards, index)); }
  Pipeline take(int64_t count) const { return Pipeline(stages_.take(count)); }
  Pipeline skip(int64_t count) const { return Pipeline(stages_.skip(count)); }

  // Keeps each item in memory once it is made. The stages before it stay at epoch 0, so shuffle and augment after it.
  Pipeline cache() const { return Pipeline(stages_.cache()); }
  // Makes up to `count` finished items ahead of the loop, on at least one thread.
  Pipeline prefetch(int count) const { return Pipeline(stages_.prefetch(count)); }
  // Every loop gives this one epoch, so epoch(e).skip(k) resumes at item k.
  Pipeline epoch(uint32_t number) const { return Pipeline(stages_.epoch(number)); }

  struct End {};

  // One epoch. Destroying it waits only for the items under way.
  class Iterator {
   public:
    explicit Iterator(Loader<std::any> loader) : loader_(std::move(loader)) { ++*this; }

    Item& operator*() { return *item_; }
    bool operator==(End /*end*/) const { return !item_; }
    Iterator& operator++() {
      item_.reset();
      if (std::optional<std::any> next = loader_.next()) {
        collation::deliver(item_.emplace(std::move(std::any_cast<Item&>(*next))));
      }
      return *this;
    }

   private:
    Loader<std::any> loader_;
    std::optional<Item> item_;
  };

  Iterator begin() const { return Iterator(stages_.start()); }
  End end() const { return {}; }

 private:
  template <class>
  friend class Pipeline;

  explicit Pipeline(AnyPipeline stages) : stages_(std::move(stages)) {}

  AnyPipeline stages_;
};

// The slices of a tensor along its first axis. It is read in place if it is on the CPU, and else copied there once.
class TensorRows {
 public:
  // Throws InvalidArgument unless its first axis is as long as that of `like`.
  TensorRows(const Tensor& tensor, const Tensor& like);

  Tensor operator[](int64_t index) const;

 private:
  Tensor tensor_;
  Shape row_shape_;
};

// The slices of tensors along their first axis: a Tensor for one, and a tuple for several.
template <class... More>
auto from_tensors(const Tensor& first, const More&... more) {
  const auto make = [rows = std::tuple{TensorRows(first, first), TensorRows(more, first)...}](int64_t index) {
    if constexpr (sizeof...(More) == 0) {
      return std::get<0>(rows)[index];
    } else {
      return std::apply([index](const auto&... each) { return std::tuple{each[index]...}; }, rows);
    }
  };
  return Pipeline<decltype(make(0))>(first.size(0), make, {},
                                     [make](int64_t index) { return collation::hash_item(make(index)); });
}

template <class Item>
Pipeline<Item> from_items(std::vector<Item> items) {
  const auto shared = std::make_shared<const std::vector<Item>>(std::move(items));
  return {std::ssize(*shared),
          [shared](int64_t index) { return (*shared)[index]; },
          {},
          [shared](int64_t index) { return collation::hash_item((*shared)[index]); }};
}

struct FileContents {
  std::filesystem::path path;
  std::string bytes;
};

// Each file whole, read when it is wanted. One that cannot be read, or has over 1 GiB, is a FileError in its turn.
Pipeline<FileContents> from_files(std::vector<std::filesystem::path> paths);

// The records of the files that list_shards(pattern) gives. This reads them once, to check and to number them, and
// throws FileError. Later reads go straight to a record, but those of compressed files stay in memory.
Pipeline<std::string> from_tfrecords(const std::filesystem::path& pattern);

}  // namespace berth
