// The fake itself: the other tests prove little unless it objects and counts.
#include "fake_cuda/gpu.hpp"
#include "support/expect.hpp"

namespace tilewire::test {
namespace {

#define EXPECT_OBJECTION(call, text) \
  EXPECT_NE((call), CUDA_SUCCESS);   \
  EXPECT_PRED2(contains, fake::take_objections(), (text))

TEST(FakeDriver, ObjectsToMisuseAndCountsWhatIsLive) {
  run_on_gpus({.gpus = {0}, .join = false}, [](Gpu& gpu) {
    CUevent event = nullptr;
    EXPECT_OBJECTION(cuEventCreate(&event, 0), "before cuInit");
    gpu.stream = gpu.new_stream();
    EXPECT_OBJECTION(cuEventCreate(&event, 0), "no context");
    const OwnCalls own(0);
    must(cuEventCreate(&event, 0));
    EXPECT_PRED2(contains, fake::leaks(), "event");
    must(cuEventDestroy(event));
    EXPECT_OBJECTION(cuEventDestroy(event), "not live");
    EXPECT_OBJECTION(cuMemUnmap(0, 2 * kMiB), "no such range");

    CUgraph graph = nullptr;
    must(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_OBJECTION(cuCtxSynchronize(), "being captured");
    EXPECT_EQ(cuStreamEndCapture(gpu.stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

TEST(FakeDriver, ObjectsToUnmappingWhatPendingWorkUses) {
  run_on_gpus({.gpus = {0}}, [](Gpu& gpu) {
    const Buffer buffer = gpu.comm.alloc(8);
    const auto address = reinterpret_cast<CUdeviceptr>(buffer.data());
    std::atomic<bool>& released = gpu.hold();
    const OwnCalls own(0);
    must(cuMemsetD8Async(address, 0, 8, gpu.stream));
    EXPECT_OBJECTION(cuMemUnmap(address / (2 * kMiB) * (2 * kMiB), 16 * kMiB), "pending work");
    released = true;
  });
}

}  // namespace
}  // namespace tilewire::test
