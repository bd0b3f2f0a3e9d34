#include <limits>

#include "berth/allocator/allocator.h"
#include "placement/platform.h"
#include "tests/support/fresh_process.h"

namespace berth {
namespace {

using test::fake_gpus;
using test::kMiB;
using test::launch_nothing;
using test::standard_error_of;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

bool fits(std::string_view device, size_t bytes) {
  Allocator& allocator = Device(device).allocator();
  const auto block = allocator.try_allocate(bytes);
  if (block) allocator.deallocate(*block);
  return block.has_value();
}

size_t reserved_after_first_use(std::string_view device) {
  EXPECT_TRUE(fits(device, 256));
  return get_memory_info(device).reserved;
}

auto named(const char* name) { return Field(&PhysicalDevice::name, name); }

FRESH_TEST(MemoryFraction, CoversTheContextToo) {
  fake_gpus(1).overhead = 100 * kMiB;
  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.4}});
  EXPECT_TRUE(fits("gpu", 300 * kMiB));
  EXPECT_FALSE(fits("gpu", 301 * kMiB));
}

FRESH_TEST(MemoryFraction, YieldsToASmallerLimit) {
  fake_gpus(1);
  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.4, .memory_limit = 64 * kMiB}});
  EXPECT_TRUE(fits("gpu", 64 * kMiB));
  EXPECT_FALSE(fits("gpu", 65 * kMiB));
  EXPECT_TRUE(fits("cpu", 65 * kMiB));
}

FRESH_TEST(MemoryFraction, BelowTheContextIsAnErrorThatCanBeMended) {
  fake_gpus(1).overhead = 100 * kMiB;
  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.05}});
  EXPECT_ERROR(InvalidArgument, fits("gpu", 1), "the context and libraries take 100", "Raise");
  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.5}});
  EXPECT_TRUE(fits("gpu", 1));
}

FRESH_TEST(MemoryFraction, OutsideItsRangeAppliesNothing) {
  fake_gpus(0);
  for (const double bad : {0.0, -0.5, 1.01, std::numeric_limits<double>::quiet_NaN()}) {
    const Config config{.allow_soft_placement = true, .gpu_options = {.per_process_gpu_memory_fraction = bad}};
    EXPECT_ERROR(InvalidArgument, configure(config), "per_process_gpu_memory_fraction", "(0, 1]");
  }
  EXPECT_ERROR(InvalidArgument, configure({.cpu_options = {.memory_limit = 0}}), "memory_limit is 0");
  EXPECT_ERROR(InvalidArgument, configure({.gpu_options = {.memory_limit = 1024}}), "1024 bytes", "MB", "1073741824");
  EXPECT_THROW(DeviceScope("gpu"), DeviceError);
}

FRESH_TEST(MemoryLimit, AboveTheTotalIsReported) {
  fake_gpus(1);
  configure({.gpu_options = {.memory_limit = 2000 * kMiB}});
  EXPECT_THAT(standard_error_of([] { EXPECT_FALSE(fits("gpu", 1001 * kMiB)); }), HasSubstr("has only 1000"));
}

FRESH_TEST(MemoryLimit, HoldsOnTheCpu) {
  configure({.cpu_options = {.allow_growth = false}});
  EXPECT_ERROR(InvalidArgument, fits("cpu", 1), "needs a memory limit or fraction");
  configure({.cpu_options = {.memory_limit = 8 * kMiB}});
  EXPECT_EQ(reserved_after_first_use("cpu"), 8 * kMiB);
  EXPECT_THROW(Device("cpu").allocator().allocate(9 * kMiB), OutOfMemory);
}

FRESH_TEST(Growth, IsOnByDefaultAndSetPerDevice) {
  const auto& gpus = fake_gpus(3);
  const auto physical = list_physical_devices("GPU");
  set_memory_growth(physical[1], false);
  EXPECT_TRUE(get_memory_growth(physical[0]));
  EXPECT_FALSE(get_memory_growth(physical[1]));
  EXPECT_LE(reserved_after_first_use("gpu:0"), 4 * kMiB);
  EXPECT_EQ(reserved_after_first_use("gpu:1"), 1000 * kMiB);
  EXPECT_THAT(gpus.opened, ElementsAre(0, 1));
}

FRESH_TEST(Growth, TheEnvironmentOverridesTheProgram) {
  fake_gpus(3);
  configure({.gpu_options = {.allow_growth = true}});
  setenv("TF_FORCE_GPU_ALLOW_GROWTH", "false", 1);
  EXPECT_EQ(standard_error_of([] { EXPECT_EQ(reserved_after_first_use("gpu:0"), 1000 * kMiB); }),
            "berth: warning: TF_FORCE_GPU_ALLOW_GROWTH=false overrides allow_growth=true\n");
  EXPECT_LE(reserved_after_first_use("cpu"), 4 * kMiB) << "a CPU without a limit always grows";
  setenv("BERTH_ALLOW_GROWTH", "true", 1);
  EXPECT_LE(reserved_after_first_use("gpu:1"), 4 * kMiB);
  setenv("BERTH_ALLOW_GROWTH", "maybe", 1);
  EXPECT_ERROR(InvalidArgument, fits("gpu:2", 1), "BERTH_ALLOW_GROWTH=maybe: expected true or false");
}

FRESH_TEST(Growth, AValueThatTensorFlowIgnoresIsIgnored) {
  fake_gpus(1);
  setenv("TF_FORCE_GPU_ALLOW_GROWTH", "False", 1);
  EXPECT_EQ(standard_error_of([] { EXPECT_LE(reserved_after_first_use("gpu:0"), 4 * kMiB); }),
            "berth: warning: TF_FORCE_GPU_ALLOW_GROWTH=False: expected true or false, so it is ignored\n");
}

FRESH_TEST(LateConfiguration, AcceptsOnlyTheSameValues) {
  fake_gpus(2);
  const auto physical = list_physical_devices("GPU");
  const Device named_but_unused("gpu:0");
  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.4}});
  EXPECT_TRUE(fits("gpu:0", 1));

  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.4, .allow_growth = true}});
  set_memory_growth(physical[0], true);
  set_visible_devices(physical);
  set_logical_device_configuration(physical[0], {{}});
  configure({.allow_soft_placement = true, .log_device_placement = true, .cpu_options = {.memory_limit = kMiB}});
  set_memory_growth(physical[1], false);

  EXPECT_ERROR(InvalidArgument, configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.5}}), "from 0.4 to 0.5",
               "/physical_device:GPU:0 is already in use");
  EXPECT_ERROR(InvalidArgument, configure({.gpu_options = {.memory_limit = kMiB}}), "from unset to 1048576");
  EXPECT_ERROR(InvalidArgument, configure({.gpu_options = {.allow_growth = false}}), "from true to false");
  EXPECT_ERROR(InvalidArgument, set_memory_growth(physical[0], false), "already in use");
  EXPECT_ERROR(InvalidArgument, set_visible_devices({physical[1]}), "cannot change");
  EXPECT_ERROR(InvalidArgument, set_logical_device_configuration(physical[1], {{}, {}}), "cannot change");
}

FRESH_TEST(ChangeMemoryLimit, ReplacesBothOptionsOfADeviceInUse) {
  fake_gpus(2).overhead = 100 * kMiB;
  configure({.gpu_options = {.memory_limit = 600 * kMiB}});
  EXPECT_THAT(devices_in_use(), IsEmpty());
  EXPECT_TRUE(fits("gpu", 500 * kMiB));
  EXPECT_THAT(devices_in_use(), ElementsAre(Device("gpu")));

  change_memory_limit("GPU", 0.3, std::nullopt);
  EXPECT_LE(get_memory_info("gpu").reserved, 200 * kMiB);
  EXPECT_TRUE(fits("gpu", 200 * kMiB));
  EXPECT_FALSE(fits("gpu", 201 * kMiB));
  EXPECT_TRUE(fits("cpu", 301 * kMiB));

  change_memory_limit("GPU", 0.9, std::nullopt);
  EXPECT_TRUE(fits("gpu", 800 * kMiB));
  EXPECT_FALSE(fits("gpu", 801 * kMiB));
}

FRESH_TEST(ChangeMemoryLimit, RefusesLessThanLiveBlocksHold) {
  Allocator& allocator = Device("cpu").allocator();
  const Block block = allocator.allocate(16 * kMiB);
  EXPECT_ERROR(InvalidArgument, change_memory_limit("CPU", std::nullopt, 8 * kMiB), "cannot drop to 8", "holds 16");
  EXPECT_ERROR(InvalidArgument, change_memory_limit("CPU", 1.5, std::nullopt), "(0, 1]");
  EXPECT_TRUE(fits("cpu", 16 * kMiB));
  allocator.deallocate(block);
  change_memory_limit("CPU", std::nullopt, 8 * kMiB);
  EXPECT_FALSE(fits("cpu", 9 * kMiB));
}

FRESH_TEST(LogicalDevices, SplitACardByLimit) {
  auto& gpus = fake_gpus(2);
  gpus.overhead = 100 * kMiB;
  set_logical_device_configuration(list_physical_devices("GPU")[0], {{100 * kMiB}, {200 * kMiB}, {}});
  const size_t limits[] = {100, 200, 600, 900};
  ASSERT_EQ(list_logical_devices("gpu").size(), 4U);
  for (const Device& device : list_logical_devices("gpu")) {
    EXPECT_TRUE(fits(device.name(), limits[device.index()] * kMiB)) << device.name();
    EXPECT_FALSE(fits(device.name(), (limits[device.index()] + 1) * kMiB)) << device.name();
  }
  EXPECT_THAT(gpus.opened, ElementsAre(0, 1));
}

FRESH_TEST(LogicalDevices, SplitTheCpuWithOrWithoutLimits) {
  set_logical_device_configuration(list_physical_devices("CPU")[0], {{4 * kMiB}, {}});
  EXPECT_FALSE(fits("cpu:0", 5 * kMiB));
  EXPECT_TRUE(fits("cpu:1", 5 * kMiB));
}

FRESH_TEST(LogicalDevices, CannotExceedTheCardOrTheFraction) {
  fake_gpus(1);
  const PhysicalDevice card = list_physical_devices("GPU")[0];
  EXPECT_ERROR(InvalidArgument, set_logical_device_configuration(card, {{600 * kMiB}, {600 * kMiB}}), "left of");
  EXPECT_ERROR(InvalidArgument, set_logical_device_configuration(card, {{.memory_limit = 1024}}), "1024 bytes", "MB");
  EXPECT_ERROR(InvalidArgument, set_logical_device_configuration(card, {}), "got 0 parts");
  set_logical_device_configuration(card, {{300 * kMiB}, {300 * kMiB}});
  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.5}});
  EXPECT_ERROR(InvalidArgument, fits("gpu:0", 1), "the logical devices' limits 600");
}

FRESH_TEST(VisibleDevices, AreRenumberedInTheOrderGiven) {
  const auto& gpus = fake_gpus(3);
  const auto physical = list_physical_devices("GPU");
  EXPECT_ERROR(InvalidArgument, set_visible_devices({physical[0], physical[0]}), "listed twice");
  EXPECT_ERROR(InvalidArgument, set_visible_devices({physical[0]}, "CPU"), "have the type CPU");
  EXPECT_ERROR(InvalidArgument, set_visible_devices({}, "CPU"), "cannot be hidden");
  EXPECT_ERROR(InvalidArgument, set_visible_devices({}), "needs the type");
  EXPECT_ERROR(InvalidArgument, set_visible_devices({{.device_type = "GPU", .index = -1}}),
               "no physical GPU number -1");

  set_visible_devices({physical[2], physical[0]});
  EXPECT_THAT(get_visible_devices(), ElementsAre(named("/physical_device:CPU:0"), physical[2], physical[0]));
  EXPECT_EQ(list_physical_devices("GPU"), physical);
  launch_nothing(Device("gpu:0"));
  EXPECT_THAT(gpus.opened, ElementsAre(2));
  EXPECT_THROW(Device("gpu:2"), DeviceError);
}

FRESH_TEST(Listing, DescribesEveryDeviceAndOpensNone) {
  const auto& gpus = fake_gpus(3);
  configure({.gpu_options = {.per_process_gpu_memory_fraction = 0.5}});
  EXPECT_THAT(list_physical_devices(), ElementsAre(named("/physical_device:CPU:0"), named("/physical_device:GPU:0"),
                                                   named("/physical_device:GPU:1"), named("/physical_device:GPU:2")));
  EXPECT_ERROR(InvalidArgument, list_physical_devices("TPU"), R"(unknown device type "TPU")");

  const std::vector<DeviceAttributes> local = list_local_devices();
  ASSERT_EQ(local.size(), 4U);
  EXPECT_EQ(local[0].name, "/device:CPU:0");
  EXPECT_GT(local[0].memory_limit, 0U);
  EXPECT_EQ(local[2].name, "/device:GPU:1");
  EXPECT_EQ(local[2].device_type, "GPU");
  EXPECT_EQ(local[2].memory_limit, 500 * kMiB);
  EXPECT_EQ(local[2].locality.bus_id, "0000:02:00.0");
  EXPECT_THAT(local[2].locality.links, ElementsAre("/device:GPU:0"));
  EXPECT_THAT(local[3].locality.links, IsEmpty());
  EXPECT_EQ(local[2].physical_device_desc, "device: 1, name: Fake, pci bus id: 0000:02:00.0");
  EXPECT_NE(local[1].incarnation, local[2].incarnation);
  EXPECT_EQ(list_local_devices()[2].incarnation, local[2].incarnation);

  EXPECT_EQ(get_memory_info("gpu:0").peak, 0U);
  reset_memory_stats("gpu:0");
  release_cached_memory("gpu:0");
  Device("gpu:0").synchronize();
  EXPECT_THAT(gpus.opened, IsEmpty());
  EXPECT_EQ(gpus.discoveries, 1);
}

FRESH_TEST(MemoryInfo, FollowsTheAllocator) {
  Allocator& allocator = Device("cpu").allocator();
  const Block kept = allocator.allocate(kMiB);
  allocator.deallocate(allocator.allocate(16 * kMiB));
  EXPECT_EQ(get_memory_info("cpu").current, kMiB);
  EXPECT_EQ(get_memory_info("cpu").peak, 17 * kMiB);
  reset_memory_stats("cpu");
  EXPECT_EQ(get_memory_info("cpu").peak, kMiB);
  allocator.deallocate(kept);
  release_cached_memory("cpu");
  EXPECT_EQ(get_memory_info("cpu").reserved, 0U);
  EXPECT_GE(get_memory_info("cpu").peak_reserved, 17 * kMiB);
}

FRESH_TEST(Scratch, ShrinksToWhatFits) {
  auto& gpus = fake_gpus(1);
  configure({.gpu_options = {.memory_limit = 64 * kMiB}});
  const Device gpu("gpu");
  const auto granted = [&](size_t least, size_t wanted) {
    gpus.scratch = {least, wanted};
    launch_nothing(gpu);
    EXPECT_EQ(get_memory_info(gpu).current, 0U);
    return gpus.last_scratch;
  };
  EXPECT_EQ(granted(0, 0), 0U);
  EXPECT_EQ(granted(kMiB, 10 * kMiB), 10 * kMiB);
  EXPECT_EQ(granted(8 * kMiB, 208 * kMiB), 58 * kMiB);
  EXPECT_EQ(granted(64 * kMiB, 500 * kMiB), 64 * kMiB);
  EXPECT_THROW(granted(65 * kMiB, 500 * kMiB), OutOfMemory);
  EXPECT_EQ(gpus.launches, 4);

  gpu.allocator().allocate(64 * kMiB);
  gpus.scratch = {0, kMiB};
  launch_nothing(gpu);
  EXPECT_EQ(gpus.last_scratch, 0U);
}

FRESH_TEST(DryRun, OnlyAllocates) {
  auto& gpus = fake_gpus(1);
  gpus.scratch = {kMiB, 5000 * kMiB};
  const Device dry = dry_run_device(Device("gpu"));
  const DeviceScope on(dry);
  const DeviceScope nested("gpu");
  EXPECT_EQ(current_device(), dry);
  EXPECT_EQ(dry.name(), "/device:GPU:0 (dry run)");
  EXPECT_EQ(dry.fast_dtype(), DType::kBFloat16);

  const Block block = dry.allocator().allocate(kMiB);
  float value = 0;
  dry.backend().upload(block.data, &value, sizeof(value));
  EXPECT_ERROR(DeviceError, dry.backend().download(&value, block.data, sizeof(value)), "dry run");
  launch_nothing(dry);
  EXPECT_EQ(get_memory_info(dry).peak, 5001 * kMiB);

  EXPECT_EQ(gpus.launches, 0);
  EXPECT_EQ(get_memory_info("gpu").peak_reserved, 0U);
  EXPECT_THAT(list_logical_devices("GPU"), ElementsAre(Device("gpu")));
  EXPECT_EQ(get_memory_info(dry_run_device(Device("gpu"))).peak, 0U) << "each is new";
}

FRESH_TEST(Platforms, ATypeIsRegisteredOnce) {
  fake_gpus(1);
  EXPECT_ERROR(InvalidArgument, fake_gpus(1), "GPU already has a platform");
  EXPECT_ERROR(InvalidArgument, register_platform(nullptr), "null");
}

}  // namespace
}  // namespace berth
