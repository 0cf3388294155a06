#include "transports/ucx/module/context.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <span>

#include "base/error.hpp"
#include "base/thread.hpp"
#include "transports/ucx/module/message.hpp"

namespace tilewire::ucx {
namespace {

// Sequentially consistent: whoever sees a claim sees its claimant.
std::atomic<int> claims{0};
std::atomic<pid_t> claimant{0};

// The user's UCX_<name>, or empty.
std::string users(std::string_view name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing here sets one
  const char* value = std::getenv(fmt::format("UCX_{}", name).c_str());
  return value == nullptr ? "" : value;
}

void add_devices(uct_component_h component, const char* domain_name,
                 std::vector<std::string>& devices) {
  uct_md_config_t* config = nullptr;
  if (uct_md_config_read(component, nullptr, nullptr, &config) != UCS_OK) return;
  const Owned<void, uct_config_release> owned_config(config);
  uct_md_h domain = nullptr;
  if (uct_md_open(component, domain_name, config, &domain) != UCS_OK) return;
  const Owned<uct_md, uct_md_close> owned_domain(domain);
  uct_tl_resource_desc_t* list = nullptr;
  unsigned count = 0;
  if (uct_md_query_tl_resources(domain, &list, &count) != UCS_OK) return;
  const Owned<uct_tl_resource_desc_t, uct_release_tl_resource_list> owned_list(list);
  for (const auto& resource : std::span(list, count)) {
    if (!std::ranges::contains(devices, resource.dev_name)) devices.emplace_back(resource.dev_name);
  }
}

// Those that UCX can open, and that UCX_NET_DEVICES allows.
std::vector<std::string> find_rdma_devices() {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  check(uct_query_components(&components, &count), "list its components");
  const Owned<uct_component_h, uct_release_component_list> owned(components);
  std::vector<std::string> devices;
  for (uct_component_h component : std::span(components, count)) {
    uct_component_attr_t about{};
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
    if (uct_component_query(component, &about) != UCS_OK) continue;
    if (about.name != std::string_view("ib") || about.md_resource_count == 0) continue;
    std::vector<uct_md_resource_desc_t> domains(about.md_resource_count);
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    about.md_resources = domains.data();
    if (uct_component_query(component, &about) != UCS_OK) continue;
    for (const auto& domain : domains) add_devices(component, domain.md_name, devices);
  }
  if (const std::string allowed = users("NET_DEVICES"); !allowed.empty() && allowed != "all") {
    const bool negated = allowed.starts_with('^');
    const std::string listed = fmt::format(",{},", allowed.substr(negated ? 1 : 0));
    std::erase_if(devices, [&](const std::string& device) {
      return listed.contains(fmt::format(",{},", device)) == negated;
    });
  }
  return devices;
}

// Only /proc says what an epoll descriptor watches.
// NOLINTNEXTLINE(misc-no-recursion): the kernel nests them five deep at most
void shut_sockets_under(int events) {
  std::array<char, 256> text{};
  fmt::format_to_n(text.data(), text.size() - 1, "/proc/thread-self/fdinfo/{}", events);
  const Owned<FILE, std::fclose> info(std::fopen(text.data(), "re"));
  while (info && std::fgets(text.data(), text.size(), info.get()) != nullptr) {
    constexpr std::string_view kWatched = "tfd:";
    if (!std::string_view(text.data()).starts_with(kWatched)) continue;
    const auto fd = static_cast<int>(std::strtol(text.data() + kWatched.size(), nullptr, 10));
    if (shutdown(fd, SHUT_WR) != 0 && errno == ENOTSOCK) shut_sockets_under(fd);
  }
}

bool is_before(unsigned version) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp_get_version(&major, &minor, &release);
  return major == 1 && minor < version;
}

class Configuration {
 public:
  Configuration() {
    ucp_config_t* config = nullptr;
    check(ucp_config_read(nullptr, nullptr, &config), "read its settings");
    config_.reset(config);
  }

  [[nodiscard]] ucp_config_t* get() const { return config_.get(); }

  void insist(std::string name, const std::string& value) const {
    // Older versions know a transport's settings only without its prefix.
    if (is_before(17) && name.starts_with("TCP_")) name.erase(0, 4);
    check(ucp_config_modify(get(), name.c_str(), value.c_str()), fmt::format("set {}", name));
  }
  void suggest(const std::string& name, const std::string& value) const {
    if (users(name).empty()) insist(name, value);
  }

 private:
  Owned<ucp_config_t, ucp_config_release> config_;
};

}  // namespace

void check(ucs_status_t status, std::string_view action) {
  if (status == UCS_OK) return;
  fail(status == UCS_ERR_NO_MEMORY ? TW_OUT_OF_MEMORY : TW_SYSTEM_ERROR, "UCX cannot {}: {}",
       action, ucs_status_string(status));
}

Context::Claim::Claim() {
  if (claims.load() != 0 && claimant.load() != getpid()) {
    fail(TW_UNSUPPORTED,
         "this process was forked from one with ranks on other hosts, and UCX cannot start again "
         "in it; fork before joining, or start a new program");
  }
  claimant.store(getpid());
  claims.fetch_add(1);
}

Context::Claim::~Claim() { claims.fetch_sub(1); }

Context::Context(const std::string& interface, bool rendezvous) {
  if (access(fmt::format("/sys/class/net/{}", interface).c_str(), F_OK) != 0) {
    fail(TW_SYSTEM_ERROR,
         "UCX cannot use {}, which /sys/class/net does not list; in a network namespace, mount its "
         "own /sys, as ip netns exec does",
         interface);
  }
  const BlockedSignals blocked;  // UCX starts a thread.
  rdma_devices_ = find_rdma_devices();
  std::vector<std::string> devices = rdma_devices_;
  devices.push_back(interface);

  const Configuration config;
  config.insist("NET_DEVICES", fmt::format("{}", fmt::join(devices, ",")));
  config.insist("TCP_PUT_ENABLE", "n");  // Their target checks nothing.
  config.insist("TCP_CONN_NB", "y");     // A blocking connect would have no deadline.
  config.suggest("TLS", rdma_devices_.empty() ? "tcp" : "ib,tcp");
  // UCX completes a "zero-copy" TCP send twice if its connection breaks midway, and aborts. A
  // "short" one is written from its source too, but for what the socket does not take at once.
  config.insist("ZCOPY_THRESH", "inf");
  for (const char* name : {"TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE"}) {
    config.insist(name, std::to_string(kMostDataBytes + 1024));
  }
  const std::string transports = users("TLS");
  const bool only_tcp = transports.empty() ? rdma_devices_.empty() : transports == "tcp";
  sends_at_once_ = only_tcp && !rendezvous && is_before(16);
  if (sends_at_once_) {  // Each of these could make a message longer than a short one may be.
    config.insist("RNDV_THRESH", "inf");
    config.insist("PROTO_ENABLE", "n");
  }

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check(ucp_init(&params, config.get(), &context), fmt::format("start on {}", interface));
  context_.reset(context);

  ucp_worker_params_t worker_params{};
  worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  worker_params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check(ucp_worker_create(context, &worker_params, &worker), "create a worker");
  worker_.reset(worker);
  check(ucp_worker_get_efd(worker, &events_), "give a descriptor to wait on");
}

void Context::shut_sockets() const { shut_sockets_under(events_); }

// UCX 1.13 says which devices an endpoint has only in print.
bool Context::uses_rdma(ucp_ep_h endpoint) const {
  if (rdma_devices_.empty()) return false;
  std::string text(size_t{16} << 10, '\0');
  if (const Owned<FILE, std::fclose> stream{fmemopen(text.data(), text.size(), "w")}) {
    ucp_ep_print_info(endpoint, stream.get());
  }
  return std::ranges::any_of(
      rdma_devices_, [&](const std::string& device) { return text.contains('/' + device); });
}

}  // namespace tilewire::ucx
