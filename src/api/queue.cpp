// Queue pairs.
#include <algorithm>

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "comm/queue_pairs.hpp"

using namespace tilewire;

tw_status tw_queue_pairs(tw_comm comm, int count, tw_queue_view* view) {
  return api::guard("queue_pairs", [&] {
    api::required("view", view) = {};
    if (count < 0) reject("count is {}, which is negative", count);
    *view = api::handles().comms.get(comm.id)->queue_pairs().view(std::max(count, 1));
  });
}
