// Finds the module beside the library.
#include <dlfcn.h>

#include <array>
#include <climits>
#include <filesystem>

#include "base/error.hpp"
#include "devices/cuda/card.hpp"

namespace tilewire::cuda {
namespace {

// The loader remembers the directory, even if it found the library by a relative path.
std::filesystem::path module_path() {
  Dl_info ignored{};
  void* library = nullptr;
  std::array<char, PATH_MAX> directory{};
  dladdr1(reinterpret_cast<void*>(&Driver::get), &ignored, &library, RTLD_DL_LINKMAP);
  dlinfo(library, RTLD_DI_ORIGIN, directory.data());
  return std::filesystem::path(directory.data()) / "libtilewire-cuda.so";
}

Driver& load() {
  const std::filesystem::path path = module_path();
  if (!std::filesystem::exists(path)) {
    fail(TW_UNSUPPORTED, "tilewire was built without the CUDA toolkit: there is no {}",
         path.string());
  }
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): its text is the thread's own
  if (module == nullptr) fail(TW_UNSUPPORTED, "cannot load NVIDIA's driver: {}", dlerror());
  auto* entry = reinterpret_cast<Driver* (*)(int)>(dlsym(module, Driver::kSymbol));
  Driver* driver = entry == nullptr ? nullptr : entry(Driver::kVersion);
  if (driver == nullptr) {
    fail(TW_UNSUPPORTED, "{} is from another version of tilewire", path.string());
  }
  return *driver;
}

}  // namespace

Driver& Driver::get() {
  static Driver& driver = load();  // One that throws is tried again.
  int devices = 0;
  try {
    devices = driver.count();
  } catch (const Failure& failure) {
    throw Failure(TW_UNSUPPORTED, failure.what());
  }
  if (devices == 0) fail(TW_UNSUPPORTED, "there is no GPU");
  return driver;
}

}  // namespace tilewire::cuda
