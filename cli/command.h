#pragma once

#include <nlohmann/json.hpp>

#include <memory>

#include "cli/options.h"

namespace berth::cli {

enum ExitCode : int { kDone = 0, kFailed = 1, kBadInput = 2, kDeviceUnusable = 3, kOutOfMemory = 4 };

// What a command leaves for standard output: the text, or with --json the object.
struct Report {
  std::string text;
  nlohmann::ordered_json json = nlohmann::ordered_json::object();
  ExitCode exit_code = kDone;
  std::optional<double> again_in_seconds;  // The command is then run and printed again.
  bool is_silent = false;                  // Nothing is printed, as another process does that.
};

// Whether --json was given.
bool& prints_json();
// One line on standard output.
void print_json(const nlohmann::ordered_json& json);
// Starts the object early, with `members` and then a list whose items are printed as they come, one on each line. The
// next print_json() ends the list and adds its own members, so a failure too leaves one valid object.
void begin_json_list(nlohmann::ordered_json members, const std::string& key);
void print_json_item(const nlohmann::ordered_json& item);

// Says why the command failed, in `log` and with --json on standard output too. Gives `code`.
int report_failure(ExitCode code, const std::exception& error, std::FILE* log = stderr);

class Command {
 public:
  virtual ~Command() = default;

  virtual void declare(Options& options) = 0;
  // Runs with the options set. Progress goes to standard error.
  virtual Report run() = 0;
};

std::unique_ptr<Command> train_command();
std::unique_ptr<Command> val_command();
std::unique_ptr<Command> predict_command();
std::unique_ptr<Command> export_command();
std::unique_ptr<Command> compare_command();
std::unique_ptr<Command> check_command();
std::unique_ptr<Command> convert_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> replay_command();
std::unique_ptr<Command> estimate_command();
std::unique_ptr<Command> devices_command();
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> doctor_command();
std::unique_ptr<Command> shapes_command();

}  // namespace berth::cli
