#include "cli/command.h"

#include <sstream>
#include <utility>

#include "cli/progress.h"

namespace berth::cli {
namespace {

// How many items the open list has, if there is one.
std::optional<int64_t> listed_items;

std::string text_of(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

// The caller finds a failure when it flushes.
void put(const std::string& text) { std::fputs(text.c_str(), stdout); }

}  // namespace

bool& prints_json() {
  static bool is_given = false;
  return is_given;
}

void print_json(const nlohmann::ordered_json& json) {
  if (!std::exchange(listed_items, std::nullopt)) return put(text_of(json) + "\n");
  put((json.empty() ? "]" : "],") + text_of(json).substr(1) + "\n");
}

void begin_json_list(nlohmann::ordered_json members, const std::string& key) {
  members[key] = nlohmann::ordered_json::array();
  const std::string text = text_of(members);
  put(text.substr(0, text.size() - std::string_view("]}").size()) + "\n");
  listed_items = 0;
}

void print_json_item(const nlohmann::ordered_json& item) {
  // The comma comes first, so that each line is complete as soon as its item is.
  put((listed_items.value()++ == 0 ? " " : ",") + text_of(item) + "\n");
}

int report_failure(ExitCode code, const std::exception& error, std::FILE* log) {
  std::istringstream lines(std::string("berth: ") + error.what());
  for (std::string line; std::getline(lines, line);) std::fprintf(log, "%s\n", printable(line).c_str());
  if (prints_json()) print_json({{"error", error.what()}, {"exit_code", code}});
  return code;
}

}  // namespace berth::cli
