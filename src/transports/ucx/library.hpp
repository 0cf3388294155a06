// The UCX transport as the library sees it. The code is in a module, which alone links UCX.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/bell.hpp"
#include "base/hash.hpp"
#include "base/transport.hpp"

namespace tilewire::ucx {

// What peers may read and write, and what to ring when they have.
struct Landing {
  std::span<char> arena;
  size_t first_offset = 0;  // What lies before this is the rank's own.
  Bell* bell = nullptr;
};

class Worker : public Transport {
 public:
  struct Options {
    uint32_t rank = 0;
    uint32_t size = 1;
    std::string interface;    // the only one on which TCP is used
    Digest key{};             // Messages without it are ignored.
    bool rendezvous = false;  // For tests: over TCP too, where UCX's own checks are weaker.
  };

  [[nodiscard]] virtual std::span<const std::byte> address() const = 0;

  // Comes before any call of Transport's. `addresses` are by rank, and empty for those on this
  // host.
  virtual void start(const Landing& landing, std::span<const std::vector<std::byte>> addresses) = 0;
};

class Library {
 public:
  static constexpr const char* kSymbol = "tilewire_ucx_library";
  static constexpr int kVersion = 1;

  // Loads the module, or fails with TW_UNSUPPORTED.
  static Library& get();

  [[nodiscard]] virtual const char* version() const = 0;
  [[nodiscard]] virtual std::unique_ptr<Worker> open(const Worker::Options& options) const = 0;

 protected:
  ~Library() = default;
};

}  // namespace tilewire::ucx
