"""A mixture-of-experts layer in two micro-batches: one travels while the other is with the experts.

Each rank has one expert, with room for a whole micro-batch from every rank. No task waits on a
worker, so the overlap needs no planning. Run it as: tilewire run -n 2 -- python micro_batches.py
"""

import numpy as np

import tilewire as tw

BATCHES, TOKENS, HIDDEN = 2, 32, 128
OUT, BACK = 0, 1  # The two legs of a token's trip.

with tw.init(timeout=60) as comm, tw.Scheduler(comm) as scheduler:
    model = np.random.default_rng(0)
    router = model.standard_normal((HIDDEN, comm.size), np.float32)
    experts = model.standard_normal((comm.size, HIDDEN, HIDDEN), np.float32) / HIDDEN**0.5
    x = np.random.default_rng(1 + comm.rank).standard_normal((BATCHES, TOKENS, HIDDEN), np.float32)
    chosen = np.argmax(x @ router, axis=-1)
    out = np.zeros_like(x)

    # A slot and a signal for each batch, leg and sender.
    shape = (BATCHES, 2, comm.size, TOKENS, HIDDEN)
    window = comm.window(4 * np.prod(shape), signals=2 * BATCHES)
    inbox = window.local.view(np.float32).reshape(shape)
    outbox = np.zeros(shape, np.float32)

    def send(batch: int, leg: int) -> None:
        offset = 4 * np.ravel_multi_index((batch, leg, comm.rank, 0, 0), shape)
        pairs = [(window.at(peer, offset), rows) for peer, rows in enumerate(outbox[batch, leg])]
        comm.copy_batch(pairs).defer()

    def announce(batch: int, leg: int) -> None:
        for peer in range(comm.size):
            window.signal(peer, 2 * batch + leg)
            window.defer(peer, 1, 2 * batch + leg)

    def exchange(batch: int, leg: int) -> None:
        sent = scheduler.submit(send, batch, leg, reads=outbox[batch, leg])
        scheduler.submit(announce, batch, leg, after=sent, writes=inbox[batch, leg])

    def route(batch: int) -> None:
        outbox[batch, OUT, chosen[batch], np.arange(TOKENS)] = x[batch]

    def run_expert(batch: int) -> None:
        outbox[batch, BACK] = np.tanh(inbox[batch, OUT] @ experts[comm.rank])

    def collect(batch: int) -> None:
        out[batch] = inbox[batch, BACK, chosen[batch], np.arange(TOKENS)]

    for batch in range(BATCHES):
        scheduler.submit(route, batch, writes=outbox[batch, OUT])
        exchange(batch, OUT)
        scheduler.submit(run_expert, batch, reads=inbox[batch, OUT], writes=outbox[batch, BACK])
        exchange(batch, BACK)
        scheduler.submit(collect, batch, reads=inbox[batch, BACK])
    scheduler.wait()

    expected = np.tanh(np.einsum("bth,bthg->btg", x, experts[chosen]))
    np.testing.assert_allclose(out, expected, atol=1e-4)
    print(f"rank {comm.rank}: both micro-batches are right")
