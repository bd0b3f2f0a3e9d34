#pragma once

#include <fmt/core.h>

#include <charconv>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "berth/host/error.h"

namespace berth::cli {

// A number of bytes, which may be typed as "512MiB".
struct Bytes {
  size_t count = 0;
};

// Each throws InvalidArgument, saying what was expected.
void parse(const std::string& text, std::string& value);
void parse(const std::string& text, bool& value);
void parse(const std::string& text, Bytes& value);
void parse(const std::string& text, std::vector<int>& values);  // "2", "0,2" or "[0, 2]"

template <class Number>
requires std::is_arithmetic_v<Number>
void parse(const std::string& text, Number& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc::result_out_of_range) throw InvalidArgument("the number is out of range");
  if (error == std::errc() && end == text.data() + text.size()) return;
  throw InvalidArgument(std::is_floating_point_v<Number> ? "expected a number"
                        : std::is_signed_v<Number>       ? "expected a whole number"
                                                         : "expected a whole number, 0 or more");
}

template <class T>
void parse(const std::string& text, std::optional<T>& value) {
  parse(text, value.emplace());
}

struct Option {
  std::string name;
  std::string meaning;
  std::string default_text;  // Empty if there is none to show.
  bool is_switch = false;
  std::string bare_value;  // What the key alone means, if it may stand alone.
  std::function<void(const std::string&)> set;
  bool repeats = false;  // Every value that is given is set, and not only the last.
};

// The options of one command. Each is bound to a variable, which holds its default and outlives this.
class Options {
 public:
  template <class T>
  void add(const std::string& name, T& value, const std::string& meaning) {
    constexpr bool is_switch = std::is_same_v<T, bool> || std::is_same_v<T, std::optional<bool>>;
    Option option{.name = name,
                  .meaning = meaning,
                  .is_switch = is_switch,
                  .bare_value = is_switch ? "true" : "",
                  .set = [&value](const std::string& text) { parse(text, value); }};
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>)
      option.default_text = fmt::format("{}", value);
    all.push_back(std::move(option));
  }

  // Null if there is none.
  const Option* find(std::string_view name) const;

  std::vector<Option> all;
  std::string positional;  // The option that a bare word sets, if any.
  // If set, it gets the words after `--` as they are.
  std::vector<std::string>* command = nullptr;
};

struct Setting {
  std::string key;
  std::string value;
};

// Sets the options from `key=value`, `--key=value` and `--key value`, and from what Ultralytics would take. Returns
// false if it only printed the help, as was asked. Throws InvalidArgument, with a suggestion for an unknown key.
bool parse_arguments(std::string_view command, std::string_view summary, const Options& options,
                     const std::vector<std::string>& arguments);

// The same for settings that are already split into keys and values.
void apply_settings(std::string_view command, const Options& options, const std::vector<Setting>& typed);

// " Did you mean 'epochs'?", or nothing if no name is close.
std::string suggestion(std::string_view typed, const std::vector<std::string>& names);

}  // namespace berth::cli
