// Pascal VOC, COCO, TFRecords and YOLO as people save them.
#include "tests/detect/formats.h"

namespace berth::detect {
namespace {

std::string object(std::string_view name, std::string_view box, std::string_view more = "") {
  std::istringstream values{std::string(box)};
  std::string sides;
  for (const char* side : {"xmin", "ymin", "xmax", "ymax"}) {
    std::string value;
    values >> value;
    sides += fmt::format("<{0}>{1}</{0}>", side, value);
  }
  return fmt::format("<object>{}<name>{}</name><bndbox>{}</bndbox></object>\n", more, name, sides);
}

std::string xml(std::string_view objects, ImageSize size = {64, 32}) {
  return fmt::format("<annotation>\n<size><width>{}</width><height>{}</height></size>\n{}</annotation>", size.width,
                     size.height, objects);
}

const std::string kObjects = object("dog", "25 9 40 24") + object("cat", "1 7 32 10");

class Voc : public Formats {
 protected:
  Voc() {
    for (const std::string stem : {"a", "b"}) add("JPEGImages/" + stem + ".jpg", "Annotations/" + stem + ".xml");
    write("ImageSets/Main/train.txt", "a\n");
    write("ImageSets/Main/val.txt", "b\n");
  }
  void add(const fs::path& image, const fs::path& annotation) {
    add_image(image);
    write(annotation, xml(kObjects));
  }
  void annotate(const std::string& text) { write("Annotations/a.xml", text); }
};

TEST_F(Voc, ReadsXmlHoweverItWasSaved) {
  const std::string cat = object("cat", "1 7 32 10");
  for (const std::string& text : Names{
           "\uFEFF<?xml version=\"1.0\"?>\r\n\r\n" + xml(kObjects),
           xml(object("\n\tdog ", "25.0 0.9e1 40,0 +24") + cat),
           xml(kObjects, {0, 0}),
           xml("<filename>b.jpg</filename><path>C:\\old\\b.jpg</path>" + kObjects),
           xml(object("dog", "25 9 40 24",
                      replaced(replaced(object("paw", "1 1 9 9"), "<object>", "<part>"), "</object>", "</part>")) +
               cat),
           "<annotation><object><bndbox><ymax>24</ymax><xmax>40</xmax><ymin>9</ymin><xmin>25</xmin></bndbox>"
           "<Difficult>Unspecified</Difficult><name>dog</name></object>" +
               cat + "</annotation>",
       }) {
    SCOPED_TRACE(text);
    annotate(text);
    expect_clean();
  }
}

TEST_F(Voc, MarksDifficultObjects) {
  for (const auto& [word, difficult] :
       {std::pair("1", true), {"True", true}, {"0", false}, {"no", false}, {"", false}}) {
    annotate(xml(object("dog", "25 9 40 24", fmt::format("<difficult>{}</difficult>", word))));
    EXPECT_EQ(train_labels().at(0).difficult, difficult) << word;
  }
}

TEST_F(Voc, RepairsAndCountsBoxes) {
  annotate(xml(kObjects + object("cat", "1 7 32 10") + object("dog", "10 5 3 2") + object("cat", "61 1 70 1") +
                   object("cat", "80 1 90 9"),
               {640, 480}));
  EXPECT_EQ(train_labels(), (Labels{kLabels[0], kLabels[1], {{2, 1, 10, 5}, 1}, {{60, 0, 64, 1}, 0}}));
  EXPECT_EQ(
      counts_of(read().findings),
      (Counts{{"duplicate_box", 1}, {"swapped_corners", 1}, {"clipped_box", 1}, {"empty_box", 1}, {"wrong_size", 1}}));
  EXPECT_ERROR(FileError, read("", {.strict = true}), "a.xml:5", "is 64x32, not 640x480");
}

TEST_F(Voc, NamesTheLineAndCauseOfBadXml) {
  const std::pair<std::string, std::string> cases[] = {
      {xml(kObjects + object("cat", "1 1 wide 9")), "a.xml:5: the object's <xmax> is \"wide\""},
      {xml(object("cat", "1 1 1,024 9")), "a.xml:3: the object's <xmax> is \"1,024\""},
      {xml(object("", "1 1 9 9")), "a.xml:3: the object has no <name>"},
      {xml("<object><name>cat</name></object>"), "no <bndbox>"},
      {xml(kObjects).substr(0, 100), "a.xml:3: is not valid XML"},
      {xml(object("K\xE4tzchen", "1 1 9 9")), "a.xml: is not UTF-8"},
      {xml(object("cat", "0.1 0.2 0.5 0.6")), "look like fractions"},
      {"<annotations><image/></annotations>", "From CVAT"},
  };
  for (const auto& [text, cause] : cases) {
    annotate(text);
    EXPECT_ERROR(FileError, read("", {.strict = true}), cause);
  }
}

TEST_F(Voc, ReadsEveryFormOfImageSets) {
  for (const char* name : {"", "Annotations", "Annotations/a.xml", ".."}) expect_clean(name);
  expect_clean("ImageSets/Main/val.txt", {1, 0, 0});
  add("JPEGImages/猫 1.v2.JPG", "Annotations/猫 1.v2.xml");
  write("ImageSets/Main/train.txt", "\uFEFFa.jpg \r\n\r\n猫 1.v2 -1");
  write("ImageSets/Main/test.txt", "\n");
  expect_clean("", {2, 1, 0});
  write("ImageSets/Main/cat_train.txt", "b 1\n");
  add_image("SegmentationClass/a.png");
  EXPECT_EQ(read().images(Split::kTrain).at(0).path, at("JPEGImages/a.jpg"));
  EXPECT_EQ(counts_of(read().findings), (Counts{{"unused_list", 1}, {"unlabelled_image", 1}}));
  for (const char* name : {"ImageSets/Main/cat_train.txt", "SegmentationClass", "JPEGImages/猫 1.v2.JPG"}) {
    fs::remove_all(at(name));
  }
  fs::remove(at("Annotations/猫 1.v2.xml"));
  fs::remove(at("ImageSets/Main/train.txt"));
  write("ImageSets/Main/trainval.txt", "a\nb\n");
  expect_clean();

  fs::rename(at("Annotations/b.xml"), at("JPEGImages/b.XML"));
  expect_clean();

  add_image("JPEGImages/bare.png");
  write("ImageSets/Main/trainval.txt", "a\nbare\ngone\n");
  EXPECT_EQ(counts_of(read().findings), (Counts{{"missing_image", 1}, {"missing_label_file", 1}}));
  fs::remove_all(at("JPEGImages"));
  EXPECT_ERROR(FileError, read(), "none of its 1 XML files has an image", "pets/Annotations/a.xml");
}

TEST_F(Voc, FindsImagesWithoutImageSets) {
  for (const auto& [image, annotation] : {std::pair("{}/a.png", "{}/a.xml"),
                                          {"images/{}/a.png", "annotations/{}/a.xml"},
                                          {"{}/img/a.png", "{}/xml/a.png.xml"},
                                          {"{}/a.png", "{}/annots/a.XML"}}) {
    SCOPED_TRACE(annotation);
    clear();
    for (const char* split : {"Train", "valid"}) add(replaced(image, "{}", split), replaced(annotation, "{}", split));
    expect_clean();
  }
  clear();
  for (const std::string stem : {"a", "b"}) add(stem + ".png", stem + ".xml");
  write("._a.xml", "\xFF");
  add("runs/detect/convert/c.png", "runs/detect/convert/c.xml");
  add_image("unseen.png");
  EXPECT_EQ(counts_of(read().findings), (Counts{{"held_out", 1}, {"unlabelled_image", 1}}));
}

TEST_F(Voc, TakesTheOrderOfAListOfClasses) {
  write("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:1,2,3::\nfox:4,5,6::\ncat:7,8,9::\n");
  EXPECT_EQ(read().classes, (Names{"dog", "fox", "cat"}));
  EXPECT_EQ(train_labels().at(1).class_id, 2);
  write("labelmap.txt", "some other list\n");
  write("Annotations/b.xml", xml(object("ant", "1 1 9 9")));
  EXPECT_EQ(read().classes, (Names{"ant", "cat", "dog"}));
  EXPECT_EQ(counts_of(read().findings), (Counts{{"class_not_in_train", 1}}));
}

// The box is on the one bright patch of the stored pixels, so it must be on that patch of the upright ones.
TEST_F(Voc, TurnsBoxesThatWereDrawnBeforeRotation) {
  Image stored({64, 32});
  for (int y = 8; y < 16; ++y) std::fill_n(stored.at(40, y), 3 * 16, 255);
  write_image(at(".stored.jpg"), stored);
  const auto with_orientation = [&](char orientation) {
    using namespace std::string_literals;
    const std::string exif =
        "\xFF\xE1\0\x22"
        "Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0"s +
        orientation + "\0\0\0\0\0\0"s;
    return contents_of(at(".stored.jpg")).insert(2, exif);
  };
  const auto covers_the_patch = [](const LabelledImage& image) {
    const Image upright = read_image(image);
    const Box box = image.labels.at(0).box;
    return box.area() == 128 && std::min(*upright.at(box.x0, box.y0), *upright.at(box.x1 - 1, box.y1 - 1)) > 200;
  };
  for (char orientation = 5; orientation <= 8; ++orientation) {
    write("JPEGImages/a.jpg", with_orientation(orientation));
    annotate(xml(object("cat", "41 9 56 16")));
    const Dataset dataset = read("", {.splits = {Split::kTrain}});
    EXPECT_EQ(counts_of(dataset.findings), (Counts{{"turned_boxes", 1}}));
    EXPECT_TRUE(covers_the_patch(dataset.images(Split::kTrain)[0])) << int{orientation};
    annotate(xml(object("cat", "1 41 8 56"), {32, 64}));
    EXPECT_EQ(train_labels().at(0).box, (Box{0, 40, 8, 56}));
  }

  // The size of these tells nothing, so they follow the first photo.
  annotate(xml(object("cat", "41 9 56 16")));
  write("ImageSets/Main/train.txt", "a\nhalf");
  write("Annotations/half.xml", xml(object("cat", "41 9 56 16")));
  for (char orientation = 2; orientation <= 4; ++orientation) {
    write("JPEGImages/half.jpg", with_orientation(orientation));
    EXPECT_TRUE(covers_the_patch(read().images(Split::kTrain).at(1))) << int{orientation};
  }
}

TEST_F(Voc, CountsFilesThatNoListNames) {
  write("Annotations/later.xml", xml(object("cat", "1 1 9 9")));
  EXPECT_EQ(counts_of(read().findings), (Counts{{"orphan_label_file", 1}}));
  add_image("JPEGImages/later.jpg");
  EXPECT_EQ(counts_of(read().findings), (Counts{{"outside_splits", 2}}));
}

TEST_F(Voc, ScoresMoreThanAHundredObjectsInAnImage) {
  std::string objects;
  for (int i = 0; i < 200; ++i) objects += object("cat", fmt::format("{0} {1} {0} {1}", 1 + i % 50, 1 + i / 50));
  annotate(xml(objects));
  const Labels labels = train_labels();
  std::vector<Detection> found;
  for (const Label& label : labels) found.push_back({label.box, 0, 1});
  MapEvaluator evaluator(1);
  evaluator.add(0, found, labels);
  EXPECT_EQ(evaluator.scores().all.boxes, 200);
  EXPECT_NEAR(evaluator.scores().all.map50_95, 1, 1e-12);
}

const std::string kCoco = R"({"images": [{"id": 5, "file_name": "a.png", "width": 64, "height": 32}],
"categories": [{"id": 3, "name": "cat"}, {"id": 90, "name": "dog"}],
"annotations": [{"id": 0, "image_id": 5, "category_id": 90, "bbox": [24, 8, 16, 16], "iscrowd": 0},
{"id": 1, "image_id": 5, "category_id": 3, "bbox": [0, 6, 32, 4], "segmentation": [[0, 6, 32, 6, 0, 10]]}]})";

class Coco : public Formats {
 protected:
  Coco() {
    for (const fs::path split : {"train", "valid"}) {
      add_image(split / "a.png");
      write(split / "_annotations.coco.json", kCoco);
    }
  }
  void annotate(const std::string& text) { write("train/_annotations.coco.json", text); }
};

TEST_F(Coco, ReadsJsonHoweverItWasSaved) {
  const size_t rest = kCoco.find("\"categories\"");
  const std::string images = kCoco.substr(1, kCoco.find('\n') - 2);
  for (
      const std::string& text : Names{
          "\uFEFF" + kCoco + "\r\n",
          "{" + kCoco.substr(rest, kCoco.size() - rest - 1) + "," + images + "}",
          replaced(replaced(kCoco, "\"id\": 90", "\"id\": \"90\""), "\"image_id\": 5", "\"image_id\": 5.0"),
          replaced(replaced(kCoco, "\"id\": 3", "\"id\": 0"), "\"category_id\": 3", "\"category_id\": 0"),
          replaced(kCoco, "[24, 8, 16, 16]", "[\"24\", 8.0, 1.6e1, 16], \"area\": NaN"),
          replaced(
              kCoco, "{\"id\": 3, \"name\": \"cat\"}",
              R"({"id": 0, "name": "pets", "supercategory": "none"}, {"id": 3, "name": "cat", "supercategory": "pets"})"),
          replaced(
              kCoco, "{\"id\": 3, \"name\": \"cat\"}",
              R"({"id": 0, "name": "cat", "supercategory": "none"}, {"id": 3, "name": "cat", "supercategory": "cat"})"),
          replaced(kCoco, "a.png", "C:\\\\Users\\\\me\\\\a.png"),
          replaced(kCoco, "a.png", "/data/upload/1/a.png"),
          replaced(kCoco, "a.png", "a.JPG"),
          replaced(kCoco, "\"cat\"", "\" cat \", \"supercategory\": NaN"),
          replaced(kCoco, "[[0, 6, 32, 6, 0, 10]]", std::string(100'000, '[') + std::string(100'000, ']')),
      }) {
    SCOPED_TRACE(text.substr(0, 500));
    annotate(text);
    expect_clean();
  }
}

TEST_F(Coco, MatchesClassesByNameAndKeepsEachSplitsIds) {
  write("valid/_annotations.coco.json",
        replaced(replaced(replaced(kCoco, "\"id\": 90", "\"id\": \"1\""), "\"category_id\": 90", "\"category_id\": 1"),
                 "\"id\": 5", "\"id\": \"5\""));
  expect_clean();
  Dataset dataset = read();
  EXPECT_EQ(dataset.class_ids(Split::kTrain), (Names{"3", "90"}));
  EXPECT_EQ(dataset.images(Split::kTrain)[0].id, "5");
  EXPECT_EQ(dataset.images(Split::kVal)[0].id, "\"5\"");
  match_classes(dataset, {"dog", "fox", "cat"});
  EXPECT_EQ(dataset.class_ids(Split::kVal), (Names{"\"1\"", "", "3"}));
}

TEST_F(Coco, KeepsCrowdsAndBackgroundsAndCountsWhatItCannotUse) {
  add_image("train/bare.png");
  std::string text =
      replaced(kCoco, "\"iscrowd\": 0}",
               R"("iscrowd": true}, {"image_id": 8, "category_id": 3, "bbox": [1, 1, 9, 9]}, {"bbox": []})");
  annotate(replaced(text, "32}]", R"(32}, {"id": 6, "file_name": "bare.png"}, {"id": 7, "file_name": "gone.png"}])"));
  const Dataset dataset = read();
  EXPECT_EQ(
      counts_of(dataset.findings),
      (Counts{
          {"annotation_without_box", 1}, {"class_not_in_train", 1}, {"missing_image", 1}, {"orphan_annotation", 1}}));
  const SplitSummary train = summarize(dataset, Split::kTrain);
  EXPECT_EQ(std::tuple(train.images, train.backgrounds, train.boxes, train.crowds), std::tuple(2, 1, 1, 1));
  EXPECT_EQ(train.class_boxes, (std::vector<int64_t>{1, 0}));
}

TEST_F(Coco, NamesThePlaceAndCauseOfBadJson) {
  const std::pair<std::string, std::string> cases[] = {
      {replaced(kCoco, "32, 4]", "32]"), ".json: annotation 1: its bbox has 3 values"},
      {replaced(kCoco, "32, 4]", "32, NaN]"), "annotation 1: its bbox has \"NaN\""},
      {replaced(kCoco, "[24, 8, 16, 16]", "7"), ".json: annotation 0: its bbox is 7"},
      {replaced(kCoco, "\"category_id\": 3", "\"category_id\": 4"), "annotation 1: its category_id is not among"},
      {replaced(kCoco, "\"id\": 90", "\"id\": 3"), "category 1: its id 3 is also that of \"cat\""},
      {replaced(kCoco, "32}]", R"(32}, {"id": 5, "file_name": "b.png"}])"), "image 1: its id 5 is also that of a.png"},
      {replaced(kCoco, "cat\"", "K\xE4tzchen\""), "is not UTF-8"},
      {replaced(kCoco, "a.png", "gone.png"), "pets/train/gone.png"},
      {kCoco.substr(0, kCoco.size() - 2), "cut short"},
      {kCoco + kCoco, "more after the JSON's end"},
      {"[" + kCoco + "]", "is not a COCO file"},
      {replaced(kCoco, "\"cat\"", "null"), "category 0: it has no \"name\""},
  };
  for (const auto& [text, cause] : cases) {
    annotate(text);
    EXPECT_ERROR(FileError, read("train/_annotations.coco.json", {.strict = true}), cause);
  }
  annotate("");
  EXPECT_ERROR(FileError, read(), "is not valid JSON");
}

TEST_F(Coco, FindsTheImagesOfEachLayout) {
  for (const auto& [images, json] : {std::pair("{}2017", "annotations/instances_{}2017.json"),
                                     {"images/{}", "annotations/{}.json"},
                                     {"{}/data", "{}/labels.json"},
                                     {"{}_images", "{}.json"},
                                     {"{}/images", "{}/result.json"}}) {
    SCOPED_TRACE(json);
    clear();
    for (const char* split : {"train", "val"}) {
      add_image(replaced(images, "{}", split) + "/a.png");
      write(replaced(json, "{}", split), kCoco);
    }
    write("annotations/captions_train2017.json", kCoco);
    write("notes.json", R"({"categories": []})");
    expect_clean();
  }
  write("train/more.json", kCoco);
  EXPECT_ERROR(FileError, read(), "belong to the same split", "more.json");
}

TEST_F(Coco, TakesOneFileAsData) {
  expect_clean("valid/_annotations.coco.json", {1, 1, 0}, "train");
  fs::rename(at("train"), at("test"));
  expect_clean("", {0, 1, 1});
  EXPECT_ERROR(FileError, read("", {.splits = {Split::kTrain, Split::kVal}}), "no train split, only val and test",
               "data=FILE");

  add_image("valid/b.png");
  const std::string two = replaced(kCoco, "32}]", R"(32}, {"id": 6, "file_name": "b.png"}])");
  const auto scored = [&](const fs::path& file, Split split) {
    write(file, two);
    return read(file, {.splits = {split}}).images(split).size();
  };
  EXPECT_EQ(scored("valid/all.json", Split::kVal), 2);
  fs::rename(at("valid"), at("mine"));
  EXPECT_EQ(scored("mine/all.json", Split::kVal), 1);
  EXPECT_EQ(scored("mine/all.json", Split::kTest), 2);
}

class Records : public Formats {
 protected:
  Records() {
    store("train.record", {example()});
    store("val.record", {example()});
  }

  Example example() {
    return {{{"image/encoded", BytesList{picture()}},
             {"image/format", BytesList{"jpeg"}},
             {"image/filename", BytesList{"C:\\photos\\a.jpg"}},
             {"image/object/bbox/xmin", FloatList{0.375F, 0}},
             {"image/object/bbox/ymin", FloatList{0.25F, 0.1875F}},
             {"image/object/bbox/xmax", FloatList{0.625F, 0.5F}},
             {"image/object/bbox/ymax", FloatList{0.75F, 0.3125F}},
             {"image/object/class/text", BytesList{"dog", "cat"}},
             {"image/object/class/label", Int64List{2, 1}}}};
  }
  Example with(const std::string& name, const Feature& feature) {
    Example changed = example();
    changed.features["image/" + name] = feature;
    return changed;
  }
  void store(const fs::path& name, const std::vector<Example>& examples, Compression compression = Compression::kNone) {
    TfRecordWriter writer(write(name, ""), compression);
    for (const Example& it : examples) writer.write(serialize_example(it));
    writer.close();
  }
};

TEST_F(Records, GiveTheirPixelsFromPlainAndCompressedShards) {
  fs::remove(at("train.record"));
  const uint8_t first = shade_ + 1;
  store("train.tfrecord-00000-of-00002", {example(), example()});
  store("train.tfrecord-00001-of-00002", {example(), example()}, Compression::kGzip);
  expect_clean("", {4, 1, 0});
  for (const char* pattern : {"train.tfrecord", "train.tfrecord@2", "train*"})
    expect_clean(pattern, {4, 1, 0}, "val.record");
  const std::vector<LabelledImage> images = read().images(Split::kTrain);
  for (const int i : {3, 0, 2, 1}) EXPECT_EQ(read_image(images[i], {8, 4}), Image({8, 4}, first + i));
  EXPECT_EQ(images[0].path, at("train.tfrecord-00000-of-00002/a.jpg"));
  fs::rename(at("train.tfrecord-00001-of-00002"), at("any.name"));
  EXPECT_EQ(counts_of(read().findings), (Counts{{"missing_shard", 1}}));
  expect_clean("any.name", {2, 0, 0});
}

TEST_F(Records, TakeClassesFromTheTextOrTheLabelMap) {
  expect_clean();
  store("train.record", {with("object/class/text", BytesList{})});
  EXPECT_EQ(read("train.record", {.hold_out = false}).classes, (Names{"class_1", "class_2"}));
  for (const char* map : {"item { id: 2 name: 'dog' }\r\nitem {\r\n\tid: 1\r\n\tname: \"cat\"\r\n}",
                          "# Pets\nitem: { name: \"/m/1\", id: 1, display_name: \"c\\141t\" keypoints { id: 7 } }\n"
                          "item { id: 0 name: 'background' } item { id: 2 name: 'dog' }"}) {
    write("pets.pbtxt", map);
    expect_clean();
    expect_clean("pets.pbtxt");
  }
  store("val.record", {with("object/class/label", Int64List{1, 1})});
  const Dataset dataset = read();
  EXPECT_EQ(dataset.images(Split::kVal)[0].labels, kLabels);
  EXPECT_THAT(to_string(dataset.findings.at(0)),
              testing::HasSubstr("val.record: record 0 at offset 0, box 0: \"dog\" has id 1"));

  const std::pair<std::string, std::string> cases[] = {
      {"item { id: 1 name: 'cat' }", "record 0 at offset 0: the class id 2 is not in"},
      {"item { id: 1 name: 'cat' }\nitem { id: 1 name: 'dog' }", "pets.pbtxt:2: the id 1 is also"},
      {"item { id: 1 name: 'cat }", "no closing quote"},
      {"item { name: 'cat' }", "needs an id"},
      {"item { a " + std::string(100, '{'), "nested more than 32"},
  };
  for (const auto& [map, cause] : cases) {
    write("pets.pbtxt", map);
    EXPECT_ERROR(FileError, read(), cause);
  }
}

TEST_F(Records, NameTheFileRecordAndOffsetOfAFlaw) {
  const Example first = example();
  const std::string place = fmt::format("train.record: record 1 at offset {}", serialize_example(first).size() + 16);
  const std::pair<Example, std::string> cases[] = {
      {with("object/bbox/xmax", FloatList{40, 32}), "looks like pixels"},
      {with("object/bbox/ymin", FloatList{0}), "ymin has 1 values"},
      {with("object/class/label", FloatList{2, 1}), "holds float values"},
      {with("encoded", BytesList{}), "no image/encoded"},
  };
  for (const auto& [second, cause] : cases) {
    store("train.record", {first, second});
    EXPECT_ERROR(FileError, read("", {.strict = true}), place, cause);
  }
  store("train.record", {first, with("encoded", BytesList{picture().substr(0, 60)})});
  EXPECT_ERROR(FileError, read("", {.strict = true}), "cannot be read, skipped: 1", place);
  fs::resize_file(at("train.record"), fs::file_size(at("train.record")) - 9);
  EXPECT_ERROR(FileError, read(), place, "cut short");
}

TEST_F(Formats, ReadsYoloWithoutAYaml) {
  const auto add = [&](const std::string& image, const std::string& labels) {
    add_image(image);
    write(labels, "1 0.5 0.5 0.25 0.5\n0 0.25 0.25 0.5 0.125\n");
  };
  add("images/a.png", "labels/a.txt");
  EXPECT_EQ(read("", {.hold_out = false}).classes, (Names{"class_0", "class_1"}));
  write("classes.txt", "cat\r\ndog\r\n");
  for (const char* name : {"", "classes.txt"}) expect_clean(name, {1, 0, 0});

  clear();
  write("obj.names", "cat\ndog\n");
  add("obj_Train_data/a.png", "obj_Train_data/a.txt");
  add("obj_Validation_data/a.png", "obj_Validation_data/a.txt");
  expect_clean();
  write("train.txt", "data/obj_Validation_data/a.png\ndata/obj_Train_data/a.png\n");
  for (const char* name : {"", "train.txt"}) expect_clean(name, {2, 0, 0});
  EXPECT_ERROR(FileError, read_dataset(write("set.zip", "PK")), "unpack it");
}

TEST_F(Formats, FollowsEachFoldersListOfClassesAndPassesOverRuns) {
  add_image("train/a.png");
  write("train/classes.txt", "cat\ndog");
  write("train/a.txt", "1 0.5 0.5 0.25 0.5\n0 0.25 0.25 0.5 0.125");
  add_image("val/b.png");
  write("val/classes.txt", "dog\ncat");
  write("val/b.txt", "0 0.5 0.5 0.25 0.5\n1 0.25 0.25 0.5 0.125");
  write("params.yaml", "train:\n  epochs: 3");
  write("out/train/args.yaml", "");
  write("out/train/weights/last.safetensors", "");
  add_image("out/train/train_batch0.png");
  expect_clean();
}

TEST_F(Formats, AMissingImageTakesNoOtherOfItsName) {
  add_image("1.png");
  add_image("later/2.png");
  write("a.json", R"({"categories": [{"id": 1, "name": "cat"}],
    "images": [{"id": 1, "file_name": "1.png"}, {"id": 2, "file_name": "later/1.png"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}]})");
  EXPECT_EQ(counts_of(read("a.json", {.hold_out = false}).findings), (Counts{{"missing_image", 1}}));
}

TEST_F(Formats, ListsTheImagesThatMatchAGlob) {
  for (const char* name : {"a.png", "b.jpg", "day/c.png", "day/night/d.png", "today/e.jpg"}) add_image(name);
  for (const auto& [pattern, count] :
       {std::pair("*.png", 1), {"*", 2}, {"**/*.png", 3}, {"day/**", 2}, {"**/day/*", 1}, {"**.jpg", 2}}) {
    EXPECT_EQ(read_source(at(pattern)).images.size(), count) << pattern;
  }
}

TEST_F(Formats, RemembersALargeScanUntilAnImageChanges) {
  const fs::path caches = folder_.path() / "caches";
  setenv("XDG_CACHE_HOME", caches.c_str(), 1);
  add_image("a.png");
  write("a.txt", "0 0.5 0.5 1 1\n");
  for (int i = 0; i < 2000; ++i) fs::create_symlink("a.png", at(fmt::format("{}.png", i)));
  const auto size = [&](bool cache = true) {
    return read("", {.hold_out = false, .scan_cache = cache}).images(Split::kTrain).at(9).size;
  };
  EXPECT_EQ(size(false), (ImageSize{64, 32}));
  EXPECT_FALSE(fs::exists(caches));
  size();
  const fs::path cache = fs::directory_iterator(caches / "berth")->path();
  const auto old = fs::last_write_time(cache) - std::chrono::hours(1);
  fs::last_write_time(cache, old);
  EXPECT_EQ(size(), (ImageSize{64, 32}));
  EXPECT_TRUE(fs::last_write_time(cache) == old);
  folder_.write(cache, contents_of(cache).replace(38, 80'000, 80'000, '\1'));
  EXPECT_EQ(size(), (ImageSize{64, 32}));
  write_image(at("a.png"), Image({9, 7}));
  EXPECT_EQ(size(), (ImageSize{9, 7}));
  unsetenv("XDG_CACHE_HOME");
}

TEST_F(Formats, SummarisesSizesAndShowsTheRarestClass) {
  Dataset dataset{.classes = {"common", "rare"}};
  for (int i = 0; i < 100; ++i) {
    const Label label = i == 57 ? Label{{0, 0, 1, 1}, 1} : Label{{0, 0, 32, 8}, 0};
    dataset.images(Split::kTrain).push_back({write(fmt::format("{}.png", i), picture()), {64, 32}, {label}});
  }
  const BoxSizes sizes = box_sizes(dataset, 128);
  EXPECT_EQ(sizes.counts, (std::array<int64_t, 8>{1, 0, 0, 0, 99}));
  EXPECT_EQ(std::tuple(sizes.smallest, sizes.median, sizes.largest), std::tuple(2, 32, 32));
  const SampleSheet sheet = draw_samples(dataset);
  EXPECT_EQ(sheet.images.size(), 16);
  EXPECT_EQ(std::count(sheet.images.begin(), sheet.images.end(), at("57.png")), 1);
}

class RealData : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("BERTH_TEST_DATA") == nullptr) GTEST_SKIP() << "BERTH_TEST_DATA is not set";
    data_ = std::getenv("BERTH_TEST_DATA");
  }

  fs::path data_;
};

TEST_F(RealData, BccdIsTheSameAsVocAndAsYolo) {
  const Dataset voc = read_dataset(data_ / "bccd/voc");
  const Dataset yolo = read_dataset(data_ / "bccd/yolo");
  EXPECT_EQ(voc.classes, yolo.classes);
  for (const Split split : kSplits) {
    std::map<fs::path, Labels> expected;
    for (const LabelledImage& image : yolo.images(split)) expected[image.path.filename()] = image.labels;
    EXPECT_EQ(voc.images(split).size(), expected.size());
    for (const LabelledImage& image : voc.images(split))
      expect_near(image.labels, expected.at(image.path.filename()), 0.01F);
  }
}

TEST_F(RealData, ApplesHasAllItsBoxes) {
  const Dataset apples = read_dataset(data_ / "apples");
  const auto [val, test] = std::pair(summarize(apples, Split::kVal), summarize(apples, Split::kTest));
  EXPECT_EQ(std::pair(val.images + test.images, val.boxes + test.boxes), (std::pair<int64_t, int64_t>(60, 87)));
}

TEST_F(RealData, RaccoonAgreesWithItsCsv) {
  std::map<fs::path, Labels> expected;
  std::string rows = contents_of(data_ / "raccoon/test_labels.csv");
  std::replace(rows.begin(), rows.end(), ',', ' ');
  std::istringstream csv(rows.substr(rows.find('\n')));
  std::string name;
  std::string unused;
  for (Box box; csv >> name >> unused >> unused >> unused >> box.x0 >> box.y0 >> box.x1 >> box.y1;)
    expected[name].push_back({box});
  const Dataset raccoon = read_dataset(data_ / "raccoon");
  EXPECT_EQ(raccoon.images(Split::kTest).size(), 40);
  EXPECT_EQ(summarize(raccoon, Split::kTest).boxes, 44);
  for (const LabelledImage& image : raccoon.images(Split::kTest))
    expect_near(image.labels, expected.at(image.path.filename()), 1);
}

}  // namespace
}  // namespace berth::detect
