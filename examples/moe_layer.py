"""One mixture-of-experts layer in NumPy. Run it as: tilewire run -n 2 -- python moe_layer.py"""

import numpy as np

import tilewire as tw

TOKENS, HIDDEN, EXPERTS, TOP_K = 32, 128, 8, 2

# The same seed gives every rank the same model. A real one would load only its own experts.
model = np.random.default_rng(0)
router = model.standard_normal((HIDDEN, EXPERTS), np.float32) / HIDDEN**0.5
experts = model.standard_normal((EXPERTS, HIDDEN, HIDDEN), np.float32) / HIDDEN**0.5

with tw.init(timeout=60) as comm:
    ep = tw.ExpertParallel(comm, num_experts=EXPERTS, hidden=HIDDEN, top_k=TOP_K, dtype="float32")

    x = np.random.default_rng(1 + comm.rank).standard_normal((TOKENS, HIDDEN), np.float32)
    scores = np.exp(x @ router)
    expert_ids = np.argsort(-scores)[:, :TOP_K]
    weights = np.take_along_axis(scores / scores.sum(axis=1, keepdims=True), expert_ids, axis=1)

    d = ep.dispatch(x, expert_ids, weights)
    start = 0
    for expert, count in zip(ep.local_experts, d.counts, strict=True):
        rows = d.rows[start : start + count]
        rows[:] = np.tanh(rows @ experts[expert])  # In place, so peers read the answers directly.
        start += count
    out = ep.combine(d.rows, d)

    answers = np.tanh(np.einsum("th,tkhg->tkg", x, experts[expert_ids]))
    np.testing.assert_allclose(out, np.einsum("tk,tkg->tg", weights, answers), atol=1e-4)
    print(f"rank {comm.rank}: experts {ep.local_experts} got {d.counts} rows; the output is right")
