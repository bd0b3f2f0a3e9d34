// Running a detector over pixels, image files and videos, and writing what it finds.
#pragma once

#include <functional>

#include "berth/core/capture.h"
#include "berth/core/ops/nms.h"
#include "berth/detect/batches.h"
#include "berth/detect/detector.h"
#include "berth/detect/draw.h"
#include "berth/detect/metrics.h"

namespace berth::detect {

struct PredictOptions {
  float conf = 0.25F;          // A detection scores above this.
  std::optional<float> iou;    // As in NmsOptions. Unset, it is the model's own, as are the next two.
  std::optional<int> max_det;  // The most detections in an image.
  std::optional<int> imgsz;    // Images are scaled until their long side has this many pixels.
  bool agnostic = false;       // A better box of any class drops a box.
  std::vector<int> classes;    // Only these classes, unless it is empty.
  bool rect = true;            // Pads each image to the next multiple of the stride. False pads it to a square.
  DType dtype = DType::kFloat32;
};

// Finds objects in pixels that are in memory, on the device that holds the model.
//
//   const Predictor predictor(model);
//   for (const Detection& found : predictor({frame.data, {frame.cols, frame.rows}, frame.step, ChannelOrder::kBgr})) ..
//
// It scales and pads images as the model was trained to see them. Batch norms are folded into a copy of the weights,
// which is made again if the model's weights change. On a GPU, the network and NMS replay as a graph.
//
// Any number of threads may call it at once, while none changes the model.
class Predictor {
 public:
  // The model's detector must outlive this.
  explicit Predictor(const Model& model);
  ~Predictor();
  Predictor(Predictor&&) noexcept;
  Predictor& operator=(Predictor&&) noexcept;

  // The best detection comes first. Boxes are in the image's own pixels. Throws InvalidArgument for a view without
  // pixels, rows that overlap, or an option out of range.
  std::vector<Detection> operator()(const ImageView& image, const PredictOptions& options = {}) const;
  // The images may differ in size. Each is padded as it would be alone, and those of one padded size run together.
  std::vector<std::vector<Detection>> operator()(std::span<const ImageView> images,
                                                 const PredictOptions& options = {}) const;

  // The size to which an image is scaled before it is padded. Also checks the options.
  ImageSize scaled_size(ImageSize size, const PredictOptions& options = {}) const;
  // The model's names. A class that has none goes by its number.
  const std::vector<std::string>& classes() const;
  const std::vector<OriginalId>& class_ids() const;
  // Of the graphs, over all calls so far.
  CaptureStats capture_stats() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

inline const NmsOptions kValidationNms{.conf = 0.001F, .multi_label = true};
// The margin that Ultralytics leaves around validation images, so that scores compare with its own.
inline constexpr int kValidationMargin = 16;

struct InferenceOptions {
  NmsOptions nms;
  DType dtype = DType::kFloat32;
  int workers = 1;
};

// Runs on the current device. Calls found(index into data.images(), detections) for each image, in no particular order
// and on this thread. Boxes are in the original image's pixels. What `found` throws ends the pass. Whether images are
// stretched, and the IoU of suppression, are the detector's own unless the options set them.
void predict(const Detector& detector, const EvaluationData& data, const InferenceOptions& options,
             const std::function<void(int64_t, std::vector<Detection>)>& found);

// evaluate() in validation.h gives more.
Scores validate(const Detector& detector, const EvaluationData& data,
                const InferenceOptions& options = {.nms = kValidationNms});

struct ResultFileOptions {
  bool pictures = false;  // STEM.jpg, with the detections drawn on.
  bool labels = false;    // labels/STEM.txt, as YOLO labels.
  bool scores = false;    // Each row of those ends with its score.
  bool json = false;      // predictions.json, in COCO's format for results.
  bool crops = false;     // crops/CLASS/STEM_N.jpg for each detection, with the lowest N from 1 that is free.
  DrawOptions drawing;
};

// A video whose frames get results.
struct ResultVideo {
  std::string path;
  std::string stem;
  bool is_live = false;
};

// Writes detections into a folder as they are made. Images with one stem get numbered files, and image_ids that differ.
//
// It replaces only files that it wrote itself and that nobody has changed since. It knows them from the list
// `.berth-results` in the folder. Every failure is a FileError.
class ResultFiles {
 public:
  // `images` must outlive this. `class_ids` are a data set's own for `classes`, where it has any. Throws, before
  // anything is written, if a result would replace another file.
  ResultFiles(std::filesystem::path folder, std::span<const LabelledImage> images, std::vector<std::string> classes,
              const std::vector<OriginalId>& class_ids, const ResultFileOptions& options,
              std::vector<ResultVideo> videos = {});
  ~ResultFiles();

  void add(int64_t image, std::span<const Detection> detections);
  // A video's frames come in their order, and end at the next flush(). They are drawn into STEM.mp4. In other files a
  // frame counts as the image STEM_N, where N is `frame` + 1.
  void add_frame(int64_t video, int64_t frame, double seconds, Image pixels, std::span<const Detection> detections);
  // Pictures are drawn a few at a time, on all threads. This draws those that wait, and completes the drawn video.
  void flush();
  // Also puts predictions.json in place. Until then an earlier one stays.
  void finish();

  std::filesystem::path picture(int64_t image) const;
  std::filesystem::path video(int64_t video) const;
  std::filesystem::path labels() const;
  std::filesystem::path json() const;

  static constexpr std::string_view kLabelsName = "labels";
  static constexpr std::string_view kJsonName = "predictions.json";

 private:
  class Writer;
  std::unique_ptr<Writer> writer_;
};

// The result for one image, or for one frame of a video.
struct Prediction {
  std::string path;  // The file, camera or stream. Standard input is "stdin", and a URL's password is hidden.
  std::optional<int64_t> frame;  // A frame's number in its video, from 0. Frames that were left out count.
  double seconds = 0;            // A frame's time, since the video's first.
  ImageSize size;
  std::vector<Detection> detections;
  Image image;                    // Empty unless StreamOptions::keep_images.
  std::filesystem::path picture;  // The drawn picture or video, if one is saved. It is complete once the stream ends.
};

struct StreamOptions {
  PredictOptions predict;
  int batch = 4;               // Image files that are run together. Frames run one at a time.
  int workers = 1;             // Threads that decode image files.
  int vid_stride = 1;          // Takes every n-th frame.
  bool stream_buffer = false;  // A live source gives every frame, even if that makes it lag.
  bool keep_images = false;
  ResultFileOptions files;
  // Gives the folder for those. It is called once, after the sources have been checked, and only if a file is wanted.
  std::function<std::filesystem::path()> folder;
  // Asked before each result, and ten times a second while a frame is awaited. True ends the stream, as close() does.
  std::function<bool()> should_stop;
};

// Gives the result for each image and frame of some sources, in their order, as it is made. A source is one of:
//
//   an image or video file, a folder of them, or a glob in which ** stands for any folders
//   a .txt file that lists such paths, one on each line
//   a camera: its number, or its device such as /dev/video0
//   a stream's rtsp, rtsps, rtmp, rtmps, http, https, srt, tcp or udp URL
//   "-": standard input, which holds an image, a video, or a list of paths
//
// Videos need the program `ffmpeg`. Memory does not grow with their length. A camera or live stream gives its latest
// frame, and drops those that came while the caller was busy. For one thread at a time.
class PredictionStream {
 public:
  // `predictor` must outlive this. Throws FileError if a source is missing or empty, if all are videos and there is no
  // FFmpeg, or if a result would replace a file that is none.
  PredictionStream(const Predictor& predictor, const std::vector<std::string>& sources, StreamOptions options = {});
  // The same for pixels in memory, which must outlive this too. They are named image0.jpg, image1.jpg and so on.
  PredictionStream(const Predictor& predictor, std::span<const ImageView> images, StreamOptions options = {});
  // Calls close(), and logs its failure.
  ~PredictionStream();

  // Nothing at the end, when all files are complete. A cut or damaged video gives its good frames and the other sources
  // theirs. The last call then throws a FileError that names it.
  std::optional<Prediction> next();
  // Ends the stream early, and completes the pictures and the video so far. An earlier predictions.json stays,
  // unless it is a live source that ends so. An exception from next() also closes the stream.
  void close();

  const std::vector<Finding>& findings() const;  // The files that are left out, as they do not decode.
  std::optional<int64_t> count() const;          // How many results there will be, if there is no video.
  const std::filesystem::path& folder() const;   // Empty if no file is wanted.

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace berth::detect
