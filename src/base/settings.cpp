#include "base/settings.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "base/error.hpp"
#include "base/patience.hpp"
#include "base/text.hpp"

namespace tilewire {
namespace {

bool parse_at_least(int least, std::string_view value, std::optional<int>& result) {
  result = parse_number<int>(value);
  return result && *result >= least;
}

bool parse_bytes(std::string_view value, std::optional<uint64_t>& result) {
  const size_t unit = std::string_view("KMGT").find(value.back());
  const size_t shift = unit == std::string_view::npos ? 0 : 10 * (unit + 1);
  if (shift != 0) value.remove_suffix(1);
  const auto number = parse_number<uint64_t>(value);
  if (!number || *number > (UINT64_MAX >> shift)) return false;
  result = *number << shift;
  return true;
}

bool parse_timeout(std::string_view value, Settings& settings) {
  const double seconds = parse_number<double>(value).value_or(0);
  if (std::isnan(seconds) || seconds <= 0) return false;
  settings.timeout_ms = std::llround(std::clamp<double>(seconds * 1000, 1, kLongestTimeoutMs));
  return true;
}

bool parse_transport(std::string_view value, Settings& settings) {
  if (value == "shm") settings.transport = TransportKind::kShm;
  if (value == "ucx") settings.transport = TransportKind::kUcx;
  return settings.transport != TransportKind::kAuto || value == "auto";
}

bool parse_log(std::string_view value, Settings& settings) {
  if (value == "info") settings.log = LogLevel::kInfo;
  if (value == "debug") settings.log = LogLevel::kDebug;
  return settings.log != LogLevel::kOff || value == "off";
}

bool parse_relay(std::string_view value, Settings& settings) {
  if (value == "always" || value == "never") settings.relay = value == "always";
  return settings.relay || value == "auto";
}

using View = std::string_view;

constexpr std::array kDeviceNames{"cpu", "sim", "cuda"};

constexpr auto kSettings = std::to_array<Setting>({
    {"TILEWIRE_TIMEOUT", "60",
     "Seconds that any one wait may last, unless init is given a timeout.", false, parse_timeout},
    {"TILEWIRE_TRANSPORT", "auto",
     "How ranks reach each other: auto, shm (one host only), or ucx, which makes each rank a host "
     "of "
     "its own.",
     false, parse_transport},
    {"TILEWIRE_DEVICE", "cpu",
     "What runs the kernels, unless init is told: cpu, cuda, cuda:N, or sim, which simulates "
     "hostile hardware. Of one kind on all ranks.",
     false, [](View value, Settings& s) { return s.choose_device(value); }},
    {"TILEWIRE_SIM_SEED", "0", "The whole number that decides, and so replays, a run on sim.",
     false,
     [](View value, Settings& s) {
       s.sim_seed = parse_number<uint64_t>(value).value_or(0);
       return parse_number<uint64_t>(value).has_value();
     }},
    {"TILEWIRE_SIM_CORES", "1 to 4, by the seed",
     "Simulated cores of a rank that share a dispatch or combine, 1 to 1024. Equal on all ranks "
     "that stream.",
     false,
     [](View value, Settings& s) {
       return parse_at_least(1, value, s.sim_cores) && s.sim_cores <= kMostCores;
     }},
    {"TILEWIRE_SIM_DROP", "none",
     "A step for sim to leave out, to see whether a test notices: write_back, invalidate, drain or "
     "wait, then @FILE:LINE.",
     false, [](View value, Settings& s) { return (s.sim_drop = value).contains('@'); }},
    {"TILEWIRE_LOG", "off", "What goes to standard error: off, info or debug.", false, parse_log},
    {"TILEWIRE_THREADS", "the rank's share of its cores",
     "Threads for large batches, 1 or more. Affinity and the cgroup's quota still cap it.", false,
     [](View value, Settings& s) { return parse_at_least(1, value, s.threads); }},
    {"TILEWIRE_RELAY", "auto",
     "Whether a token with several experts on a peer is sent once and copied there: auto, always "
     "or never.",
     false, parse_relay},
    {"TILEWIRE_SENDERS", "0; on sim, a third of TILEWIRE_SIM_CORES, or 1",
     "Cores of a streaming dispatch or combine that only send, each on a queue pair of its own. "
     "With "
     "0, the first core sends too.",
     false,
     [](View value, Settings& s) {
       return parse_at_least(0, value, s.senders) && s.senders < kMostCores;
     }},
    {"TILEWIRE_START_GATE", "off",
     "For timing: with on, a streaming combine starts work only when all ranks have called it.",
     false,
     [](View value, Settings& s) {
       s.start_gate = value == "on";
       return s.start_gate || value == "off";
     }},
    {"TILEWIRE_COPY_ENGINE", "auto",
     "Whether an engine makes asynchronous copies: auto, or off for plain copies.", false,
     [](View value, Settings& s) {
       s.copy_engine = value == "auto";
       return s.copy_engine || value == "off";
     }},
    {"TILEWIRE_MEMORY_LIMIT", "the machine's or the cgroup's memory; a 16th of a GPU's",
     "Most shared memory for one rank of one communicator, in bytes; K, M, G or T may follow. The "
     "lowest of any rank holds for all. A GPU's is taken at once.",
     false, [](View value, Settings& s) { return parse_bytes(value, s.memory_limit); }},
    {"TILEWIRE_CACHE_LIMIT", "a quarter of memory, divided among the ranks",
     "Most free shared memory that one rank keeps for reuse, in bytes; K, M, G or T may follow.",
     false, [](View value, Settings& s) { return parse_bytes(value, s.cache_limit); }},
    {"TILEWIRE_RANK", "from the launcher", "This process's rank, from 0, when joining by hand.",
     false, [](View value, Settings& s) { return parse_at_least(0, value, s.rank); }},
    {"TILEWIRE_SIZE", "from the launcher", "The number of ranks, when joining by hand.", false,
     [](View value, Settings& s) { return parse_at_least(1, value, s.size); }},
    {"TILEWIRE_TOKEN", "none",
     "Any secret text that names the job and admits ranks to it; equal on all.", true,
     [](View value, Settings& s) { return !(s.token = value).empty(); }},
    {"TILEWIRE_ROOT", "none", "Rank 0's host:port, where ranks on several hosts meet.", false,
     [](View value, Settings& s) { return !(s.root = value).empty(); }},
    {"TILEWIRE_INTERFACE", "the one that leads to rank 0",
     "The network interface on which this rank reaches other hosts, such as eth0.", false,
     [](View value, Settings& s) { return !(s.interface = value).empty(); }},
    {"TILEWIRE_HOST", "none",
     "For tests: any text. Ranks whose texts differ count as being on different hosts.", false,
     [](View value, Settings& s) { return !(s.host = value).empty(); }},
    {"TILEWIRE_NOTIFY", "none",
     "Set by tilewire run: the socket where a rank says that a peer's failure caused its own.",
     false, [](View value, Settings& s) { return !(s.notify = value).empty(); }},
    {"TILEWIRE_COUNTER_START", "0", "For tests: where all counters start, below 2^62.", false,
     [](View value, Settings& s) {
       s.counter_start = parse_number<uint64_t>(value).value_or(UINT64_MAX);
       return s.counter_start >> 62 == 0;
     }},
});

}  // namespace

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  return value == nullptr ? "" : value;
}

std::span<const Setting> all_settings() { return kSettings; }

const char* device_name(DeviceKind kind) { return kDeviceNames[std::to_underlying(kind)]; }

bool Settings::choose_device(std::string_view name) {
  constexpr std::string_view kNumbered = "cuda:";
  gpu.reset();
  if (name.starts_with(kNumbered)) {
    if (!parse_at_least(0, name.substr(kNumbered.size()), gpu)) return false;
    name = "cuda";
  }
  const size_t index = std::ranges::find(kDeviceNames, name) - kDeviceNames.begin();
  if (index != kDeviceNames.size()) device = static_cast<DeviceKind>(index);
  return index != kDeviceNames.size();
}

Settings Settings::read() {
  Settings settings;
  for (const Setting& setting : kSettings) {
    const std::string_view value = environment(setting.name);
    if (value.empty() || setting.parse(value, settings) || settings.fault) continue;
    settings.fault.emplace(TW_INVALID_ARGUMENT, fmt::format("{} is \"{}\", which is not valid. {}",
                                                            setting.name, value, setting.help));
  }
  return settings;
}

}  // namespace tilewire
