#include "base/error.hpp"
#include "base/module.hpp"
#include "devices/cuda/card.hpp"

namespace tilewire::cuda {

Driver& Driver::get() {
  constexpr Module kModule{"libtilewire-cuda.so", kSymbol, kVersion, "the CUDA toolkit",
                           "NVIDIA's driver"};
  static Driver& driver = *static_cast<Driver*>(kModule.load());  // One that throws is tried again.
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
