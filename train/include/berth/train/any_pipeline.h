// What is behind Pipeline<Item>, for items of any type. Programs use pipeline.h.
#pragma once

#include <any>
#include <filesystem>
#include <optional>
#include <string>
#include <tuple>
#include <typeinfo>

#include "berth/core/random.h"
#include "berth/core/tensor.h"
#include "berth/train/loader.h"

namespace berth {

struct MapOptions {
  int workers = 0;               // The least number of threads that run the pipeline.
  std::optional<uint64_t> seed;  // Of the function's Random.
};

enum class LastBatch : bool { kKeep, kDrop };

// A chain of stages, each of which can make any one of its items from those of the stage before.
class AnyPipeline {
 public:
  using Transform = std::function<std::any(std::any&, Random&)>;
  using Collate = std::any (*)(std::vector<std::any>&);

  // What is known of the data without running a stage.
  struct Description {
    int64_t samples = 0;       // Of the source.
    uint64_t fingerprint = 0;  // Of all the source's items. Zero if it has no hash function.
    std::string splits;        // The stages that divide the samples at random.
    std::string stages;        // All that decide the items and their order.
  };

  // `kind` is the type of the user's function that `make` calls.
  AnyPipeline(const std::type_info& kind, int64_t count, std::function<std::any(int64_t)> make,
              std::function<std::string(int64_t)> name, std::function<uint64_t(int64_t)> hash);

  int64_t size() const;
  Description describe() const;

  AnyPipeline map(Transform transform, const MapOptions& options) const;
  AnyPipeline shuffle(int64_t buffer, std::optional<uint64_t> seed) const;
  AnyPipeline batch(int64_t size, LastBatch last, Collate collate) const;
  AnyPipeline shard(int64_t shards, int64_t index) const;
  AnyPipeline take(int64_t count) const;
  AnyPipeline skip(int64_t count) const;
  std::pair<AnyPipeline, AnyPipeline> split(double fraction, uint64_t seed) const;
  AnyPipeline cache() const;
  AnyPipeline prefetch(int count) const;
  AnyPipeline epoch(uint32_t number) const;

  Loader<std::any> start() const;

 private:
  struct Stage;

  explicit AnyPipeline(Stage stage);
  Stage followed_by(std::string_view name, int64_t first = 0, int64_t second = 0) const;

  std::shared_ptr<const Stage> stage_;
};

namespace collation {

// Joins tensors of one shape and dtype along a new first axis.
Tensor join(const std::vector<Tensor>& tensors);
Tensor join(const std::vector<float>& numbers);
Tensor join(const std::vector<int64_t>& numbers);  // As int32.
// Moves a tensor to the current device.
void deliver(Tensor& tensor);

template <class T>
inline constexpr bool kHasParts = false;
template <class... T>
inline constexpr bool kHasParts<std::tuple<T...>> = true;
template <class A, class B>
inline constexpr bool kHasParts<std::pair<A, B>> = true;

template <class T>
inline constexpr bool kIsVector = false;
template <class T>
inline constexpr bool kIsVector<std::vector<T>> = true;

// The batch of field(item) for each of the items, which it moves from.
template <class Field>
auto collate(std::vector<std::any>& items, const Field& field) {
  using T = std::remove_reference_t<decltype(field(items[0]))>;
  if constexpr (kHasParts<T>) {
    return [&]<size_t... kPart>(std::index_sequence<kPart...>) {
      return std::tuple{collate(
          items, [&](std::any & item) -> auto& { return std::get<kPart>(field(item)); })...};
    }
    (std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    using Element =
        std::conditional_t<std::is_integral_v<T>, int64_t, std::conditional_t<std::is_floating_point_v<T>, float, T>>;
    std::vector<Element> elements;
    elements.reserve(items.size());
    for (std::any& item : items) elements.push_back(static_cast<Element>(std::move(field(item))));
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, Tensor>) {
      return collation::join(elements);
    } else {
      return elements;
    }
  }
}

template <class T>
void deliver(T& item) {
  if constexpr (kHasParts<T>) std::apply([](auto&... parts) { (collation::deliver(parts), ...); }, item);
}

// Take bytes, or a tensor's dtype, shape and elements, into a hash that is the same in every process.
uint64_t hash_bytes(std::span<const std::byte> bytes, uint64_t so_far);
uint64_t hash_tensor(const Tensor& tensor, uint64_t so_far);

// Covers numbers, text, paths and tensors, and vectors, tuples and pairs of them. Other types leave the hash as it is.
template <class T>
uint64_t hash_item(const T& item, uint64_t so_far = 0) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return hash_tensor(item, so_far);
  } else if constexpr (std::is_arithmetic_v<T> && sizeof(T) <= sizeof(double)) {
    return hash_bytes(std::as_bytes(std::span(&item, 1)), so_far);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return hash_bytes(std::as_bytes(std::span(item)), so_far);
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    return hash_item(item.filename().string(), so_far);  // A data set may move to another folder.
  } else if constexpr (kHasParts<T>) {
    std::apply([&](const auto&... parts) { ((so_far = hash_item(parts, so_far)), ...); }, item);
  } else if constexpr (kIsVector<T>) {
    for (const auto& part : item) so_far = hash_item(part, so_far);
  }
  return so_far;
}

template <class Function, class Item>
inline constexpr bool kTakesParts = false;
template <class Function, template <class...> class Tuple, class... Parts>
requires kHasParts<Tuple<Parts...>>
inline constexpr bool kTakesParts<Function, Tuple<Parts...>> = std::is_invocable_v<const Function&, Parts...>;

// Calls `function` with the item or with its parts, and with `random` too if it takes that. The order of the tests
// keeps a generic function of two parts from being tried on the item and `random`.
template <class Function, class Item>
auto call(const Function& function, Item& item, Random& random) {
  if constexpr (std::is_invocable_v<const Function&, Item>) {
    return function(std::move(item));
  } else if constexpr (kTakesParts<Function, Item>) {
    return std::apply(function, std::move(item));
  } else if constexpr (std::is_invocable_v<const Function&, Item, Random&>) {
    return function(std::move(item), random);
  } else {
    static_assert(kHasParts<Item>, "map: the function must take the item or its parts, and may take a Random& last");
    return std::apply([&](auto&... parts) { return function(std::move(parts)..., random); }, item);
  }
}

}  // namespace collation
}  // namespace berth
