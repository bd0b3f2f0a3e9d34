#include "python/binding/prediction.h"

#include <nanobind/stl/optional.h>

#include <map>

#include "berth/placement/scope.h"
#include "cli/predict_options.h"
#include "cli/progress.h"
#include "cli/scores.h"
#include "host/require_range.h"
#include "python/binding/arrays.h"
#include "python/binding/call.h"

namespace berth::python {
namespace {

using Texts = std::map<std::string, std::string>;

// The settings that decide which network is loaded, and where.
Texts loading_settings(const std::vector<cli::Setting>& settings) {
  cli::DeviceOptions device;
  cli::Options options;
  device.declare(options);
  Texts found;
  for (const auto& [key, value] : settings) {
    if (options.find(key) != nullptr || key == "model" || key == "nms" || key == "end2end" || key == "cfg") {
      found[key] = value;
    }
  }
  return found;
}

detect::Model load_onto(const Device& device, const cli::InferenceOptions& options) {
  const DeviceScope on(device);
  return options.load();
}

struct LoadedModel {
  LoadedModel(Texts loading, std::unique_ptr<cli::PredictOptions> given)
      : settings(std::move(loading)),
        options(std::move(given)),
        device(options->inference.device.open()),
        model(load_onto(device, options->inference)),
        predictor(model) {}

  // A model that was loaded for one `imgsz` no longer knows its own.
  bool suits(const Texts& loading, const cli::PredictOptions& wanted) const {
    return loading == settings && (wanted.inference.imgsz || !options->inference.imgsz);
  }

  Texts settings;
  std::unique_ptr<cli::PredictOptions> options;  // They own the placement log.
  Device device;
  detect::Model model;
  detect::Predictor predictor;
};

// Views of arrays, which stay valid while the GIL is released.
struct HeldImages {
  explicit HeldImages(const nb::list& images) {
    for (const nb::handle image : images) views.push_back(view_of(arrays.emplace_back(nb::cast<PixelArray>(image))));
  }

  std::vector<PixelArray> arrays;
  std::vector<detect::ImageView> views;
};

// A loaded model with one set of the options of `berth predict`.
struct Predictor {
  Predictor(const nb::dict& typed, nb::handle console, const Predictor* earlier) {
    const std::vector<cli::Setting> settings = to_settings(typed);
    Call(console).run([&] {
      auto given = std::make_unique<cli::PredictOptions>();
      const cli::PredictOptions& wanted = *given;
      given->results.files.pictures = false;
      cli::Options table;
      given->declare(table);
      cli::apply_settings("predict", table, settings);
      wanted.check();
      const Texts loading = loading_settings(settings);
      if (earlier != nullptr && earlier->loaded->suits(loading, wanted)) {
        loaded = earlier->loaded;
      } else {
        loaded = std::make_shared<LoadedModel>(loading, std::move(given));
      }
      const DeviceScope on(loaded->device);
      options = wanted.stream_options();
    });
    options.keep_images = true;
    options.should_stop = [] { return cli::frontend().is_interrupted(); };
  }

  bool saves() const {
    const detect::ResultFileOptions& files = options.files;
    return files.pictures || files.labels || files.json || files.crops;
  }

  nb::list find_in(const nb::list& images, nb::handle console) const {
    const HeldImages held(images);
    const std::vector<detect::ImageView>& views = held.views;
    std::vector<std::vector<detect::Detection>> found;
    Call call(console);
    call.run([&] {
      while (found.size() < views.size()) {
        call.end_if_interrupted();
        const auto rest = std::span(views).subspan(found.size());
        const auto batch = rest.first(std::min<size_t>(rest.size(), options.batch));
        std::ranges::move(loaded->predictor(batch, options.predict), std::back_inserter(found));
      }
    });
    nb::list rows;
    for (const std::vector<detect::Detection>& detections : found) rows.append(to_array(detections));
    return rows;
  }

  std::shared_ptr<const LoadedModel> loaded;
  detect::StreamOptions options;
};

class Stream {
 public:
  // `sources` are all names or all arrays, and there is at least one.
  Stream(const Predictor& predictor, const nb::list& sources, nb::handle console) : loaded_(predictor.loaded) {
    std::vector<std::string> names;
    if (nb::isinstance<nb::str>(sources[0])) {
      names = to_texts(sources);
    } else {
      images_.emplace(sources);
    }
    Call(console).run([&] {
      images_ ? stream_.emplace(loaded_->predictor, images_->views, predictor.options)
              : stream_.emplace(loaded_->predictor, names, predictor.options);
      cli::announce_findings(stream_->findings());
    });
  }

  nb::str folder() const { return from_text(stream_->folder().string()); }

  nb::object next(nb::handle console) {
    std::optional<detect::Prediction> found;
    Call(console).run([&] { found = stream_->next(); });
    if (!found) return nb::none();
    return nb::make_tuple(from_text(found->path), found->frame, to_array(std::move(found->image)),
                          to_array(found->detections));
  }

  void close(nb::handle console) {
    Call(console).run([&] { stream_->close(); });
  }

 private:
  std::shared_ptr<const LoadedModel> loaded_;
  std::optional<HeldImages> images_;
  std::optional<detect::PredictionStream> stream_;
};

// For work that has no messages.
void without_gil(const std::function<void()>& work) {
  Call(nb::module_::import_("berth._console").attr("QUIET")).run(work);
}

nb::object draw(const PixelArray& pixels, const DetectionArray& rows, const nb::list& class_names,
                std::optional<int> line_width, bool show_boxes, bool show_labels, bool show_conf) {
  require_range("line_width", line_width.value_or(1), 1, detect::kMaxLineWidth);
  const std::vector<std::string> names = to_texts(class_names);
  detect::Image image;
  without_gil([&] {
    image = to_image(pixels);
    detect::draw_detections(image, to_detections(rows), names, {line_width, show_boxes, show_labels, show_conf});
  });
  return to_array(std::move(image));
}

nb::object read_image(const nb::str& name) {
  const std::string path = to_text(name);
  detect::Image image;
  without_gil([&] { image = detect::read_image(path); });
  return to_array(std::move(image));
}

void write_image(const nb::str& name, const PixelArray& pixels) {
  const std::string path = to_text(name);
  without_gil([&] { detect::write_image(path, to_image(pixels)); });
}

}  // namespace

void bind_prediction(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Predictor>(module, "Predictor")
      .def(nb::init<const nb::dict&, nb::handle, const Predictor*>(), "settings"_a, "console"_a, "earlier"_a.none())
      .def_prop_ro("saves", &Predictor::saves)
      .def("detect", &Predictor::find_in, "images"_a, "console"_a);
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<const Predictor&, const nb::list&, nb::handle>(), "predictor"_a, "sources"_a, "console"_a)
      .def_prop_ro("folder", &Stream::folder)
      .def("next", &Stream::next, "console"_a)
      .def("close", &Stream::close, "console"_a);
  module.def("draw", draw, "image"_a, "detections"_a, "names"_a, "line_width"_a.none(), "show_boxes"_a, "show_labels"_a,
             "show_conf"_a);
  module.def("read_image", read_image, "path"_a);
  module.def("write_image", write_image, "path"_a, "image"_a);
  module.def(
      "printable", [](const nb::str& text) { return to_message(cli::printable(to_text(text))); }, "text"_a);
}

}  // namespace berth::python
