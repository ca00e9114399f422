/* A Spin model of a broadcast's seat that is taken again, in one lane.
 *
 * A guide reads all the time. Three receivers have the other seat in turn, and the first two may be
 * killed between any two steps. To the sender, a receiver that closes is one that is flagged dead
 * at once. Each entry has a block. Memory is sequentially consistent here; orders/ checks the fences.
 *
 * Each FAULT_ macro puts in one mistake, which Spin must then find. */

#define SLOTS 2
#define BLOCKS 2
#define ENTRIES 4
#define RECEIVERS 3

/* The segment. Entries are stored as one more than their number, and `held` is the seat's bit. */
byte head, kept, guides_tail, tail, retakings;
byte entry_in[SLOTS], block_of[SLOTS], content[BLOCKS];
bool held[BLOCKS], dead;

/* The kernel. `news` ends the sender's wait. */
bool locked = true, news;
byte turn, doomed;

/* What really happened, for the assertions. */
bool leased[BLOCKS], seated = true;

#define least(a, b) ((a) < (b) -> (a) : (b))

inline probe() {
  seen = retakings;
  if
  :: !locked ->
     d_step {
#ifdef FAULT_DEAD_WITHOUT_A_SWAP
       dead = true;
#else
       dead = dead || retakings == seen;
#endif
       assert(!(dead && seated))
     }
  :: else
  fi
}

inline look_at_cursors() {
  do
  :: d_step { seen = retakings; sees_seat = !dead }
#ifdef FAULT_ZERO_IS_A_PLACE
     oldest = (sees_seat -> tail : head);
#else
     oldest = (sees_seat -> (tail == 0 -> kept : tail) : head);
#endif
     oldest = least(oldest, guides_tail);
     if
#ifdef FAULT_FLAGS_READ_ONCE
     :: break
#else
     :: retakings == seen -> break
     :: else
#endif
     fi
  od;
  atomic { assert(oldest >= kept); kept = oldest; seen = 0 }
}

#define reclaim(b) busy[b] = busy[b] && (content[b] > oldest || (sees_seat && held[b]))

/* What a new sender in the lane makes of a block. */
#ifdef FAULT_NEW_SENDER_TRUSTS_THE_BITS
#define inherit(b) busy[b] = held[b] || content[b] > guides_tail
#else
#define inherit(b) busy[b] = held[b] || content[b] > guides_tail || content[b] > 0
#endif

active [RECEIVERS] proctype receiver() {
  byte place, missed, block;
  atomic { turn == _pid -> locked = true }
  {
    if
    :: _pid > 0 ->
#ifndef FAULT_CURSOR_NOT_ZEROED
       d_step { tail = 0; news = true }
#endif
#ifdef FAULT_PLACE_COPIED_FIRST
       place = guides_tail;
#endif
       d_step { dead = false; retakings++; seated = true }
#ifndef FAULT_PLACE_COPIED_FIRST
       place = guides_tail;
#endif
#ifndef FAULT_HEAD_READ_LAST
       missed = head;
#endif
#ifndef FAULT_STALE_BITS_KEPT
       held[0] = false;
       held[1] = false;
#endif
#ifdef FAULT_HEAD_READ_LAST
       missed = head;
#endif
       /* It may be given all from its place on, if that belongs to later epochs. */
       if
       :: missed = 0
       :: skip
       fi;
       d_step { tail = place; place = 0; news = true }
    :: else
    fi;
    do
    :: d_step {
         tail < head ->
         assert(entry_in[tail % SLOTS] == tail + 1);
         block = block_of[tail % SLOTS]
       }
       if
       :: tail >= missed ->
          d_step {
            assert(content[block] == tail + 1);
            leased[block] = true;
#ifndef FAULT_BIT_NOT_SET_ON_BORROWING
            held[block] = true
#endif
          }
          d_step { tail++; news = true }
          d_step { leased[block] = false; held[block] = false; block = 0; news = true }
       :: else -> d_step { tail++; block = 0; news = true }
       fi
    :: _pid == RECEIVERS - 1 && tail == ENTRIES -> break
    od;
    assert(!held[0] && !held[1])
  } unless {
    d_step {
      doomed == _pid + 1 ->
      leased[0] = false; leased[1] = false; seated = false;
      locked = false; news = true; turn++; doomed = 0;
      place = 0; missed = 0; block = 0
    }
  }
}

active proctype killer() {
end:
  do
  :: d_step { locked && turn < RECEIVERS - 1 && doomed != turn + 1 -> doomed = turn + 1 }
  od
}

active proctype guide() {
end:
  do
  :: d_step { guides_tail < head -> assert(entry_in[guides_tail % SLOTS] == guides_tail + 1); guides_tail++; news = true }
  od
}

active proctype sender() {
  byte seen, oldest, block;
  bool sees_seat, busy[BLOCKS];
  do
  :: d_step { head < ENTRIES -> news = false }
     probe();
     look_at_cursors();
     reclaim(0);
     reclaim(1);
     if
     :: head - oldest < SLOTS && !(busy[0] && busy[1]) ->
        d_step {
          block = busy[0];
          assert(!leased[block]);
          busy[block] = true; content[block] = head + 1; oldest = 0;
          entry_in[head % SLOTS] = head + 1; block_of[head % SLOTS] = block
        }
        d_step { held[block] = sees_seat; block = 0; sees_seat = false }
        head++
     :: else -> d_step { oldest = 0; sees_seat = false }; news
     fi
  :: d_step { head < ENTRIES -> inherit(0); inherit(1) }
  :: head == ENTRIES -> break
  od
}
