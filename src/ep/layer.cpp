#include "ep/layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <string>

#include "base/dtype.hpp"
#include "base/hash.hpp"
#include "ep/crossing.hpp"
#include "ep/disagreement.hpp"
#include "tilewire/kernels/packed.hpp"

namespace tilewire::ep {
namespace {

constexpr int64_t kMaxExperts = int64_t{1} << 20;
constexpr int64_t kMaxHidden = int64_t{1} << 28;
constexpr int64_t kMaxTopK = 4096;

constexpr std::array kWireNames{"native", "int8", "fp8"};

void check_range(const char* name, int64_t value, int64_t most) {
  if (value < 1 || value > most) reject("{} is {}, but must be 1 to {}", name, value, most);
}

void check_options(const Options& options) {
  check_range("num_experts", options.num_experts, kMaxExperts);
  check_range("hidden", options.hidden, kMaxHidden);
  check_range("top_k", options.top_k, kMaxTopK);
  if (!is_row_type(options.dtype)) {
    reject("dtype is {}, but must be float16, bfloat16 or float32", dtype_name(options.dtype));
  }
  if (static_cast<size_t>(options.wire) >= kWireNames.size()) {
    reject("wire is {}, but must be native, int8 or fp8", static_cast<int>(options.wire));
  }
  if (options.invariant && options.wire != TW_WIRE_NATIVE) {
    reject("invariant bits need wire to be native, not {}", kWireNames[options.wire]);
  }
  if (options.group_scales && options.wire == TW_WIRE_NATIVE) {
    reject("group_scales needs wire to be int8 or fp8, not native");
  }
  if (options.max_tokens < 0) reject("max_tokens is {}, which is negative", options.max_tokens);
}

tw_dtype wire_type(const Options& options) {
  if (options.wire == TW_WIRE_INT8) return options.group_scales ? TW_INT8_GROUPS : TW_INT8_ROW;
  if (options.wire == TW_WIRE_FP8) return options.group_scales ? TW_FP8_GROUPS : TW_FP8_ROW;
  return options.dtype;
}

// The options that a signature names only if they are set.
std::string rare_options(const Options& options, bool enqueues) {
  std::string text = enqueues ? fmt::format(", max_tokens={}", options.max_tokens) : "";
  if (options.group_scales) text += ", group_scales=true";
  if (options.per_route) text += ", per_route=true";
  if (options.fp8_dispatch) text += ", fp8_dispatch=true";
  return text;
}

// What a rank stages for one peer between two exchanges: enough to dwarf the exchange, and little
// enough, for all peers together, to be read back from the cache.
size_t choose_chunk_bytes(const Communicator& comm) {
  constexpr size_t kForAllPeers = size_t{256} << 10;
  constexpr size_t kLeast = size_t{64} << 10;
  constexpr size_t kForAllPeersOfGpu = size_t{32} << 20;
  const size_t peers = std::max(1, comm.size() - 1);
  if (comm.gpu() != nullptr) return kForAllPeersOfGpu / peers;
  return std::max(kLeast, kForAllPeers / peers) * comm.heritage().budget.most_threads;
}

std::vector<int32_t> contiguous_placement(int64_t experts, int size) {
  std::vector<int32_t> placement;
  for (int rank = 0; rank < size; ++rank) {
    placement.insert(placement.end(), (experts / size) + (rank < experts % size ? 1 : 0), rank);
  }
  return placement;
}

}  // namespace

Layer::Layer(const std::shared_ptr<Communicator>& comm, const Options& options)
    : comm_(comm),
      ranks_(comm->size()),
      invariant_(options.invariant),
      fp8_dispatch_(options.fp8_dispatch),
      chunk_bytes_(choose_chunk_bytes(*comm)) {
  check_options(options);
  most_tokens_ = (UINT32_MAX - 1) / (options.top_k * comm->size());

  const std::vector<int32_t> contiguous = contiguous_placement(options.num_experts, comm->size());
  const std::vector<int32_t> placement =
      options.placement == nullptr
          ? contiguous
          : std::vector(options.placement, options.placement + options.num_experts);
  seat(placement, comm->rank(), comm->size());
  shape_ = {static_cast<uint32_t>(options.num_experts),
            static_cast<uint32_t>(options.top_k),
            static_cast<size_t>(options.hidden),
            options.dtype,
            seats_.data(),
            first_position_.data()};

  if (options.fp8_dispatch) comm->require_host("FP8 dispatch");
  if (options.per_route ? ranks_ > 1 : comm->topology().hosts() > 1) {
    comm->require_host("streaming combine");
    crossing_ = std::make_unique<Crossing>(
        *comm, sent_shape(), shape_,
        kernels::CombineWire{wire_type(options), options.per_route || options.invariant, false},
        options.per_route);
  }
  check_tokens("max_tokens", options.max_tokens);
  if (comm->gpu() != nullptr) capacity_ = ranks_ * options.max_tokens * options.top_k;

  const Digest fingerprint = digest(std::as_bytes(std::span(placement)));
  const std::string parameters = fmt::format(
      "(num_experts={}, hidden={}, top_k={}, dtype={}, wire={}, invariant={}, placement={}{})",
      options.num_experts, options.hidden, options.top_k, dtype_name(options.dtype),
      kWireNames[options.wire], options.invariant,
      placement == contiguous
          ? "contiguous"
          : fmt::format("#{:02x}", fmt::join(fingerprint.begin(), fingerprint.begin() + 8, "")),
      rare_options(options, enqueues()));
  dispatch_signature_ = Signature("dispatch" + parameters);
  combine_signature_ = Signature("combine" + parameters);

  if (Gpu* gpu = comm->gpu()) {
    move_to(*gpu);
  } else if (options.max_tokens != 0) {
    comm->arena().reserve(round_bytes(options.max_tokens));
  }
}

Layer::~Layer() = default;

kernels::Layer Layer::sent_shape() const {
  kernels::Layer shape = shape_;
  if (fp8_dispatch_) {
    shape.dtype = TW_FLOAT8_E4M3;
    shape.hidden = kernels::packed_bytes(kDispatchedFp8, shape_.hidden);
  }
  return shape;
}

void Layer::move_to(Gpu& gpu) {
  const auto seats = std::as_bytes(std::span(seats_));
  std::vector tables(seats.begin(), seats.end());
  std::ranges::copy(std::as_bytes(std::span(first_position_)), std::back_inserter(tables));
  tables_ = gpu.upload(tables);
  shape_.seats = kernels::at<kernels::Seat>(tables_.data(), 0);
  shape_.first_position = kernels::at<uint32_t>(tables_.data(), seats.size());

  // These outlive the layer, as the calls that it has enqueued may.
  gpu.remember(dispatch_signature_.hash(), [signature = dispatch_signature_, shape = shape_](
                                               Collective& call, const cuda::Record& record) {
    fail_dispatch(call, signature, shape,
                  kernels::read_unaligned<kernels::DispatchReport>(record.report));
  });
  gpu.remember(combine_signature_.hash(),
               [signature = combine_signature_](Collective& call, const cuda::Record& record) {
                 fail_combine(call, signature, record.round);
               });
}

// An evenly routed round: rows, output and plan, and the guests' tables or else the larger of relay
// lanes and inbox.
size_t Layer::round_bytes(uint32_t tokens) const {
  // Below 2^63: tokens * top_k * ranks is below 2^32, and a row at most 2^30 bytes.
  const size_t routes = size_t{tokens} * shape_.top_k;
  const size_t plan = routes * (sizeof(kernels::Route) + sizeof(float));
  const size_t batch = tokens * shape_.row_bytes();
  const size_t results = (routes * shape_.row_bytes()) + batch + plan;
  if (crossing_)
    return results + (crossing_->hosts().count * kernels::GuestTable(tokens, shape_.top_k).bytes);
  const size_t lanes = gains_by_relay() ? (ranks_ - 1) * (batch + plan) : 0;
  return results + std::max(lanes, inbox_bytes(tokens));
}

void Layer::seat(const std::vector<int32_t>& placement, int rank, int size) {
  first_position_.assign(size + 1, 0);
  for (int32_t expert = 0; const int32_t home : placement) {
    if (home < 0 || home >= size) {
      reject("placement puts expert {} on rank {}, but the ranks run from 0 to {}", expert, home,
             size - 1);
    }
    seats_.push_back({static_cast<uint32_t>(home), first_position_[home + 1]++});
    if (home == rank) local_experts_.push_back(expert);
    ++expert;
  }
  std::partial_sum(first_position_.begin(), first_position_.end(), first_position_.begin());
  for (kernels::Seat& seat : seats_) seat.position += first_position_[seat.rank];
}

void Layer::check_owner(const std::shared_ptr<Communicator>& comm) const {
  if (comm_.owner_before(comm) || comm.owner_before(comm_)) {
    reject("the layer (ep) belongs to another communicator");
  }
}

void Layer::check_tokens(const char* name, int64_t tokens) const {
  if (const int64_t cap = capacity_ / ranks_ / std::max(shape_.top_k, 1U);
      enqueues() && tokens > cap) {
    reject("{} is {}, but the layer's max_tokens is {}", name, tokens, cap);
  }
  if (tokens > most_tokens_) {
    reject("{} is {}, but the limit is {}: tokens * top_k * ranks must be below 2^32", name, tokens,
           most_tokens_);
  }
  if (crossing_ && tokens > crossing_->most_tokens()) {
    reject("{} is {}, but between hosts the limit for this layer is {}", name, tokens,
           crossing_->most_tokens());
  }
}

}  // namespace tilewire::ep
