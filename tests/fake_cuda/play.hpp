// One rank's part in a round, with its matrices in the fake GPU's memory.
#pragma once

#include <memory>

#include "fake_cuda/gpu.hpp"
#include "support/exchange.hpp"

namespace tilewire::test {

inline constexpr int64_t kTokens = 5;
inline const Layer kWaits{.hidden = 24};
inline const Layer kEnqueues{.hidden = 24, .max_tokens = kTokens};

class Play {
 public:
  // Makes the arguments, and calls nothing collective.
  Play(Gpu& gpu, const ExpertParallel& ep, const Round& round, Style style = {});
  Play(const Play&) = delete;
  Play& operator=(const Play&) = delete;
  ~Play();

  // Puts a round of the same shape in the same memory. The stream must be idle.
  void load(const Round& round);
  // Dispatches, and lets the experts answer, on the stream.
  void dispatch();
  void combine() const;
  void both() {
    dispatch();
    combine();
  }
  // Throws if the rows or the sums were wrong. The stream must be idle.
  void check() const;

  bool in_halves = false;  // Each call is then a start and its finish.
  tw_matrix x{};
  tw_matrix ids{};
  tw_matrix weights{};
  tw_matrix y{};
  tw_matrix out{};
  Dispatched dispatched;

 private:
  struct Host;

  Gpu& gpu_;
  const ExpertParallel& ep_;
  Style style_;
  std::shared_ptr<Host> host_;  // The stream's work shares it.
  Buffer answers_;
};

// Plays a whole round, waits, and checks it.
void expect_correct(Gpu& gpu, const ExpertParallel& ep, const Round& round,
                    const Style& style = {});
// One ordinary round: shows that the communicator works, or still does.
void expect_usable(Gpu& gpu, const Layer& layer = kEnqueues);

// The matrix as the host can see it.
tw_matrix contents(tw_matrix matrix);

}  // namespace tilewire::test
