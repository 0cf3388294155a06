#include "fake_cuda/play.hpp"

#include <cstring>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

namespace tilewire::test {
namespace {

int64_t margin_of(const Array& array) {
  return static_cast<std::byte*>(array.matrix().data) - array.bytes().data();
}

// The array's shape and layout, in other memory.
tw_matrix moved(const Array& array, void* memory) {
  tw_matrix matrix = array.matrix();
  matrix.data = static_cast<std::byte*>(memory) + margin_of(array);
  return matrix;
}

void* bytes_of(const tw_matrix& copy, const Array& array) {
  return static_cast<std::byte*>(fake::contents(copy.data)) - margin_of(array);
}

}  // namespace

struct Play::Host {
  std::optional<Exchange> exchange;
  std::string complaint;
  std::mutex ending;  // After a failed call, the stream may outlast the play and its layer.
};

Play::Play(Gpu& gpu, const ExpertParallel& ep, const Round& round, Style style)
    : gpu_(gpu), ep_(ep), style_(std::move(style)), host_(std::make_shared<Host>()) {
  const Exchange& exchange = host_->exchange.emplace(gpu.comm, ep, round, style_);
  const auto copy = [&](const Array& array) {
    return moved(array, gpu.allocate(array.bytes().size()));
  };
  x = copy(exchange.x);
  ids = copy(exchange.ids);
  weights = copy(exchange.weights);
  out = copy(exchange.out);
  const Layer& layer = round.layer;
  const int64_t capacity = gpu.size * layer.max_tokens * layer.top_k;
  const Array shape(layer.dtype, capacity != 0 ? capacity : exchange.row_count(), layer.hidden,
                    style_.layout);
  if (exchange.place(gpu.rank) == Place::kShared) {
    answers_ = gpu.comm.alloc(shape.bytes().size());
    y = moved(shape, answers_.data());
  } else if (exchange.place(gpu.rank) == Place::kPrivate) {
    y = copy(shape);
  }
  load(round);
}

Play::~Play() {
  const std::scoped_lock lock(host_->ending);
  host_->exchange.reset();
}

void Play::load(const Round& round) {
  const Exchange& exchange = host_->exchange.emplace(gpu_.comm, ep_, round, style_);
  const auto upload = [](const tw_matrix& copy, const Array& array) {
    std::memcpy(bytes_of(copy, array), array.bytes().data(), array.bytes().size());
  };
  upload(x, exchange.x);
  upload(ids, exchange.ids);
  upload(weights, exchange.weights);
  upload(out, exchange.out);
  host_->complaint = "the experts have not run";
}

void Play::dispatch() {
  const bool given = style_.weights == Weights::kAtDispatch || style_.weights == Weights::kTwice;
  const auto kept = given ? std::optional(weights) : std::nullopt;
  dispatched = in_halves ? ep_.dispatch_start(x, ids, kept).finish() : ep_.dispatch(x, ids, kept);
  if (host_->exchange->place(gpu_.rank) == Place::kOverRows) y = dispatched.rows;
  gpu_.enqueue([host = host_, rows = contents(dispatched.rows), answers = contents(y),
                counts = static_cast<const int64_t*>(fake::contents(dispatched.counts))] {
    const std::scoped_lock lock(host->ending);
    if (!host->exchange) return;
    tw_matrix filled = rows;
    filled.rows = std::min(rows.rows, host->exchange->row_count());
    try {
      host->exchange->check_rows(filled, counts);
      host->exchange->write_answers(answers);
      host->complaint.clear();
    } catch (const std::exception& error) {
      host->complaint = error.what();
    }
  });
}

void Play::combine() const {
  const bool given = style_.weights == Weights::kAtCombine || style_.weights == Weights::kTwice;
  const auto late = given ? std::optional(weights) : std::nullopt;
  if (in_halves) {
    ep_.combine_start(y, dispatched, out, late).finish();
  } else {
    ep_.combine(y, dispatched, out, late);
  }
}

void Play::check() const {
  if (!host_->complaint.empty()) throw std::runtime_error(host_->complaint);
  const Array& sums = host_->exchange->out;
  std::memcpy(sums.bytes().data(), bytes_of(out, sums), sums.bytes().size());
  host_->exchange->check_sums();
}

void expect_correct(Gpu& gpu, const ExpertParallel& ep, const Round& round, const Style& style) {
  Play play(gpu, ep, round, style);
  play.both();
  gpu.comm.synchronize();
  play.check();
}

void expect_usable(Gpu& gpu, const Layer& layer) {
  expect_correct(gpu, ExpertParallel(gpu.comm, layer.options()),
                 Round(layer, 0, gpu.size, kTokens));
}

tw_matrix contents(tw_matrix matrix) {
  matrix.data = fake::contents(matrix.data);
  return matrix;
}

}  // namespace tilewire::test
