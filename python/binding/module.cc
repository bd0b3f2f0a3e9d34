// berth._native. python/berth/_native.pyi says what each function does.
#include "berth/allocator/allocator.h"
#include "berth/detect/detector.h"
#include "berth/placement/devices.h"
#include "berth/placement/scope.h"
#include "berth/train/world.h"
#include "python/binding/call.h"
#include "python/binding/prediction.h"

namespace berth::python {
namespace {

std::unique_ptr<cli::Command> make_command(std::string_view name) {
  if (name == "train") return cli::train_command();
  if (name == "val") return cli::val_command();
  if (name == "predict") return cli::predict_command();
  if (name == "export") return cli::export_command();
  if (name == "devices") return cli::devices_command();
  throw InvalidArgument(fmt::format("the command is '{}', expected train, val, predict or export", name));
}

nb::object run(const nb::str& command_name, const nb::dict& typed, nb::handle console, nb::handle trainer) {
  const std::string name = to_text(command_name);
  const std::vector<cli::Setting> settings = to_settings(typed);
  if ((name == "train" || name == "val") && launched_ranks() > 1) {
    throw InvalidArgument(fmt::format(
        "this is one of {} tasks of mpirun or srun, and Python cannot be a rank. Have them start `berth {}`, or start "
        "Python once and give it a list of devices",
        launched_ranks(), name));
  }
  cli::Report report;
  Call call(console, trainer);
  call.run([&] {
    const std::unique_ptr<cli::Command> command = make_command(name);
    cli::Options options;
    command->declare(options);
    cli::apply_settings(name, options, settings);
    report = command->run();
  });
  if (call.needs_ranks()) return nb::none();
  return nb::make_tuple(to_message(report.text), from_json(report.json));
}

nb::list list_options(const nb::str& command_name) {
  const std::unique_ptr<cli::Command> command = make_command(to_text(command_name));
  cli::Options options;
  command->declare(options);
  nb::list rows;
  for (const cli::Option& option : options.all) {
    rows.append(nb::make_tuple(from_text(option.name), from_text(option.default_text), to_message(option.meaning)));
  }
  return rows;
}

// The weights go to a device that holds nothing, so no card is chosen before the user has said which.
nb::object inspect(const nb::str& model_name, nb::handle console) {
  const std::string name = to_text(model_name);
  if (detect::is_architecture(name)) return nb::none();
  std::vector<std::string> classes;
  Call(console).run([&] {
    static const Device nowhere = dry_run_gpu();
    const DeviceScope on(nowhere);
    detect::Model model = detect::weights_of(name);
    classes = std::move(model.classes);
    while (std::ssize(classes) < model.detector->class_count()) classes.push_back(std::to_string(classes.size()));
  });
  return from_json(classes);
}

void translate(const std::exception_ptr& thrown, void* errors) {
  const auto raise = [errors](const char* type, const Error& error) {
    PyErr_SetObject(nb::handle(static_cast<PyObject*>(errors)).attr(type).ptr(), to_message(error.what()).ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    raise("InvalidArgument", error);
  } catch (const FileError& error) {
    raise("FileError", error);
  } catch (const DeviceError& error) {
    raise("DeviceError", error);
  } catch (const OutOfMemory& error) {
    raise("OutOfMemory", error);
  } catch (const Error& error) {
    raise("BerthError", error);
  }
}

}  // namespace
}  // namespace berth::python

NB_MODULE(_native, module) {
  using namespace berth::python;
  using namespace nb::literals;
  nb::register_exception_translator(translate, nb::module_::import_("berth.errors").release().ptr());
  nb::set_leak_warnings(false);  // A daemon thread or a notebook may hold a model until the process ends.
  Call::route_log();
  module.attr("version") = BERTH_VERSION;
  module.def("run", run, "command"_a, "settings"_a, "console"_a, "trainer"_a.none());
  module.def(
      "release_memory", [](nb::handle console) { Call(console).run(Call::release_memory); }, "console"_a);
  module.def("options", list_options, "command"_a);
  module.def("inspect", inspect, "model"_a, "console"_a);
  bind_prediction(module);
}
