// The commands other than `run`. Each prints its result, and throws if it fails.
#pragma once

#include <cstdint>
#include <vector>

#include "harness/request.hpp"

namespace tilewire::cli {

void info(bool json);

// As one rank of a job.
void demo();
void bench_ep(const harness::Request& request);

struct CopyRequest {
  int64_t turns = 30;
  std::vector<size_t> mib = {1, 4, 16, 64};
  bool json = false;
};
void bench_copy(const CopyRequest& request);

struct RowsRequest {
  size_t hidden = 5120;
  tw_dtype dtype = TW_FLOAT16;
  std::vector<size_t> rows;  // Empty: two batches for the caches, and one beyond them.
  int64_t turns = 9;
  bool json = false;
};
void bench_rows(const RowsRequest& request);

// Prints `count` tokens' routing, drawn in batches of `request.tokens`.
void bench_routes(const harness::Request& request, int64_t count);

struct TasksRequest {
  int64_t tasks = 10'000;
  int64_t work_ns = 0;
  int64_t rounds = 100;
  int workers = 0;
  bool json = false;
};
void bench_tasks(const TasksRequest& request);

}  // namespace tilewire::cli
