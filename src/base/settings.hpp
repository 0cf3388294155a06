// The TILEWIRE_* environment variables: one table declares, documents and parses them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/error.hpp"

namespace tilewire {

enum class LogLevel : uint8_t { kOff, kInfo, kDebug };

enum class DeviceKind : uint8_t { kCpu, kSim, kCuda };

enum class TransportKind : uint8_t { kAuto, kShm, kUcx };

const char* device_name(DeviceKind kind);

inline constexpr int kMostCores = 1024;  // of one launch

struct Settings {
  std::optional<int> rank;
  std::optional<int> size;
  std::string host;
  std::string root;
  std::string token;
  std::string interface;
  TransportKind transport = TransportKind::kAuto;
  std::string notify;
  std::optional<int64_t> timeout_ms;
  std::optional<int> threads;
  std::optional<bool> relay;
  std::optional<int> senders;
  bool start_gate = false;
  bool copy_engine = true;
  DeviceKind device = DeviceKind::kCpu;
  std::optional<int> gpu;
  std::optional<uint32_t> max_sms;
  bool shares_gpu = false;  // with another thread, as found when joining
  uint64_t sim_seed = 0;
  std::optional<int> sim_cores;
  std::string sim_drop;
  std::optional<uint64_t> memory_limit;
  std::optional<uint64_t> cache_limit;
  uint64_t counter_start = 0;
  LogLevel log = LogLevel::kOff;
  std::optional<Failure> fault;  // the first malformed variable

  // Reads the environment. An empty variable counts as unset.
  static Settings read();

  // "cpu", "sim", "cuda" or "cuda:N". False if it is none of them.
  bool choose_device(std::string_view name);
};

struct Setting {
  const char* name;
  const char* fallback;
  const char* help;
  bool secret;
  bool (*parse)(std::string_view value, Settings& settings);  // false: malformed
};

std::span<const Setting> all_settings();

// The value of any variable; empty if it is unset.
std::string_view environment(const char* name);

}  // namespace tilewire
