// Communicators on a GPU: their share of it, their barrier, and their parts.
#include <thread>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuCommunicator = OnGpu;

TEST_F(GpuCommunicator, SharesTheSmsAmongItsThreadsAndWaitsForAllAtABarrier) {
  const Shared<std::array<std::atomic<int>, 9>> arrivals;  // By size.
  run_threads(kAllSizes, [&](Gpu& gpu) {
    const tw_comm_info info = gpu.comm.info();
    EXPECT_STREQ(info.device, "cuda");
    EXPECT_EQ(info.device_index, 0);
    int sms = 0;
    must(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0), "cudaDeviceGetAttribute");
    EXPECT_GE(info.sms, 1);
    EXPECT_LE(info.sms * gpu.size, sms);
    EXPECT_GE(describe_cuda().devices, 1) << describe_cuda().text;

    for (int number = 1; number <= 16; ++number) {
      if (number % gpu.size == gpu.rank) std::this_thread::sleep_for(2ms);
      ++arrivals->at(gpu.size);
      gpu.comm.barrier();
      EXPECT_GE(arrivals->at(gpu.size), number * gpu.size);
    }
  });
}

TEST_F(GpuCommunicator, WorksWithinMaxSmsEvenIfThatDiffersByRank) {
  const std::vector<tw_unique_id> ids = unique_ids(3);
  run_threads({3}, [&](Gpu& gpu) {
    const std::array caps{1, 3, 1 + 2 * gpu.rank};
    for (size_t index = 0; index < caps.size(); ++index) {
      Gpu narrow(gpu.self, join_on_gpu(gpu.self, ids[index], {.max_sms = caps[index]}));
      EXPECT_EQ(narrow.comm.info().sms, caps[index]);
      expect_correct_on_all_paths(narrow, Round({.top_k = 4}, 0, {70, 0, 9}));
      const Layer many{.experts = 1025, .hidden = 24, .top_k = 8};
      expect_correct_on_both_layers(narrow, Round(many, 1, 3, 1000), path(3));
      expect_correct_on_both_layers(narrow, Round({.hidden = 7168}, 2, 3), path(3));
      gpu.meet();
    }
  });
}

void play_on_parts(Gpu& gpu) {
  const int color = gpu.rank % 2;
  Gpu part(gpu.self, gpu.comm.split(color, -gpu.rank));
  EXPECT_STREQ(part.comm.info().device, "cuda");
  EXPECT_EQ(part.size, (gpu.size + 1 - color) / 2);
  EXPECT_EQ(part.rank, part.size - 1 - gpu.rank / 2);

  for (int number = 0; number < kPaths; ++number) {
    const Layer layer{.max_tokens = kCaps[number % 2]};
    const ExpertParallel whole_ep(gpu.comm, layer.options());
    const ExpertParallel part_ep(part.comm, layer.options());
    GpuExchange on_whole(gpu, whole_ep, Round(layer, number, gpu.size), path(number));
    GpuExchange on_part(part, part_ep, Round(layer, 10 + 2 * number + color, part.size), path(3));
    // The library lines up a communicator's own threads only, so none may allocate meanwhile.
    gpu.meet();
    on_part.dispatch();
    on_whole.dispatch();
    on_part.combine();
    on_whole.combine();
    gpu.meet();
  }
  if (color == 0) part.comm.abort();
  gpu.meet();
  EXPECT_EQ(tw_check(part.comm.handle()), color == 0 ? TW_ABORTED : TW_OK);
  expect_usable(gpu);
}

TEST_F(GpuCommunicator, SplitsIntoPartsThatWorkAndBreakOnTheirOwn) {
  run_threads({5}, play_on_parts);
  run_processes(3, play_on_parts);
}

}  // namespace
}  // namespace tilewire::test
