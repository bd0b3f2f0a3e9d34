// The seam between the file formats and the one piece of code that validates what they say.
#pragma once

#include <memory>

#include "berth/allocator/error.h"
#include "berth/detect/dataset.h"

namespace berth::detect {

struct FindingKind {
  std::string_view kind;
  std::string_view summary;
};

// Counts one more finding of a kind, at `place`.
void note(std::vector<Finding>& findings, const FindingKind& kind, std::string place);

// A label as its file gives it: any class number, and corners anywhere and in any order, as fractions of the image's
// width and height.
struct RawLabel {
  Label label;
  int line = 0;
};

struct RawImage {
  std::filesystem::path path;
  std::filesystem::path label_file;
  std::vector<RawLabel> labels;
};

class DatasetReader {
 public:
  virtual ~DatasetReader() = default;

  virtual const std::filesystem::path& source() const = 0;
  virtual const std::vector<std::string>& classes() const = 0;
  virtual bool names(Split split) const = 0;
  // Opens no image and touches no other split. Throws FileError, with the remedy, if the split is not named.
  virtual std::vector<RawImage> read(Split split, std::vector<Finding>& findings) const = 0;
};

// A split that the description names, but whose images are not there.
class SplitNotFound : public FileError {
 public:
  using FileError::FileError;
};

// Takes a data.yaml or its folder.
std::unique_ptr<DatasetReader> open_yolo(const std::filesystem::path& data);

}  // namespace berth::detect
