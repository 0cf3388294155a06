#include <cuda.h>

#include <mutex>
#include <utility>
#include <vector>

#include "devices/cuda/module/checked.hpp"
#include "devices/cuda/module/loaded.hpp"

namespace tilewire::cuda {
namespace {

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

class DriverCard final : public Card {
 public:
  explicit DriverCard(const Loaded& gpu) : gpu_(gpu) {}
  DriverCard(const DriverCard&) = delete;
  DriverCard& operator=(const DriverCard&) = delete;

  // Nothing is left to do about a failure here.
  ~DriverCard() override {
    const BesideCaptures scope(gpu_.context);
    if (!mapped_.empty()) cuCtxSynchronize();  // The caller's kernels may still read a result.
    for (const CUdeviceptr arena : mapped_) cuMemUnmap(arena, arena_bytes_);
    if (base_ != 0) cuMemAddressFree(base_, reserved_bytes_);
    if (memory_) cuMemRelease(*memory_);
    if (pinned_ != nullptr) cuMemFreeHost(pinned_);
    if (mark_ != nullptr) cuEventDestroy(mark_);
    if (handover_ != nullptr) cuEventDestroy(handover_);
    if (side_stream_ != nullptr) cuStreamDestroy(side_stream_);
    if (own_stream_ != nullptr) cuStreamDestroy(own_stream_);
  }

  void start() {
    const BesideCaptures scope(gpu_.context);
    check(cuStreamCreate(&own_stream_, CU_STREAM_NON_BLOCKING), "make a stream");
    check(cuEventCreate(&mark_, CU_EVENT_DISABLE_TIMING), "make an event");
    check(cuEventCreate(&handover_, CU_EVENT_DISABLE_TIMING), "make an event");
    stream_ = own_stream_;
  }

  [[nodiscard]] const Facts& facts() const override { return gpu_.facts; }

  void create_arena(size_t bytes) override {
    const BesideCaptures scope(gpu_.context);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location = location();
    CUmemGenericAllocationHandle memory = 0;
    check(cuMemCreate(&memory, bytes, &properties, 0),
          fmt::format("take {} MiB of GPU {} (see TILEWIRE_MEMORY_LIMIT)", bytes >> 20,
                      facts().index));
    memory_ = memory;
    arena_bytes_ = bytes;
  }

  int export_arena() override {
    const InContext scope(gpu_.context);
    int descriptor = -1;
    check(cuMemExportToShareableHandle(&descriptor, memory_.value_or(0),
                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
          "share the GPU's memory");
    return descriptor;
  }

  char* map_arenas(std::span<const Peer> peers, uint32_t rank) override {
    const BesideCaptures scope(gpu_.context);
    mapped_.reserve(peers.size());
    CUdeviceptr base = 0;
    check(cuMemAddressReserve(&base, peers.size() * arena_bytes_, 0, 0, 0),
          "reserve addresses on the GPU");
    base_ = base;
    reserved_bytes_ = peers.size() * arena_bytes_;
    map(rank, memory_.value_or(0));
    for (uint32_t peer = 0; peer < peers.size(); ++peer) {
      if (peer != rank) import(peer, peers[peer]);
    }
    return reinterpret_cast<char*>(base_);  // NOLINT(performance-no-int-to-ptr)
  }

  void* pin(size_t bytes) override {
    const BesideCaptures scope(gpu_.context);
    void* pinned = nullptr;
    check(cuMemHostAlloc(&pinned, bytes, CU_MEMHOSTALLOC_DEVICEMAP), "pin memory for the GPU");
    return pinned_ = pinned;
  }

  void retire(uint32_t* word, uint32_t value) noexcept override {
    const BesideCaptures scope(gpu_.context);
    cuEventSynchronize(mark_);  // The next fails if some stream is being captured.
    cuCtxSynchronize();
    cuMemsetD32Async(address_of(word), value, 1, own_stream_);
    cuStreamSynchronize(own_stream_);
    for (; mapped_.size() > 1; mapped_.pop_back()) cuMemUnmap(mapped_.back(), arena_bytes_);
  }

  bool holds(uintptr_t address) override {
    const InContext scope(gpu_.context);
    std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                     CU_POINTER_ATTRIBUTE_IS_MANAGED};
    unsigned type = 0;
    int ordinal = -1;
    unsigned managed = 0;
    std::array<void*, 3> answers{&type, &ordinal, &managed};
    check(cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), address),
          "describe an address");
    return managed != 0 || (type == CU_MEMORYTYPE_DEVICE && ordinal == facts().index);
  }

  [[nodiscard]] void* function(Entry entry) const override {
    return gpu_.entries[std::to_underlying(entry)];
  }

  void download(void* target, const void* source, size_t bytes) override {
    const BesideCaptures scope(gpu_.context);
    std::call_once(side_stream_made_, [this] {
      check(cuStreamCreate(&side_stream_, CU_STREAM_NON_BLOCKING), "make a stream");
    });
    check(cuMemcpyAsync(address_of(target), address_of(source), bytes, side_stream_),
          "copy from the GPU");
    check(cuStreamSynchronize(side_stream_), "copy from the GPU");
  }

  void set_stream(void* stream) override {
    auto* next = static_cast<CUstream>(stream);
    if (next == stream_) return;
    const BesideCaptures scope(gpu_.context);
    const std::optional<uint64_t> later = capture_of(next);
    // The default stream cannot be asked while a blocking stream is captured.
    CUstreamCaptureStatus status{};
    if (cuStreamIsCapturing(stream_, &status) != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
      const std::optional<uint64_t> earlier = capture_of(stream_);
      if (earlier == later || !earlier) check(cuEventRecord(handover_, stream_), "leave a stream");
      if (earlier == later) {
        check(cuStreamWaitEvent(next, handover_, 0), "order one stream behind another");
      } else if (!earlier) {  // A graph cannot depend on work from outside it.
        check(cuEventSynchronize(handover_), "wait for a stream");
      }
    }
    stream_ = next;
  }

  std::optional<uint64_t> capture() override {
    const InContext scope(gpu_.context);
    return capture_of(stream_);
  }

  void follow_capture(void (*ended)(void*), void* context) override {
    const InContext scope(gpu_.context);
    CUgraph graph = nullptr;
    CUuserObject object = nullptr;
    CUresult result = capture_info(stream_, nullptr, &graph).result;
    if (graph == nullptr && result == CUDA_SUCCESS) result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (result == CUDA_SUCCESS) {
      result = cuUserObjectCreate(&object, context, ended, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    }
    if (result != CUDA_SUCCESS) {
      ended(context);
    } else {
      result = cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
      if (result != CUDA_SUCCESS) cuUserObjectRelease(object, 1);
    }
    check(result, "tie memory to the graph being captured");
  }

  void launch(void* function, uint32_t blocks, size_t near_scratch, void** parameters) override {
    const InContext scope(gpu_.context);
    // NOLINTNEXTLINE(readability-suspicious-call-argument): a grid is made of blocks
    check(cuLaunchKernel(static_cast<CUfunction>(function), blocks, 1, 1, kBlockThreads, 1, 1,
                         near_scratch, stream_, parameters, nullptr),
          "launch a kernel");
  }

  void copy(void* target, const void* source, size_t bytes) override {
    const BesideCaptures scope(gpu_.context);
    check(cuMemcpyAsync(address_of(target), address_of(source), bytes, stream_), "copy on the GPU");
  }

  void clear(void* target, size_t bytes) override {
    const InContext scope(gpu_.context);
    check(cuMemsetD8Async(address_of(target), 0, bytes, stream_), "clear the GPU's memory");
  }

  void mark() override {
    const InContext scope(gpu_.context);
    check(cuEventRecord(mark_, stream_), "record an event");
  }

  bool reached_mark() override {
    const BesideCaptures scope(gpu_.context);
    const CUresult result = cuEventQuery(mark_);
    if (result != CUDA_ERROR_NOT_READY) check(result, "finish the GPU's work");
    return result == CUDA_SUCCESS;
  }

  void finish_stream() override {
    const BesideCaptures scope(gpu_.context);
    check(cuStreamSynchronize(stream_), "finish the GPU's work");
  }

  void synchronize() override {
    const BesideCaptures scope(gpu_.context);
    check(cuCtxSynchronize(), "finish the GPU's work");
  }

 private:
  [[nodiscard]] CUmemLocation location() const {
    CUmemLocation location{};
    location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    location.id = gpu_.device;
    return location;
  }

  // Says why, where the peer's GPU is visible. Otherwise only mapping its memory can tell.
  void check_access(uint32_t rank, const Uuid& uuid) const {
    if (uuid == facts().uuid) return;
    int count = 0;
    check(cuDeviceGetCount(&count), "count the GPUs");
    for (CUdevice other = 0; other < count; ++other) {
      if (uuid_of(other) != uuid) continue;
      int reaches = 0;
      check(cuDeviceCanAccessPeer(&reaches, gpu_.device, other), "ask for peer access");
      if (reaches != 0) return;
      throw Failure(TW_UNSUPPORTED,
                    fmt::format("GPU {} has no peer access to GPU {}, where rank {} is (see "
                                "nvidia-smi topo -p2p r)",
                                facts().index, other, rank));
    }
  }

  void import(uint32_t rank, const Peer& peer) {
    check_access(rank, peer.uuid);
    CUmemGenericAllocationHandle memory = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a descriptor in this form
    void* descriptor = reinterpret_cast<void*>(static_cast<uintptr_t>(peer.descriptor));
    check(cuMemImportFromShareableHandle(&memory, descriptor,
                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          fmt::format("open the GPU memory of rank {}", rank));
    try {
      map(rank, memory);
    } catch (...) {
      cuMemRelease(memory);
      throw;
    }
    cuMemRelease(memory);  // The mapping keeps it, even if its owner dies.
  }

  void map(uint32_t rank, CUmemGenericAllocationHandle memory) {
    const CUdeviceptr arena = base_ + (rank * arena_bytes_);
    const std::string action = fmt::format("map the GPU memory of rank {}", rank);
    check(cuMemMap(arena, arena_bytes_, 0, memory, 0), action);
    mapped_.push_back(arena);
    const CUmemAccessDesc access{location(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(cuMemSetAccess(arena, arena_bytes_, &access, 1), action);
  }

  struct CaptureInfo {
    CUresult result;
    CUstreamCaptureStatus status;
  };

  static CaptureInfo capture_info(CUstream stream, cuuint64_t* id, CUgraph* graph) {
    CUstreamCaptureStatus status{};
    const CUresult result =
        cuStreamGetCaptureInfo(stream, &status, id, graph, nullptr, nullptr, nullptr);
    return {result, status};
  }

  static std::optional<uint64_t> capture_of(CUstream stream) {
    cuuint64_t id = 0;
    const CaptureInfo info = capture_info(stream, &id, nullptr);
    if (info.result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
      throw Failure(TW_INVALID_ARGUMENT,
                    "the communicator is on the default stream while a blocking stream is being "
                    "captured: give it that stream");
    }
    check(info.result, "use the stream");
    if (info.status == CU_STREAM_CAPTURE_STATUS_NONE) return std::nullopt;
    return id;
  }

  const Loaded& gpu_;
  CUstream own_stream_ = nullptr;
  CUstream stream_ = nullptr;
  CUstream side_stream_ = nullptr;
  std::once_flag side_stream_made_;
  CUevent mark_ = nullptr;
  CUevent handover_ = nullptr;
  void* pinned_ = nullptr;
  std::optional<CUmemGenericAllocationHandle> memory_;
  size_t arena_bytes_ = 0;
  CUdeviceptr base_ = 0;
  size_t reserved_bytes_ = 0;
  std::vector<CUdeviceptr> mapped_;  // This rank's comes first.
};

}  // namespace

std::unique_ptr<Card> open_card(const Loaded& gpu) {
  auto card = std::make_unique<DriverCard>(gpu);
  card->start();
  return card;
}

}  // namespace tilewire::cuda
