#include "tests/cli/fixture.h"
#include "tests/support/child_process.h"

namespace berth {
namespace {

TEST_F(Command, TrainsScoresAndPredicts) {
  ASSERT_EQ(run("shapes name='my shapes' imgsz=96 train_images=192 val_images=32").out, "runs/my shapes/data.yaml\n");
  const nlohmann::json trained = json("train data='runs/my shapes' imgsz=96 epochs=16 nbs=16");
  EXPECT_GT(trained["map50"], 0.8);
  const std::string log = test::contents_of(folder_.path() / "err");
  EXPECT_THAT(log, ::testing::StartsWith("device     " + trained["device"].get<std::string>()));
  EXPECT_THAT(log, ::testing::AllOf(HasSubstr("because"), HasSubstr("from scratch"), HasSubstr("16/16"),
                                    ::testing::Not(HasSubstr("\r")), ::testing::Not(HasSubstr("\x1b"))));

  const std::string model = "model=runs/detect/train/weights/best.safetensors";
  const nlohmann::json scored = json("val --data 'runs/my shapes/data.yaml' amp " + model);
  EXPECT_EQ(scored["map50_95"], trained["map50_95"]);
  EXPECT_EQ(scored["classes"].size(), 3);

  // Twice the size that was trained on, so boxes must be scaled back.
  run("shapes name=large imgsz=192 train_images=1 val_images=6");
  const nlohmann::json predicted = json("predict source=runs/large/images/val " + model);
  ASSERT_EQ(predicted["images"].size(), 6);
  int matched = 0;
  int labels = 0;
  for (const nlohmann::json& image : predicted["images"]) {
    EXPECT_TRUE(std::filesystem::exists(folder_.path() / image["picture"].get<std::string>()));
    const std::filesystem::path path = image["path"].get<std::string>();
    std::ifstream file(folder_.path() / "runs/large/labels/val" / path.filename().replace_extension("txt"));
    for (double id = 0, x = 0, y = 0, width = 0, height = 0; file >> id >> x >> y >> width >> height; ++labels) {
      matched += std::any_of(image["boxes"].begin(), image["boxes"].end(), [&](const nlohmann::json& found) {
        return std::abs(found["box"][0].get<double>() - (x - width / 2) * 192) < 8 &&
               std::abs(found["box"][3].get<double>() - (y + height / 2) * 192) < 8;
      });
    }
  }
  EXPECT_GT(matched, labels / 2);
  expect_failure("predict source=runs/detect/predict exist_ok=true " + model, 2, "would be drawn over");
}

TEST_F(Command, TrainsOnRealImages) {
  const char* data = std::getenv("BERTH_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "BERTH_TEST_DATA is not set";
  const nlohmann::json trained = json(std::string("train data='") + data + "/bccd/yolo' imgsz=96 epochs=1");
  EXPECT_EQ(trained["images"], 87);
  EXPECT_EQ(trained["classes"][2]["name"], "WBC");
}

TEST_F(Command, BenchKeepsToItsMemoryLimit) {
  const nlohmann::json result =
      json("bench imgsz=64 --batch 2 --steps=1 device=cpu threads=1 memory_limit=80MiB --amp false");
  EXPECT_GT(result["images_per_s"], 0);
  EXPECT_LE(result["peak_reserved_bytes"], 80 << 20);
  expect_failure("bench imgsz=320 batch=8 device=cpu amp=false memory_limit=80MiB", 4, "80.0 MiB");
}

TEST_F(Command, EstimatesForAGpuThatIsNotThere) {
  const std::string step = "estimate device=99 imgsz=320 ";
  const nlohmann::json estimate = json(step + "memory_limit=2GiB");
  const int most = estimate["max_batch"];
  EXPECT_LE(json(step + "batch=" + std::to_string(most))["peak_bytes"], size_t{2} << 30);
  EXPECT_GT(json(step + "batch=" + std::to_string(most + 1))["peak_bytes"], size_t{2} << 30);
  const nlohmann::json in_float32 = json(step + "amp=false");
  EXPECT_GT(in_float32["peak_bytes"], estimate["peak_bytes"]);
  EXPECT_TRUE(in_float32["max_batch"].is_null());
}

TEST_F(Command, EstimatesWhatBenchThenMeasures) {
  const std::string step = " imgsz=160 device=cpu memory_limit=160MiB batch=";
  const nlohmann::json estimate = json("estimate" + step + "3");
  const double measured = json("bench steps=1" + step + "3")["peak_reserved_bytes"];
  EXPECT_NEAR(estimate["peak_bytes"], measured, 0.03 * measured);
  const int most = estimate["max_batch"];
  EXPECT_GT(json("estimate" + step + std::to_string(most + 1))["peak_bytes"], 160 << 20);
  const Outcome largest = run("bench steps=1" + step + std::to_string(most));
  EXPECT_EQ(largest.code, 0);
  EXPECT_THAT(largest.err, ::testing::Not(HasSubstr("short of memory")));
}

TEST_F(Command, ATightLimitChangesNoWeightAndAnImpossibleOneNamesABatch) {
  run("shapes imgsz=256 train_images=8 val_images=2");
  const std::string train = "train data=runs/shapes imgsz=256 epochs=2 device=cpu threads=2 ";
  const size_t peak = json(train + "batch=8 name=free")["peak_reserved_bytes"];
  EXPECT_THAT(run(train + "batch=8 name=tight memory_limit=" + std::to_string(peak * 8 / 10)).err,
              HasSubstr("short of memory"));
  const auto weights = [this](const char* name) {
    return test::tensor_bytes(folder_.path() / "runs/detect" / name / "weights/last.safetensors");
  };
  EXPECT_TRUE(weights("free") == weights("tight"));

  run("shapes name=more imgsz=64 train_images=32 val_images=2");
  const std::string more = "train data=runs/more imgsz=256 steps=1 device=cpu threads=2 memory_limit=120MiB ";
  const Outcome refused = run(more + "batch=32");
  EXPECT_EQ(refused.code, 4);
  const size_t advice = refused.err.rfind("batch=");
  ASSERT_NE(advice, std::string::npos) << refused.err;
  const std::string fits = std::to_string(std::stoi(refused.err.substr(advice + 6)));
  EXPECT_THAT(run(more + "batch=auto").err, HasSubstr("batches of " + fits + ","));
}

TEST_F(Command, SaysWhereTheTimeGoes) {
  run("shapes imgsz=64 train_images=12 val_images=2");
  const std::string train = "train data=runs/shapes imgsz=64 batch=4 nbs=4 epochs=2 placement_log=ops.jsonl";
  const nlohmann::json trained = json(train + " profile=true");
  const std::string log = test::contents_of(folder_.path() / "err");
  EXPECT_THAT(log, ::testing::ContainsRegex("data +copy +compute +left\n +1/2 [^\n]{1,80}% +[0-9]+% +[0-9]+% "));
  ASSERT_EQ(trained["epoch_times"].size(), 2);
  const nlohmann::json& time = trained["epoch_times"][1];
  EXPECT_GT(time["copying"], 0);
  EXPECT_NEAR(time.value("waiting_for_data", 0.0) + time.value("copying", 0.0) + time.value("computing", 0.0), 1, 1e-9);
  EXPECT_EQ(trained["copies"][1]["from"], "host");
  EXPECT_GT(trained["copies"][1]["bytes"], 2 * 12 * 64 * 64 * 3);
  EXPECT_THAT(
      test::contents_of(folder_.path() / trained["profile"]["tables"].get<std::string>()),
      ::testing::AllOf(HasSubstr("over 2 steps"), HasSubstr("\nmodel.0.conv conv2d "), HasSubstr("apply_update")));
  EXPECT_THAT(test::contents_of(folder_.path() / "ops.jsonl"), HasSubstr("gradients/Conv2D_grad"));
  expect_failure(train, 2, "ops.jsonl: File exists");

  EXPECT_EQ(json("bench imgsz=32 batch=2 steps=1 profile=true")["profile"]["trace"], "runs/detect/bench/trace.json");
  EXPECT_TRUE(nlohmann::json::accept(test::contents_of(folder_.path() / "runs/detect/bench/trace.json")));
}

TEST_F(Command, ListsDevicesAndRefusesAnAbsentOne) {
  EXPECT_EQ(json("devices")["devices"][0]["name"], "/device:CPU:0");
  expect_failure("bench device=99", 3, "/device:GPU:99");
  expect_failure("bench device=gpu:x", 2, "gpu:x");
  const Outcome soft =
      run("bench device=99 allow_soft_placement=true log_device_placement=true imgsz=32 batch=2 steps=1");
  EXPECT_THAT(soft.err,
              ::testing::AllOf(HasSubstr("soft placement is on"), HasSubstr("Conv2D: (Conv2D): /job:localhost")));
}

TEST_F(Command, ExplainsMistakesAndLeavesNoFolder) {
  expect_failure("trian", 2, "Did you mean 'train'?");
  expect_failure("train data=x epoch=3", 2, "Did you mean 'epochs'?");
  expect_failure("train data=x epochs=ten", 2, "epochs=ten: expected a whole number");
  expect_failure("train data=x epochs = 3", 2, "without spaces");
  expect_failure("train data=x batch=0", 2, "batch is 0");
  expect_failure("train data=x amp=perhaps", 2, "true or false");
  expect_failure("train data=missing.yaml", 2, "missing.yaml");
  expect_failure("train data=x model=yolov9", 2, "yolov9");
  expect_failure("bench memory_fraction=1.5", 2, "1.5");
  expect_failure("val data=x model=yolov8n", 2, "trained weights");
  folder_.write("cut.safetensors", "12345");
  expect_failure("predict source=. model=cut.safetensors", 2, "cut.safetensors");
  EXPECT_FALSE(std::filesystem::exists(folder_.path() / "runs"));
  EXPECT_EQ(nlohmann::json::parse(run("train --json").out)["exit_code"], 2);
  EXPECT_THAT(run("train --help").out, HasSubstr("batch=16"));
}

TEST_F(Command, ChecksAndConvertsADataSet) {
  run("shapes project=. name=set imgsz=64 train_images=3 val_images=1");
  for (const std::string name : {"train/00000", "train/00001", "val/00000"}) {
    folder_.write("set/labels/" + name + ".txt", "1 0.5 0.5 0.25 0.5\n1 0.5 0.5 0.25 0.5\n");
  }
  folder_.write("set/labels/train/00002.txt", "");
  const nlohmann::json checked = json("check data=set");
  EXPECT_EQ(checked["classes"][1], "square");
  EXPECT_EQ(checked["splits"]["train"]["images"], 3);
  EXPECT_EQ(checked["splits"]["train"]["boxes"], 2);
  EXPECT_EQ(checked["findings"].size(), 2);
  EXPECT_TRUE(std::filesystem::exists(folder_.path() / checked["sheet"].get<std::string>()));
  EXPECT_THAT(run("check set save=false").out, HasSubstr("3  duplicate boxes"));
  expect_failure("check data=set strict=true", 2, "duplicate boxes");

  const std::string box = ".jpg\tsquare\t24.000\t16.000\t40.000\t48.000\n";
  const std::string boxes = "train\t00000" + box + "train\t00001" + box + "val\t00000" + box;
  std::string data = "set";
  for (const std::string format : {" format=voc", " format=coco", " format=tfrecord", " format=yolo"}) {
    data = json("convert name=set project=. data=" + data.append(format))["data"];
    EXPECT_EQ(run("check --boxes " + data).out, boxes);
  }
  EXPECT_EQ(data, "set5/data.yaml");
  EXPECT_EQ(json("train data=set4/train.record val_data=set3 imgsz=64 steps=1")["classes"].size(), 1);
  expect_failure("convert data=set format=csv", 2, "yolo, voc, coco or tfrecord");
}

TEST_F(Command, ValKeepsEnoughDetectionsForTheDensestImageAndShowsFindings) {
  run("shapes project=. name=set imgsz=64 train_images=2 val_images=1");
  run("train data=set imgsz=64 batch=2 steps=1 plots=false project=. name=run");
  std::string rows;
  for (int i = 0; i < 400; ++i) rows += "0 " + std::to_string(0.1 + i / 500.0) + " 0.5 0.04 0.04\n";
  folder_.write("set/labels/val/00000.txt", rows + "oops");
  folder_.write("set/data.yaml", "train: images/train\nval: images/val\nnames: [CIRCLE, square, blob]");
  const std::string val = "val data=set model=run/weights/best.safetensors imgsz=160 conf=0 save_json ";
  const nlohmann::json scored = json(val);
  EXPECT_GT(nlohmann::json::parse(test::contents_of(folder_.path() / scored.value("predictions", ""))).size(), 300);
  EXPECT_EQ(scored["max_det"], 800);
  EXPECT_EQ(scored["classes"][0]["boxes"], 400);
  EXPECT_EQ(scored["only_in_model"].size(), 1);
  EXPECT_EQ(scored["findings"][0]["kind"], "unreadable_label");
  EXPECT_EQ(json(val + "max_det=7")["max_det"], 7);

  // A model that was trained on such images keeps as many in prediction.
  folder_.write("set/labels/train/00000.txt", rows);
  run("train data=set imgsz=64 batch=2 steps=1 plots=false project=. name=dense");
  const nlohmann::json found =
      json("predict model=dense/weights/best.safetensors source=set/images/val imgsz=320 conf=0 save=false");
  EXPECT_GT(found["images"][0]["boxes"].size(), 300);
}

TEST_F(Command, PredictPrintsAsItGoesAndTidiesUpAfterCtrlC) {
  run("shapes project=. name=set imgsz=64 train_images=2 val_images=1");
  run("train data=set imgsz=64 batch=2 steps=1 plots=false project=. name=run");
  constexpr int kImages = 3000;
  std::filesystem::create_directory(folder_.path() / "many");
  for (int i = 0; i < kImages; ++i) {
    std::filesystem::create_symlink("../set/images/val/00000.jpg",
                                    folder_.path() / "many" / (std::to_string(i) + ".jpg"));
  }
  const pid_t child = test::start_child(
      {"berth", "predict", "model=run/weights/best.safetensors", "source=many", "save_json", "project=.", "name=found"},
      folder_.path());
  test::wait_for_write(child, folder_.path() / "found/.berth-results");
  kill(child, SIGINT);
  EXPECT_EQ(test::wait_for(child), -SIGINT);
  const std::string lines = test::contents_of(folder_.path() / "out");
  const auto printed = std::count(lines.begin(), lines.end(), '\n');
  EXPECT_GT(printed, 0);
  EXPECT_LT(printed, kImages);
  // A picture for each line and the list of them, and no part of a JSON file.
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_.path() / "found"), {}), printed + 1);
}

TEST_F(Command, PredictCountsFramesAsImagesInOneJsonObject) {
  const auto shell = [&](const std::string& line) {
    // NOLINTNEXTLINE(bugprone-command-processor): as a script would.
    return std::system(("cd " + folder_.path().string() + line).c_str());
  };
  if (shell(" && command -v ffmpeg >/dev/null") != 0) GTEST_SKIP() << "FFmpeg is not installed";
  ASSERT_EQ(shell(" && ffmpeg -nostdin -v error -f lavfi -i testsrc=size=64x48:rate=10:duration=1 'a, b.mkv'"), 0);
  folder_.write("cut.mp4", "");
  run("shapes project=. name=set imgsz=64 train_images=2 val_images=1");
  run("train data=set imgsz=64 batch=2 steps=1 plots=false project=. name=run");
  const std::string predict = "predict model=run/weights/best.safetensors vid_stride=4 ";

  const nlohmann::json found = json(predict + R"("source=['a, b.mkv', -]" <set/images/val/00000.jpg)");
  ASSERT_EQ(found["images"].size(), 4);
  EXPECT_EQ(found["images"][2]["frame"], 8);
  EXPECT_EQ(found["images"][2]["seconds"], 0.8);
  EXPECT_EQ(found["images"][3]["picture"], "runs/detect/predict/stdin.jpg");
  EXPECT_TRUE(std::filesystem::exists(folder_.path() / found["folder"].get<std::string>() / "a, b.mp4"));

  const Outcome failed = run(predict + "'source=*.m*' save=false --json");
  EXPECT_EQ(failed.code, 2);
  const nlohmann::json partial = nlohmann::json::parse(failed.out);
  EXPECT_EQ(partial["images"].size(), 3);
  EXPECT_THAT(partial.value("error", ""), HasSubstr("cut.mp4: cannot be read as a video"));
}

TEST_F(Command, ReplaysATrace) {
  folder_.write("trace.csv", "op,id,bytes\na,1,1024\na,2,512\nf,1,\n");
  EXPECT_EQ(json("replay trace.csv")["peak_live_bytes"], 1536);
  folder_.write("trace.csv", "op,id,bytes\nf,1,\n");
  expect_failure("replay trace.csv", 2, "trace.csv, line 2");
}

}  // namespace
}  // namespace berth
