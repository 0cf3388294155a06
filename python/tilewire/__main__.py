"""`python -m tilewire`: the tilewire program, for where it is not on PATH."""

import os
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # Python ignores these two, and exec would hand that on to the program and its ranks.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = Path(__file__).parent / "_native" / "tilewire"
    os.execv(program, [str(program), *sys.argv[1:]])
