#include "cli/command.h"

#include <sstream>

#include "cli/progress.h"

namespace berth::cli {

bool& prints_json() {
  static bool is_given = false;
  return is_given;
}

void print_json(const nlohmann::ordered_json& json) {
  fmt::print("{}\n", json.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace));
}

int report_failure(ExitCode code, const std::exception& error, std::FILE* log) {
  std::istringstream lines(std::string("berth: ") + error.what());
  for (std::string line; std::getline(lines, line);) std::fprintf(log, "%s\n", printable(line).c_str());
  if (prints_json()) print_json({{"error", error.what()}, {"exit_code", code}});
  return code;
}

}  // namespace berth::cli
