// Any function of tensors, as an ONNX file for other runtimes.
#pragma once

#include <filesystem>
#include <functional>

#include "berth/train/module.h"

namespace berth {

// An input or an output of the exported graph.
struct OnnxPort {
  std::string name;
  // The axes whose size is left open, each with a name: {{0, "batch"}}. Axes of one name have one size. An output's
  // are found by themselves, so this only names them.
  std::map<int, std::string> dynamic_axes;
};

struct OnnxOptions {
  // Ports that are left out are called "input", "input1", ... and "output", "output1", ...
  std::vector<OnnxPort> inputs;
  std::vector<OnnxPort> outputs;
  std::string name = "model";
  std::map<std::string, std::string> metadata;
  int opset = 13;  // From 11 to 23.
  // Convolutions and products, and the cheap ops between them, have float16 weights and results. Ports stay float32.
  bool half = false;
};

using TensorFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

// Runs `function` on the examples, and gives the bytes of an ONNX file that does what its ops did.
// Floating tensors become float32, whatever does not depend on the inputs becomes a constant, and batch norm is folded
// into the convolution before it. Ports have the tensors' own layout: for an NCHW input, let `function` start with
// permute(x, {0, 2, 3, 1}), which costs nothing in the file.
//
// With dynamic axes, `function` runs again on zeros, with the first such axis twice as long, the second three times,
// the third five times and the fourth seven times. Comparing the two runs shows which sizes follow which.
//
// Throws InvalidArgument, naming the op and its layer, for whatever has no ONNX form.
std::string to_onnx(const TensorFunction& function, const std::vector<Tensor>& examples,
                    const OnnxOptions& options = {});

// The same for a module in evaluation mode, or any other callable, that takes one tensor and gives one.
template <class Network>
requires std::is_invocable_r_v<Tensor, const Network&, const Tensor&> std::string to_onnx(
    const Network& network, const Tensor& example, const OnnxOptions& options = {}) {
  const auto function = [&network](const std::vector<Tensor>& inputs) {
    return std::vector<Tensor>{network(inputs[0])};
  };
  return to_onnx(TensorFunction(function), std::vector{example}, options);
}

// Writes those bytes to a new file, whole or not at all. Throws FileError if it exists.
void save_onnx(const std::filesystem::path& path, std::string_view bytes);

}  // namespace berth
