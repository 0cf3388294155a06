// The module's one entry point.
#include <cuda.h>

#include <map>
#include <mutex>

#include "devices/cuda/module/checked.hpp"
#include "devices/cuda/module/loaded.hpp"

// NOLINTNEXTLINE(hicpp-no-assembler)
asm(".pushsection .rodata\n.balign 64\n.hidden tilewire_cuda_kernels\ntilewire_cuda_kernels:\n"
    ".incbin \"" TILEWIRE_FATBIN "\"\n.popsection");
extern "C" const char tilewire_cuda_kernels[];

namespace tilewire::cuda {
namespace {

constexpr std::array<const char*, kEntries> kEntryNames{"tilewire_gather", "tilewire_dispatch",
                                                        "tilewire_combine", "tilewire_restride",
                                                        "tilewire_signal"};

CUdevice device_at(int index) {
  CUdevice device = 0;
  check(cuDeviceGet(&device, index), "find the GPU");
  return device;
}

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(cuDeviceGetAttribute(&value, which, device), "describe the GPU");
  return value;
}

void check_abilities(CUdevice device, int index) {
  const auto require = [index](bool holds, const char* what) {
    if (!holds) throw Failure(TW_UNSUPPORTED, fmt::format("GPU {} lacks {}", index, what));
  };
  require(attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 8,
          "compute capability 8.0 or later");
  require(attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0,
          "memory that can be shared by a descriptor");
}

void load_kernels(Loaded& gpu) {
  const BesideCaptures scope(gpu.context);
  CUmodule module = nullptr;
  check(cuModuleLoadData(&module, tilewire_cuda_kernels), "load the kernels");
  try {
    for (size_t i = 0; i < kEntries; ++i) {
      check(cuModuleGetFunction(&gpu.entries[i], module, kEntryNames[i]), "load a kernel");
    }
  } catch (...) {
    cuModuleUnload(module);
    throw;
  }
}

Loaded start_gpu(int index) {
  Loaded gpu{.device = device_at(index)};
  check_abilities(gpu.device, index);
  gpu.facts = {
      index, uuid_of(gpu.device),
      static_cast<uint32_t>(attribute(gpu.device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)), 0};
  check(cuDeviceTotalMem(&gpu.facts.memory_bytes, gpu.device), "describe the GPU");
  check(cuDevicePrimaryCtxRetain(&gpu.context, gpu.device), "make a context on the GPU");
  try {
    load_kernels(gpu);
  } catch (...) {
    cuDevicePrimaryCtxRelease(gpu.device);
    throw;
  }
  return gpu;
}

class Module final : public Driver {
 public:
  int count() override {
    check(cuInit(0), "start the CUDA driver");
    int version = 0;
    check(cuDriverGetVersion(&version), "start the CUDA driver");
    if (version / 1000 < CUDA_VERSION / 1000) {
      throw Failure(TW_UNSUPPORTED,
                    fmt::format("the driver supports CUDA {}, but tilewire was built for {}",
                                version / 1000, CUDA_VERSION / 1000));
    }
    int devices = 0;
    check(cuDeviceGetCount(&devices), "count the GPUs");
    return devices;
  }

  std::string name(int index) override {
    std::array<char, 256> text{};
    check(cuDeviceGetName(text.data(), text.size() - 1, device_at(index)), "describe the GPU");
    return text.data();
  }

  std::optional<int> current() override {
    CUdevice device = 0;
    if (cuCtxGetDevice(&device) != CUDA_SUCCESS) return std::nullopt;
    return device;  // A CUdevice is its ordinal.
  }

  std::unique_ptr<Card> open(int index) override {
    const std::scoped_lock lock(mutex_);
    if (!gpus_.contains(index)) gpus_.emplace(index, start_gpu(index));
    return open_card(gpus_.at(index));
  }

 private:
  std::mutex mutex_;
  std::map<int, Loaded> gpus_;
};

}  // namespace

Uuid uuid_of(CUdevice device) {
  CUuuid uuid{};
  check(cuDeviceGetUuid(&uuid, device), "describe the GPU");
  return std::to_array(uuid.bytes);
}

}  // namespace tilewire::cuda

// Null if the library is of another version.
extern "C" [[gnu::visibility("default")]] tilewire::cuda::Driver* tilewire_cuda_driver(
    int version) {
  static auto* const kModule = new tilewire::cuda::Module;  // Cards may outlive the statics.
  return version == tilewire::cuda::Driver::kVersion ? kModule : nullptr;
}
