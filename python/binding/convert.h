// Values between C++ and Python. All of these need the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "cli/options.h"

namespace berth::python {

namespace nb = nanobind;

// Text crosses as file names do, so a name that is not UTF-8 comes back as the same bytes.
std::string to_text(nb::handle text);
nb::str from_text(std::string_view text);
// For display: bytes that are not UTF-8 become escapes.
nb::str to_message(std::string_view text);

std::vector<std::string> to_texts(nb::handle texts);
// From a dict of strings.
std::vector<cli::Setting> to_settings(const nb::dict& settings);
nb::object from_json(const nlohmann::ordered_json& value);

}  // namespace berth::python
