/* A Spin model of the bell at which a queue's parties sleep. Two put an item each, and three each
 * want one; the last item is put once those two have been got. A sleep never times out, so a lost
 * wake-up is a deadlock.
 *
 * Each FAULT_ macro puts in one mistake, which Spin must then find. */

byte rings, items, got;
bool marked, asleep[3];

inline ring() {
  if
  :: marked ->
#ifndef FAULT_NO_COUNT_OF_RINGS
     rings++;
#endif
     if
     :: d_step { asleep[0] -> asleep[0] = false }
     :: d_step { asleep[1] -> asleep[1] = false }
     :: d_step { asleep[2] -> asleep[2] = false }
     :: else ->
#ifdef FAULT_CLEARED_WITHOUT_WAKING
        marked = false
#else
        d_step { marked = false; asleep[0] = false; asleep[1] = false; asleep[2] = false }
#endif
     fi;
#ifdef FAULT_CLEARED_AT_EVERY_RING
     marked = false
#endif
  :: else
  fi
}

active [3] proctype consumer() {
  byte seen;
  do
  :: d_step { items > 0 -> items--; got++; seen = 0 } break
  :: else ->
     d_step { marked = true; seen = rings }
     if
#ifndef FAULT_NO_SECOND_LOOK
     :: items > 0
#endif
     :: else ->
        d_step { asleep[_pid] = marked && rings == seen }
        !asleep[_pid]
     fi
  od
}

active [3] proctype producer() {
  _pid != 5 || got == 2;
  items++;
  ring()
}
