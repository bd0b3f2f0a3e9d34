#include "host/csv.h"

#include <utility>

namespace berth {

std::string csv_cell(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(text.begin(), '\'');
  if (text.find_first_of(",\"\n\r") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

std::vector<std::vector<std::string>> parse_csv(std::string_view text) {
  std::vector<std::vector<std::string>> rows;
  std::vector<std::string> row(1);
  const auto end_row = [&] {
    if (row.size() > 1 || !row[0].empty()) rows.push_back(std::exchange(row, {""}));
  };
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (is_quoted && text.substr(i).starts_with("\"\"")) {
      row.back() += text[++i];
    } else if (text[i] == '"') {
      is_quoted = !is_quoted;
    } else if (is_quoted || (text[i] != ',' && text[i] != '\n')) {
      row.back() += text[i];
    } else if (text[i] == ',') {
      row.emplace_back();
    } else {
      end_row();
    }
  }
  end_row();
  return rows;
}

}  // namespace berth
