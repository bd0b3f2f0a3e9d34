#include <fmt/format.h>

#include <deque>

#include "berth/detect/inference.h"
#include "berth/host/log.h"
#include "detect/data/source.h"
#include "detect/image/codecs.h"
#include "detect/image/resize.h"
#include "detect/video/ffmpeg.h"
#include "detect/video/video_reader.h"
#include "host/require_range.h"

namespace berth::detect {
namespace {

constexpr int kMaxVidStride = 1'000'000;
constexpr int kMaxStreamBatch = 1 << 16;
constexpr size_t kMaxFailuresShown = 10;

void check(const Predictor& predictor, const StreamOptions& options) {
  require_range("batch", options.batch, 1, kMaxStreamBatch);
  require_range("workers", options.workers, 0, 512);
  require_range("vid_stride", options.vid_stride, 1, kMaxVidStride);
  predictor.scaled_size({1, 1}, options.predict);
}

Image copy_of(const ImageView& view) {
  Image image(view.size);
  resize_into(view, view.size, image.at(0, 0), int64_t{3} * view.size.width);
  return image;
}

std::filesystem::path make_folder(const StreamOptions& options) {
  const ResultFileOptions& files = options.files;
  if (!files.pictures && !files.labels && !files.json && !files.crops) return {};
  if (!options.folder) throw InvalidArgument("PredictionStream: files are wanted, and the options give no folder");
  return options.folder();
}

std::vector<ResultVideo> result_videos(const std::vector<VideoInput>& videos) {
  std::vector<ResultVideo> results;
  results.reserve(videos.size());
  for (const VideoInput& video : videos) results.push_back({video.name, video.stem, video.is_live});
  return results;
}

}  // namespace

class PredictionStream::Impl {
 public:
  // `views` is empty, or has the pixels of each image.
  Impl(const Predictor& predictor, Sources given, std::span<const ImageView> views, StreamOptions options)
      : sources(std::move(given)),
        folder(make_folder(options)),
        predictor_(predictor),
        options_(std::move(options)),
        views_(views.begin(), views.end()),
        files_(std::make_unique<ResultFiles>(folder, sources.images, predictor.classes(), predictor.class_ids(),
                                             options_.files, result_videos(sources.videos))),
        // A JPEG is decoded no larger than the network needs it.
        loader_(views_.empty() ? std::ssize(sources.images) : 0,
                [this](int64_t i) {
                  return read_image(sources.images[i],
                                    predictor_.scaled_size(sources.images[i].size, options_.predict));
                },
                {.workers = views_.empty() && sources.images.size() > 1 ? options_.workers : 0,
                 .prefetch = std::clamp(options_.batch, 2, 256)}) {}

  std::optional<Prediction> next() {
    while (files_) {
      if (should_stop()) break;
      const size_t end = video_ < sources.videos.size() ? sources.images_before[video_] : sources.images.size();
      if (image_ < end) return next_image(end);
      if (video_ == sources.videos.size()) {
        finish();
        return {};
      }
      if (std::optional<Prediction> prediction = next_frame()) return prediction;
    }
    close();
    return {};
  }

  void close() {
    // Being stopped is how a live source ends.
    const bool was_live = reader_ && sources.videos[video_].is_live;
    reader_.reset();
    const std::unique_ptr<ResultFiles> files = std::move(files_);
    if (files) was_live ? files->finish() : files->flush();
  }

  const Sources sources;
  const std::filesystem::path folder;

 private:
  bool should_stop() const { return options_.should_stop && options_.should_stop(); }

  Prediction next_image(size_t end) {
    if (found_.empty()) {
      std::vector<Image> scaled(std::min<size_t>(options_.batch, end - image_));
      std::vector<ImageView> views(scaled.size());
      for (size_t i = 0; i < views.size(); ++i) {
        if (views_.empty()) scaled[i] = loader_.next().value();
        views[i] = views_.empty() ? scaled[i].view() : views_[image_ + i];
      }
      for (size_t i = 0; std::vector<Detection> & detections : predictor_(views, options_.predict)) {
        const Letterbox scaling{sources.images[image_ + i].size, views[i].size, views[i].size};
        for (Detection& each : detections) each.box = scaling.to_original(each.box);
        found_.push_back(std::move(detections));
        ++i;
      }
    }
    const auto index = static_cast<int64_t>(image_++);
    const LabelledImage& image = sources.images[index];
    Prediction prediction{.path = image.path, .size = image.size, .detections = std::move(found_.front())};
    found_.pop_front();
    if (options_.keep_images) prediction.image = views_.empty() ? read_image(image) : copy_of(views_[index]);
    if (options_.files.pictures) prediction.picture = files_->picture(index);
    files_->add(index, prediction.detections);
    return prediction;
  }

  // Nothing if no frame comes for a while, or if the video has ended.
  std::optional<Prediction> next_frame() {
    const VideoInput& video = sources.videos[video_];
    std::optional<Frame> frame;
    try {
      if (!reader_)
        reader_.emplace(video, options_.vid_stride, video.is_live && !video.is_playlist && !options_.stream_buffer);
      if (!reader_->wait(std::chrono::milliseconds(100))) return {};
      frame = reader_->next();
    } catch (const FileError& error) {
      if (++failure_count_ <= kMaxFailuresShown) failures_.emplace_back(error.what());
    }
    if (!frame) {
      reader_.reset();
      ++video_;
      files_->flush();
      return {};
    }

    Prediction prediction{.path = video.name,
                          .frame = frame->number,
                          .seconds = frame->seconds,
                          .size = frame->image.size(),
                          .detections = predictor_(frame->image.view(), options_.predict)};
    const auto index = static_cast<int64_t>(video_);
    if (options_.keep_images) prediction.image = frame->image;
    if (options_.files.pictures) prediction.picture = files_->video(index);
    files_->add_frame(index, frame->number, frame->seconds, std::move(frame->image), prediction.detections);
    return prediction;
  }

  void finish() {
    std::exchange(files_, nullptr)->finish();
    if (failure_count_ > failures_.size()) {
      failures_.push_back(fmt::format("and {} more videos", failure_count_ - failures_.size()));
    }
    if (!failures_.empty()) throw FileError(fmt::format("{}", fmt::join(failures_, "\n")));
  }

  const Predictor& predictor_;
  const StreamOptions options_;
  const std::vector<ImageView> views_;
  std::unique_ptr<ResultFiles> files_;  // Null once the stream has ended.
  Loader<Image> loader_;
  size_t image_ = 0;                          // The next one to give.
  std::deque<std::vector<Detection>> found_;  // For the images from that one on.
  size_t video_ = 0;
  std::optional<VideoReader> reader_;
  std::vector<std::string> failures_;
  size_t failure_count_ = 0;
};

PredictionStream::PredictionStream(const Predictor& predictor, const std::vector<std::string>& sources,
                                   StreamOptions options) {
  check(predictor, options);
  Sources listed = list_sources(sources);
  // Images need no FFmpeg. If there are some, they get their results, and each video its error at the end.
  if (listed.images.empty()) find_ffmpeg(listed.videos[0].name);
  impl_ = std::make_unique<Impl>(predictor, std::move(listed), std::span<const ImageView>(), std::move(options));
}

PredictionStream::PredictionStream(const Predictor& predictor, std::span<const ImageView> images,
                                   StreamOptions options) {
  check(predictor, options);
  Sources listed;
  for (const ImageView& view : images) {
    listed.images.push_back({.path = fmt::format("image{}.jpg", listed.images.size()),
                             .size = view.size,
                             .embedded = [view] { return encode_png(copy_of(view)); }});
  }
  impl_ = std::make_unique<Impl>(predictor, std::move(listed), images, std::move(options));
}

PredictionStream::~PredictionStream() {
  try {
    close();
  } catch (const std::exception& error) {
    log(LogLevel::kError, error.what());
  }
}

std::optional<Prediction> PredictionStream::next() {
  try {
    return impl_->next();
  } catch (...) {
    // The results so far are kept. A failure of that would most likely have the same cause.
    try {
      close();
    } catch (const FileError&) {
    }
    throw;
  }
}

void PredictionStream::close() { impl_->close(); }

const std::vector<Finding>& PredictionStream::findings() const { return impl_->sources.findings; }

std::optional<int64_t> PredictionStream::count() const {
  return impl_->sources.videos.empty() ? std::optional(std::ssize(impl_->sources.images)) : std::nullopt;
}

const std::filesystem::path& PredictionStream::folder() const { return impl_->folder; }

}  // namespace berth::detect
