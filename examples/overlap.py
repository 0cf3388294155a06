"""Two micro-batches through an MoE layer: one travels while the other is with the experts.

Run it as: tilewire run -n 2 -- python overlap.py
"""

import numpy as np

import tilewire as tw

TOKENS, HIDDEN, EXPERTS = 32, 128, 8

model = np.random.default_rng(0)
router = model.standard_normal((HIDDEN, EXPERTS), np.float32)
experts = model.standard_normal((EXPERTS, HIDDEN, HIDDEN), np.float32) / HIDDEN**0.5

with tw.init(timeout=60) as comm:
    ep = tw.ExpertParallel(comm, num_experts=EXPERTS, hidden=HIDDEN, top_k=1, dtype="float32")
    x = np.random.default_rng(1 + comm.rank).standard_normal((2, TOKENS, HIDDEN), np.float32)
    expert_ids = np.argmax(x @ router, axis=-1, keepdims=True)

    dispatches = [ep.dispatch_start(x[batch], expert_ids[batch]) for batch in range(2)]
    combines = []
    for pending in dispatches:
        # While the experts work on one batch, the second is on its way out or the first back.
        d = pending.finish()
        ends = np.cumsum(d.counts)
        for expert, start, end in zip(ep.local_experts, ends - d.counts, ends, strict=True):
            d.rows[start:end] = np.tanh(d.rows[start:end] @ experts[expert])
        combines.append(ep.combine_start(d.rows, d))
    out = np.stack([pending.finish() for pending in combines])

    expected = np.tanh(np.einsum("bth,bthg->btg", x, experts[expert_ids[..., 0]]))
    np.testing.assert_allclose(out, expected, atol=1e-4)
    print(f"rank {comm.rank}: both micro-batches are right")
