#include "berth/detect/report.h"

#include "berth/detect/draw.h"
#include "tests/support/errors.h"
#include "tests/support/scratch_folder.h"

namespace berth::detect {
namespace {

using ::testing::HasSubstr;

TEST(Confusion, CountsHitsMixUpsMissesAndFalseAlarms) {
  const auto at = [](float x, float width = 10) { return Box{x, 0, x + width, 10}; };
  const std::vector<Label> labels = {{at(0), 0}, {at(20), 0}, {at(40), 1}, {at(60, 40), 1, true}};
  ConfusionMatrix matrix;
  matrix.add(
      std::vector<Detection>{
          {at(0), 1, 0.5F}, {at(1), 0, 0.9F}, {at(20), 1, 0.8F}, {at(40), 1, 0.2F}, {at(70), 1, 0.9F}},
      labels);
  constexpr int32_t kNone = ConfusionMatrix::kBackground;
  EXPECT_EQ(matrix.counts, (decltype(matrix.counts){{{0, 0}, 1}, {{0, 1}, 1}, {{1, kNone}, 1}, {{kNone, 1}, 1}}));
}

TEST(Mistakes, EachDetectionAndLabelGetsOneVerdict) {
  const auto at = [](float x) { return Box{x, 0, x + 10, 10}; };
  // The better detection of the first label has the wrong class, which does not take the label from the right one.
  const std::vector<Detection> detections{
      {at(0), 1, 0.9F}, {at(1), 0, 0.8F}, {at(20), 1, 0.7F}, {at(80), 0, 0.6F}, {at(40), 1, 0.5F}};
  std::vector<std::pair<Match::Kind, float>> verdicts;
  for (const Match& match :
       match_detections(detections, std::vector<Label>{{at(0), 0}, {at(20), 0}, {at(40), 1}}, 0.5F)) {
    verdicts.emplace_back(match.kind, match.detection.score);
  }
  using enum Match::Kind;
  EXPECT_EQ(verdicts, (decltype(verdicts){
                          {kCorrect, 0.8F}, {kFalse, 0.9F}, {kWrongClass, 0.7F}, {kUnlabelled, 0.6F}, {kMissed, 0}}));
}

TEST(Draw, SmallObjectsOnALargePhotoAreOutlinedAndNotHidden) {
  Image image({2000, 1500});
  std::vector<Detection> detections;
  for (const float y : {0.0F, 300.0F, 340.0F, 380.0F}) {
    for (const float x : {500.0F, 540.0F, 580.0F}) detections.push_back({{x, y, x + 4, y + 4}, 0, 0.9F});
  }
  const auto painted = [&image](float x, float y) {
    return image.at(static_cast<int>(x), static_cast<int>(y))[2] != 0;
  };
  draw_detections(image, detections, std::vector<std::string>{"bird"});
  for (const Detection& each : detections) {
    EXPECT_FALSE(painted(each.box.x0, each.box.y0) || painted(each.box.x1 - 1, each.box.y1 - 1));
    EXPECT_TRUE(painted(each.box.x0 - 6, each.box.y0));
  }
  EXPECT_TRUE(painted(493, 270));  // A tag that has room.
}

TEST(Report, ShowsTheWorstImagesAndTheDetectionsWithoutALabel) {
  const test::ScratchFolder folder;
  const std::vector<std::string> classes{"<cat>", "dog\""};
  const std::vector<LabelledImage> images{
      {.path = folder.path() / "<b>'.png", .size = {900, 60}, .labels = {{{0, 0, 20, 20}, 0}, {{30, 0, 50, 20}, 1}}}};
  write_image(images[0].path, Image(images[0].size));
  const std::vector<Detection> found{{{0, 0, 20, 20}, 1, 0.9F}, {{899, 59, 900, 60}, 0, 0.8F}};
  MapEvaluator evaluator(2);
  evaluator.add(0, found, images[0].labels);
  Validation validation{
      .scores = evaluator.scores(), .worst = {{0, found}}, .unlabelled = {{0, found[1]}}, .unlabelled_count = 1};
  const ReportContents contents{.classes = classes, .images = images, .validation = validation};
  write_report(folder.path(), contents);
  const std::string html = test::contents_of(folder.path() / "report.html");
  for (const char* text : {"0 correct, 1 missed, 1 false, 1 of a wrong class", "&#60;cat&#62; taken for dog&#34; 0.90",
                           "&#60;b&#62;&#39;.png", "<td>899, 59, 900, 60</td>", "conf=0.250"}) {
    EXPECT_NE(html.find(text), std::string::npos) << text;
  }
  EXPECT_EQ(html.find("<cat>"), std::string::npos);

  validation.unlabelled[0].image = 1;
  EXPECT_ERROR(InvalidArgument, write_report(folder.path(), contents), "not of these 2 classes and 1 images");
}

class Compare : public ::testing::Test {
 protected:
  std::filesystem::path run(const std::string& name, const std::string& rows, const std::string& options = "seed: 0") {
    folder_.write(name + "/args.yaml", options);
    return folder_.write(name + "/results.csv", rows).parent_path();
  }

  test::ScratchFolder folder_;
};

TEST_F(Compare, GivesEachRunsBestEpochAndTheOptionsThatDiffer) {
  std::filesystem::create_directory(folder_.path() / "val");
  const std::vector folders{
      run("a/train", "epoch,time,train/box_loss,metrics/mAP50-95(B)\n1,5,2,nan\n2,10,1,0.5\n3,65,1,0.25\n4,7",
          "name: a\nlr0: 0.010\nbox: 7.0\nsteps: ~\nrect: true\nmodel: \"<b>\"\nlaunch: {threads: \"2\"}"),
      // As Ultralytics writes them, saved again by a spreadsheet.
      run("<i>/train", "\xEF\xBB\xBF   epoch,\"  metrics/mAP50-95(B)\"\r\n   1,  0.125",
          "name: b\nlr0: 0.02\nbox: 7\nsteps: null\nmodel: yolo\n"),
      folder_.path() / "val", folder_.path() / "a/./train/"};
  const Comparison comparison = compare_runs(folders);
  using Table = std::vector<std::vector<std::string>>;
  EXPECT_EQ(comparison_table(comparison), (Table{{"run", "best epoch", "time", "mAP50-95", "model", "lr0"},
                                                 {"a/train", "2 of 3", "1m05s", "0.500", "<b>", "0.01"},
                                                 {"<i>/train", "1 of 1", "-", "0.125", "yolo", "0.02"}}));
  EXPECT_EQ(comparison.skipped, std::vector{folders[2]});

  write_comparison(folder_.path() / "page.html", comparison);
  const std::string html = test::contents_of(folder_.path() / "page.html");
  EXPECT_THAT(html, ::testing::AllOf(HasSubstr("&#60;i&#62;/train"), HasSubstr("&#60;b&#62;"), HasSubstr("box_loss")));
  for (const char* absent : {"<i>", "<b>", "nan"}) EXPECT_EQ(html.find(absent), std::string::npos) << absent;
}

TEST_F(Compare, NamesWhatIsMissingOrDamaged) {
  const auto compare = [](const std::filesystem::path& folder) { return compare_runs(std::vector{folder}); };
  EXPECT_ERROR(FileError, compare(folder_.path() / "absent"), "absent is not a folder");
  EXPECT_ERROR(FileError, compare(folder_.path()), "has no results.csv");
  EXPECT_ERROR(FileError, compare(run("a", "epoch;time\n1;2\n")), "a/results.csv", "first column is not epoch");
  EXPECT_ERROR(FileError, compare(run("a", "epoch,loss\n1,2\n2\n")), "row 3 has 1 cells, expected 2");
  EXPECT_ERROR(FileError, compare(run("a", "epoch,loss\n1,x\n")), R"(row 2 has "x" for "loss")");
  EXPECT_ERROR(FileError, compare(run("a", "epoch,loss\n1,2\n", "a: [")), "args.yaml does not hold settings");
}

TEST(Draw, JoinsArabicLettersAndGivesTheNumberOfAClassThatNoFontCanName) {
  const auto tagged = [](const std::string& name) {
    Image image({200, 60});
    draw_labels(image, std::vector<Label>{{{0, 30, 50, 50}}}, std::vector{name});
    return image;
  };
  // The same word in the letters' joined forms.
  EXPECT_EQ(tagged("\u0642\u0637"), tagged("\uFED7\uFEC2"));
  EXPECT_EQ(tagged("\U000E0FFF\U0009FFF0"), tagged("class 0"));
  if (tagged("猫") == tagged("class 0")) GTEST_SKIP() << "no font for Chinese is installed";
  EXPECT_NE(tagged("猫"), tagged("犬"));
}

TEST(Report, KeepsNamesAsTextAndStaysSmallWithAThousandClasses) {
  std::vector<std::string> classes(1000, "<script>猫&\"");
  MapEvaluator evaluator(1000);
  Validation validation;
  for (int32_t id = 0; id < 1000; ++id) {
    const std::vector<Label> labels = {{{0, 0, 9, 9}, id}};
    const std::vector<Detection> detections = {{{0, 0, 9, 9}, id / 2 * 2, 0.5F}};
    evaluator.add(id, detections, labels);
    validation.confusion.add(detections, labels);
  }
  validation.scores = evaluator.scores();
  EXPECT_THAT(validation.scores.all.curve, ::testing::Each(::testing::FloatNear(0.5F, 1e-4F)));
  const std::vector<EpochResult> history = {{.progress = {.epoch = 1, .losses = {NAN}}, .val_losses = {INFINITY}}};
  const std::vector<std::string> loss_names = {"box"};

  const test::ScratchFolder folder;
  write_report(folder.path(), {.title = "</title><script>",
                               .facts = {{"Data", "<script>"}},
                               .classes = classes,
                               .validation = validation,
                               .history = history,
                               .loss_names = loss_names});
  const std::string html = test::contents_of(folder.path() / "report.html");
  EXPECT_THAT(html, ::testing::AllOf(HasSubstr("&#60;script&#62;猫&#38;&#34;"), HasSubstr("(960 others)")));
  for (const char* absent : {"<script", "nan", "inf,", "http:"})
    EXPECT_EQ(html.find(absent), std::string::npos) << absent;
  EXPECT_LT(html.size(), 500'000);
}

}  // namespace
}  // namespace berth::detect
