/* A Spin model of a stream that keeps one frame, with a ring of three slots and four blocks.
 *
 * The first publisher may be killed between any two steps, and a second goes on. A subscriber
 * borrows one frame at a time, and may be taking the next meanwhile. A publisher that finds no free
 * block fails an assertion, as it must never wait.
 *
 * Each FAULT_ macro puts in one mistake, which Spin must then find. */

#define SLOTS 3
#define BLOCKS 4
#define FRAMES 6
#define NONE 255

/* The segment. A slot's record and its block's content are both the number of the frame. */
byte head, oldest, record[SLOTS], block_of[SLOTS];
bool kept[BLOCKS], pinned[BLOCKS];
byte named_by[BLOCKS], content[BLOCKS];

bool killed;

#define is_free(block) (!kept[block] && !pinned[block])
#ifdef FAULT_HELD_BLOCK_REUSED
#define may_reuse(block) (!kept[block])
#else
#define may_reuse(block) is_free(block)
#endif

inline keep_the_last() { oldest = (head > SLOTS - 1 -> head - (SLOTS - 1) : 0) }

inline publish() {
  do
  :: head == FRAMES -> break
  :: else ->
     d_step {
       if
       :: may_reuse(0) -> block = 0
       :: may_reuse(1) -> block = 1
       :: may_reuse(2) -> block = 2
       :: may_reuse(3) -> block = 3
       :: else -> assert(false)
       fi;
       /* No more are out than the one that is kept, and the subscriber's two. */
       assert(kept[0] + kept[1] + kept[2] + kept[3] <= 1)
     }
     content[block] = head;
     record[head % SLOTS] = head;
     block_of[head % SLOTS] = block;
     named_by[block] = head;
     d_step { kept[block] = true; pinned[block] = false; block = 0 }
     head++;
     keep_the_last();
     if
     :: head > 1 -> kept[block_of[(head - 2) % SLOTS]] = false
     :: else
     fi
  od
}

active proctype publishers() {
  byte block;
  { publish() } unless { killed };

  keep_the_last();
  for (block : 0 .. BLOCKS - 1) {
    if
#ifndef FAULT_SUCCESSOR_KEEPS_OLD_BLOCKS
    :: named_by[block] + 1 < head -> kept[block] = false
#endif
#ifndef FAULT_SUCCESSOR_KEEPS_UNCOMMITTED
    :: named_by[block] >= head -> d_step { kept[block] = false; pinned[block] = false }
#endif
    :: else
    fi
  }
  publish()
}

active proctype fate() { killed = true }

#ifdef FAULT_PINNED_THOUGH_NOT_KEPT
#define may_pin true
#else
#define may_pin kept[block]
#endif

active proctype subscriber() {
  byte unseen, wanted, copy, block, held = NONE, held_frame;
end:
  do
  :: d_step { head > unseen -> wanted = head - 1 }
     copy = record[wanted % SLOTS];
     block = block_of[wanted % SLOTS];
     if
#ifndef FAULT_COPY_NOT_CHECKED
     :: oldest > wanted -> goto newer
#endif
     :: else -> assert(copy == wanted)
     fi;
     if
     :: d_step { may_pin && !pinned[block] -> pinned[block] = true }
     :: else -> goto newer
     fi;
     if
#ifndef FAULT_PIN_NOT_CHECKED
     :: named_by[block] != wanted -> pinned[block] = false; goto newer
#endif
     :: else
     fi;
     assert(content[block] == wanted && (held == NONE || content[held] == held_frame));
     d_step {
       if :: held != NONE -> pinned[held] = false :: else fi;
       held = block; held_frame = wanted; unseen = wanted + 1
     }
     goto again;
newer:
     assert(head > wanted + 1);
again:
     atomic { wanted = 0; copy = 0; block = 0 }
  od
}
