// `berth run`, and waiting for room, on a fake eight-card server.
#include "tests/kernels/cuda/fake/machine.h"

namespace berth::fake {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// Starts `berth run`, with a program that says which cards it got and then stays.
class BerthRun : public EightCards {
 protected:
  Job& run(const std::string& options, const std::string& script = "exec sleep 100") {
    // The shell needs no fake driver, and starts faster without.
    return start(fmt::format("run {} -- env -u LD_PRELOAD sh -c 'exec 3>&1 4>&1; echo on $CUDA_VISIBLE_DEVICES.; {}'",
                             options, script));
  }
  // nvidia-smi's numbers.
  std::vector<int> cards_of(Job& job) const {
    const std::string output = job.output("000.\n");
    std::vector<int> cards;
    for (int i = 0; i < kMaxCards; ++i) {
      if (output.find(server->uuid(i)) != std::string::npos) cards.push_back(i);
    }
    return cards;
  }
  std::string refusal(const std::string& options, int exit_code = 3) {
    Job& job = run(options, "true");
    const std::string output = job.output();
    EXPECT_EQ(job.exit_code(), exit_code) << output;
    return output;
  }
};

TEST_F(BerthRun, TwelveStartedTogetherSpreadEvenlyOverEightCards) {
  server->together = 12;
  for (int i = 0; i < 12; ++i) run("memory=5GiB");
  std::vector<int> counts(kMaxCards);
  for (Job& job : jobs) ++counts.at(cards_of(job).at(0));
  EXPECT_THAT(counts, testing::UnorderedElementsAre(1, 1, 1, 1, 2, 2, 2, 2));
  EXPECT_THAT(contexts_made(), Each(0));
}

TEST_F(BerthRun, ThoseThatWaitStartAsRoomAppears) {
  for (int i = 0; i < kMaxCards; ++i) card(i).total = 15 * kGiB;
  server->together = 12;
  std::vector<Job*> running;
  std::vector<Job*> waiting;
  for (int i = 0; i < 12; ++i) run("memory=10GiB wait=true");
  for (Job& job : jobs)
    (job.output("GiB").find("waiting for") == std::string::npos ? running : waiting).push_back(&job);
  ASSERT_EQ(running.size(), 8);
  std::set<int> taken;
  for (Job* job : running) taken.insert(cards_of(*job).at(0));
  EXPECT_EQ(taken.size(), 8);
  EXPECT_THAT(waiting[0]->output("allocated"),
              AllOf(HasSubstr("waiting for a GPU with 10.0 GiB free: 0 of 8 have room"),
                    HasSubstr("has 5.0 GiB free, after 10.0 GiB that jobs have claimed and not yet allocated")));

  const auto has_started = [](Job* job) { return job->output("").find("claimed 10.0 GiB") != std::string::npos; };
  for (Job* ending : std::span(running).first(4)) {
    const std::vector<int> freed = cards_of(*ending);
    kill(ending->pid(), SIGKILL);
    for (int i = 0; i < 12'000 && std::ranges::none_of(waiting, has_started); ++i) usleep(5000);
    ASSERT_EQ(std::ranges::count_if(waiting, has_started), 1);
    EXPECT_EQ(cards_of(**std::ranges::find_if(waiting, has_started)), freed);
    std::erase_if(waiting, has_started);
  }
}

TEST_F(BerthRun, ClaimedMemoryCountsOnceWhenTheProgramsChildAllocatesIt) {
  environment = "CUDA_VISIBLE_DEVICES=1";
  const std::string output =
      run("memory=50GiB", "timeout 100 tail --pid=$$ -f /dev/null & echo child $!!; wait").output("!");
  EXPECT_THAT(refusal("memory=31GiB"), HasSubstr("nvidia-smi's GPU 3 has 30.0 GiB free, after 50.0 GiB"));
  Process& child = card(3).add_process(std::stoi(output.substr(output.find("child ") + 6)), 20 * kGiB);
  card(3).load = 100;
  EXPECT_THAT(refusal("memory=31GiB"), HasSubstr("has 30.0 GiB free, after 30.0 GiB"));
  child.bytes = 60 * kGiB;
  EXPECT_THAT(refusal("memory=21GiB"), HasSubstr("has 20.0 GiB free. With wait=true"));
  EXPECT_THAT(run("memory=20GiB").output("000.\n"), HasSubstr("100% load, 20.0 GiB free, 1 other job\n"));
}

TEST_F(BerthRun, SeveralCardsComeAllAtOnceOrNotAtAll) {
  for (const int busy : {2, 3, 5}) occupy(busy, 70 * kGiB, 0);
  EXPECT_THAT(run("gpus=4 memory=20GiB wait=true").output("GiB free\n"),
              HasSubstr("waiting for 4 GPUs with 20.0 GiB free on each: 3 of 8 have room"));
  EXPECT_THAT(cards_of(run("gpus=3 memory=60GiB")), ElementsAre(4, 6, 7));
  card(5).processes[0].pid = 0;
  EXPECT_THAT(cards_of(jobs.front()), ElementsAre(4, 5, 6, 7));
}

TEST_F(BerthRun, WhatCanNeverStartFailsAtOnce) {
  EXPECT_THAT(refusal("gpus=9 wait=true"), HasSubstr("9 GPUs are needed, and this process sees 8"));
  EXPECT_THAT(refusal("gpus=7 memory=16GiB wait=true"), HasSubstr("6 of 8 are that large"));
  EXPECT_THAT(refusal("memory=10", 2), HasSubstr("such as 10GiB"));
  EXPECT_THAT(refusal("gpus=0", 2), HasSubstr("gpus is 0"));
  EXPECT_THAT(start("run wait=true -- no-such-program").output(), HasSubstr("no such program is on PATH"));
  EXPECT_THAT(start("run python train.py").output(), HasSubstr("Put -- before the program"));
  environment = "CUDA_VISIBLE_DEVICES=-1";
  EXPECT_THAT(refusal("wait=true"), HasSubstr("hides every GPU"));
}

TEST_F(BerthRun, ArgumentsSignalsAndTheExitCodeAreTheProgramsOwn) {
  EXPECT_THAT(start("run -- printf '[%s]' '$(id); a' '' --json --help gpus=9 -- '*'").output(),
              testing::EndsWith("\n[$(id); a][][--json][--help][gpus=9][--][*]"));
  Job& job = run("", "trap \"exit 42\" TERM; echo ready; while :; do sleep 0.02; done");
  job.output("ready");
  kill(job.pid(), SIGTERM);
  job.output();
  EXPECT_EQ(job.exit_code(), 42);
}

TEST_F(BerthRun, AnExclusiveCardTakesOneJobAndNoCudaBackEndIsNeeded) {
  fs::remove(module());
  for (Card& one : server->cards) one.mode = CU_COMPUTEMODE_PROHIBITED;
  card(6).mode = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
  EXPECT_THAT(cards_of(run("")), ElementsAre(6));
  EXPECT_THAT(refusal(""), HasSubstr("a GPU with 25% of the memory free: 0 of 8 have room"));
}

TEST_F(BerthRun, BerthsOwnJobsKeepOffClaimedMemoryAndUseTheirOwnClaim) {
  for (int i = 4; i < kMaxCards; ++i) occupy(i, 70 * kGiB, 0);
  occupy(3, kGiB, 100);
  occupy(3, kGiB, 100);
  server->holds_jobs = true;
  Job& inner = start(fmt::format("run memory=70GiB -- '{}' bench imgsz=32 batch=2 memory_limit=70GiB", BERTH_COMMAND));
  EXPECT_EQ(card_of(inner), 2);
  EXPECT_THAT(inner.output("\nmemory "), HasSubstr("it is the only GPU: 0% load, 80.0 GiB free\n"));
  EXPECT_EQ(devices()["devices"][1]["claims"], 1);
  EXPECT_EQ(card_taken("memory_limit=20GiB"), 3);
}

TEST_F(BerthRun, TrainingWaitsForRoomAndThenHoldsIt) {
  for (int i = 2; i < kMaxCards; ++i) occupy(i, 50 * kGiB, 0);
  server->holds_jobs = true;
  const std::string data = (folder.path() / "shapes").string();
  start(fmt::format("shapes project='{}' name=shapes imgsz=32 train_images=4 val_images=2", folder.path().string()))
      .output();
  const std::string train = fmt::format("train data='{0}' project='{0}' memory_limit=50GiB wait=true", data);
  Job& any = start(train);
  EXPECT_THAT(any.output("GiB free\n"), HasSubstr("waiting for a GPU with 50.0 GiB free: 0 of 8 have room"));
  EXPECT_THAT(contexts_made(), Each(0));
  card(6).processes[0].pid = 0;
  EXPECT_EQ(card_of(any), 6);

  Job& named = start(train + " device=4");
  EXPECT_THAT(named.output("allocated"), HasSubstr("waiting for nvidia-smi's GPU 6 with 50.0 GiB free"));
  kill(any.pid(), SIGKILL);
  any.output();
  EXPECT_EQ(card_of(named), 6);
}

}  // namespace
}  // namespace berth::fake
