/* The exchange as a credit: kernels/exchange.hpp, and the staged path of kernels/combine.hpp.
 *
 * No notice slot and no inbox buffer is ever acknowledged: having two of each, and an exchange
 * between uses, must be enough. Every core checks that what it reads is this exchange's notice, or
 * this chunk's rows. Each #ifdef is a mutation that breaks this. */

#ifdef THREE_RANKS
#define RANKS 3
#define CORES 1
#else
#define RANKS 2
#define CORES 2
#endif
#define CALLS 2
#define CHUNKS 3 /* Odd, so that a call starts in the buffer where the one before ended. */

#define RANK (_pid / CORES)
#define CORE (_pid % CORES)

#ifdef ONE_NOTICE_SLOT
#define SLOT(owner, source) (2 * (owner * RANKS + source))
#else
#define SLOT(owner, source) (2 * (owner * RANKS + source) + sequence % 2)
#endif

/* Cores share out a chunk's tokens, and the writer of a part need not be its reader. */
#ifdef ONE_INBOX_BUFFER
#define INBOX(owner, source, part) (2 * ((owner * RANKS + source) * CORES + part))
#else
#define INBOX(owner, source, part) (2 * ((owner * RANKS + source) * CORES + part) + chunk % 2)
#endif
#define ROWS (1 + call * CHUNKS + chunk)

byte flag[2 * RANKS * RANKS], body[2 * RANKS * RANKS];
byte inbox[2 * RANKS * RANKS * CORES];
byte arrived[RANKS * CORES];

#define EACH_RANK for (peer : 0 .. RANKS - 1)

inline put_rows() {
  d_step {
    EACH_RANK { inbox[INBOX(peer, RANK, CORE)] = ROWS }
    peer = 0; in_flight = false
  }
}

inline drain() {
  if
  :: in_flight -> put_rows()
  :: else
  fi
}

inline post() {
  EACH_RANK {
#ifdef FLAG_BEFORE_BODY
    flag[SLOT(peer, RANK)] = sequence; body[SLOT(peer, RANK)] = sequence
#else
    body[SLOT(peer, RANK)] = sequence; flag[SLOT(peer, RANK)] = sequence
#endif
  }
}

inline exchange(waits) {
#ifndef NO_DRAIN
  drain();
#endif
  d_step { sequence++; arrived[_pid] = sequence }
  if
  :: CORE == 0 ->
#ifndef NO_ARRIVAL_WAIT
    arrived[_pid + CORES - 1] >= sequence;
#endif
    post()
  :: else
  fi;
  if
  :: waits ->
    atomic { EACH_RANK { flag[SLOT(RANK, peer)] >= sequence } }
    d_step { EACH_RANK { assert(body[SLOT(RANK, peer)] == sequence) } }
  :: else
  fi
}

#ifdef NO_ANNOUNCE_WAIT
#define WAITS_FOR_ANNOUNCE false
#else
#define WAITS_FOR_ANNOUNCE true
#endif
#ifdef NO_CHUNK_WAIT
#define WAITS_FOR_CHUNK false
#else
#define WAITS_FOR_CHUNK true
#endif

active [RANKS * CORES] proctype core() {
  byte call, chunk, sequence, peer;
  bool in_flight;
  for (call : 0 .. CALLS - 1) {
    exchange(WAITS_FOR_ANNOUNCE);
    for (chunk : 0 .. CHUNKS - 1) {
      /* A put lands at once, or as late as it may. */
      if
      :: put_rows()
      :: in_flight = true
      fi;
      exchange(WAITS_FOR_CHUNK);
      d_step { EACH_RANK { assert(inbox[INBOX(RANK, peer, CORES - 1 - CORE)] == ROWS) } }
    }
  }
}
