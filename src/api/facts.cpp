// Errors, and facts about the library and the machine.

#include <vector>

#include "api/boundary.hpp"
#include "base/dtype.hpp"
#include "base/machine.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "bootstrap/invitation.hpp"
#include "devices/cpu/rows.hpp"
#include "devices/cuda/card.hpp"
#include "transports/ucx/library.hpp"

using namespace tilewire;

namespace {

// Needs no destructor, so that calls may still fail while the thread or the process exits.
thread_local FixedText<4096> last_message;
thread_local int last_lost_rank = -1;

}  // namespace

tw_status api::report(const char* call) noexcept {
  try {
    const Failure failure = Failure::current();
    last_message = fmt::format("{}: {}", call, failure.what());
    last_lost_rank = failure.status() == TW_PEER_LOST ? failure.origin() : -1;
    return failure.status();
  } catch (const std::exception&) {
    last_message = "out of memory";
    last_lost_rank = -1;
    return TW_OUT_OF_MEMORY;
  }
}

const char* tw_last_error() { return last_message.c_str(); }

int tw_last_error_rank() { return last_lost_rank; }

const char* tw_version() { return TILEWIRE_VERSION; }

const char* tw_dtype_name(tw_dtype dtype) { return dtype_name(dtype); }

tw_status tw_describe_machine(tw_machine_info* info) {
  return api::guard("describe_machine", [&] {
    api::sized("info", info);
    *info = {.struct_size = info->struct_size,
             .simd = cpu::instruction_set(),
             .launcher = launcher_name(),
             .cores = static_cast<int>(machine::cores().count()),
             .core_quota = machine::core_quota(),
             .memory_bytes = machine::memory_bytes(),
             .cache_bytes = machine::last_level_cache().bytes,
             .protocol = kProtocol};
  });
}

tw_status tw_describe_cuda(tw_cuda_info* info) {
  return api::guard("describe_cuda", [&] {
    *info = {.struct_size = api::sized("info", info).struct_size, .devices = 0, .text = {}};
    std::string text;
    try {
      cuda::Driver& driver = cuda::Driver::get();
      text = driver.name(0);
      info->devices = driver.count();
    } catch (const Failure& failure) {
      text = failure.what();
    }
    text.copy(info->text, sizeof(info->text) - 1);
  });
}

tw_status tw_describe_network(tw_network_info* info) {
  return api::guard("describe_network", [&] {
    *info = {.struct_size = api::sized("info", info).struct_size, .available = 0, .text = {}};
    std::string text;
    try {
      text = fmt::format("UCX {}", ucx::Library::get().version());
      info->available = 1;
    } catch (const Failure& failure) {
      text = failure.what();
    }
    text.copy(info->text, sizeof(info->text) - 1);
  });
}

const tw_setting* tw_setting_at(size_t index) {
  static const std::vector<tw_setting> kTable = [] {
    std::vector<tw_setting> table;
    for (const Setting& setting : all_settings()) {
      table.push_back({setting.name, setting.fallback, setting.help, setting.secret ? 1 : 0});
    }
    return table;
  }();
  return index < kTable.size() ? &kTable[index] : nullptr;
}
