#include <fmt/core.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <tilewire.hpp>
#include <vector>

#include "commands.hpp"
#include "harness/json.hpp"
#include "harness/machine.hpp"
#include "harness/table.hpp"
#include "topology.hpp"

namespace tilewire::cli {
namespace {

using harness::counted;
using harness::Json;

struct Backend {
  const char* name;
  const char* kind;
  bool run_on_hardware;
  const char* what;
};

constexpr std::array<Backend, 6> kBackends = {{
    {"cpu", "device", true, "vector code on the host's cores"},
    {"cuda", "device", false, "dispatch, combine, windows and kernels on NVIDIA GPUs"},
    {"sim", "device", false, "simulated cores and engines, for testing kernels"},
    {"shm", "transport", true, "shared memory between the ranks of one host"},
    {"ucx/tcp", "transport", false, "TCP between hosts; tested between network namespaces"},
    {"ucx/rdma", "transport", false, "InfiniBand or RoCE between hosts, where UCX finds it"},
}};

struct Setting {
  const tw_setting* declared;
  std::optional<std::string> value;
};

std::vector<Setting> settings() {
  std::vector<Setting> all;
  while (const tw_setting* declared = tw_setting_at(all.size())) {
    Setting& setting = all.emplace_back(Setting{declared, {}});
    // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment here
    if (const char* value = std::getenv(declared->name)) {
      setting.value = declared->secret ? "(hidden)" : value;
    }
  }
  return all;
}

struct CopyEngine {
  std::string name;
  std::string reason;  // why there is none
};

// What a rank would get if it ran here alone, self-test included.
CopyEngine copy_engine() {
  try {
    const tw_copy_engine_info engine = init(unique_id(), 0, 1).start_copy_engine();
    return {engine.engine, engine.reason};
  } catch (const Error& error) {  // A bad setting, say, which the rest may help to find.
    return {"none", error.what()};
  }
}

tw_network_info describe_network() {
  auto network = sized<tw_network_info>();
  throw_if_failed(tw_describe_network(&network));
  return network;
}

void print_as_json(const tw_machine_info& machine, const Topology& topology) {
  Json json = {{"version", tw_version()},
               {"protocol", machine.protocol},
               {"launcher", machine.launcher},
               {"machine",
                {{"processor", topology.processor()},
                 {"simd", machine.simd},
                 {"packages", topology.count(HWLOC_OBJ_PACKAGE)},
                 {"numa_nodes", topology.count(HWLOC_OBJ_NUMANODE)},
                 {"cores", topology.count(HWLOC_OBJ_CORE)},
                 {"hardware_threads", machine.cores},
                 {"core_quota", machine.core_quota > 0 ? Json(machine.core_quota) : Json()},
                 {"cache_bytes", machine.cache_bytes},
                 {"memory_bytes", machine.memory_bytes}}}};
  const CopyEngine engine = copy_engine();
  json["copy_engine"] = {{"name", engine.name}, {"reason", engine.reason}};
  const tw_cuda_info cuda = describe_cuda();
  json["cuda"] = {{"devices", cuda.devices}, {cuda.devices != 0 ? "name" : "reason", cuda.text}};
  const tw_network_info network = describe_network();
  json["network"] = {{"available", network.available != 0},
                     {network.available != 0 ? "version" : "reason", network.text}};
  for (const Backend& backend : kBackends) {
    json["backends"][backend.name] = {{"kind", backend.kind},
                                      {"run_on_hardware", backend.run_on_hardware}};
  }
  for (const auto& [declared, value] : settings()) {
    json["settings"][declared->name] = {{"value", value ? Json(*value) : Json()},
                                        {"default", declared->fallback},
                                        {"help", declared->help}};
  }
  harness::print_json(json);
}

void print_as_text(const tw_machine_info& machine, const Topology& topology) {
  fmt::print("tilewire {} (protocol {})\n\n", tw_version(), machine.protocol);
  harness::Table facts({"Machine", "Available to this process"}, 2);
  facts.add({"processor", topology.processor()});
  facts.add({"vector code", machine.simd});
  facts.add({"cores", fmt::format("{} ({}, {}, {})", topology.count(HWLOC_OBJ_CORE),
                                  counted(machine.cores, "hardware thread"),
                                  counted(topology.count(HWLOC_OBJ_PACKAGE), "package"),
                                  counted(topology.count(HWLOC_OBJ_NUMANODE), "NUMA node"))});
  facts.add({"core quota", machine.core_quota > 0 ? harness::figure(machine.core_quota) : "none"});
  facts.add({"last-level cache", harness::byte_size(machine.cache_bytes)});
  facts.add({"memory", harness::byte_size(machine.memory_bytes)});
  const tw_cuda_info cuda = describe_cuda();
  facts.add({"GPUs", cuda.devices != 0 ? fmt::format("{} ({})", cuda.devices, cuda.text)
                                       : fmt::format("none: {}", cuda.text)});
  const tw_network_info network = describe_network();
  facts.add({"network", fmt::format("{}{}", network.available != 0 ? "" : "none: ", network.text)});
  facts.add({"launcher", machine.launcher});
  const CopyEngine engine = copy_engine();
  facts.add({"copy engine", engine.reason.empty() ? engine.name + ", for a rank that runs alone"
                                                  : engine.name + ": " + engine.reason});

  harness::Table backends({"Back end", "Kind", "Run on real hardware", "What"}, 4);
  for (const Backend& backend : kBackends) {
    backends.add(
        {backend.name, backend.kind, backend.run_on_hardware ? "yes" : "no", backend.what});
  }
  fmt::print("{}\n{}\nSettings\n", facts.plain(), backends.plain());
  for (const auto& [declared, value] : settings()) {
    fmt::print("  {}{}\n      {}\n", declared->name,
               value ? "=" + *value : fmt::format(" (unset: {})", declared->fallback),
               declared->help);
  }
}

}  // namespace

void info(bool json) { (json ? print_as_json : print_as_text)(harness::machine(), Topology()); }

}  // namespace tilewire::cli
