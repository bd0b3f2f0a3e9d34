#include "python/binding/convert.h"

namespace berth::python {
namespace {

template <class T>
T own(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal<T>(result);
}

}  // namespace

std::string to_text(nb::handle text) {
  const auto bytes = own<nb::bytes>(PyUnicode_EncodeFSDefault(text.ptr()));
  return {bytes.c_str(), bytes.size()};
}

nb::str from_text(std::string_view text) {
  return own<nb::str>(PyUnicode_DecodeFSDefaultAndSize(text.data(), std::ssize(text)));
}

nb::str to_message(std::string_view text) {
  return own<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

std::vector<std::string> to_texts(nb::handle texts) {
  std::vector<std::string> result;
  for (const nb::handle text : texts) result.push_back(to_text(text));
  return result;
}

std::vector<cli::Setting> to_settings(const nb::dict& settings) {
  std::vector<cli::Setting> result;
  for (const auto& [key, value] : settings) result.push_back({to_text(key), to_text(value)});
  return result;
}

nb::object from_json(const nlohmann::ordered_json& value) {
  if (value.is_object()) {
    nb::dict fields;
    for (const auto& [key, field] : value.items()) fields[from_text(key)] = from_json(field);
    return fields;
  }
  if (value.is_array()) {
    nb::list items;
    for (const auto& item : value) items.append(from_json(item));
    return items;
  }
  if (value.is_string()) return from_text(value.get_ref<const std::string&>());
  if (value.is_boolean()) return nb::bool_(value.get<bool>());
  if (value.is_number_unsigned()) return nb::int_(value.get<uint64_t>());
  if (value.is_number_integer()) return nb::int_(value.get<int64_t>());
  if (value.is_number()) return nb::float_(value.get<double>());
  return nb::none();
}

}  // namespace berth::python
