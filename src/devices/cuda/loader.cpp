// Finds the module beside the library.
#include <dlfcn.h>

#include <filesystem>

#include "base/error.hpp"
#include "devices/cuda/card.hpp"

namespace tilewire::cuda {
namespace {

// Resolved at load: the library's own path may be relative to a directory that is left later.
const std::filesystem::path* const kModulePath = []() noexcept {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&Driver::get), &library);
  std::error_code ignored;
  return new std::filesystem::path(
      std::filesystem::weakly_canonical(library.dli_fname, ignored).parent_path() /
      "libtilewire-cuda.so");
}();

Driver& load() {
  if (!std::filesystem::exists(*kModulePath)) {
    fail(TW_UNSUPPORTED, "tilewire was built without the CUDA toolkit: there is no {}",
         kModulePath->string());
  }
  void* module = dlopen(kModulePath->c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): its text is the thread's own
  if (module == nullptr) fail(TW_UNSUPPORTED, "cannot load NVIDIA's driver: {}", dlerror());
  auto* entry = reinterpret_cast<Driver* (*)(int)>(dlsym(module, Driver::kSymbol));
  Driver* driver = entry == nullptr ? nullptr : entry(Driver::kVersion);
  if (driver == nullptr) {
    fail(TW_UNSUPPORTED, "{} is from another version of tilewire", kModulePath->string());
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
