#include "bootstrap/meeting.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/text.hpp"
#include "bootstrap/tcp.hpp"

namespace tilewire {
namespace {

constexpr uint32_t kMagic = 0x65'72'69'77;

// After a failure, rank 0 waits this much longer, to tell late ranks the cause too.
constexpr int64_t kLatecomersNs = 2000 * kNsPerMs;
// A rank that times out waits this much longer, to hear from rank 0 who is missing.
constexpr int64_t kLastWordNs = 50 * kNsPerMs;
// Between tries of what poll cannot wait for: rank 0's arrival, and room for more descriptors.
constexpr int64_t kRetryNs = kNsPerMs;

Failure blame(int rank, const Failure& failure) {
  if (failure.status() == TW_PEER_LOST) return {failure.status(), failure.what(), failure.origin()};
  return {failure.status(), fmt::format("rank {}: {}", rank, failure.what())};
}

// What the others hear when this rank fails by itself.
Failure for_others(int rank, const Failure& failure) {
  if (failure.status() != TW_INTERRUPTED) return blame(rank, failure);
  return {TW_ABORTED, fmt::format("rank {} was interrupted", rank)};
}

bool has_hung_up(const std::unique_ptr<Socket>& socket) {
  pollfd watched{socket ? socket->fd() : -1, POLLRDHUP, 0};
  return poll(&watched, 1, 0) > 0;
}

std::unique_ptr<Socket> socket_for(const Invitation& invitation, Fd unix_socket) {
  if (!invitation.root) return std::make_unique<UnixSocket>(invitation.job, std::move(unix_socket));
  const Invitation::Root& root = *invitation.root;
  return std::make_unique<TcpSocket>(root.address, root.secret,
                                     root.listener ? std::move(*root.listener) : Fd());
}

}  // namespace

struct Meeting::Message {
  uint32_t magic = kMagic;  // These two stay first in every version.
  uint32_t protocol = kProtocol;
  int32_t rank = 0;
  int32_t size = 0;
  uint32_t descriptors = 0;
  tw_status status = TW_OK;
  int32_t origin = -1;
  FixedText<484> failure;
  decltype(Letter::body) body{};

  [[nodiscard]] auto bytes() const { return std::as_bytes(std::span(this, 1)); }
  [[nodiscard]] auto bytes() { return std::as_writable_bytes(std::span(this, 1)); }

  // What is wrong with it, given how many descriptors came along.
  [[nodiscard]] std::optional<Failure> fault(size_t received, int receiver) const {
    if (protocol != kProtocol) {
      return Failure(TW_MISMATCH, fmt::format("the ranks run different versions of tilewire "
                                              "(protocols {} and {})",
                                              kProtocol, protocol));
    }
    if (status != TW_OK) return Failure(status, std::string(failure.view()), origin);
    if (received == descriptors) return std::nullopt;
    return blame(receiver, {TW_SYSTEM_ERROR,
                            "cannot receive a descriptor: too many open files "
                            "(raise the limit with ulimit -n)"});
  }
};

Meeting::Meeting(const Invitation& invitation, const Patience& patience, Seat seat,
                 std::vector<int> names)
    : invitation_(invitation),
      patience_(patience),
      names_(std::move(names)),
      asked_ns_(now_ns()),
      socket_(socket_for(invitation, std::move(seat.socket))) {
  if (invitation.rank != 0 || invitation.size == 1) return;
  spare_ = std::move(seat.spare);
  socket_->listen();
}

std::vector<Letter> Meeting::all_gather(Letter own, const std::optional<Failure>& refusal) {
  if (ending_) throw Failure(*ending_);
  deadline_ns_ = now_ns() + patience_.timeout_ns;
  auto letters = invitation_.rank == 0 ? lead(std::move(own), refusal) : follow(own, refusal);
  met_ = true;
  return letters;
}

void Meeting::check() {
  try {
    deadline_ns_ = now_ns() + patience_.timeout_ns;
    if (invitation_.rank != 0) {
      while (has_hung_up(socket_)) receive_letter();  // Its end throws.
      return;
    }
    std::vector<Letter> unread(invitation_.size);
    for (int rank = 1; rank < invitation_.size; ++rank) {
      while (!failure_ && has_hung_up(members_[rank])) hear(rank, unread);
    }
    if (!failure_) return;
    adjourn();
    throw Failure(*failure_);
  } catch (const Failure& failure) {
    ending_ = failure;
    throw;
  }
}

Address Meeting::address() const {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it is wide
  return invitation_.rank == 0 ? invitation_.root->address : Address::of_socket(socket_->fd());
}

Meeting::Message Meeting::message_of(int rank, const Letter& letter) const {
  Message message;
  message.rank = rank;
  message.size = invitation_.size;
  message.descriptors = letter.descriptors.size();
  message.body = letter.body;
  return message;
}

Meeting::Message Meeting::message_of(const Failure& failure) const {
  Message message = message_of(invitation_.rank, {});
  message.status = failure.status();
  message.origin = failure.origin();
  message.failure = failure.what();
  return message;
}

bool Meeting::wait(std::span<pollfd> watched, int64_t longest_ns) {
  const int64_t left = deadline_ns_ - now_ns();
  if (left <= 0) return false;
  const auto ms = static_cast<int>((std::min(left, longest_ns) + kNsPerMs - 1) / kNsPerMs);
  const int ready = poll(watched.data(), watched.size(), ms);
  if (ready > 0 && now_ns() - asked_ns_ < kLongestSleepNs) return true;
  asked_ns_ = now_ns();
  if (patience_.interrupted()) fail(TW_INTERRUPTED, "interrupted");
  return true;
}

// A closed socket is left for the next receive to find, behind whatever its peer said last.
void Meeting::send(Socket& socket, const Message& message, std::span<const Fd> descriptors) {
  while (socket.send(message.bytes(), descriptors) == Socket::Result::kAgain) {
    if (!wait({}, kRetryNs))
      fail(TW_TIMEOUT, "a rank took no message for {:g} s", patience_.seconds());
  }
}

// ---- Rank 0

std::vector<Letter> Meeting::lead(Letter own, const std::optional<Failure>& refusal) {
  std::vector<Letter> letters(invitation_.size);
  letters[0] = std::move(own);
  members_.resize(invitation_.size);
  heard_.assign(invitation_.size, false);
  heard_[0] = true;
  if (refusal) note(blame(name(0), *refusal));
  std::optional<Failure> interrupt;
  try {
    collect(letters);
    // Closed before anyone goes on, so that the job's next meeting cannot reach this one.
    socket_ = {};
    for (int member = 1; member < invitation_.size && !failure_; ++member) {
      for (int rank = 0; rank < invitation_.size; ++rank) {
        send(*members_[member], message_of(rank, letters[rank]), letters[rank].descriptors);
      }
    }
  } catch (const Failure& failure) {
    if (failure.status() == TW_INTERRUPTED) interrupt = failure;
    note(for_others(name(0), failure));
  }
  if (!failure_) return letters;
  adjourn();
  throw Failure(interrupt ? *interrupt : *failure_);
}

void Meeting::adjourn() {
  socket_ = {};
  dismiss(members_);
  dismiss(strangers_);
}

// Tells them the failure, and hangs up.
void Meeting::dismiss(std::vector<Line>& sockets) const {
  const Message verdict = message_of(*failure_);
  for (Line& socket : sockets) {
    if (socket) static_cast<void>(std::exchange(socket, {})->send(verdict.bytes(), {}));
  }
}

void Meeting::accept() {
  try {
    strangers_.accept(*socket_, invitation_.size);
  } catch (const Failure& failure) {  // Most likely out of descriptors: free some for the rest.
    note(blame(name(0), failure));
    spare_ = {};
    dismiss(members_);
  }
}

void Meeting::collect(std::vector<Letter>& letters) {
  while (std::ranges::count(heard_, false) != 0) {
    std::vector<pollfd> watched{{socket_ ? socket_->fd() : -1, POLLIN, 0}};
    for (const auto* group : std::array<const std::vector<Line>*, 2>{&members_, &strangers_}) {
      for (const Line& socket : *group) {
        if (socket) watched.push_back({socket->fd(), POLLIN, 0});
      }
    }
    if (!wait(watched)) {
      note(timeout());
      return;
    }
    if (socket_ && watched[0].revents != 0) accept();
    for (int rank = 1; rank < invitation_.size; ++rank) hear(rank, letters);
    for (Line& stranger : strangers_) admit(stranger, letters);
    std::erase(strangers_, nullptr);
  }
}

void Meeting::admit(Line& stranger, std::vector<Letter>& letters) {
  if (!stranger) return;
  Message hello;
  std::vector<Fd> descriptors;
  const Socket::Result result = stranger->receive(hello.bytes(), descriptors);
  if (result == Socket::Result::kAgain) return;
  if (result == Socket::Result::kClosed || hello.magic != kMagic) {
    stranger = {};
  } else if (hello.protocol != kProtocol) {
    note(*hello.fault(0, 0));  // NOLINT(bugprone-unchecked-optional-access): that is a fault
  } else if (hello.size != invitation_.size) {
    note({TW_MISMATCH, fmt::format("rank 0 expects {} ranks, but rank {} expects {}",
                                   invitation_.size, hello.rank, hello.size)});
  } else if (hello.rank <= 0 || hello.rank >= invitation_.size || heard_[hello.rank]) {
    note({TW_MISMATCH, fmt::format("two ranks claim to be rank {}", hello.rank)});
  } else {
    members_[hello.rank] = std::exchange(stranger, {});
    file(hello, std::move(descriptors), letters);
  }
}

void Meeting::hear(int rank, std::vector<Letter>& letters) {
  if (!members_[rank]) return;
  Message message;
  std::vector<Fd> descriptors;
  const Socket::Result result = members_[rank]->receive(message.bytes(), descriptors);
  if (result == Socket::Result::kDone) {
    message.rank = rank;
    file(message, std::move(descriptors), letters);
  } else if (result == Socket::Result::kClosed) {
    members_[rank] = {};
    heard_[rank] = true;
    note(left_while_joining(name(rank)));
  }
}

void Meeting::file(const Message& message, std::vector<Fd> descriptors,
                   std::vector<Letter>& letters) {
  heard_[message.rank] = true;
  if (message.status == TW_TIMEOUT) {
    deadline_ns_ = 0;  // Its deadline is everyone's.
    note(timeout());
  } else if (const auto fault = message.fault(descriptors.size(), name(0))) {
    note(*fault);
  }
  if (!failure_) letters[message.rank] = {message.body, std::move(descriptors)};
}

void Meeting::note(const Failure& failure) {
  if (failure_) return;
  failure_ = failure;
  const bool urgent = met_ || failure.status() == TW_ABORTED;
  deadline_ns_ = std::min(deadline_ns_, now_ns() + (urgent ? 0 : kLatecomersNs));
}

Failure Meeting::timeout() const {
  std::vector<int> missing;
  for (int rank = 0; rank < invitation_.size; ++rank) {
    if (!heard_[rank]) missing.push_back(name(rank));
  }
  std::ranges::sort(missing);
  return {TW_TIMEOUT, fmt::format("timed out ({:g} s) waiting for {} to join", patience_.seconds(),
                                  missing.empty() ? "the ranks" : name_ranks(missing))};
}

// ---- The other ranks

std::vector<Letter> Meeting::follow(const Letter& own, const std::optional<Failure>& refusal) {
  if (!met_) connect();
  if (refusal) {
    send(*socket_, message_of(blame(name(invitation_.rank), *refusal)), {});
    if (met_) shutdown(socket_->fd(), SHUT_WR);  // For rank 0's check().
  } else {
    send(*socket_, message_of(invitation_.rank, own), own.descriptors);
  }
  std::vector<Letter> letters;
  try {
    while (std::cmp_less(letters.size(), invitation_.size)) letters.push_back(receive_letter());
  } catch (const Failure& failure) {
    const bool interrupted = failure.status() == TW_INTERRUPTED;
    const Message news =
        message_of(interrupted ? for_others(name(invitation_.rank), failure) : failure);
    static_cast<void>(socket_->send(news.bytes(), {}));
    throw;
  }
  return letters;
}

void Meeting::connect() {
  // Tries less often as the wait grows, so that a rank 0 that is late costs next to nothing.
  const int64_t start = now_ns();
  while (!socket_->connect()) {
    pollfd watched = socket_->awaited();
    if (!wait({&watched, 1}, std::clamp((now_ns() - start) / 16, kRetryNs, kLongestSleepNs))) {
      fail(TW_TIMEOUT, "timed out ({:g} s) waiting for rank {} to join{}", patience_.seconds(),
           name(0), socket_->trouble());
    }
  }
}

Letter Meeting::receive_letter() {
  const Failure late(TW_TIMEOUT, fmt::format("timed out ({:g} s) waiting for rank {} to answer",
                                             patience_.seconds(), name(0)));
  for (bool overdue = false;;) {
    Message message;
    std::vector<Fd> descriptors;
    const Socket::Result result = socket_->receive(message.bytes(), descriptors);
    if (result == Socket::Result::kClosed) throw left_while_joining(name(0));
    if (result == Socket::Result::kDone) {
      if (const auto fault = message.fault(descriptors.size(), name(invitation_.rank)))
        throw Failure(*fault);
      if (!overdue) return {message.body, std::move(descriptors)};
    }
    pollfd watched{socket_->fd(), POLLIN, 0};
    if (wait({&watched, 1})) continue;
    if (std::exchange(overdue, true)) throw Failure(late);
    static_cast<void>(socket_->send(message_of(late).bytes(), {}));
    deadline_ns_ = now_ns() + kLastWordNs;
  }
}

}  // namespace tilewire
