// The folder of fit(): killing, stopping and resuming a run.
#include "berth/core/ops/layout.h"
#include "berth/core/ops/reduction.h"
#include "berth/train/checkpoint.h"
#include "berth/train/loop.h"
#include "tests/support/child_process.h"
#include "tests/support/errors.h"
#include "tests/support/run_files.h"
#include "tests/train/fit/experiment.h"

namespace berth::test {
namespace {

using ::testing::HasSubstr;
namespace fs = std::filesystem;

class FitFolder : public ::testing::Test {
 protected:
  void expect_as_unbroken() const {
    expect_same_outcome(run_, unbroken_);
    for (const char* file : {"own_best.safetensors", "final.safetensors"}) {
      EXPECT_FALSE(contents_of(run_ / file).empty()) << file;
      EXPECT_TRUE(contents_of(run_ / file) == contents_of(unbroken_ / file)) << file;
    }
  }

  ScratchFolder folder_;
  fs::path run_ = folder_.path() / "run";
  fs::path unbroken_ = folder_.path() / "unbroken";
};

TEST_F(FitFolder, TensorBoardGetsEachEpochOnceAcrossResumes) {
  const auto expect_losses = [this](const std::vector<Logs>& history) {
    std::vector<std::tuple<int64_t, std::string, float>> expected;
    expected.reserve(history.size());
    for (const Logs& logs : history) expected.emplace_back(expected.size() + 1, "loss", logs.at("loss"));
    auto found = scalars(run_);
    std::erase_if(found, [](const auto& scalar) { return std::get<1>(scalar) != "loss"; });
    EXPECT_EQ(found, expected);
  };
  Experiment(run_, 2, 9).run();
  const std::vector<fs::path> files = event_files(run_);
  expect_losses(Experiment(run_, 3, 9).run());
  EXPECT_EQ(event_files(run_), files);

  fs::resize_file(files.at(0), fs::file_size(files[0]) - 5);
  const std::vector<Logs> history = Experiment(run_, 4, 9).run();
  EXPECT_EQ(history.size(), 4);
  expect_losses(history);
}

TEST_F(FitFolder, ThirtyKillsChangeNoBit) {
  const auto start = [&](const char* name, const char* minutes) {
    return start_child({"fit_in_folder", name, "40", "12", minutes}, folder_.path());
  };
  ASSERT_EQ(wait_for(start("unbroken", "5")), 0) << contents_of(folder_.path() / "err");
  // It stopped early, so the best epoch is far from the last, and the kills fall on both sides of it.
  ASSERT_LT(results(unbroken_).size(), 1 + 40);

  const unsigned seed = std::random_device()();
  SCOPED_TRACE(seed);
  RandomKiller killer(seed);
  for (int kills = 0; kills < 30;) {
    // Saving after every batch puts the kills inside updates and inside the writing of every file.
    const int ending = killer.kill_soon(start("run", "0"), last(run_));
    ASSERT_THAT(ending, ::testing::AnyOf(-SIGKILL, 0)) << contents_of(folder_.path() / "err");
    kills += ending == -SIGKILL ? 1 : 0;
  }
  EXPECT_GT(results(run_).size(), 2);
  ASSERT_EQ(wait_for(start("run", "5")), 0);
  expect_as_unbroken();
}

TEST_F(FitFolder, StopsBeforeEveryBatchAndGoesOnExactly) {
  const std::vector<Logs> expected = Experiment(unbroken_, 20, 2).run();
  ASSERT_LT(expected.size(), 20);
  // An epoch asks before each of its five batches, and of validation's three, which start again after a stop.
  for (int questions = 0, last_left = -1; last_left <= 0; ++questions) {
    Experiment experiment(run_, 20, 2);
    last_left = 2 + questions % 4;
    experiment.options.should_stop = [&last_left] { return --last_left <= 0; };
    const std::vector<Logs> history = experiment.run();
    if (last_left > 0) {
      EXPECT_EQ(history, expected);
    }
  }
  expect_as_unbroken();

  // As if it were killed just after its last checkpoint: it trains no further, and ends with the best weights.
  fs::remove(run_ / "final.safetensors");
  fs::resize_file(run_ / "results.csv", 40);
  EXPECT_EQ(Experiment(run_, 20, 2).run(), expected);
  expect_as_unbroken();
  EXPECT_TRUE(tensor_bytes(best(run_)) == tensor_bytes(run_ / "final.safetensors"));
}

TEST_F(FitFolder, ASignalSavesFirstAndAFullLogEndsNothing) {
  const pid_t child = start_child({"fit_in_folder", "run", "100000", "100000", "5"}, folder_.path(), "/dev/full");
  wait_for_write(child, run_ / "results.csv");
  wait_for_write(child, run_ / "results.csv");
  kill(child, SIGTERM);
  EXPECT_EQ(wait_for(child), -SIGTERM);
  EXPECT_THAT(contents_of(run_ / "report.html"), HasSubstr("stopped, after"));
  EXPECT_FALSE(fs::exists(run_ / "final.safetensors"));

  // The handlers are gone once fit() has returned.
  const auto before = std::signal(SIGTERM, SIG_DFL);
  Experiment(unbroken_, 1, 1).run();
  EXPECT_EQ(std::signal(SIGTERM, before), SIG_DFL);
}

TEST_F(FitFolder, KeepsNamesAsTextInTheResultsAndTheReport) {
  Experiment experiment(run_, 3, 3);
  experiment.options.callbacks = {{.on_epoch = [](FitState& state) {
    if (state.epoch == 1) state.logs["=<script>,\"a\""] = INFINITY;
  }}};
  const std::vector<Logs> history = experiment.run();
  const std::vector<std::string> rows = results(run_);
  ASSERT_EQ(rows.size(), 4);
  EXPECT_EQ(rows[0], R"(epoch,loss,val_loss,lr/pg0,"'=<script>,""a""")");
  EXPECT_THAT(rows[1], ::testing::EndsWith(","));
  EXPECT_THAT(rows[2], ::testing::EndsWith(",inf"));
  EXPECT_NEAR(std::stod(rows[3].substr(2)), history[2].at("loss"), 1e-5);
  const std::string report = contents_of(run_ / "report.html");
  EXPECT_THAT(report, ::testing::AllOf(HasSubstr("finished, after 3 epochs"), HasSubstr("&#60;script&#62;")));
  EXPECT_EQ(report.find("<script"), std::string::npos);

  experiment.options.epochs = 4;
  const std::vector<Logs> longer = experiment.run();
  EXPECT_EQ(std::vector(longer.begin(), longer.end() - 1), history);
}

TEST_F(FitFolder, RefusesToReplaceOrMisreadARun) {
  Experiment experiment(run_, 2, 2);
  int questions = 0;
  experiment.options.should_stop = [&] {
    if (questions == 0) {
      EXPECT_ERROR(FileError, Experiment(run_, 2, 2).run(), "another process");
    }
    return ++questions == 2;
  };
  experiment.run();
  const std::string saved = contents_of(last(run_));
  experiment.options.accumulate = 3;
  EXPECT_ERROR(FileError, experiment.run(), "last.safetensors", "accumulate = 2");
  experiment.options.resume = false;
  EXPECT_ERROR(FileError, experiment.run(), "holds a run already", ".resume = true");
  EXPECT_TRUE(contents_of(last(run_)) == saved);
}

// Trains a line on `data` for that many epochs, or stops after that many batches.
std::vector<Logs> fit_line(const LabelledBatches& data, FitOptions options, int batches = INT32_MAX) {
  seed_weights(0);
  nn::Linear model(1, 1);
  optim::Sgd optimizer(model.parameters(), {.lr = 0.125});
  options.loss = [](const Tensor& a, const Tensor& b) { return (a - b) * (a - b); };
  options.progress = false;
  options.resume = true;
  options.should_stop = [&batches] { return batches-- <= 0; };
  return fit(model, optimizer, data, options);
}

auto line_samples(int64_t count, float one_target = 0) {
  std::vector<float> targets(count, 1);
  targets[count / 2 + 1] = one_target;
  return from_tensors(ones({count, 1}), constant(targets, {count, 1}));
}

TEST_F(FitFolder, RefusesToResumeOnOtherData) {
  const DeviceScope on("cpu");
  FitOptions options{.epochs = 2, .folder = run_};
  const auto batches = [](const auto& samples, uint64_t split = 0) {
    return samples.split(0.5, split).first.shuffle().batch(8);
  };
  const auto widen = [](int64_t width) {
    return [width](const Tensor& x, const Tensor& y) { return std::tuple(x, broadcast_to(y, {width})); };
  };
  const auto samples = line_samples(64).map(widen(1));
  fit_line(batches(samples), options, 2);
  const std::string saved = contents_of(last(run_));
  EXPECT_ERROR(FileError, fit_line(batches(line_samples(63)), options), "last.safetensors", "had 64 samples",
               "now has 63");
  EXPECT_ERROR(FileError, fit_line(batches(line_samples(64, 2)), options), "training data", "other samples");
  EXPECT_ERROR(FileError, fit_line(batches(samples, 1), options), "split in another way");
  EXPECT_ERROR(FileError, fit_line(batches(line_samples(64).map(widen(2))), options), "[8, 1]", "[8, 2]");
  EXPECT_ERROR(FileError, fit_line(samples.split(0.5).first.shuffle(64, 1).batch(8), options), "inside an epoch");
  EXPECT_TRUE(contents_of(last(run_)) == saved);

  options.validation = line_samples(4).batch(4);
  EXPECT_EQ(fit_line(batches(samples), options).size(), 2);
  options.epochs = 3;
  EXPECT_EQ(fit_line(samples.split(0.5).first.batch(5), options).size(), 3)
      << "the batch size may change between epochs";
  options.validation = line_samples(4, 2).batch(4);
  EXPECT_ERROR(FileError, fit_line(batches(samples), options), "validation data", "other samples");
}

TEST_F(FitFolder, APlateauLowersTheRateAlikeAcrossResumes) {
  const DeviceScope on("cpu");
  for (const bool has_schedule : {false, true}) {
    std::vector<double> rates;
    const Callback stall{.on_batch = [&](FitState& state) { rates.push_back(state.optimizer.lr()); },
                         .on_epoch = [](FitState& state) { state.logs["score"] = std::min(state.epoch, 1); }};
    FitOptions options{.epochs = 8,
                       .callbacks = {stall, reduce_lr_on_plateau({.factor = 0.5, .patience = 1}, {"score", true})},
                       .capture = true,
                       .folder = has_schedule ? run_ : unbroken_};
    if (has_schedule) options.schedule = [](double /*progress*/) { return 0.125; };
    for (const int batches : {3, 2, 1, 9}) fit_line(line_samples(4).batch(4), options, batches);
    EXPECT_THAT(rates, ::testing::ElementsAre(0.125, 0.125, 0.125, 0.125, 0.0625, 0.0625, 0.03125, 0.03125));
  }
}

TEST_F(FitFolder, ATaskOfOnesOwnResumesToo) {
  struct Task : TrainingTask {
    int64_t batches_per_epoch() const override { return 3; }
    int64_t batches_left(const RunPosition& at) const override { return 8 - at.step; }
    Tensor repeat(const RunPosition& at) override {
      const Tensor error = model(full({1, 2}, static_cast<float>(at.batch))) - 1;
      const Tensor loss = mean(error * error);
      loss.backward();
      return loss;
    }
    Batch learn(const RunPosition& at, bool /*updates*/) override {
      optimizer.zero_grad();
      const Tensor loss = repeat(at);
      optimizer.step();
      return {.losses = loss, .samples = 1};
    }
    Results results(const EpochRecord& epoch) override { return {{{"loss", epoch.progress.losses[0]}}, true}; }

    nn::Linear model = (seed_weights(0), nn::Linear(2, 1));
    optim::AdamW optimizer{model.parameters(), {}};
  };
  const DeviceScope on("cpu");
  const auto train = [](const fs::path& path, int questions) {
    Task task;
    const RunFolder folder(path);
    TrainingLoop loop(task, task.model, task.optimizer,
                      {.loss_names = {"loss"}, .should_stop = [&] { return --questions == 0; }});
    if (fs::exists(last(path))) loop.restore(last(path));
    return loop.run(&folder);
  };
  EXPECT_EQ(train(unbroken_, -1), StopReason::kFinished);
  EXPECT_EQ(train(run_, 5), StopReason::kStopped);
  EXPECT_EQ(train(run_, -1), StopReason::kFinished);
  EXPECT_EQ(results(run_).size(), 1 + 3);
  expect_same_outcome(run_, unbroken_);
}

// golden/make_golden.cc ran this with Berth 0.1.0, and saved its state after two of the three epochs.
TEST_F(FitFolder, ResumesACheckpointAndABestFileOfVersion1) {
  const fs::path golden = fs::path(BERTH_SOURCE_DIR) / "tests/train/fit/golden";
  const DeviceScope on("cpu");
  const TensorFile samples = load_safetensors(golden / "samples.safetensors");
  const auto data = from_tensors(samples.tensors.at("inputs"), samples.tensors.at("targets"));
  nn::Sequential model;
  model.append<nn::Linear>(3, 8, nn::Bias::kNo);
  model.append<nn::BatchNorm>(8);
  model.append<nn::Linear>(8, 2);
  optim::Sgd optimizer(model.parameters(), {.lr = 0.2, .momentum = 0.9});
  load_checkpoint(golden / "last.safetensors", model, {optimizer});
  const fs::path best_file = folder_.write("best.safetensors", contents_of(golden / "best.safetensors"));

  FitOptions options{.epochs = 3,
                     .loss = [](const Tensor& a, const Tensor& b) { return (a - b) * (a - b); },
                     .validation = data.skip(16).batch(8),
                     .callbacks = {save_best(best_file, {"loss"})},
                     .progress = false,
                     .first_epoch = 2};
  const auto batches = data.take(16).shuffle().batch(4);
  EXPECT_ERROR(FileError, fit(model, optimizer, batches, options), "best.safetensors", "records no loss", "Move it");
  options.callbacks = {save_best(best_file)};
  fit(model, optimizer, batches, options);
  for (const auto& [name, value] : load_safetensors(golden / "final.safetensors").tensors) {
    EXPECT_THAT(model.state_dict().at(name).to_vector(),
                ::testing::Pointwise(::testing::FloatNear(1e-5F), value.to_vector()))
        << name;
  }
  // The last epoch is worse.
  EXPECT_TRUE(contents_of(best_file) == contents_of(golden / "best.safetensors"));
}

}  // namespace
}  // namespace berth::test
