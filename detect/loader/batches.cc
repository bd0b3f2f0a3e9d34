#include "berth/detect/batches.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <cmath>
#include <mutex>
#include <numeric>

#include "berth/allocator/memory_source.h"
#include "berth/host/bytes.h"
#include "berth/host/error.h"
#include "detect/loader/cache_budget.h"
#include "detect/loader/shared_images.h"
#include "host/divide_up.h"
#include "host/memory_claims.h"
#include "host/require_range.h"
#include "host/text.h"

namespace berth::detect {
namespace {

// A sample's partners are every eighth image of the window, so that each of 2, 4 or 8 shards has read them itself.
constexpr int64_t kPartnerStep = 8;
constexpr int kMaxBatchSize = 1 << 16;

void require_shard(int shard, int shards) {
  require_range("the number of shards", shards, 1, kMaxBatchSize);
  require_range("the shard", shard, 0, shards - 1);
}

// In huge pages, since faulting in a batch's small ones takes as long as augmenting it.
void reserve_batch(std::vector<uint8_t>& bytes, size_t size) {
  constexpr size_t kHugePage = size_t{2} << 20;
  bytes.reserve(size);
  void* start = bytes.data();
  if (std::align(kHugePage, kHugePage, start, size) != nullptr) madvise(start, size - size % kHugePage, MADV_HUGEPAGE);
}

// Holds one decoded image. Thread-safe, and threads that want the same image share one decode.
class ImageSlot {
 public:
  std::shared_ptr<const Image> get(const LabelledImage& labelled, ImageSize size) {
    const std::lock_guard lock(mutex_);
    if (source_ != &labelled) {
      image_ = std::make_shared<Image>(read_image(labelled, size));
      source_ = &labelled;
    }
    return image_;
  }

 private:
  std::mutex mutex_;
  const LabelledImage* source_ = nullptr;
  std::shared_ptr<const Image> image_;
};

using ImageSlots = std::vector<ImageSlot>;

}  // namespace

// A split's images, each at the size that `scaled` gives for its own. It keeps all that are asked for, or none. Each of
// `shards` asks only for its part. Thread-safe.
class ImageCache {
 public:
  ImageCache(std::vector<LabelledImage> images, int imgsz, int64_t budget, int shards,
             const std::function<ImageSize(ImageSize)>& scaled)
      : images_(std::move(images)) {
    require_range("imgsz", imgsz, 1, kMaxImgsz);
    for (const LabelledImage& image : images_) bytes_ += sizes_.emplace_back(scaled(image.size)).pixels() * 3;
    bytes_ /= std::max(shards, 1);
    if (bytes_ <= budget) all_ = ImageSlots(size());
  }

  // Collective, and before any image is asked for. Replaces this process's own cache with one for the machine.
  void share(int64_t budget, const World& world) {
    all_.clear();
    shared_ = SharedImages::create(sizes_, budget, world);
    if (shared_) bytes_ /= shared_->sharers();
  }

  const std::vector<LabelledImage>& images() const { return images_; }
  int64_t size() const { return std::ssize(images_); }
  bool keeps_all() const { return !all_.empty() || shared_; }
  int64_t bytes_when_full() const { return keeps_all() ? bytes_ : 0; }
  ImageSize scaled_size(int64_t index) const { return sizes_[index]; }

  // Goes through `recent`, if there is one, unless all are kept.
  std::shared_ptr<const Image> get(int64_t index, ImageSlot* recent = nullptr) {
    ImageSlot once;
    return (!all_.empty() ? all_[index] : recent != nullptr ? *recent : once).get(images_[index], sizes_[index]);
  }

  // The same, also for a shared cache. The view is valid while `held` keeps what this adds to it.
  ImageView view(int64_t index, ImageSlot* recent, std::vector<std::shared_ptr<const Image>>& held) {
    if (const auto stored = shared_ ? shared_->find(index) : std::nullopt) return *stored;
    const Image* image = held.emplace_back(get(index, recent)).get();
    if (shared_) shared_->store(index, *image);
    return image->view();
  }

  // Slots for an epoch's recent images. They pass to the next epoch, which saves freeing and faulting in their memory.
  std::shared_ptr<ImageSlots> recent_slots(int64_t count) {
    const std::lock_guard lock(mutex_);
    if (!recent_ || std::ssize(*recent_) != count) recent_ = std::make_shared<ImageSlots>(count);
    return recent_;
  }

 private:
  std::vector<LabelledImage> images_;
  std::vector<ImageSize> sizes_;
  int64_t bytes_ = 0;  // This process's part.
  ImageSlots all_;
  std::unique_ptr<SharedImages> shared_;
  std::mutex mutex_;
  std::shared_ptr<ImageSlots> recent_;
};

namespace {

// Crops enlarge a part of an image, so they are taken from up to twice the resolution.
ImageSize training_size(ImageSize size, const TrainingDataOptions& options) {
  const int side = options.augment.framing == Framing::kRandomCrop
                       ? std::clamp(std::max(size.width, size.height), options.imgsz, 2 * options.imgsz)
                       : options.imgsz;
  return fit_within(size, {side, side});
}

void append_pixels(PlannedSamples& planned, TrainingBatch& batch) {
  const size_t bytes = planned.compositions.size() * batch.height * batch.width * 3;
  batch.pixels.resize(batch.pixels.size() + bytes);
  compose_images(planned.sources, planned.compositions, {batch.height, batch.width, kPaddingGrey},
                 std::span(batch.pixels).last(bytes));
  planned.sources.clear();
  planned.compositions.clear();
}

double aspect_of(const LabelledImage& image) { return static_cast<double>(image.size.height) / image.size.width; }

// Regroups a shuffled order into batches of like shapes. The whole ones are shuffled, and a short one stays last.
std::vector<int64_t> grouped_by_shape(std::vector<int64_t> order, const std::vector<LabelledImage>& images,
                                      const EpochOptions& options) {
  std::ranges::stable_sort(order, {}, [&](int64_t i) { return aspect_of(images[i]); });
  std::vector<int64_t> grouped = order;
  auto next = grouped.begin();
  for (const int64_t batch : permutation(std::ssize(order) / options.batch_size, options.seed, options.epoch)) {
    next = std::copy_n(order.begin() + batch * options.batch_size, options.batch_size, next);
  }
  return grouped;
}

// A position is a sample's place in the epoch's shuffled order.
class Epoch {
 public:
  Epoch(std::shared_ptr<ImageCache> cache, const TrainingDataOptions& data, const EpochOptions& options, int depth)
      : cache_(std::move(cache)),
        data_(data),
        augment_(data.augment),
        options_(options),
        order_(permutation(cache_->size(), options.seed, options.epoch)),
        recent_(cache_->recent_slots(
            !mixes() || augment_.mosaic + augment_.mixup + augment_.cutmix == 0 || cache_->keeps_all() ||
                    !data.keep_recent
                ? 0
                : std::min(cache_->size(), kPartnerWindow + int64_t{depth} * options.batch_size))) {
    if (data.rect) order_ = grouped_by_shape(std::move(order_), cache_->images(), options);
  }

  TrainingBatch batch(int64_t number) {
    const int64_t first = number * options_.batch_size;
    const int64_t end = std::min(first + options_.batch_size, cache_->size());
    const ImageSize size = canvas_of(number, std::span(order_).subspan(first, end - first));
    TrainingBatch batch{.height = size.height, .width = size.width, .offsets = {0}};
    const size_t bytes = divide_up(end - first, options_.shards) * size.pixels() * 3;
    // A sample's sources are on average about as large as its pixels.
    reserve_batch(options_.on_device ? batch.planned.sources : batch.pixels, options_.on_device ? 2 * bytes : bytes);
    PlannedSamples on_host;
    for (int64_t position = first + options_.shard; position < end; position += options_.shards) {
      for (const Label& label : plan(position, size, options_.on_device ? batch.planned : on_host)) {
        batch.boxes.insert(batch.boxes.end(), {label.box.x0, label.box.y0, label.box.x1, label.box.y1});
        batch.classes.push_back(label.class_id);
      }
      batch.offsets.push_back(static_cast<int32_t>(batch.classes.size()));
      ++batch.size;
      // A sample at a time, while its sources are in the processor's cache.
      if (!options_.on_device) append_pixels(on_host, batch);
    }
    return batch;
  }

 private:
  bool mixes() const { return options_.mosaic && !data_.rect; }

  ImageSize canvas_of(int64_t batch, std::span<const int64_t> images) const {
    int side = data_.imgsz;
    if (data_.multi_scale > 0) {
      // The streams up to the number of images are the samples'.
      Random random(options_.seed, options_.epoch, cache_->size() + batch);
      const auto steps = [this](double factor) {
        return std::clamp<int64_t>(std::llround(data_.imgsz * factor / data_.stride), 1, kMaxImgsz / data_.stride);
      };
      const int64_t fewest = steps(1 - data_.multi_scale);
      side = static_cast<int>(fewest + random.below(steps(1 + data_.multi_scale) - fewest + 1)) * data_.stride;
    }
    if (!data_.rect) return {side, side};
    ImageSize canvas;
    for (const int64_t index : images) {
      const ImageSize scaled = fit_within(cache_->images()[index].size, {side, side});
      canvas.width = std::max(canvas.width, static_cast<int>(divide_up(scaled.width, data_.stride)) * data_.stride);
      canvas.height = std::max(canvas.height, static_cast<int>(divide_up(scaled.height, data_.stride)) * data_.stride);
    }
    return canvas;
  }

  std::vector<Label> plan(int64_t position, ImageSize size, PlannedSamples& planned) {
    Random random(options_.seed, options_.epoch, position);
    const auto happens = [&](float chance) { return mixes() && random.chance(chance); };
    const auto layer_size = [&]() -> size_t { return happens(augment_.mosaic) ? 4 : 1; };
    const size_t own = layer_size();
    const size_t mixed = happens(augment_.mixup) ? layer_size() : 0;
    const size_t cut = augment_.cutmix > 0 && happens(augment_.cutmix) ? layer_size() : 0;
    std::vector<std::shared_ptr<const Image>> held;
    std::vector<AugmentInput> inputs;
    for (const int64_t source : with_partners(position, own + mixed + cut, random)) {
      const int64_t index = order_[source];
      ImageSlot* recent = recent_->empty() ? nullptr : &(*recent_)[source % recent_->size()];
      inputs.push_back({&cache_->images()[index], nullptr, cache_->view(index, recent, held)});
    }
    std::vector<Label> labels = plan_sample(std::span(inputs).first(own), std::span(inputs).subspan(own, mixed), size,
                                            augment_, random, planned);
    if (cut > 0) paste_cutmix(std::span(inputs).last(cut), size, augment_, random, planned, labels);
    return labels;
  }

  // `position` and others, `count` in all, which differ unless there are too few.
  std::vector<int64_t> with_partners(int64_t position, size_t count, Random& random) const {
    const int64_t step = cache_->size() >= kPartnerWindow ? kPartnerStep : 1;
    const int64_t choices = std::min(kPartnerWindow, cache_->size()) / step;
    const int64_t first = std::max(position % step, position - (choices - 1) * step);
    std::vector<int64_t> positions = {position};
    while (positions.size() < count) {
      const int64_t other = first + step * random.below(choices);
      const bool is_new = std::find(positions.begin(), positions.end(), other) == positions.end();
      if (is_new || std::ssize(positions) >= choices) positions.push_back(other);
    }
    return positions;
  }

  std::shared_ptr<ImageCache> cache_;
  TrainingDataOptions data_;
  AugmentOptions augment_;
  EpochOptions options_;
  std::vector<int64_t> order_;
  std::shared_ptr<ImageSlots> recent_;  // By position: the window, and the batches under way.
};

ImageSize evaluation_size(ImageSize size, const EvaluationDataOptions& options) {
  const ImageSize square{options.imgsz, options.imgsz};
  return options.stretch.value_or(false) ? square : fit_within(size, square);
}

// The images at `indices`, on the canvas of the `whole` batch.
EvaluationBatch evaluation_batch(ImageCache& cache, std::span<const int64_t> whole, std::span<const int64_t> indices,
                                 const EvaluationDataOptions& options) {
  const auto padded = [&](int length) {
    return options.stretch.value_or(false)
               ? length
               : static_cast<int>(divide_up(options.rect ? length + options.margin : options.imgsz, options.stride)) *
                     options.stride;
  };
  EvaluationBatch batch{.size = static_cast<int>(indices.size()), .indices = {indices.begin(), indices.end()}};
  for (const int64_t index : whole) {
    const ImageSize scaled = cache.scaled_size(index);
    batch.height = std::max(batch.height, padded(scaled.height));
    batch.width = std::max(batch.width, padded(scaled.width));
  }
  const ImageSize canvas{batch.width, batch.height};
  reserve_batch(batch.pixels, batch.size * canvas.pixels() * 3);
  for (const int64_t index : indices) {
    batch.letterboxes.push_back({cache.images()[index].size, cache.scaled_size(index), canvas});
    const Image image = letterbox(*cache.get(index), batch.letterboxes.back());
    batch.pixels.insert(batch.pixels.end(), image.bytes().begin(), image.bytes().end());
  }
  return batch;
}

}  // namespace

int64_t default_cache_bytes() {
  size_t bytes = available_host_memory() / 2;
  for (const MemoryClaim& claim : memory_claims(host_memory_resource())) bytes -= std::min(bytes, claim.bytes);
  return static_cast<int64_t>(bytes);
}

int64_t parse_cache(const std::string& text, int64_t automatic) {
  const std::string word = lowercase(text);
  if (word == "auto" || word == "true" || word == "ram") return automatic;
  if (word == "false") return 0;
  try {
    return static_cast<int64_t>(std::min<size_t>(parse_bytes(text), INT64_MAX));
  } catch (const InvalidArgument&) {
    throw InvalidArgument(fmt::format("cache is \"{}\", expected auto, true, ram, false or a size such as 4GiB", text));
  }
}

void compose_on_host(TrainingBatch& batch) {
  if (!batch.planned.compositions.empty()) append_pixels(batch.planned, batch);
}

TrainingData::TrainingData(std::vector<LabelledImage> images, const TrainingDataOptions& options)
    : images_(std::make_shared<ImageCache>(std::move(images), options.imgsz, options.cache_bytes, 1,
                                           [&](ImageSize size) { return training_size(size, options); })),
      options_(options) {
  check(options.augment);
  require_range("multi_scale", options.multi_scale, 0, kMaxMultiScale);
  require_range("the stride", options.stride, 1, kMaxImgsz);
  if (options.rect && options.augment.framing == Framing::kRandomCrop) {
    throw InvalidArgument("rect keeps the images' shapes, and this detector stretches them to a square");
  }
}

TrainingData::TrainingData(std::vector<LabelledImage> images, const TrainingDataOptions& options, const World& world)
    : TrainingData(std::move(images), options) {
  if (world.size() > 1) images_->share(options.cache_bytes, world);
}

int64_t TrainingData::size() const { return images_->size(); }

bool TrainingData::cached() const { return images_->keeps_all(); }

int64_t TrainingData::cache_bytes() const { return images_->bytes_when_full(); }

Loader<TrainingBatch> TrainingData::epoch(const EpochOptions& options) const {
  require_range("the batch size", options.batch_size, 1, kMaxBatchSize);
  const int64_t batches = divide_up(size(), options.batch_size);
  require_range("the first batch", options.first_batch, 0, batches);
  require_shard(options.shard, options.shards);
  const LoaderOptions loading{.workers = options.workers};
  const auto epoch = std::make_shared<Epoch>(images_, options_, options, loading.depth());
  const int64_t first = options.first_batch;
  return {batches - first, [epoch, first](int64_t number) { return epoch->batch(first + number); }, loading};
}

EvaluationData::EvaluationData(std::vector<LabelledImage> images, const EvaluationDataOptions& options)
    : images_(std::make_shared<ImageCache>(std::move(images), options.imgsz, options.cache_bytes, options.shards,
                                           [&](ImageSize size) { return evaluation_size(size, options); })),
      options_(options) {
  require_range("the batch size", options.batch_size, 1, kMaxBatchSize);
  require_range("the stride", options.stride, 1, kMaxImgsz);
  require_range("the margin", options.margin, 0, kMaxImgsz);
  require_shard(options.shard, options.shards);
}

const std::vector<LabelledImage>& EvaluationData::images() const { return images_->images(); }

int64_t EvaluationData::cache_bytes() const { return images_->bytes_when_full(); }

EvaluationData EvaluationData::with_default_stretch(bool stretch) const {
  if (options_.stretch || !stretch) return *this;
  EvaluationDataOptions options = options_;
  options.stretch = true;
  return {images(), options};
}

Loader<EvaluationBatch> EvaluationData::batches(int workers) const {
  std::vector<int64_t> order(images_->size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [this](int64_t i) { return aspect_of(images()[i]); });
  // For each batch that this shard has a part of: where it starts in the order, and that part.
  std::vector<std::pair<int64_t, std::vector<int64_t>>> parts;
  for (int64_t place = options_.shard; place < std::ssize(order); place += options_.shards) {
    const int64_t start = place - place % options_.batch_size;
    if (parts.empty() || parts.back().first != start) parts.push_back({start, {}});
    parts.back().second.push_back(order[place]);
  }
  const int64_t count = std::ssize(parts);
  auto make = [cache = images_, order = std::move(order), parts = std::move(parts),
               options = options_](int64_t number) {
    const auto rest = std::span(order).subspan(parts[number].first);
    const auto whole = rest.first(std::min<size_t>(rest.size(), options.batch_size));
    return evaluation_batch(*cache, whole, parts[number].second, options);
  };
  return {count, std::move(make), {.workers = workers}};
}

}  // namespace berth::detect
