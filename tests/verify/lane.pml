/* A Spin model of one lane: commit, block return, sleep and wake, and takeover by a new sender.
 *
 * Three senders take the lane in turn, and the first two may be killed between any two steps. A
 * sleep never times out unless a sender has died, so a lost wake-up is a deadlock. Memory is
 * sequentially consistent here; orders/ checks the memory orders.
 *
 * Each FAULT_ macro puts in one mistake, which Spin must then find. */

#define SLOTS 2
#define BLOCKS 2
#define SENDERS 3
#define RECORDS 1 /* That each sends. */

mtype = { joined, record, left, last_left };

/* The segment. */
byte stamp[SLOTS], sequence[SLOTS], block_of[SLOTS];
mtype kind[SLOTS];
byte trailing_head, tail;
bool held[BLOCKS];
byte named_by[BLOCKS], content[BLOCKS];
bool receiver_asleep, sender_asleep;

/* The kernel. */
bool locked, fresh_death;
byte turn, doomed;

/* The application: one more than the number of the record in each block that it has a lease on. */
byte lease[BLOCKS];

/* What really happened, for the assertions. */
byte commits, deaths;
bool sender_is_open;

#define committed(entry) (stamp[(entry) % SLOTS] == (entry) + 1)

inline ring(asleep) {
  if
  :: asleep -> asleep = false
  :: else
  fi
}

/* `look` sets `ready`. The futex returns when the bit is clear, or on a timeout. */
#ifdef FAULT_NO_SECOND_LOOK
#define look_again(look) skip
#else
#define look_again(look) look
#endif
#define await(look, asleep, timed_out)                            \
  look;                                                           \
  do                                                              \
  :: ready -> break                                               \
  :: else ->                                                      \
     asleep = true;                                               \
     look_again(look);                                            \
     if                                                           \
     :: ready                                                     \
     :: else -> (!asleep || timed_out); look                      \
     fi;                                                          \
     asleep = false                                               \
  od

inline look_for_room(what) {
  ready = head - tail < SLOTS;
  if
  :: ready && what == record ->
#ifdef FAULT_REUSE_A_HELD_BLOCK
     block = 0
#else
     if
     :: !held[0] -> block = 0
     :: !held[1] -> block = 1
     :: else -> ready = false
     fi
#endif
  :: else
  fi
}

inline store_stamp(what) {
  d_step {
    stamp[head % SLOTS] = head + 1;
    commits = commits + (what == record);
    sender_is_open = what == joined || what == record
  }
}

inline append(what) {
  await(look_for_room(what), sender_asleep, false);
  if
  :: what == record -> d_step { content[block] = records; named_by[block] = head }; held[block] = true
  :: else
  fi;
#ifdef FAULT_STAMP_FIRST
  store_stamp(what);
#endif
  d_step { sequence[head % SLOTS] = records; kind[head % SLOTS] = what; block_of[head % SLOTS] = block }
#ifndef FAULT_STAMP_FIRST
  store_stamp(what);
#endif
  d_step { head++; trailing_head = head; records = records + (what == record); block = 0 }
#ifndef FAULT_NO_WAKE_ON_COMMIT
  ring(receiver_asleep)
#endif
}

inline take_over_lane() {
  sender_asleep = false;
  head = trailing_head;
#ifndef FAULT_TRUST_THE_HEAD
  head = head + committed(head);
#endif
#ifndef FAULT_KEEP_UNCOMMITTED_BLOCKS
  for (block : 0 .. BLOCKS - 1) {
    if
    :: named_by[block] >= head -> held[block] = false
    :: else
    fi
  }
#endif
  block = 0;
  if
  :: head > 0 -> records = sequence[(head - 1) % SLOTS] + (kind[(head - 1) % SLOTS] == record)
  :: else
  fi;
  trailing_head = head
}

/* Variables that are done with are cleared, here and below, to keep the states few. */
inline pass_the_lane_on() {
  locked = false; turn++; doomed = 0;
  head = 0; records = 0; block = 0; sent = 0; ready = false
}

active [SENDERS] proctype sender() {
  byte head, records, block, sent;
  bool ready;
  atomic { turn == _pid -> locked = true }
  {
    take_over_lane();
    append(joined);
    for (sent : 1 .. RECORDS) { append(record) }
    append((_pid == SENDERS - 1 -> last_left : left));
    d_step { pass_the_lane_on() }
  } unless {
    d_step {
      doomed == _pid + 1 ->
      deaths = deaths + sender_is_open;
      sender_is_open = false;
      fresh_death = true;
      pass_the_lane_on()
    }
  }
}

active proctype killer() {
end:
  do
  :: d_step { locked && turn < SENDERS - 1 && doomed != turn + 1 -> doomed = turn + 1 }
  od
}

/* The lock is looked at first: all that a sender committed shows by the time its lock has gone. */
inline look_for_entry() {
  fresh_death = false;
#ifdef FAULT_LOCK_LOOKED_AT_LAST
  ready = committed(tail);
  abandoned = !ready && open && !locked;
#else
  abandoned = open && !locked;
  d_step { ready = committed(tail); abandoned = abandoned && !ready }
#endif
  ready = ready || abandoned
}

active proctype receiver() {
  byte records, told, block;
  bool ready, open, abandoned;
  mtype what;
  do
  :: await(look_for_entry(), receiver_asleep, fresh_death);
     atomic { what = kind[tail % SLOTS]; block = block_of[tail % SLOTS] }
     if
     :: abandoned || (what == joined && open) ->
        d_step { told++; open = false; assert(told <= deaths) }
     :: else ->
        d_step {
          assert(sequence[tail % SLOTS] == records && (open || what == joined));
          open = what == joined || what == record
        }
        if
        :: what == record ->
           d_step {
             assert(content[block] == records && lease[block] == 0);
             records++;
             lease[block] = records
           }
        :: else
        fi;
        d_step { block_of[tail % SLOTS] = 0; tail++ }
#ifndef FAULT_NO_WAKE_ON_POP
        ring(sender_asleep);
#endif
        if
        :: what == last_left -> break
        :: else
        fi
     fi;
     atomic { what = 0; block = 0 }
  od;
  assert(records == commits && told == deaths)
}

/* Leases are dropped in any order, on another thread. */
active proctype application() {
  byte block;
end:
  do
  :: if
     :: d_step { lease[0] != 0 -> block = 0 }
     :: d_step { lease[1] != 0 -> block = 1 }
     fi;
     d_step { assert(content[block] + 1 == lease[block]); lease[block] = 0; content[block] = 0 }
     d_step { held[block] = false; block = 0 }
#ifndef FAULT_NO_WAKE_ON_RETURN
     ring(sender_asleep)
#endif
  od
}
