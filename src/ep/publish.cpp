#include <algorithm>

#include "ep/calls.hpp"
#include "ep/crossing.hpp"
#include "tilewire/kernels/guests.hpp"

namespace tilewire::ep {
namespace {

// Gives this rank's agents on the other hosts what a dispatch would have left with them.
void send_tables(Collective& call, const Crossing& crossing, Plan& plan) {
  static const Signature kSignature("plan");
  Communicator& comm = call.comm();
  const kernels::Hosts hosts = crossing.hosts();
  const uint32_t self = comm.rank();
  const uint32_t top_k = plan.layer->shape().top_k;
  crossing.reserve(call, kSignature.text());

  kernels::Party own{0, plan.tokens, plan.has_weights};
  const auto sizes = call.all_gather(kSignature, own);
  plan.guests = call.prepare([&] {
    return comm.take(kernels::table_bytes(hosts, top_k, self,
                                          [&](uint32_t rank) { return sizes[rank].tokens; }));
  });
  own.tables = plan.guests.offset();
  std::ranges::copy(call.all_gather(kSignature, own), plan.parties());

  cpu::Launch launch;
  cpu::Core core(launch, 0, nullptr);
  const size_t routes = size_t{plan.tokens} * top_k;
  for (uint32_t host = 0; host < hosts.count; ++host) {
    const uint32_t agent = hosts.agent(self, host);
    if (agent == self) continue;
    const size_t table = kernels::table_of(
        hosts, top_k, agent, [&](uint32_t rank) { return plan.parties()[rank]; }, self);
    comm.link().put(core, agent, table, plan.block.data() + plan.routes_at,
                    routes * sizeof(kernels::Route));
    if (!plan.has_weights) continue;
    comm.link().put(core, agent, table + kernels::GuestTable(plan.tokens, top_k).weights,
                    plan.block.data() + plan.weights_at, routes * sizeof(float));
  }
  // The tables land before the notices. An agent's neighbours hear of that in combine, from it.
  call.barrier();
}

}  // namespace

void publish_plan(Collective& call, Plan& plan) {
  if (const Crossing* crossing = plan.layer->crossing()) send_tables(call, *crossing, plan);
  plan.round = call.sequence();
}

}  // namespace tilewire::ep
