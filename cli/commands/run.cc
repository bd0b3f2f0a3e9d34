#include "berth/placement/cards.h"
#include "cli/command.h"

namespace berth::cli {
namespace {

class Run final : public Command {
 public:
  void declare(Options& options) override {
    options.add("gpus", request_.count, "How many cards the program gets");
    options.add("memory", memory_, "The memory that it needs on each, such as 10GiB. By default a quarter of the card");
    options.add("wait", request_.wait, "Wait for cards that have room, rather than fail");
    options.command = &command_;
  }

  Report run() override {
    if (command_.empty())
      throw InvalidArgument("no program is given. Write it after --, as in: berth run -- python a.py");
    if (memory_) request_.memory = memory_->count;
    run_on_gpus(command_, request_);
  }

 private:
  GpuRequest request_;
  std::optional<Bytes> memory_;
  std::vector<std::string> command_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<Run>(); }

}  // namespace berth::cli
