#include "cli/options.h"

#include <strings.h>

#include <numeric>
#include <utility>

#include "berth/detect/train_options.h"
#include "berth/host/bytes.h"
#include "cli/ultralytics.h"

namespace berth::cli {
namespace {

std::optional<bool> truth(const std::string& text) {
  for (const char* word : {"true", "yes", "on", "1"}) {
    if (strcasecmp(text.c_str(), word) == 0) return true;
  }
  for (const char* word : {"false", "no", "off", "0"}) {
    if (strcasecmp(text.c_str(), word) == 0) return false;
  }
  return std::nullopt;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (std::tolower(static_cast<unsigned char>(letter)) == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

[[noreturn]] void refuse_unknown(const std::string& key, const Options& options) {
  std::vector<std::string> names(options.all.size());
  std::ranges::transform(options.all, names.begin(), &Option::name);
  throw InvalidArgument(fmt::format("unknown option '{}'.{}", key, suggestion(key, names)));
}

// Nothing if the arguments ask for help.
std::optional<std::vector<Setting>> read_settings(const Options& options, const std::vector<std::string>& arguments) {
  std::vector<Setting> settings;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (options.command != nullptr && arguments[i] == "--") {
      options.command->assign(arguments.begin() + static_cast<ptrdiff_t>(i) + 1, arguments.end());
      break;
    }
    if (arguments[i] == "-h" || arguments[i] == "--help" || arguments[i] == "help") return std::nullopt;
    const bool dashed = arguments[i].starts_with("--");
    const std::string word = arguments[i].substr(dashed ? 2 : 0);
    const size_t equals = word.find('=');
    std::string key = word.substr(0, equals);
    std::replace(key.begin(), key.end(), '-', '_');
    const Option* option = options.find(key);
    // A path may hold an equals sign, as in runs/lr=0.01.
    const bool has_key = equals != std::string::npos && key.find('/') == std::string::npos;
    if (option == nullptr && !dashed && !has_key && !options.positional.empty()) {
      settings.push_back({options.positional, word});
      continue;
    }

    if (option == nullptr && !dashed && equals == std::string::npos && options.command != nullptr) {
      throw InvalidArgument(fmt::format("unknown option '{0}'. Put -- before the program, as in: -- {0} ...", word));
    }

    const bool has_next = dashed && i + 1 < arguments.size() && !arguments[i + 1].starts_with("--");
    // An unknown key alone may be one of Ultralytics' switches.
    std::string value = option != nullptr ? option->bare_value : "true";
    if (equals != std::string::npos) {
      value = word.substr(equals + 1);
    } else if (has_next && (option == nullptr || !option->is_switch || truth(arguments[i + 1]))) {
      value = arguments[++i];
    }
    // The shell splits `classes=[0, 2]`.
    while (value.starts_with('[') && value.ends_with(',') && i + 1 < arguments.size()) value += arguments[++i];
    if (value.empty()) throw InvalidArgument(fmt::format("{0} has no value; write {0}=VALUE, without spaces", key));
    settings.push_back({key, value});
  }
  return settings;
}

void print_help(std::string_view command, std::string_view summary, const Options& options) {
  fmt::print("{}\nUsage: berth {} [key=value ...]{}\n\nOptions:\n", summary, command,
             options.command != nullptr ? " -- PROGRAM [ARGUMENT ...]" : "");
  for (const Option& option : options.all) {
    fmt::print("  {:<27} {}\n", option.name + "=" + option.default_text, option.meaning);
  }
}

}  // namespace

void parse(const std::string& text, std::string& value) { value = text; }

void parse(const std::string& text, bool& value) {
  if (!truth(text)) throw InvalidArgument("expected true or false");
  value = *truth(text);
}

void parse(const std::string& text, Bytes& value) { value.count = parse_bytes(text); }

void parse(const std::string& text, std::vector<int>& values) {
  values.clear();
  for (const std::string& item : detect::split_list(text)) parse(item, values.emplace_back());
}

bool parse_arguments(std::string_view command, std::string_view summary, const Options& options,
                     const std::vector<std::string>& arguments) {
  const std::optional<std::vector<Setting>> typed = read_settings(options, arguments);
  if (!typed) {
    print_help(command, summary, options);
    return false;
  }
  apply_settings(command, options, *typed);
  return true;
}

void apply_settings(std::string_view command, const Options& options, const std::vector<Setting>& typed) {
  const std::vector<Setting> settings = translate(command, options, typed);
  for (auto setting = settings.begin(); setting != settings.end(); ++setting) {
    const Option* option = options.find(setting->key);
    if (option == nullptr) refuse_unknown(setting->key, options);
    // The last one counts.
    if (!option->repeats &&
        std::ranges::find(setting + 1, settings.end(), setting->key, &Setting::key) != settings.end())
      continue;
    try {
      option->set(setting->value);
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(fmt::format("{}={}: {}", setting->key, setting->value, error.what()));
    }
  }
}

const Option* Options::find(std::string_view name) const {
  const auto found = std::ranges::find(all, name, &Option::name);
  return found == all.end() ? nullptr : &*found;
}

std::string suggestion(std::string_view typed, const std::vector<std::string>& names) {
  size_t least = 2 + typed.size() / 4;
  std::string closest;
  for (const std::string& name : names) {
    const bool abbreviates = typed.size() > 1 && (name.starts_with(typed) || typed.starts_with(name));
    const size_t distance = std::min<size_t>(edit_distance(typed, name), abbreviates ? 1 : SIZE_MAX);
    if (distance >= least) continue;
    least = distance;
    closest = name;
  }
  return closest.empty() ? "" : fmt::format(" Did you mean '{}'?", closest);
}

}  // namespace berth::cli
