// Joining: which GPU a rank gets, how much of it, and what is refused.
#include "fake_cuda/play.hpp"
#include "support/expect.hpp"

namespace tilewire::test {
namespace {

void expect_unsupported(const fake::Machine& machine, const char* reason) {
  run_on_gpus({.gpus = kApart, .machine = machine, .join = false},
              [&](Gpu& gpu) { EXPECT_FAILS(init(gpu.options()), TW_UNSUPPORTED, reason); });
}

TEST(FakeGpuStart, SaysWhatTheMachineLacks) {
  expect_unsupported({.gpus = 0}, "CUDA_ERROR_NO_DEVICE");
  expect_unsupported({.driver_version = 12080}, "the driver supports CUDA 12");
  expect_unsupported({.capability = 7}, "compute capability 8.0");
  expect_unsupported({.descriptors = false}, "shared by a descriptor");
  expect_unsupported({.island = 1}, "no peer access");
}

TEST(FakeGpuStart, DescribesTheGpusOrWhyThereAreNone) {
  for (const int gpus : {0, 3}) {
    run_on_gpus({.gpus = {0}, .machine = {.gpus = gpus}, .join = false}, [&](Gpu& /*gpu*/) {
      const tw_cuda_info info = describe_cuda();
      EXPECT_EQ(info.devices, gpus);
      EXPECT_PRED2(contains, info.text, gpus == 0 ? "CUDA_ERROR_NO_DEVICE" : "Fake GPU 0");
    });
  }
}

TEST(FakeGpuStart, TakesTheNamedGpuOrTheThreadsOrOneByRank) {
  run_on_gpus({.gpus = {1, 1, 0}, .machine = {.gpus = 2}, .join = false}, [](Gpu& gpu) {
    tw_init_options options = gpu.options(0);
    options.device = "cuda";
    EXPECT_EQ(init(options).info().device_index, gpu.rank % 2);

    const OwnCalls other(1 - gpu.index);
    options.id = gpu.options(1).id;
    EXPECT_EQ(init(options).info().device_index, 1 - gpu.index);

    gpu.join(gpu.options(2));
    EXPECT_EQ(gpu.comm.info().device_index, gpu.index);
    EXPECT_STREQ(gpu.comm.info().device, "cuda");
    expect_usable(gpu);
    gpu.comm.close();
    CUdevice current = -1;
    must(cuCtxGetDevice(&current));
    EXPECT_EQ(current, 1 - gpu.index);
  });
}

TEST(FakeGpuStart, OneRanksBadChoiceFailsAllAndTheNextTryWorks) {
  struct Case {
    const char* device;
    int max_sms;
    uint64_t memory_limit;
    tw_status status;
    const char* text;
  };
  for (const Case& bad : {Case{"cuda:4", 0, 0, TW_INVALID_ARGUMENT, "GPUs run from 0 to 3"},
                          Case{"cuda:x", 0, 0, TW_INVALID_ARGUMENT, "cuda:x"},
                          Case{"cpu", 0, 0, TW_MISMATCH, "cuda only on ranks 0"},
                          Case{"sim", 0, 0, TW_MISMATCH, "cuda only on ranks 0"},
                          Case{"cuda", -1, 0, TW_INVALID_ARGUMENT, "max_sms is -1"},
                          Case{"cuda", 0, kMiB, TW_OUT_OF_MEMORY, "TILEWIRE_MEMORY_LIMIT"}}) {
    run_on_gpus({.gpus = {0, 1, 2}, .machine = kSmall, .join = false}, [&](Gpu& gpu) {
      tw_init_options options = gpu.options();
      if (gpu.rank == 1) {
        options.device = bad.device;
        options.max_sms = bad.max_sms;
        options.memory_limit = bad.memory_limit;
      }
      EXPECT_FAILS(init(options), bad.status, bad.text);
      gpu.join(gpu.options(1));
      EXPECT_OK(tw_barrier(gpu.comm.handle()));
    });
  }
}

TEST(FakeGpuStart, NeighboursShareTheSmsAndLaunchesStayWithinMaxSms) {
  const fake::Machine machine{.sms = 13};
  run_on_gpus({.gpus = {0, 0, 0, 1}, .machine = machine, .join = false}, [](Gpu& gpu) {
    tw_init_options options = gpu.options();
    options.max_sms = std::array{0, 2, 100, 0}.at(gpu.rank);
    const int sms = std::array{4, 2, 4, 13}.at(gpu.rank);
    gpu.join(options);
    EXPECT_EQ(gpu.comm.info().sms, sms);
    expect_correct(gpu, ExpertParallel(gpu.comm, kWaits.options()), Round(kWaits, 0, gpu.size, 20));
    EXPECT_EQ(fake::thread().last_launch.blocks, sms);
    EXPECT_EQ(gpu.comm.split(gpu.rank).info().sms, sms);
  });
}

TEST(FakeGpuStart, RefusesMoreNeighboursThanSms) {
  run_on_gpus({.gpus = {0, 0, 0, 1}, .machine = {.sms = 2}, .join = false}, [](Gpu& gpu) {
    EXPECT_FAILS(init(gpu.options()), TW_UNSUPPORTED, "3 ranks share GPU 0");
  });
}

// In one stream, two threads' kernels could each stand before the one that a peer waits for.
TEST(FakeGpuStart, OnlyAThreadWithAGpuToItselfUsesTheDefaultStreamEvenAfterASplit) {
  run_on_gpus({.gpus = {0, 0, 1}, .join = false}, [](Gpu& gpu) {
    gpu.comm = init(gpu.options());
    gpu.comm.barrier();
    EXPECT_EQ(fake::thread().last_launch.stream == nullptr, gpu.rank == 2);
    gpu.comm.split(gpu.rank == 0 ? 0 : 1).barrier();
    EXPECT_EQ(fake::thread().last_launch.stream == nullptr, gpu.rank == 2);
  });
}

}  // namespace
}  // namespace tilewire::test
