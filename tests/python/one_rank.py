"""A rank for a launcher to start: plays checked rounds, then says who it is."""

import os
import sys
from pathlib import Path

import tilewire as tw
from reference import play_rounds


def own_tcp_sockets():
    owned = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    tables = Path("/proc/self/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row for row in rows if f"socket:[{row[9]}]" in owned]


with tw.init(timeout=60) as comm:
    play_rounds(comm, count=20, seed=int(sys.argv[1]) if len(sys.argv) > 1 else 0)
    assert not own_tcp_sockets()
    os.write(1, f"I am rank {comm.rank} of {comm.size}\n".encode())
