/* A copy channel with Ascend950's entries: kernels/ring.hpp, copy.hpp and copy_formats.hpp.
 *
 * A core submits batches through a cache that is not coherent, with any number of events
 * outstanding. The engine must execute each entry once and in order, and an event that is done must
 * imply that its copies have landed. Each #ifdef is a mutation that breaks this. */

#define DEPTH 4
#define BATCHES 5
#define POSITIONS (3 * BATCHES)

#ifdef NO_EMPTY_SLOT
#define CAPACITY DEPTH
#else
#define CAPACITY (DEPTH - 1)
#endif

/* Memory is in lines: the entries, then their payloads. */
#define LINES (2 * DEPTH)
#ifdef ONE_PAYLOAD
#define PAYLOAD(slot) DEPTH
#else
#define PAYLOAD(slot) (DEPTH + slot)
#endif

/* An entry is its position + 1, with this added if it is a completion entry. */
#define COMPLETION 64

byte memory[LINES];
byte cache[LINES]; /* 0, or a dirty line */
byte doorbell, record, tail;
bool landed[POSITIONS]; /* or is no copy */

inline write_back(line) {
  atomic { memory[line] = (cache[line] -> cache[line] : memory[line]); cache[line] = 0 }
}

/* A cache may also write a line back of its own accord. */
inline store(line, value) {
  cache[line] = value;
  if
  :: write_back(line)
  :: skip
  fi
}

inline push(kind) {
  store(tail % DEPTH, kind + tail + 1);
#ifndef NO_ENTRY_WRITE_BACK
  write_back(tail % DEPTH);
#endif
  tail++
}

active proctype core() {
  byte batch, copies;
  for (batch : 1 .. BATCHES) {
    select (copies : 0 .. 2);
#ifndef NO_CREDIT_WAIT
    record + CAPACITY >= tail + copies + 1;
#endif
#ifdef EARLY_DOORBELL
    doorbell = (tail + copies + 1) % DEPTH;
#endif
    do
    :: copies > 0 -> push(0); copies--
    :: else -> break
    od;
    store(PAYLOAD(tail % DEPTH), tail + 1);
#ifndef NO_PAYLOAD_WRITE_BACK
    write_back(PAYLOAD(tail % DEPTH));
#endif
    landed[tail] = true;
    push(COMPLETION);
    doorbell = tail % DEPTH
  }
  record >= tail /* Never passing this is a deadlock. */
}

active proctype engine() {
  byte position, entry;
end:
  do
  :: position % DEPTH != doorbell ->
    entry = memory[position % DEPTH];
    assert(entry % COMPLETION == position + 1);
    if
    :: entry >= COMPLETION -> record = memory[PAYLOAD(position % DEPTH)]
    :: else -> landed[position] = true
    fi;
    entry = 0;
    position++
  od
}

/* Tests the events, at any moment. */
active proctype waiter() {
  byte position;
  d_step {
    for (position : 0 .. POSITIONS - 1) { assert(position >= record || landed[position]) }
  }
}
