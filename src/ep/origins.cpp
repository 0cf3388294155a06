#include "ep/origins.hpp"

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.hpp"
#include "base/float_mode.hpp"
#include "ep/matrix.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::ep {

// Takes a claim for each row to the rank of its token. It is a layer with one expert on each rank,
// so dispatch does the work, on one host or many.
class Courier {
 public:
  Courier(const std::shared_ptr<Communicator>& comm, const Layer& served);

  [[nodiscard]] const std::shared_ptr<const Layer>& layer() const { return layer_; }
  [[nodiscard]] const Signature& signature() const { return signature_; }

 private:
  std::shared_ptr<const Layer> layer_;
  Signature signature_;
};

namespace {

// That a row answers a slot. Dispatch only copies, so it travels as a row of floats.
struct Claim {
  uint32_t token;
  uint32_t slot;
  kernels::Route route;
};
constexpr int64_t kClaimFloats = sizeof(Claim) / sizeof(float);

enum Column : uint8_t { kSource, kToken, kSlot, kColumns };

Options courier_options(int ranks) {
  Options options{};
  options.num_experts = ranks;
  options.hidden = kClaimFloats;
  options.top_k = 1;
  options.dtype = TW_FLOAT32;
  return options;
}

std::string parameters_of(const Layer& layer) {
  const std::string& call = layer.combine_signature().text();
  return call.substr(call.find('('));
}

void check_origins(const tw_matrix* origins, const Courier& courier) {
  check_matrix("origins", origins, kAnyRows, {kColumns, "source rank, token and slot"});
  if (origins->dtype != TW_INT32 && origins->dtype != TW_INT64) {
    reject("origins is {}, but must be int32 or int64", dtype_name(origins->dtype));
  }
  courier.layer()->check_tokens("the number of origins", origins->rows);
}

// With every slot unused.
Plan blank_plan(Communicator& comm, const std::shared_ptr<Layer>& layer, int64_t tokens,
                const tw_matrix* weights) {
  if (tokens < 0) reject("tokens is {}, which is negative", tokens);
  layer->check_tokens("tokens", tokens);
  const tw_matrix given = check_weights(weights, {tokens, "one for each token"}, layer->shape());

  Plan plan = allocate_plan(comm, layer, static_cast<uint32_t>(tokens), given.rows != 0);
  std::fill_n(plan.counts(), layer->local_experts().size(), 0);
  std::fill_n(kernels::at<kernels::Route>(plan.block.data(), plan.routes_at),
              tokens * layer->shape().top_k, kernels::Route{kernels::kNoRank, 0});
  if (plan.has_weights) {
    const IeeeMode mode;
    kernels::SerialOps::widen(given, {0, plan.tokens},
                              kernels::at<float>(plan.block.data(), plan.weights_at));
  }
  return plan;
}

// `tokens` are those of each rank.
shm::Block write_claims(Communicator& comm, const tw_matrix& origins,
                        std::span<const int64_t> tokens, uint32_t top_k) {
  shm::Block block = comm.take(origins.rows * sizeof(Claim));
  auto* claims = kernels::at<Claim>(block.data(), 0);
  for (int64_t row = 0; row < origins.rows; ++row) {
    const int64_t source = kernels::read_id(origins, row, kSource);
    const int64_t token = kernels::read_id(origins, row, kToken);
    const int64_t slot = kernels::read_id(origins, row, kSlot);
    if (source < 0 || source >= comm.size()) {
      reject("row {} of origins names rank {}, but the ranks run from 0 to {}", row, source,
             comm.size() - 1);
    }
    if (token < 0 || token >= tokens[source]) {
      reject("row {} of origins names token {} of rank {}, which has {} tokens", row, token, source,
             tokens[source]);
    }
    if (slot < 0 || slot >= top_k) {
      reject("row {} of origins names slot {}, but top_k is {}", row, slot, top_k);
    }
    claims[row] = {static_cast<uint32_t>(token),
                   static_cast<uint32_t>(slot),
                   {static_cast<uint32_t>(comm.rank()), static_cast<uint32_t>(row)}};
  }
  return block;
}

void settle(std::span<const Claim> claims, const Plan& plan) {
  auto* routes = kernels::at<kernels::Route>(plan.block.data(), plan.routes_at);
  for (const Claim& claim : claims) {
    kernels::Route& route = routes[(size_t{claim.token} * plan.layer->shape().top_k) + claim.slot];
    if (route.rank != kernels::kNoRank) {
      reject("token {}, slot {} is the origin of two rows: row {} of rank {} and row {} of rank {}",
             claim.token, claim.slot, route.row, route.rank, claim.route.row, claim.route.rank);
    }
    route = claim.route;
  }
}

}  // namespace

Courier::Courier(const std::shared_ptr<Communicator>& comm, const Layer& served)
    : layer_(std::make_shared<Layer>(comm, courier_options(comm->size()))),
      signature_("plan" + parameters_of(served)) {}

Plan plan_from_origins(Collective& call, const std::shared_ptr<Communicator>& comm,
                       const std::shared_ptr<Layer>& layer, int64_t tokens,
                       const tw_matrix* origins, const tw_matrix* weights) {
  Plan plan = call.prepare([&] {
    comm->require_host("plans from origins");
    if (!layer->courier) layer->courier = std::make_shared<Courier>(comm, *layer);
    check_origins(origins, *layer->courier);
    return blank_plan(*comm, layer, tokens, weights);
  });
  plan.rows = static_cast<uint32_t>(origins->rows);
  const Courier& courier = *layer->courier;

  const std::vector<int64_t> all_tokens = call.all_gather(courier.signature(), tokens);
  const shm::Block claims =
      call.prepare([&] { return write_claims(*comm, *origins, all_tokens, layer->shape().top_k); });
  const tw_matrix rows{claims.data(), TW_FLOAT32,    origins->rows,
                       kClaimFloats,  sizeof(Claim), sizeof(float)};
  tw_matrix sources = *origins;
  sources.cols = 1;
  const Dispatched arrived = dispatch(call, courier.layer(), &rows, &sources, nullptr);

  call.prepare(
      [&] { settle({kernels::at<const Claim>(arrived.rows.data(), 0), arrived.plan.rows}, plan); });
  call.barrier();  // Here the peers learn of a slot with two rows.
  publish_plan(call, plan);
  return plan;
}

}  // namespace tilewire::ep
