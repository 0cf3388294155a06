#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

namespace tilewire::harness {

// Counts rounds on stderr: a live line on a terminal, and elsewhere a line now and then.
class Progress {
 public:
  // An empty label shows nothing.
  Progress(std::string label, int64_t total) : label_(std::move(label)), total_(total) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (live_ && !label_.empty()) std::fputs("\r\033[K", stderr);
  }

  void show(int64_t done) {
    using namespace std::chrono_literals;
    const auto now = std::chrono::steady_clock::now();
    if (label_.empty() || now < due_) return;
    due_ = now + (live_ ? 100ms : 5s);
    const std::string line = fmt::format("{}: round {} of {}", label_, done + 1, total_);
    fmt::print(stderr, fmt::runtime(live_ ? "\r{}\033[K" : "{}\n"), line);
  }

 private:
  std::string label_;
  int64_t total_;
  bool live_ = isatty(STDERR_FILENO) != 0;
  std::chrono::steady_clock::time_point due_;
};

}  // namespace tilewire::harness
