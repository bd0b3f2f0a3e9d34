// The real command on a fake eight-card server: listing, choosing and diagnosing cards.
#include <dlfcn.h>

#include "tests/kernels/cuda/fake/machine.h"

namespace berth::fake {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// The fake cannot do cuDNN's planning. SSD in bfloat16 needs that only to check Berth's own kernels.
constexpr const char* kWithoutCudnn = "BERTH_GPU_DISABLE=convolution_checks";

TEST_F(EightCards, TrainingSettlesIntoReplaysAndOnePoolSizeWithOrWithoutALimit) {
  environment = kWithoutCudnn;
  server->read_byte = 0;
  const std::string data = (folder.path() / "shapes").string();
  start(fmt::format("shapes project='{}' name=shapes imgsz=160 train_images=40 val_images=8", folder.path().string()))
      .output();
  const auto train = [&](const std::string& options) {
    const std::string output = start(fmt::format("train data='{0}' project='{0}' model=ssd-mobilenetv2 batch=16 nbs=16 "
                                                 "tune=false plots=false --json {1}",
                                                 data, options))
                                   .output();
    EXPECT_THAT(output, Not(HasSubstr("captured step")));
    return json::parse(output.substr(output.rfind("\n{")));
  };
  const json brief = train("epochs=4");
  const json longer = train("epochs=8");
  EXPECT_EQ(longer["recorded_steps"], brief["recorded_steps"]);
  EXPECT_EQ(longer["peak_reserved_bytes"], brief["peak_reserved_bytes"]);
  const size_t limit = kContextBytes + 128 * kMiB + longer["peak_reserved_bytes"].get<size_t>() * 3 / 4;
  EXPECT_GE(train(fmt::format("epochs=8 memory_limit={}", limit))["replayed_steps"], 12);
}

TEST_F(EightCards, ABenchReplaysItsStepAsAGraphByTheRulesOfCapture) {
  environment = kWithoutCudnn;
  const std::string output = start("bench model=ssd-mobilenetv2 batch=16 tune=false --json").output();
  EXPECT_THAT(output, AllOf(HasSubstr(R"("graph":true)"), HasSubstr("GPU:"), Not(HasSubstr("warning"))));
}

TEST_F(EightCards, ListingShowsEverythingAndTakesNothing) {
  occupy(2, 30 * kGiB, 97);
  card(0).add_process(getpid(), 200 * kMiB).draws_only = true;
  const json listing = devices();
  ASSERT_EQ(listing["devices"].size(), 9U);
  EXPECT_EQ(listing["devices"][1],
            json::parse(fmt::format(R"({{
    "name": "/device:GPU:0", "type": "GPU", "index": 0, "smi_index": 2, "model": "NVIDIA H100 80GB HBM3",
    "bus_id": "0000:1c:00.0", "uuid": "{}", "state": "ready", "total_memory_bytes": {}, "used_memory_bytes": {},
    "free_memory_bytes": {}, "load_percent": 97, "claims": 0,
    "processes": [{{"pid": {}, "user": null, "name": null, "memory_bytes": {}, "computes": true}}]}})",
                                    server->uuid(2), 80 * kGiB, 30 * kGiB, 50 * kGiB, kMadeUpPid, 30 * kGiB)));
  EXPECT_EQ(listing["devices"][7]["processes"][0]["name"], "cuda_server_tes");
  EXPECT_EQ(listing["default"], "/device:GPU:1");
  EXPECT_THAT(start("devices").output(), AllOf(HasSubstr("  0   2 NVIDIA H100 80GB HBM3 0000:1c:00.0 " +
                                                         server->uuid(2) + "    30.0/80.0  97% ready\n"),
                                               HasSubstr("30.0 GiB")));
  EXPECT_THAT(contexts_made(), Each(0));
}

TEST_F(EightCards, VisibleDevicesFollowEitherOrder) {
  for (const auto& [order, first] : {std::pair("PCI_BUS_ID", 2), std::pair("FASTEST_FIRST", 4)}) {
    environment = fmt::format("CUDA_VISIBLE_DEVICES=2,3 CUDA_DEVICE_ORDER={}", order);
    const json listing = devices();
    ASSERT_EQ(listing["devices"].size(), 9U);
    for (int i = 0; i < kMaxCards; ++i) {
      const json& listed = listing["devices"][1 + i];
      EXPECT_EQ(listed["state"], i < 2 ? "ready" : "hidden");
      EXPECT_EQ(listed["index"], i < 2 ? json(i) : json());
      if (i >= 2) continue;
      EXPECT_EQ(listed["smi_index"], first + i);
      EXPECT_EQ(listed["uuid"], server->uuid(first + i));
      EXPECT_EQ(listed["bus_id"], pci(first + i).filename().string());
    }
    EXPECT_EQ(listing.contains("warning"), first != 2) << "the 2 that was typed is not nvidia-smi's";
    EXPECT_EQ(card_taken("device=1"), first + 1);
  }
  EXPECT_THAT(contexts_made(), ElementsAre(0, 0, 0, 1, 0, 1, 0, 0));
}

TEST_F(EightCards, EverySpellingOpensThatCardAlone) {
  for (const std::string& name : std::vector<std::string>{"1", "/gpu:1", "cuda:1", server->uuid(3), "gpu-130000F0"}) {
    EXPECT_THAT(
        start_job("device=" + name).output("\nmemory "),
        testing::StartsWith("device     /device:GPU:1 (NVIDIA H100 80GB HBM3, nvidia-smi's GPU 3), because you"));
  }
  EXPECT_THAT(contexts_made(), ElementsAre(0, 0, 0, 5, 0, 0, 0, 0));
  EXPECT_EQ(devices()["devices"][2]["claims"], 5);
  EXPECT_THAT(start("bench device=GPU-1").output(), HasSubstr("give more of the UUID"));
  EXPECT_THAT(start("bench device=GPU-f").output(), HasSubstr("no visible GPU has that UUID"));
  EXPECT_THAT(start("bench device=GPU-1x").output(), HasSubstr("hexadecimal"));
}

TEST_F(EightCards, EightJobsGetEightCards) {
  EXPECT_THAT(start_together(8), Each(1));
  EXPECT_THAT(contexts_made(), Each(1));
}

TEST_F(EightCards, SoDoEightUsers) {
  constexpr int kFirstUser = 60'000;
  if (start("version", kFirstUser).output().find("berth 0") != 0)
    GTEST_SKIP() << "other users cannot be made to run the command";
  EXPECT_THAT(start_together(8, kFirstUser), Each(1));
}

TEST_F(EightCards, ItIsTheClaimsThatPartThem) {
  server->forbids_sockets = true;
  EXPECT_THAT(start_together(2), testing::Contains(2));
}

TEST_F(EightCards, MoreJobsSpreadEvenly) {
  EXPECT_THAT(start_together(3), Each(testing::Le(1)));
  for (Card& one : server->cards) one.load = one.contexts_made > 0 ? 100 : 0;
  start_together(13);
  EXPECT_THAT(contexts_made(), Each(2));
}

TEST_F(EightCards, AClaimDiesWithItsProcess) {
  server->has_nvml = false;
  EXPECT_THAT(start_job().output("\nmemory "), HasSubstr("/device:GPU:0"));
  EXPECT_THAT(start_job().output("\nmemory "), HasSubstr("/device:GPU:1"));
  EXPECT_EQ(devices()["devices"][1]["total_memory_bytes"], 80 * kGiB);
  jobs.pop_front();
  EXPECT_THAT(start_job().output("\nmemory "), HasSubstr("/device:GPU:0"));
}

TEST_F(EightCards, WithoutClaimsTheIdlestIsStillTaken) {
  server->forbids_sockets = true;
  occupy(2, kGiB, 80);
  EXPECT_EQ(card_taken(), 3);
  EXPECT_EQ(devices()["devices"][2]["claims"], 0);
  EXPECT_EQ(card_taken(), 4);
}

TEST_F(EightCards, AutoWeighsRoomThenJobsThenLoad) {
  card(0).mode = CU_COMPUTEMODE_PROHIBITED;
  card(1).mode = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
  occupy(1, kGiB, 0);
  occupy(2, 75 * kGiB, 0);
  occupy(3, kGiB, 100);
  occupy(3, kGiB, 100);
  occupy(4, kGiB, 90);
  occupy(5, 10 * kGiB, 40);
  occupy(6, 50 * kGiB, 0);
  card(7).load = 100;  // Its owner is hidden.
  EXPECT_EQ(card_taken("memory_limit=40GiB"), 5);
  EXPECT_EQ(card_taken(), 6);
  EXPECT_EQ(card_taken(), 4);
  EXPECT_EQ(card_taken(), 7);
  EXPECT_THAT(contexts_made(), ElementsAre(0, 0, 0, 0, 1, 1, 1, 1));
}

TEST_F(EightCards, ACardThatFailsIsNamedAndLetGo) {
  card(2).launch_failure = cudaErrorECCUncorrectable;
  EXPECT_EQ(card_taken(), 3);
  EXPECT_THAT(jobs.back().output("\nmemory "), AllOf(HasSubstr("warning: /device:GPU:0"), HasSubstr("hardware fault")));
  const json failed = devices()["devices"][1];
  EXPECT_EQ(failed["claims"], 0);
  EXPECT_EQ(failed["used_memory_bytes"], 0);
}

TEST_F(EightCards, AMigInstanceHasItsOwnUuidAndItsCardsNumber) {
  card(5).is_mig_instance = true;
  EXPECT_EQ(card_taken("device=MIG-25"), 5);
  EXPECT_EQ(devices()["devices"][4]["load_percent"], nullptr);
}

TEST_F(EightCards, WatchingRefreshes) {
  Job& watch = start("devices --watch 0.1");
  EXPECT_THAT(watch.output("The default"), Not(HasSubstr("64%")));
  occupy(4, kGiB, 64);
  EXPECT_THAT(watch.output("64%"), AllOf(HasSubstr("64%"), Not(HasSubstr("\x1b"))));
  EXPECT_THAT(contexts_made(), Each(0));
  EXPECT_THAT(start("devices watch=0").output(), HasSubstr("expected 0.1 to"));
}

TEST_F(EightCards, CardsAreListedWithoutCudaOrADriver) {
  fs::remove(module());
  EXPECT_EQ(devices()["devices"][3]["uuid"], server->uuid(2));
  bind_cards_to("");
  const json listing = devices();
  EXPECT_EQ(listing["devices"][3]["model"], "NVIDIA 10de:2330");
  EXPECT_EQ(listing["devices"][3]["state"], "unusable");
  EXPECT_EQ(listing["default"], nullptr);
}

TEST_F(EightCards, AHalfReadVariableIsPointedOut) {
  for (const char* value : {"0,9", "'0;1'", "0,,1"}) {
    environment = fmt::format("CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={}", value);
    EXPECT_THAT(start_job().output("\nmemory "), HasSubstr("gives 1 GPU, since the driver stopped at"));
  }
  environment = "CUDA_VISIBLE_DEVICES=-1";
  EXPECT_THAT(start("doctor").output(), AllOf(HasSubstr("hides every GPU"), HasSubstr("ok       conv2d")));
  EXPECT_EQ(jobs.back().exit_code(), 0);
}

// The fake computes nothing, which is a fault that the doctor must find.
TEST_F(EightCards, TheDoctorTriesOneCardAndChecksItsResults) {
  occupy(2, 80 * kGiB - 100 * kMiB, 0);
  EXPECT_THAT(start("doctor").output(),
              AllOf(HasSubstr("warning  cards   GPU 0 has under 1 GiB free"), HasSubstr("ok       driver  580.65.06"),
                    HasSubstr("ok       device  /device:GPU:1"),
                    HasSubstr("problem  matmul  2048 x 2048 x 2048 in float32 is wrong: element")));
  EXPECT_EQ(jobs.back().exit_code(), 3);
  EXPECT_THAT(contexts_made(), ElementsAre(0, 0, 0, 1, 0, 0, 0, 0));
}

struct Cause {
  const char* name;
  const char* fact;
  const char* fix;
  void (*bring_about)(Machine&);
};

// The first four involve no fake of CUDA.
const Cause kCauses[] = {
    {"BuiltWithoutCuda", "built without CUDA", "Install the CUDA toolkit and cuDNN",
     [](Machine& m) { fs::remove(m.module()); }},
    {"LibraryMissing", "libcudnn.so.0: cannot open .* looked in LD_LIBRARY_PATH \\(/.*/lib.*run path \\(.*ORIGIN",
     "add its folder to LD_LIBRARY_PATH",
     [](Machine& m) {
       m.use_real_module();
       std::string module = test::contents_of(m.module());
       m.folder.write(m.module(), module.replace(module.find("libcudnn.so.9"), 13, "libcudnn.so.0"));
     }},
    {"Stub", "stub was loaded in place of the driver, as /.*/lib/libcuda.so.1", "Remove the stubs folder",
     [](Machine& m) {
       if (!fs::exists(BERTH_DRIVER_STUB)) GTEST_SKIP() << "the toolkit's stub is not at " << BERTH_DRIVER_STUB;
       m.use_real_module();
       fs::create_symlink(BERTH_DRIVER_STUB, m.lib() / "libcuda.so.1");
     }},
    {"NoDriverLibrary", "libcuda.so.1 does not load", "Install the driver's libraries",
     [](Machine& m) {
       if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) GTEST_SKIP() << "this machine has an NVIDIA driver";
       m.use_real_module();
     }},
    {"NoKernelDriver", "PCI device 0000:1a:00.0.*no kernel driver", "modprobe nvidia",
     [](Machine& m) { m.bind_cards_to(""); }},
    {"Nouveau", "nouveau driver holds", "Blacklist nouveau", [](Machine& m) { m.bind_cards_to("nouveau"); }},
    {"PassedThrough", "for a virtual machine", "unbind it", [](Machine& m) { m.bind_cards_to("vfio-pci"); }},
    {"Container", "container was given no GPU", "--gpus all",
     [](Machine& m) {
       m.bind_cards_to("nvidia");
       m.folder.write(".dockerenv", "");
     }},
    {"OldDriver", "supports CUDA up to 11.4", "or newer, or build Berth with an older toolkit",
     [](Machine& m) { m.server->driver_version = 11040; }},
    {"MismatchedDriver", "different versions", "Reboot",
     [](Machine& m) { m.server->start_failure = cudaErrorSystemDriverMismatch; }},
    {"BadVisibleDevices", "CUDA_VISIBLE_DEVICES=\"8\"", "Unset it",
     [](Machine& m) { m.environment = "CUDA_VISIBLE_DEVICES=8"; }},
    {"Architecture", "compute capability is 7.5, and this build is for [0-9]", "CMAKE_CUDA_ARCHITECTURES",
     [](Machine& m) {
       for (Card& card : m.server->cards) card.launch_failure = cudaErrorNoKernelImageForDevice;
     }},
    {"ExclusiveMode", "GPU:7 cannot be used.*exclusive mode", "nvidia-smi -c DEFAULT",
     [](Machine& m) {
       for (int i = 0; i < kMaxCards; ++i) {
         m.card(i).mode = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
         m.occupy(i, kGiB, 50);
       }
     }},
    {"FullCards", "memory is full", "Stop or wait for a process",
     [](Machine& m) {
       for (int i = 0; i < kMaxCards; ++i) m.occupy(i, m.card(i).total - 100 * kMiB, 0);
     }},
};

class Causes : public testing::TestWithParam<Cause>, public Machine {};

TEST_P(Causes, StopARunAndHaveTheirOwnFix) {
  const Cause& cause = GetParam();
  cause.bring_about(*this);
  if (IsSkipped()) return;
  const std::string error = json::parse(start("doctor --json").output())["error"];
  EXPECT_EQ(jobs.back().exit_code(), 3);
  EXPECT_THAT(error, AllOf(testing::ContainsRegex(cause.fact), HasSubstr("device=cpu")));
  for (const Cause& other : kCauses) {
    EXPECT_EQ(error.find(other.fix) != std::string::npos, std::string_view(other.name) == cause.name)
        << other.fix << " in " << error;
  }
  for (const char* arguments : {"bench", "bench device=0"}) {
    EXPECT_THAT(start(arguments).output(), HasSubstr(cause.fix));
    EXPECT_EQ(jobs.back().exit_code(), 3);
  }
}

INSTANTIATE_TEST_SUITE_P(Doctor, Causes, testing::ValuesIn(kCauses), [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace berth::fake
