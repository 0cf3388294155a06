// Plays one rank's part in a round on the GPU. An Exchange makes the data and checks the results.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "cuda/jobs.hpp"
#include "cuda/mirror.hpp"
#include "support/support.hpp"

namespace tilewire::test {

class GpuExchange {
 public:
  // Makes the arguments, and calls nothing collective.
  GpuExchange(Gpu& gpu, const ExpertParallel& ep, const Round& round, Style style = {});

  // Takes other data for the same addresses. The layer must enqueue, and no batch change its size.
  void load(const Round& round);

  // Dispatches, and checks the rows and counts.
  GpuExchange& dispatch();
  // Lets the experts answer, combines, checks the sums, and returns them.
  std::vector<Row> combine();

  // The halves of those two that do not wait, if the layer does not. Each writes its inputs just
  // before the call and ruins them just after it, in stream order.
  void enqueue_dispatch();
  void enqueue_combine();

  // The steps of those two, any of which can be captured.
  void write_inputs() const;
  void call_dispatch();
  void answer();
  void call_combine() const;

  // Frees all that is the library's memory. The sums can still be checked.
  void release();

  // These wait for the stream.
  void check_rows() const;
  std::vector<Row> check_sums();
  [[nodiscard]] std::vector<int64_t> counts() const;
  [[nodiscard]] bool out_is_unwritten() const;

  // The arguments and results, for tests that tamper with them.
  [[nodiscard]] const tw_matrix& y() const {
    return over_rows() ? dispatched.rows : answers_.matrix();
  }
  Mirror x;
  Mirror ids;
  Mirror weights;
  Dispatched dispatched;
  Mirror out;

 private:
  [[nodiscard]] bool over_rows() const { return host_->place(gpu_.rank) == Place::kOverRows; }
  [[nodiscard]] bool weighs_at_combine() const;
  [[nodiscard]] Array blank_answers(const Layer& layer) const;
  void upload(const Round& round, const Array& answers);

  Gpu& gpu_;
  const ExpertParallel& ep_;
  Style style_;
  std::optional<Exchange> host_;
  std::string description_;
  int64_t rows_;  // With the padding of a layer that enqueues.
  size_t row_bytes_;
  Mirror answers_;
  DeviceBytes saved_rows_;  // As they were before the answers overwrote them.
  bool rows_overwritten_ = false;
};

// The `max_tokens` of a layer that waits and of one that enqueues, for Round's default batch.
inline constexpr std::array<int64_t, 2> kCaps{0, 32};

// `round` on a layer that enqueues, with room for its largest batch and `spare` tokens more.
Round capped(Round round, int64_t spare = 0);

// Plays and checks a whole round, and returns this rank's sums.
std::vector<Row> expect_correct(Gpu& gpu, const ExpertParallel& ep, const Round& round,
                                const Style& style = {});
std::vector<Row> expect_correct(Gpu& gpu, const Round& round, const Style& style = {});

// On a layer that waits and on one that enqueues.
void expect_correct_on_both_layers(Gpu& gpu, const Round& round, const Style& style);
// The same, on each path.
void expect_correct_on_all_paths(Gpu& gpu, const Round& round);

// Shows that the communicator works, or still does, and has no error left to report.
void expect_usable(Gpu& gpu, int number = 0);

// The status of a collective `call`, whether it returns that itself or leaves it to surface.
tw_status outcome(const Gpu& gpu, const std::function<void()>& call);

// EXPECT_FAILS, on that.
#define EXPECT_SURFACES(gpu, call, ...) \
  EXPECT_FAILS(::tilewire::test::outcome(gpu, [&] { call; }), __VA_ARGS__)

}  // namespace tilewire::test
