// Comma-separated values, as in RFC 4180.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace berth {

// A cell that holds `text`, and that a spreadsheet does not take for a formula.
std::string csv_cell(std::string text);

// The cells of each line that is not empty. Lines end with '\n', as read_text() gives them.
std::vector<std::vector<std::string>> parse_csv(std::string_view text);

}  // namespace berth
