// The Transport over one UCX worker. A mutex makes all threads one.
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <optional>
#include <thread>

#include "base/error.hpp"
#include "base/patience.hpp"
#include "base/thread.hpp"
#include "transports/ucx/library.hpp"
#include "transports/ucx/module/context.hpp"
#include "transports/ucx/module/message.hpp"
#include "transports/ucx/module/outbox.hpp"
#include "transports/ucx/module/receiver.hpp"

namespace tilewire::ucx {
namespace {

constexpr unsigned kMessageId = 1;
// While others poll, the thread looks this often whether they still do.
constexpr int64_t kRestNs = kNsPerMs;
// For UCX to cancel what is in flight.
constexpr int64_t kCancelNs = 1000 * kNsPerMs;

class AmWorker final : public Worker, Outbox::Owner, Receiver::Owner {
 public:
  explicit AmWorker(const Options& options)
      : options_(options),
        peers_(options.size),
        outbox_(*this, options.key, options.rank, options.size),
        context_(std::in_place, options.interface, options.rendezvous) {
    ucp_address_t* address = nullptr;
    size_t bytes = 0;
    check(ucp_worker_get_address(worker(), &address, &bytes), "give its address");
    address_.assign_range(std::span(reinterpret_cast<const std::byte*>(address), bytes));
    ucp_worker_release_address(worker(), address);
    events_ = context_->events();
    at_once_ = context_->sends_at_once();
    alarm_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (alarm_ < 0) fail_errno("watch the network");
  }
  AmWorker(const AmWorker&) = delete;
  AmWorker& operator=(const AmWorker&) = delete;
  ~AmWorker() override {
    halt();
    close(alarm_);
  }

  [[nodiscard]] std::span<const std::byte> address() const override { return address_; }

  void start(const Landing& landing, std::span<const std::vector<std::byte>> addresses) override {
    bell_ = landing.bell;
    receiver_ = std::make_unique<Receiver>(static_cast<Receiver::Owner&>(*this), options_.key,
                                           landing, options_.size);
    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                         UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    handler.id = kMessageId;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.cb = on_message;
    handler.arg = this;
    check(ucp_worker_set_am_recv_handler(worker(), &handler), "receive active messages");
    for (uint32_t rank = 0; rank < options_.size; ++rank) {
      if (addresses[rank].empty()) {
        receiver_->close(rank);
      } else {
        connect(rank, addresses[rank]);
      }
    }
    thread_ = start_thread("tilewire-net", [this] { serve(); });
  }

  [[nodiscard]] const char* name() const override { return rdma_ ? "ucx/rdma" : "ucx/tcp"; }
  [[nodiscard]] bool reaches(uint32_t peer) const override { return peers_[peer].far; }

  void lend(const Write& write, Lender& lender) override {
    const std::scoped_lock lock(mutex_);
    Outbox::Loan* loan = nullptr;
    attempt(peers_[write.peer], [&] {
      loan = &outbox_.open_loan(lender);
      outbox_.lend(write, *loan);
    });
    if (loan != nullptr) {
      outbox_.settle(*loan);
    } else {
      lender.take_back();
    }
    wake();
  }

  void put(uint32_t peer, size_t offset, const void* source, size_t bytes) override {
    with(peer, [&] {
      for (size_t done = 0; done < bytes; done += kMostDataBytes) {
        outbox_.pack(peer,
                     {Verb::kPut, narrow(std::min(bytes - done, kMostDataBytes)), offset + done},
                     static_cast<const char*>(source) + done);
      }
    });
  }

  void mark(uint32_t peer, size_t offset, uint64_t value) override {
    with(peer, [&] { outbox_.append(peer, {Verb::kMark, 0, offset, value}); });
  }

  void signal(uint32_t peer, size_t offset, uint64_t value) override {
    with(peer, [&] {
      outbox_.append(peer, {Verb::kSignal, 0, offset, value});
      outbox_.send(peer);
    });
  }

  uint64_t get(uint32_t peer, size_t offset, void* target, size_t bytes) override {
    uint64_t ticket = UINT64_MAX;
    with(peer, [&] { ticket = ask(peers_[peer], offset, static_cast<char*>(target), bytes); });
    return ticket;
  }

  uint64_t confirm(uint32_t peer) override {
    uint64_t ticket = UINT64_MAX;
    with(peer, [&] {
      Peer& to = peers_[peer];
      ticket = outbox_.sent(peer) == to.sent_at_ticket ? to.ticket : ask(to, 0, nullptr, 0);
    });
    return ticket;
  }

  [[nodiscard]] bool answered(uint32_t peer, uint64_t ticket) const override {
    return receiver_->answers(peer) >= ticket;
  }

  void forget(uint32_t peer, const void* target, size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    const auto* begin = static_cast<const char*>(target);
    receiver_->forget(peer, begin, begin + bytes);
  }

  [[nodiscard]] size_t backlog(uint32_t peer) const override {
    return dropped(peer) ? 0 : outbox_.backlog(peer);
  }
  [[nodiscard]] size_t backlog() const override { return outbox_.backlog(); }

  bool poll() override {
    // Relaxed, as are all accesses to it: a stale value costs the thread one rest at most.
    polled_.store(true, std::memory_order_relaxed);
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || !context_) return false;
    rouse();  // Asleep on the descriptor, it would be woken for nothing by every message.
    return progress();
  }

  void hand_over() override {
    polled_.store(false, std::memory_order_relaxed);
    Bell::fence();
    rest_.ring();
  }

  [[nodiscard]] uint64_t sent(uint32_t peer) const override {
    const std::scoped_lock lock(mutex_);
    return outbox_.sent(peer);
  }
  [[nodiscard]] uint64_t received(uint32_t peer) const override {
    return receiver_->received(peer);
  }

  [[nodiscard]] int alarm() const override { return alarm_; }
  [[nodiscard]] std::string fault(uint32_t peer) const override {
    const std::scoped_lock lock(mutex_);
    return peers_[peer].fault == nullptr ? "" : peers_[peer].fault;
  }

  void drop(uint32_t peer) override {
    const std::scoped_lock lock(mutex_);
    ignore(peers_[peer]);
    // Over TCP it fails by itself, or lasts until halt: see Context::shut_sockets.
    if (peers_[peer].rdma) disconnect(peers_[peer]);
    rouse();
    wake();
  }
  [[nodiscard]] bool dropped(uint32_t peer) const override {
    // Acquire: pairs with the release in ignore, which follows the peer's last answer.
    return peers_[peer].dropped.load(std::memory_order_acquire);
  }

  void halt() override {
    std::unique_lock lock(mutex_);
    if (halting_.exchange(true)) return;
    rouse();
    lock.unlock();
    hand_over();
    if (thread_.joinable()) thread_.join();

    lock.lock();
    context_->shut_sockets();  // NOLINT(bugprone-unchecked-optional-access): as in worker()
    for (Peer& peer : peers_) {
      ignore(peer);
      disconnect(peer);
    }
    const auto closing = [](const Peer& peer) {
      return peer.closing != nullptr && ucp_request_check_status(peer.closing) == UCS_INPROGRESS;
    };
    for (const int64_t end = now_ns() + kCancelNs;
         (backlog() != 0 || std::ranges::any_of(peers_, closing)) && now_ns() < end;) {
      ucp_worker_progress(worker());
    }
    for (Peer& peer : peers_) {
      if (peer.closing != nullptr) ucp_request_free(peer.closing);
    }
    context_.reset();
    outbox_.recycle_all();
    wake();
  }

 private:
  struct Peer {
    AmWorker* worker = nullptr;
    uint32_t rank = 0;
    bool far = false;
    bool rdma = false;
    ucp_ep_h endpoint = nullptr;
    void* closing = nullptr;      // UCX's request
    const char* fault = nullptr;  // static
    std::atomic<bool> dropped{false};
    uint64_t ticket = 0;  // the latest
    uint64_t sent_at_ticket = 0;
  };

  static uint32_t narrow(size_t bytes) { return static_cast<uint32_t>(bytes); }

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): callers know that it has not halted
  [[nodiscard]] ucp_worker_h worker() const { return context_->worker(); }

  void connect(uint32_t rank, const std::vector<std::byte>& address) {
    Peer& peer = peers_[rank];
    peer.worker = this;
    peer.rank = rank;
    peer.far = true;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {on_error, &peer};
    check(ucp_ep_create(worker(), &params, &peer.endpoint),
          fmt::format("reach rank {} from {} (see TILEWIRE_INTERFACE)", rank, options_.interface));
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): as in worker()
    peer.rdma = context_->uses_rdma(peer.endpoint);
    rdma_ &= peer.rdma;
  }

  // The thread.
  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_, std::defer_lock);
      if (polled_.exchange(false, std::memory_order_relaxed) && !halting_) {
        static_cast<void>(rest_.sleep(rest_.listen(), kRestNs));
        rest_.stop_listening();
        continue;
      }
      lock.lock();
      asleep_ = false;
      if (halting_) return;
      if (progress()) continue;
      const ucs_status_t armed = ucp_worker_arm(worker());
      if (armed == UCS_ERR_BUSY) continue;
      asleep_ = true;
      lock.unlock();
      pollfd watched{events_, POLLIN, 0};
      ::poll(&watched, 1, armed == UCS_OK ? -1 : 1);
    }
  }

  template <class Work>
  void with(uint32_t rank, Work work) {
    const std::scoped_lock lock(mutex_);
    attempt(peers_[rank], work);
  }

  // ---- All below need the mutex, which UCX's callbacks inherit.

  void rouse() {
    if (std::exchange(asleep_, false) && context_) ucp_worker_signal(worker());
  }

  void wake() const {
    if (bell_ == nullptr) return;
    Bell::fence();
    bell_->ring();
  }

  // Whether anything happened.
  bool progress() {
    const bool progressed = ucp_worker_progress(worker()) != 0;
    if (!at_once_ || !outbox_.retry()) return progressed;
    wake();
    return true;
  }

  // Neither kernels nor UCX can take an exception.
  template <class Work>
  void attempt(Peer& peer, Work work) {
    try {
      if (peer.endpoint != nullptr && !outbox_.closed(peer.rank)) work();
    } catch (const std::bad_alloc&) {
      cut(peer, "there is no memory for its messages");
    }
  }

  // What has come from the peer is still carried out, until it is dropped.
  void cut(Peer& peer, const char* fault) {
    if (peer.fault != nullptr) return;
    peer.fault = fault;
    outbox_.close(peer.rank);
    wake();
    eventfd_write(alarm_, 1);
  }

  void ignore(Peer& peer) {
    if (peer.endpoint == nullptr) return;
    receiver_->close(peer.rank);
    outbox_.close(peer.rank);
    peer.dropped.store(true, std::memory_order_release);  // See dropped.
  }

  static void disconnect(Peer& peer) {
    if (peer.endpoint == nullptr) return;
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    void* request = ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &params);
    if (UCS_PTR_IS_PTR(request)) peer.closing = request;
  }

  uint64_t ask(Peer& peer, size_t offset, char* target, size_t bytes) {
    size_t done = 0;
    do {
      const size_t piece = std::min(bytes - done, kMostDataBytes);
      peer.ticket = receiver_->expect(peer.rank, target + done, piece);
      outbox_.append(peer.rank, {Verb::kGet, narrow(piece), offset + done});
      done += piece;
    } while (done < bytes);
    peer.sent_at_ticket = outbox_.sent(peer.rank);
    outbox_.send(peer.rank);
    return peer.ticket;
  }

  // ---- For the Outbox

  Outbox::Fate offer(Outbox::Parcel& parcel) override {
    Peer& peer = peers_[parcel.peer];
    parcel.context = &peer;
    ucp_request_param_t params{};
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
    if (at_once_) params.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    params.cb.send = on_sent;
    params.user_data = &parcel;
    const bool rendezvous = parcel.loan != nullptr && (peer.rdma || options_.rendezvous);
    if (!rendezvous) params.flags = UCP_AM_SEND_FLAG_EAGER;
    void* request = ucp_am_send_nbx(peer.endpoint, kMessageId, &parcel.header,
                                    parcel.header.bytes(), parcel.data, parcel.bytes, &params);
    const ucs_status_t status = UCS_PTR_IS_PTR(request) ? UCS_INPROGRESS : UCS_PTR_STATUS(request);
    if (status == UCS_INPROGRESS || (at_once_ && status == UCS_ERR_NO_RESOURCE)) {
      rouse();
      return status == UCS_INPROGRESS ? Outbox::Fate::kCarried : Outbox::Fate::kHeld;
    }
    if (status != UCS_OK) cut(peer, ucs_status_string(status));
    return Outbox::Fate::kGone;
  }

  // ---- For the Receiver

  // With a copy, since a later put may change the source.
  void answer(uint32_t peer, const char* source, size_t bytes) override {
    attempt(peers_[peer], [&] {
      outbox_.pack(peer, {Verb::kAnswer, narrow(bytes)}, source);
      outbox_.send(peer);
    });
  }

  void fetch(uint32_t peer, void* rendezvous, char* target, size_t bytes) override {
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    params.cb.recv_am = on_fetched;
    params.user_data = &peers_[peer];
    void* request = ucp_am_recv_data_nbx(worker(), rendezvous, target, bytes, &params);
    if (!UCS_PTR_IS_PTR(request)) end_fetch(peers_[peer], UCS_PTR_STATUS(request));
  }

  void end_fetch(Peer& peer, ucs_status_t status) {
    if (status == UCS_OK) {
      receiver_->fetched(peer.rank);
    } else {
      cut(peer, ucs_status_string(status));
    }
  }

  void decline(void* rendezvous) override { ucp_am_data_release(worker(), rendezvous); }

  void refuse(uint32_t peer) override {
    receiver_->close(peer);
    cut(peers_[peer], "it sent a message that is malformed or out of bounds");
  }

  // ---- UCX's callbacks

  static ucs_status_t on_message(void* context, const void* header, size_t header_bytes, void* data,
                                 size_t bytes, const ucp_am_recv_param_t* params) {
    auto& self = *static_cast<AmWorker*>(context);
    try {
      const bool kept =
          self.receiver_->receive({static_cast<const std::byte*>(header), header_bytes}, data,
                                  bytes, (params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
      return kept ? UCS_INPROGRESS : UCS_OK;
    } catch (const std::bad_alloc&) {
      for (Peer& peer : self.peers_) {
        if (peer.far) self.cut(peer, "there is no memory for its messages");
      }
      return UCS_OK;
    }
  }

  static void on_sent(void* request, ucs_status_t status, void* context) {
    auto& parcel = *static_cast<Outbox::Parcel*>(context);
    Peer& peer = *static_cast<Peer*>(parcel.context);
    AmWorker& self = *peer.worker;
    ucp_request_free(request);
    self.outbox_.recycle(parcel);
    if (status != UCS_OK) self.cut(peer, ucs_status_string(status));
    self.wake();
  }

  static void on_fetched(void* request, ucs_status_t status, size_t /*bytes*/, void* context) {
    Peer& peer = *static_cast<Peer*>(context);
    ucp_request_free(request);
    peer.worker->end_fetch(peer, status);
  }

  static void on_error(void* context, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    Peer& peer = *static_cast<Peer*>(context);
    peer.worker->cut(peer, ucs_status_string(status));
  }

  Options options_;
  std::vector<std::byte> address_;
  int events_ = -1;  // UCX's
  int alarm_ = -1;
  Bell* bell_ = nullptr;
  bool rdma_ = true;
  bool at_once_ = false;

  mutable std::mutex mutex_;
  std::vector<Peer> peers_;
  std::unique_ptr<Receiver> receiver_;
  Outbox outbox_;
  std::optional<Context> context_;  // empty once halted

  std::thread thread_;
  Bell rest_;
  std::atomic<bool> polled_{false};  // since the thread last looked
  std::atomic<bool> halting_{false};
  bool asleep_ = false;  // on `events_`
};

class Ucx final : public Library {
 public:
  [[nodiscard]] const char* version() const override { return ucp_get_version_string(); }
  [[nodiscard]] std::unique_ptr<Worker> open(const Worker::Options& options) const override {
    return std::make_unique<AmWorker>(options);
  }
};

}  // namespace
}  // namespace tilewire::ucx

extern "C" [[gnu::visibility("default")]] void* tilewire_ucx_library(int version) {
  using tilewire::ucx::Library;
  static tilewire::ucx::Ucx library;
  return version == Library::kVersion ? static_cast<Library*>(&library) : nullptr;
}
