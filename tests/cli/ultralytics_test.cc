// Command lines and settings files that were written for Ultralytics.
#include <fmt/core.h>

#include <sstream>

#include "tests/cli/fixture.h"

namespace berth {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;

// Every setting of Ultralytics 8.4.190, with its default.
constexpr const char* kDefaults =
    "agnostic_nms=False amp=True angle=1.0 augment=False auto_augment=randaugment batch=16 bgr=0.0 box=7.5 "
    "cache=False cfg=None channels_last=None classes=None close_mosaic=10 cls=0.5 cls_pw=0.0 cls_remap=True "
    "compile=False conf=None copy_paste=0.0 copy_paste_mode=flip cos_lr=False cutmix=0.0 data=None degrees=0.0 "
    "deterministic=True device=None dfl=1.5 dgrad=0.5 dis=6.0 distill_model=None dlam=1.0 dlog=1.0 dnn=False "
    "dropout=0.0 dynamic=False embed=None epochs=100 erasing=0.4 exist_ok=False fliplr=0.5 flipud=0.0 "
    "format=torchscript fraction=1.0 freeze=None hsv_h=0.015 hsv_s=0.7 hsv_v=0.4 imgsz=640 iou=0.7 kobj=1.0 "
    "line_width=None lr0=0.01 lrf=0.01 mask_ratio=4 max_det=300 mixup=0.0 mode=train model=None momentum=0.937 "
    "mosaic=1.0 multi_scale=0.0 name=None nbs=64 nms=None opset=None optimize=False optimizer=auto overlap_mask=True "
    "patience=100 perspective=0.0 plots=True pose=12.0 pretrained=True profile=False project=None quantize=None "
    "rect=False resume=False retina_masks=False rle=1.0 save=True save_conf=False save_crop=False save_frames=False "
    "save_json=False save_period=-1 save_txt=False scale=0.5 seed=0 shear=0.0 show=False show_boxes=True "
    "show_conf=True show_labels=True simplify=True single_cls=False source=None split=val stream_buffer=False "
    "task=detect time=None tracker=tracktrack.yaml translate=0.1 val=True verbose=True vid_stride=1 visualize=False "
    "warmup_bias_lr=0.1 warmup_epochs=3.0 warmup_momentum=0.8 weight_decay=0.0005 workers=8 workspace=None ";

std::map<std::string, std::string> defaults() {
  std::map<std::string, std::string> all;
  std::istringstream words(kDefaults);
  for (std::string word; words >> word;) all[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  return all;
}

class Ultralytics : public Command {
 protected:
  void SetUp() override { ASSERT_EQ(run("shapes project=. name=s imgsz=64 train_images=4 val_images=2").code, 0); }

  std::string file(const std::string& path) const { return test::contents_of(folder_.path() / path); }

  std::string short_run_ = " data=s epochs=1 imgsz=32 batch=2 plots=False project=. threads=1 ";
};

TEST_F(Ultralytics, EveryKeyWorksOrIsRefusedAwayFromItsDefault) {
  EXPECT_EQ(defaults().size(), 113);
  const std::string help = run("train --help").out;
  for (const auto& [key, value] : defaults()) {
    // Both pass the parser, and so end at the data set.
    expect_failure(fmt::format("train {}={} data=missing.yaml device=cpu", key, value), 2, "missing.yaml");
    const bool is_an_option = help.find("\n  " + key + "=") != std::string::npos;
    if (is_an_option || key == "cfg") continue;
    const std::string other = value == "True" ? "False" : value == "False" ? "True" : "17";
    const bool changes_no_result = key == "verbose" || key == "compile" || key == "simplify";
    expect_failure(fmt::format("train data=missing.yaml device=cpu {}={}", key, other), 2,
                   changes_no_result ? "missing.yaml" : key);
  }
  expect_failure("train data=s cls_pw=0.5", 2,
                 "`berth train` lacks this option of Ultralytics; leave it out, or give cls_pw=0");
  expect_failure("val data=s epochs=3", 2, "no effect on `berth val`");
  expect_failure("segment train data=s", 2, "the task is segment");
  expect_failure("train mode=val", 2, "mode=val");
}

TEST_F(Ultralytics, ItsArgsYamlAndBerthsOwnBothStartARun) {
  std::string yaml = "save_dir: /elsewhere\n";
  for (const auto& [key, value] : defaults())
    yaml += key + ": " + (value == "None" ? "null" : key == "lrf" ? "0.25" : value) + "\n";
  folder_.write("args.yaml", yaml);
  ASSERT_EQ(run("cfg=args.yaml name=a" + short_run_).code, 0) << file("err");
  // With optimizer=auto, Ultralytics does not use the rate that it writes.
  EXPECT_THAT(file("err"), HasSubstr("AdamW from a rate of 0.001429"));
  EXPECT_THAT(file("a/args.yaml"), HasSubstr("lrf: 0.25\n"));

  ASSERT_EQ(run("train cfg=a/args.yaml name=b").code, 0) << file("err");
  EXPECT_TRUE(test::tensor_bytes(folder_.path() / "a/weights/best.safetensors") ==
              test::tensor_bytes(folder_.path() / "b/weights/best.safetensors"));
  ASSERT_EQ(run("detect val cfg=args.yaml data=s imgsz=32 plots=False model=a/weights/best.safetensors").code, 0)
      << file("err");
  EXPECT_THAT(file("err"), AllOf(HasSubstr("are not used: "), HasSubstr("epochs")));

  // A run's own file does not give other commands its name, or the threshold of its validation.
  const std::string from_run = " cfg=a/args.yaml model=a/weights/best.safetensors";
  EXPECT_EQ(json("predict source=s/images/val/00000.jpg" + from_run)["images"][0]["boxes"].size(), 0);
  EXPECT_TRUE(fs::exists(folder_.path() / "predict/00000.jpg"));
  EXPECT_EQ(json("export quantize=16 opset=17" + from_run)["path"], "a/weights/best.onnx");
  EXPECT_EQ(json("export format=pt half=True project=." + from_run)["path"], "export/best.pt");
  expect_failure("export format=pt dynamic=True" + from_run, 2, "are for format=onnx");
  expect_failure("export conf=0.5" + from_run, 2, "add nms=true");

  fs::rename(folder_.path() / "b", folder_.path() / "seed=0");
  const nlohmann::json compared = json("compare a ./seed=0 predict");
  EXPECT_EQ(compared["runs"][1]["name"], "seed=0");
  EXPECT_EQ(compared["skipped"], nlohmann::json::array({"predict"}));
  EXPECT_THAT(file(compared["report"]), HasSubstr("val/box_loss"));

  folder_.write("typo.yaml", "epoch: 3\n");
  expect_failure("train cfg=typo.yaml", 2, "Did you mean 'epochs'?");
  folder_.write("list.yaml", "- epochs\n");
  expect_failure("train cfg=list.yaml", 2, "list.yaml does not hold settings");
}

TEST_F(Ultralytics, ItsSpellingsTrainResumeAndPredict) {
  const std::string train =
      "task=detect mode=train model=yolo26n.yaml name=r device=-1 amp=bf16 val=False nms=False "
      "optimizer=MuSGD cutmix=1 multi_scale=0.5 freeze=None classes=[0, 1, 2]";
  ASSERT_EQ(run(train + short_run_ + "epochs=2 batch=0.7").code, 0) << file("err");
  EXPECT_THAT(file("err"), AllOf(HasSubstr("precision  bfloat16"), HasSubstr("MuSGD from a rate of 0.01")));
  EXPECT_THAT(file("r/args.yaml"), AllOf(HasSubstr("batch: 4\n"), HasSubstr("memory_fraction: \"0.7\"")));
  EXPECT_THAT(file("r/results.csv"),
              ::testing::MatchesRegex("epoch,[^\n]*train/l1_loss[^\n]*\n1,[^\n]*nan[^\n]*\n2,[^\nn]*\n"));
  EXPECT_EQ(json("detect train resume model=r/weights/last.safetensors epochs=3 rect=True")["epochs"], 3);

  const nlohmann::json found = json(
      "detect predict model=r/weights/best.safetensors source=s/images/val/00000.jpg half=True nms=False "
      "conf=0 max_det=3 save_crop line_width=2 show_labels=False verbose=False project=. name=p");
  EXPECT_EQ(found["images"][0]["boxes"].size(), 3);
  int crops = 0;
  for (const auto& entry : fs::recursive_directory_iterator(folder_.path() / "p/crops"))
    crops += entry.is_regular_file() ? 1 : 0;
  EXPECT_EQ(crops, 3);
}

}  // namespace
}  // namespace berth
