// Predicting on videos, cameras, streams, lists and standard input. FFmpeg makes the videos.
#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <malloc.h>
#include <poll.h>
#include <unistd.h>

#include <thread>

#include "tests/detect/predict/fixture.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;
using test::contents_of;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Lines = std::vector<std::string>;

// Sends its bytes to each caller on the loopback interface.
class Server {
 public:
  explicit Server(std::string bytes) : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* any = reinterpret_cast<sockaddr*>(&address);
    if (bind(socket_, any, size) != 0 || listen(socket_, 4) != 0 || getsockname(socket_, any, &size) != 0) {
      throw Error("cannot listen");
    }
    port_ = ntohs(address.sin_port);
    thread_ = std::thread([this, bytes = std::move(bytes)] {
      for (int caller; (caller = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0; close(caller)) {
        ++calls;
        send(caller, bytes.data(), bytes.size(), MSG_NOSIGNAL);
        if (!bytes.empty()) shutdown(caller, SHUT_WR);
        for (char request[512]; read(caller, request, sizeof request) > 0;) {
        }
      }
    });
  }
  ~Server() {
    shutdown(socket_, SHUT_RDWR);
    thread_.join();
    close(socket_);
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  std::string host() const { return fmt::format("127.0.0.1:{}", port_); }

  std::atomic<int> calls = 0;

 private:
  int socket_;
  int port_ = 0;
  std::thread thread_;
};

std::string http_reply(const std::string& body) {
  return fmt::format("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{}", body.size(), body);
}

class Streams : public ::testing::Test {
 protected:
  static int shell(const std::string& line) {
    return std::system(line.c_str());  // NOLINT(bugprone-command-processor): as a script would.
  }

  void SetUp() override {
    if (shell("command -v ffmpeg >/dev/null") != 0) GTEST_SKIP() << "FFmpeg is not installed";
    fs::current_path(folder_.path());
    setenv("no_proxy", "127.0.0.1", 1);
    // In frame n, the nth cell of the top row is red.
    for (int n = 0; n < 4; ++n) {
      const auto left = static_cast<float>(16 * n);
      write_image(fmt::format("{}.png", n), red_box({64, 32}, {left, 0, left + 16, 16}));
    }
  }
  void TearDown() override {
    fs::current_path(home_);
    setenv("PATH", path_.c_str(), 1);
  }

  static void ffmpeg(const std::string& arguments) { ASSERT_EQ(shell("ffmpeg -nostdin -v error " + arguments), 0); }
  // Five frames a second.
  static void make_video(const std::string& output, int frames = 4) {
    ffmpeg(fmt::format("-r 5 -loop 1 -i %d.png -frames:v {} -pix_fmt yuv420p -q:v 2 {}", frames, output));
  }
  // Puts a script in FFmpeg's place. In it, $real is the true one.
  void stand_in(const std::string& script) {
    const std::string start = fmt::format("#!/bin/sh\nPATH='{}' real=ffmpeg\n", path_);
    fs::permissions(folder_.write("bin/ffmpeg", start + "case $* in *-version) exec $real -version;; esac\n" + script),
                    fs::perms::owner_all);
    setenv("PATH", (folder_.path() / "bin").c_str(), 1);
  }

  // A line for each result, and then the error if there is one.
  Lines run(const Lines& sources, StreamOptions options = {}) const {
    options.folder = [] { return "out"; };
    Lines lines;
    try {
      PredictionStream stream(predictor_, sources, options);
      while (const std::optional<Prediction> found = stream.next()) {
        const std::string when = found->frame ? fmt::format(" {} {:.2f}", *found->frame, found->seconds) : "";
        lines.push_back(fmt::format("{}{} = {}", found->path, when, text_of(found->detections)));
      }
    } catch (const FileError& error) {
      lines.emplace_back(error.what());
    }
    return lines;
  }

  static Lines frames_of(const std::string& name) {
    Lines lines;
    for (int n = 0; n < 4; ++n) {
      lines.push_back(fmt::format("{} {} {:.2f} = 0: {} 0 {} 16; ", name, n, n / 5.0, 16 * n, 16 * n + 16));
    }
    return lines;
  }

  // Takes `input` as standard input, and closes it.
  Lines run_on_input(int input) const {
    const int own = dup(STDIN_FILENO);
    dup2(input, STDIN_FILENO);
    close(input);
    Lines lines = run({"-"});
    dup2(own, STDIN_FILENO);
    close(own);
    return lines;
  }
  Lines run_on_pipe(const std::string& bytes) const {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) throw Error("no pipe");
    const std::jthread writer([&] {
      EXPECT_EQ(write(ends[1], bytes.data(), bytes.size()), std::ssize(bytes));
      close(ends[1]);
    });
    return run_on_input(ends[0]);
  }

  fs::path home_ = fs::current_path();
  std::string path_ = std::getenv("PATH");
  test::ScratchFolder folder_;
  DeviceScope on_{"cpu"};
  Model model_ = colour_model();
  Predictor predictor_{model_};
};

TEST_F(Streams, GiveEachFrameAndWriteItsFiles) {
  make_video("clip.mp4");
  const StreamOptions saving{.files = {.pictures = true, .labels = true, .json = true, .crops = true}};
  EXPECT_EQ(run({"clip.mp4"}, saving), frames_of("clip.mp4"));
  EXPECT_EQ(contents_of("out/labels/clip_2.txt"), "0 0.375 0.25 0.25 0.5\n");
  EXPECT_THAT(contents_of("out/predictions.json"), HasSubstr(R"({"image_id":"clip_4","file_name":"clip.mp4")"));
  EXPECT_TRUE(fs::exists("out/crops/red/clip_4_1.jpg"));

  PredictionStream drawn(predictor_, {"out/clip.mp4"}, {.keep_images = true});
  PredictionStream plain(predictor_, {"clip.mp4"}, {.keep_images = true});
  for (int n = 0; n < 4; ++n) {
    const Prediction frame = drawn.next().value();
    EXPECT_NEAR(frame.seconds, n / 5.0, 1e-3);
    // The box's outline brings green or blue, which the source has none of.
    const auto other_colours = [](const Image& image) {
      int sum = 0;
      for (size_t i = 0; i < image.bytes().size(); ++i) sum += i % 3 != 0 && image.bytes()[i] > 100 ? 1 : 0;
      return sum;
    };
    EXPECT_GT(other_colours(frame.image), other_colours(plain.next().value().image) + 10);
  }
  EXPECT_FALSE(drawn.next());

  // A second run replaces its own results, and nothing else.
  StreamOptions strided = saving;
  strided.vid_stride = 3;
  EXPECT_THAT(run({"clip.mp4"}, strided), ElementsAre(frames_of("clip.mp4")[0], frames_of("clip.mp4")[3]));
  EXPECT_FALSE(fs::exists("out/labels/clip_2.txt"));
  EXPECT_THAT(run({"out/clip.mp4"}, saving), ElementsAre(HasSubstr("is a source, and would be drawn over")));
  folder_.write("out/clip.mp4", "my own");
  EXPECT_THAT(run({"clip.mp4"}, saving), ElementsAre(HasSubstr("is no result that Berth wrote")));
}

TEST_F(Streams, TurnPhoneVideosUprightAndKeepUnevenTimes) {
  make_video("-vf 'settb=1/1000,setpts=10*N*N*N' -enc_time_base 1/1000 -bf 0 uneven.mkv");
  ffmpeg("-i uneven.mkv -c copy uneven.mp4");
  // The track's matrix, as a phone that is held upright writes it: a quarter turn clockwise.
  std::string bytes = contents_of("uneven.mp4");
  const std::string turn("\0\0\0\0\0\1\0\0\0\0\0\0\xFF\xFF\0\0\0\0\0\0", 20);
  folder_.write("phone.mov", bytes.replace(bytes.find("tkhd") + 44, turn.size(), turn));
  EXPECT_THAT(run({"phone.mov"}, {.files = {.pictures = true, .drawing = {.show_boxes = false}}}),
              ElementsAre("phone.mov 0 0.00 = 0: 16 0 32 16; ", "phone.mov 1 0.01 = 0: 16 16 32 32; ",
                          "phone.mov 2 0.08 = 0: 16 32 32 48; ", "phone.mov 3 0.27 = 0: 16 48 32 64; "));
  EXPECT_THAT(run({"out/phone.mp4"}), ElementsAre("out/phone.mp4 0 0.00 = 0: 16 0 32 16; ", HasSubstr("1 0.01 = 0"),
                                                  HasSubstr("2 0.08 = 0"), HasSubstr("3 0.27 = 0: 16 48")));
}

TEST_F(Streams, GiveTheGoodFramesOfACutVideoAndGoOn) {
  make_video("-c:v mpeg4 -g 1 long.mkv -frames:v 40 -c:v mpeg4 -g 1 -movflags faststart long.mp4", 40);
  for (const std::string suffix : {".mkv", ".mp4"}) {
    const std::string bytes = contents_of("long" + suffix);
    const std::string name = "cut" + suffix;
    folder_.write(name, bytes.substr(0, bytes.size() * 2 / 3));
    const Lines lines = run({name, "0.png"});
    ASSERT_GT(lines.size(), 15);
    ASSERT_LT(lines.size(), 35);
    EXPECT_EQ(Lines(lines.begin(), lines.begin() + 4), frames_of(name));
    EXPECT_EQ(lines[lines.size() - 2], "0.png = 0: 0 0 16 16; ");
    EXPECT_THAT(lines.back(), HasSubstr(fmt::format("{}: is cut or damaged, and {} frames", name, lines.size() - 2)));
  }
  std::string damaged = contents_of("long.mp4");
  folder_.write("damaged.mp4", damaged.replace(damaged.size() * 2 / 3, 150, 150, '\x55'));
  const Lines lines = run({"damaged.mp4"});
  ASSERT_GT(lines.size(), 35);
  EXPECT_THAT(lines[lines.size() - 2], HasSubstr("7.80 = 0: 48 0 64 16"));
  EXPECT_THAT(lines.back(), HasSubstr("damaged.mp4: is cut or damaged"));
  folder_.write("empty.mp4", "");
  EXPECT_THAT(run({"empty.mp4"}), ElementsAre(HasSubstr("empty.mp4: cannot be read as a video")));
}

TEST_F(Streams, FindVideosInFoldersAndListsUnderAnyName) {
  make_video("clip.mkv");
  const std::string odd = "-i concat:a|b %d $(touch x);'.mkv";
  fs::create_directory("all");
  fs::copy("0.png", "all/a.png");
  fs::copy("clip.mkv", "all/b");
  folder_.write("all/c.jpg", "no image");
  fs::copy("1.png", "all/d.png");
  fs::copy("clip.mkv", odd);
  EXPECT_THAT(run({"all"}, {.vid_stride = 4}),
              ElementsAre("all/a.png = 0: 0 0 16 16; ", frames_of("all/b")[0], "all/d.png = 0: 16 0 32 16; "));
  EXPECT_THAT(to_string(read_source("all").findings.at(0)), HasSubstr("videos, left out"));
  EXPECT_EQ(run({odd}), frames_of(odd));

  folder_.write("all/list.txt",
                "\xEF\xBB\xBF"
                "d.png\r\n\r\n2.png\r\nb");
  EXPECT_THAT(run({"all/list.txt"}, {.vid_stride = 4}),
              ElementsAre("all/d.png = 0: 16 0 32 16; ", "2.png = 0: 32 0 48 16; ", frames_of("all/b")[0]));
  folder_.write("list.txt", "0.png\nabsent.png");
  EXPECT_THAT(run({"list.txt"}), ElementsAre(HasSubstr("list.txt: absent.png: No such file")));

  setenv("PATH", "/nowhere", 1);
  EXPECT_THAT(run({"all"}),
              ElementsAre(HasSubstr("a.png"), HasSubstr("d.png"), HasSubstr("all/b: video needs FFmpeg")));
  EXPECT_THAT(run({"clip.mkv"}), ElementsAre(HasSubstr("apt-get install ffmpeg")));
}

TEST_F(Streams, ReadStandardInput) {
  make_video("clip.mp4 -frames:v 4 -pix_fmt yuv420p clip.y4m");
  EXPECT_EQ(run_on_input(open("clip.mp4", O_RDONLY)), frames_of("stdin"));
  EXPECT_EQ(run_on_pipe(contents_of("clip.y4m")), frames_of("stdin"));
  EXPECT_THAT(run_on_pipe(contents_of("0.png") + contents_of("1.png")),
              ElementsAre(frames_of("stdin")[0], HasSubstr("= 0: 16 0 32 16")));
  setenv("PATH", "/nowhere", 1);
  EXPECT_THAT(run_on_pipe(contents_of("1.png")), ElementsAre("stdin = 0: 16 0 32 16; "));
  EXPECT_THAT(run_on_pipe("3.png\n0.png\n"), ElementsAre("3.png = 0: 48 0 64 16; ", "0.png = 0: 0 0 16 16; "));
  EXPECT_THAT(run_on_pipe(""), ElementsAre(HasSubstr("standard input is empty")));
}

TEST_F(Streams, TakePixelsInMemory) {
  const Image image = read_image("1.png");
  const ImageView bgr{image.at(0, 0), image.size(), 0, ChannelOrder::kBgr};
  PredictionStream stream(predictor_, std::vector{image.view(), bgr},
                          {.keep_images = true, .files = {.pictures = true}, .folder = [] { return "out"; }});
  EXPECT_EQ(stream.next().value().image, image);
  EXPECT_EQ(text_of(stream.next().value().detections), "1: 16 0 32 16; ");
  EXPECT_FALSE(stream.next());
  EXPECT_EQ(read_image("out/image1.jpg").size(), image.size());
}

TEST_F(Streams, DropFramesOfALiveSourceButNotOfAFileOnAServer) {
  make_video("clip.mkv", 40);
  const Server server(http_reply(contents_of("clip.mkv")));
  // The caller is busy for as long as the source sends.
  stand_in("$real \"$@\"; status=$?; touch done; exit $status");
  PredictionStream live(predictor_, {"http://me:secret@" + server.host() + "/live?token=secret&channel=1"});
  std::optional<Prediction> latest = live.next();
  EXPECT_EQ(latest.value().path, "http://me:***@" + server.host() + "/live?token=***&channel=1");
  for (int i = 0; i < 2000 && !fs::exists("done"); ++i) poll(nullptr, 0, 5);
  int count = 1;
  for (; std::optional<Prediction> next = live.next(); ++count) {
    latest.swap(next);
    poll(nullptr, 0, 20);
  }
  EXPECT_LT(count, 20);
  EXPECT_EQ(latest.value().frame, 39);
  EXPECT_EQ(run({"http://" + server.host() + "/clip@2x.mkv"}).size(), 40);
  EXPECT_EQ(run({"http://" + server.host() + "/live"}, {.stream_buffer = true}).size(), 40);

  const Server photo(http_reply(contents_of("1.png")));
  EXPECT_THAT(run({"http://" + photo.host() + "/a.png"}), ElementsAre(HasSubstr("/a.png = 0: 16 0 32 16")));
  const Server refusing("HTTP/1.0 401 Unauthorized\r\n\r\n");
  const Lines refused = run({"http://me:secret@" + refusing.host()});
  EXPECT_THAT(refused, ElementsAre(::testing::AllOf(HasSubstr("401"), ::testing::Not(HasSubstr("secret")))));
}

TEST_F(Streams, KeepEveryFrameOfAPlaylist) {
  ffmpeg("-f lavfi -i color=red:size=32x32:rate=60:duration=1 -c:v mpeg2video part.ts");
  const Server segment(http_reply(contents_of("part.ts")));
  const Server playlist(http_reply(fmt::format(
      "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{}/part.ts\n#EXT-X-ENDLIST\n", segment.host())));
  PredictionStream stream(predictor_, {"http://" + playlist.host() + "/all.m3u8"});
  int count = 0;
  // The caller is slower than the video plays.
  for (; stream.next(); ++count) poll(nullptr, 0, 30);
  EXPECT_EQ(count, 60);
}

TEST_F(Streams, HideTheSecretsOfEveryUrlInAnError) {
  const Server refusing("HTTP/1.0 401 Unauthorized\r\n\r\n");
  const Lines signed_url = run({"http://" + refusing.host() + "/a.mp4?token=secret" + std::string(1500, 'x')});
  EXPECT_THAT(signed_url, ElementsAre(::testing::AllOf(HasSubstr("401 Un"), ::testing::Not(HasSubstr("secret")))));

  stand_in("echo \"[hls @ 0x1] [error] Cannot load 'http://me:secret@camera/a.ts' or x://a?key=secret\" >&2; exit 1");
  EXPECT_THAT(run({"http://me:secret@" + refusing.host() + "/live.m3u8"}),
              ElementsAre(::testing::EndsWith("Cannot load 'http://me:***@camera/a.ts' or x://a?key=***")));
}

TEST_F(Streams, HaveAServersCertificateChecked) {
  stand_in("echo \"[error] $*\" >&2; exit 1");
  const Server server("");
  EXPECT_THAT(run({"https://" + server.host() + "/a.mp4"}), ElementsAre(HasSubstr("-tls_verify 1")));
}

TEST_F(Streams, StopWhileAStreamIsSilent) {
  const Server silent("");
  PredictionStream stream(predictor_, {"tcp://" + silent.host()}, {.should_stop = [&] { return silent.calls > 0; }});
  EXPECT_FALSE(stream.next());
}

TEST_F(Streams, NeverOpenTheNetworkForALocalFile) {
  const Server server("HTTP/1.0 404 Not Found\r\n\r\n");
  const std::string url = "http://" + server.host() + "/a.ts";
  folder_.write("playlist.mp4", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n" + url + "\n#EXT-X-ENDLIST\n");
  folder_.write("script.mp4", "ffconcat version 1.0\nfile " + url + "\n");
  for (const char* name : {"playlist.mp4", "script.mp4"}) {
    EXPECT_THAT(run({name}), ElementsAre(HasSubstr("cannot be read as a video")));
  }
  folder_.write("list.txt", url);
  EXPECT_THAT(run({"list.txt"}), ElementsAre(HasSubstr("a list holds only files")));
  EXPECT_THAT(run({"file://0.png"}), ElementsAre(HasSubstr("is no stream that Berth reads")));
  EXPECT_EQ(server.calls, 0);
}

TEST_F(Streams, RecordACameraUntilTheyAreClosed) {
  fs::create_symlink("/dev/null", "camera");
  // Gives the real one an endless loop of images in place of the device.
  stand_in(R"(for word; do shift; case $word in
    v4l2) set -- "$@" image2 -loop 1 -re; touch asked;; /dev/null) set -- "$@" %d.png;; *) set -- "$@" "$word";; esac
    done; exec $real "$@")");
  PredictionStream stream(predictor_, {"camera"},
                          {.files = {.pictures = true, .json = true}, .folder = [] { return "out"; }});
  for (int i = 0; i < 3; ++i) {
    const Prediction found = stream.next().value();
    EXPECT_EQ(found.detections.at(0).box.x0, found.frame.value() % 4 * 16);
  }
  stream.close();
  EXPECT_TRUE(fs::exists("asked"));
  EXPECT_THAT(contents_of("out/predictions.json"), ::testing::EndsWith("]\n"));
  EXPECT_THAT(run({"out/camera.mp4"}), ElementsAre(HasSubstr(" 0 0.00 ="), HasSubstr(" 1 0."), HasSubstr(" 2 ")));
  EXPECT_THAT(run({"987654"}), ElementsAre("/dev/video987654: there is no such camera"));
}

TEST_F(Streams, RunAnHourOfVideoInConstantMemory) {
  ffmpeg("-f lavfi -i color=red:size=8x8:rate=1:duration=3600 -c:v rawvideo hour.nut");
  PredictionStream stream(predictor_, {"hour.nut"},
                          {.predict = {.imgsz = 8},
                           .files = {.pictures = true, .json = true, .drawing = {.show_labels = false}},
                           .folder = [] { return "out"; }});
  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  for (int i = 0; i < 200; ++i) stream.next();
  const size_t early = heap();
  for (int i = 200; i < 3599; ++i) stream.next();
  EXPECT_LT(heap(), early + size_t{3400} * 8);  // Less than one number for each frame.
  EXPECT_EQ(stream.next().value().seconds, 3599);
  EXPECT_FALSE(stream.next());
}

}  // namespace
}  // namespace berth::detect
