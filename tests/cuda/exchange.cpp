#include "cuda/exchange.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tilewire::test {
namespace {

std::string describe(const Round& round, const Style& style) {
  constexpr std::array kPlaceNames{"shared", "over rows", "private"};
  constexpr std::array kWeightsNames{"at dispatch", "at combine", "nowhere", "twice"};
  thread_local int serial = 0;

  std::vector<size_t> tokens(round.batches.size());
  std::ranges::transform(round.batches, tokens.begin(), &std::vector<Token>::size);
  std::vector<const char*> places(style.places.size());
  std::ranges::transform(style.places, places.begin(),
                         [&](Place place) { return kPlaceNames.at(static_cast<size_t>(place)); });
  const Layer& layer = round.layer;
  return fmt::format(
      "round {} of this rank: E={}, H={}, K={}, {}, invariant={}, max_tokens={}, {} placement, "
      "T=[{}], answers [{}], {} weights {}, {} ids, layout {}",
      serial++, layer.experts, layer.hidden, layer.top_k, tw_dtype_name(layer.dtype),
      layer.invariant, layer.max_tokens, layer.placement.empty() ? "default" : "given",
      fmt::join(tokens, ", "), fmt::join(places, ", "), tw_dtype_name(style.weight_type),
      kWeightsNames.at(static_cast<size_t>(style.weights)), tw_dtype_name(style.id_type),
      static_cast<int>(style.layout));
}

}  // namespace

GpuExchange::GpuExchange(Gpu& gpu, const ExpertParallel& ep, const Round& round, Style style)
    : gpu_(gpu),
      ep_(ep),
      style_(std::move(style)),
      host_(std::in_place, gpu.comm, ep, round, style_),
      rows_(round.layer.max_tokens == 0 ? host_->row_count()
                                        : gpu.size * round.layer.max_tokens * round.layer.top_k),
      row_bytes_(round.layer.hidden * tw_dtype_size(round.layer.dtype)) {
  x = Mirror(gpu, host_->x);
  ids = Mirror(gpu, host_->ids);
  weights = Mirror(gpu, host_->weights);
  out = Mirror(gpu, host_->out);
  const Array answers = blank_answers(round.layer);
  answers_ = Mirror(gpu, answers, host_->place(gpu.rank) == Place::kShared);
  if (over_rows()) saved_rows_ = gpu.allocate(rows_ * row_bytes_);
  upload(round, answers);
}

void GpuExchange::load(const Round& round) {
  host_.emplace(gpu_.comm, ep_, round, style_);
  upload(round, blank_answers(round.layer));
}

// The padding stays NaN, which would show in any sum that read it.
Array GpuExchange::blank_answers(const Layer& layer) const {
  return {layer.dtype, rows_, layer.hidden, over_rows() ? Layout::kContiguous : style_.layout};
}

void GpuExchange::upload(const Round& round, const Array& answers) {
  description_ = describe(round, style_);
  note_case("the preparing of " + description_);
  host_->write_answers(answers.matrix());
  x.set_values(host_->x);
  ids.set_values(host_->ids);
  weights.set_values(host_->weights);
  answers_.set_values(answers);
}

GpuExchange& GpuExchange::dispatch() {
  enqueue_dispatch();
  gpu_.comm.synchronize();
  check_rows();
  return *this;
}

std::vector<Row> GpuExchange::combine() {
  enqueue_combine();
  gpu_.comm.synchronize();
  return check_sums();
}

void GpuExchange::enqueue_dispatch() {
  write_inputs();
  call_dispatch();
  x.scribble();
  ids.scribble();
  weights.scribble();
}

void GpuExchange::enqueue_combine() {
  answer();
  call_combine();
  // A peer that still read the answers would now get NaN.
  if (over_rows()) gpu_.scribble(dispatched.rows.data, rows_ * row_bytes_);
  answers_.scribble();
  weights.scribble();
}

void GpuExchange::write_inputs() const {
  x.write();
  ids.write();
  if (style_.weights == Weights::kAtDispatch) weights.write();
  if (style_.weights == Weights::kTwice) weights.scribble();
}

void GpuExchange::call_dispatch() {
  note_case("the dispatch of " + description_);
  const bool given = style_.weights == Weights::kAtDispatch || style_.weights == Weights::kTwice;
  dispatched = ep_.dispatch(x.matrix(), ids.matrix(),
                            given ? std::optional(weights.matrix()) : std::nullopt);
  rows_overwritten_ = false;
  if (dispatched.rows.rows != rows_) {
    throw std::runtime_error(
        fmt::format("dispatch gave {} rows, not {}", dispatched.rows.rows, rows_));
  }
}

void GpuExchange::answer() {
  if (over_rows()) {
    if (!rows_overwritten_) gpu_.copy(saved_rows_.get(), dispatched.rows.data, rows_ * row_bytes_);
    rows_overwritten_ = true;
    gpu_.copy(dispatched.rows.data, answers_.values(), rows_ * row_bytes_);
  } else {
    answers_.write();
  }
  if (weighs_at_combine()) weights.write();
  out.scribble();
}

void GpuExchange::call_combine() const {
  note_case("the combine of " + description_);
  ep_.combine(y(), dispatched, out.matrix(),
              weighs_at_combine() ? std::optional(weights.matrix()) : std::nullopt);
}

bool GpuExchange::weighs_at_combine() const {
  return style_.weights == Weights::kAtCombine || style_.weights == Weights::kTwice;
}

void GpuExchange::release() {
  dispatched = {};
  answers_ = {};
}

void GpuExchange::check_rows() const {
  note_case("the check of the rows of " + description_);
  tw_matrix rows = dispatched.rows;
  rows.rows = host_->row_count();
  std::vector<std::byte> bytes(rows.rows * row_bytes_);
  gpu_.download(bytes.data(), rows_overwritten_ ? saved_rows_.get() : rows.data, bytes.size());
  rows.data = bytes.data();
  host_->check_rows(rows, counts().data());
}

std::vector<Row> GpuExchange::check_sums() {
  note_case("the check of the sums of " + description_);
  out.read_into(host_->out);
  host_->check_sums();
  std::vector<Row> sums(out.matrix().rows);
  for (int64_t t = 0; t < std::ssize(sums); ++t) sums[t] = load_row(host_->out.matrix(), t);
  return sums;
}

std::vector<int64_t> GpuExchange::counts() const {
  std::vector<int64_t> counts(ep_.local_experts().size());
  gpu_.download(counts.data(), dispatched.counts, counts.size() * sizeof(int64_t));
  return counts;
}

bool GpuExchange::out_is_unwritten() const {
  out.read_into(host_->out);
  return std::ranges::all_of(host_->out.bytes(),
                             [](std::byte byte) { return byte == std::byte{0xff}; });
}

Round capped(Round round, int64_t spare) {
  round.layer.max_tokens = 1;
  for (const std::vector<Token>& batch : round.batches) {
    round.layer.max_tokens = std::max(round.layer.max_tokens, std::ssize(batch) + spare);
  }
  return round;
}

std::vector<Row> expect_correct(Gpu& gpu, const ExpertParallel& ep, const Round& round,
                                const Style& style) {
  return GpuExchange(gpu, ep, round, style).dispatch().combine();
}

std::vector<Row> expect_correct(Gpu& gpu, const Round& round, const Style& style) {
  return expect_correct(gpu, ExpertParallel(gpu.comm, round.layer.options()), round, style);
}

void expect_correct_on_both_layers(Gpu& gpu, const Round& round, const Style& style) {
  expect_correct(gpu, round, style);
  expect_correct(gpu, capped(round), style);
}

void expect_correct_on_all_paths(Gpu& gpu, const Round& round) {
  for (const Round& each : {round, capped(round)}) {
    const ExpertParallel ep(gpu.comm, each.layer.options());
    for (int turn = 0; turn < kPaths; ++turn) expect_correct(gpu, ep, each, path(turn));
  }
}

void expect_usable(Gpu& gpu, int number) {
  expect_correct_on_both_layers(gpu, Round({}, number, gpu.size, 8), path(number));
}

tw_status outcome(const Gpu& gpu, const std::function<void()>& call) {
  const tw_status status = status_of(call);
  return status != TW_OK ? status : tw_synchronize(gpu.comm.handle());
}

}  // namespace tilewire::test
