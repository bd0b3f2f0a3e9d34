// Writes what torch.save does: a zip archive with a pickle, and a file for each tensor's elements.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "berth/core/tensor.h"

namespace berth::detect::python {

// A Python value, as the instructions of pickle protocol 2 that build it.
struct Value {
  Value() : code("N") {}  // None
  // NOLINTBEGIN(google-explicit-constructor): literals read as they do in Python.
  Value(bool truth) : code(truth ? "\x88" : "\x89") {}
  Value(int number);
  Value(double number);
  Value(const std::string& text);  // UTF-8.
  Value(const char* text) : Value(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  std::string code;
};

using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

Value tuple(const Items& items);
Value list(const Items& items);
Value dict(const Entries& entries);
// These two take a name with its module, such as "collections.OrderedDict".
Value call(std::string_view function, const Items& arguments = {});
// An object that gets these attributes without its constructor being run.
Value object(std::string_view type, const Entries& attributes);

class TorchWriter {
 public:
  // Each keeps a copy of the elements for the archive. `values` is float32 or float16.
  Value tensor(const Tensor& values);
  Value parameter(const Tensor& values, bool requires_grad);
  Value int64_zero();

  // The bytes of the file that holds `root`.
  std::string archive(const Value& root) const;

 private:
  Value add_storage(std::string bytes, std::string_view storage_type, const Shape& shape);

  std::vector<std::string> storages_;
};

}  // namespace berth::detect::python
