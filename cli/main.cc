#include <cstdio>
#include <thread>

#include "berth/allocator/allocator.h"
#include "cli/command.h"
#include "cli/ultralytics.h"

namespace berth::cli {
namespace {

struct Entry {
  std::string_view name;
  std::string_view summary;
  std::unique_ptr<Command> (*make)();
};

constexpr Entry kCommands[] = {
    {"train", "Train a detector", train_command},
    {"val", "Score a detector on labelled images", val_command},
    {"predict", "Find objects in images or video, and draw them", predict_command},
    {"export", "Write a trained detector as an ONNX file, or as a .pt file for Ultralytics", export_command},
    {"compare", "Set the scores, curves and options of runs side by side", compare_command},
    {"check", "Count what training would read from a data set, list its flaws, and draw samples", check_command},
    {"convert", "Write a data set as YOLO, Pascal VOC, COCO or TFRecords", convert_command},
    {"bench", "Time whole training steps", bench_command},
    {"estimate", "Predict the memory of training, and the largest batch that fits", estimate_command},
    {"replay", "Run a memory trace through the allocator, and draw it", replay_command},
    {"devices", "List the cards and who uses them, and say which is the default", devices_command},
    {"run", "Start any program on the idlest cards that have room", run_command},
    {"doctor", "Say why a GPU cannot be used, or check and time one that can", doctor_command},
    {"shapes", "Generate a small data set of coloured shapes", shapes_command},
};

std::string usage() {
  std::string text = "Usage: berth COMMAND [key=value ...] [--json]\n\n";
  for (const Entry& entry : kCommands) text += fmt::format("  {:<10}{}\n", entry.name, entry.summary);
  return text +
         "\n'berth COMMAND --help' lists a command's options. train, val, predict and export also take\n"
         "Ultralytics' command lines, and cfg=FILE.\n";
}

const Entry& find_command(std::string_view name) {
  std::vector<std::string> names;
  for (const Entry& entry : kCommands) {
    if (entry.name == name) return entry;
    names.emplace_back(entry.name);
  }
  throw InvalidArgument(fmt::format("unknown command '{}'.{}\n{}", name, suggestion(name, names), usage()));
}

ExitCode run(std::vector<std::string> arguments) {
  const std::string name = take_command(arguments);
  if (name.empty()) throw InvalidArgument("no command given\n" + usage());
  if (name == "--help" || name == "-h" || name == "help") {
    fmt::print("{}", usage());
    return kDone;
  }
  if (name == "--version" || name == "version") {
    fmt::print("berth {}\n", BERTH_VERSION);
    return kDone;
  }

  const Entry& entry = find_command(name);
  const std::unique_ptr<Command> command = entry.make();
  Options options;
  command->declare(options);
  options.add("json", prints_json(), "Print one JSON object on standard output");
  if (!parse_arguments(entry.name, entry.summary, options, arguments)) return kDone;
  while (true) {
    const Report report = command->run();
    if (report.is_silent) return report.exit_code;
    prints_json() ? print_json(report.json) : fmt::print("{}", report.text);
    if (std::fflush(stdout) != 0) throw FileError("cannot write to standard output");
    if (!report.again_in_seconds) return report.exit_code;
    std::this_thread::sleep_for(std::chrono::duration<double>(*report.again_in_seconds));
  }
}

}  // namespace
}  // namespace berth::cli

int main(int argc, char** argv) {
  using namespace berth::cli;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  // Known before parsing, so that a mistake in the arguments is reported as JSON too.
  const auto own_end = std::find(arguments.begin(), arguments.end(), "--");
  prints_json() = std::find(arguments.begin(), own_end, "--json") != own_end;
  try {
    return run(arguments);
  } catch (const berth::InvalidArgument& error) {
    return report_failure(kBadInput, error);
  } catch (const berth::FileError& error) {
    return report_failure(kBadInput, error);
  } catch (const berth::DeviceError& error) {
    return report_failure(kDeviceUnusable, error);
  } catch (const berth::OutOfMemory& error) {
    return report_failure(kOutOfMemory, error);
  } catch (const std::bad_alloc&) {
    return report_failure(kOutOfMemory, berth::Error("out of host memory"));
  } catch (const std::exception& error) {
    return report_failure(kFailed, error);
  }
}
