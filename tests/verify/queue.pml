/* A Spin model of a queue's list: link, take, help, reuse of a node, and redelivery.
 *
 * One producer puts three items through two nodes, and one consumer gets them and recovers the dead.
 * They have a rival, which may be killed between any two steps: a producer of one item, or else a
 * consumer of one. (With both at once, the states are too many.) Waiting is a guard here, and
 * crowd_bell.pml checks the sleeping.
 *
 * Each FAULT_ macro puts in one mistake, which Spin must then find. */

#define MAXSIZE 2
#define position(ref) ((ref) / 4)
#define place(ref) ((ref) % 4)

mtype = { staged, waiting, taken, returned, done };

/* The segment. Node 0 is the header's. A state is one word: its position, phase and seat. */
byte next[4], state_position[4], seat[4], content[4], head, tail;
mtype phase[4];

/* The kernel. */
bool killed, recovered;

/* What really happened, for the assertions and the guards. */
byte puts, gets, dones, content_at[5], busy = 2;

#define swap(word, from, to) d_step { if :: word == from -> word = to :: else fi }
#define is_over (busy == 0 && dones == puts)

inline last_linked() {
  do
  :: t = tail;
     n = next[place(t)];
     if
     :: n == t -> break
#ifdef FAULT_NO_HELP_FOR_THE_TAIL
     :: position(n) == position(t) + 1 -> tail != t
#else
     :: position(n) == position(t) + 1 -> swap(tail, t, n)
#endif
     :: else -> assert(tail != t)
     fi
  od
}

#ifdef FAULT_NO_POSITION_IN_STATE
#define is_at(ref) true
#else
#define is_at(ref) (state_position[place(ref)] == position(ref))
#endif

/* Leaves n equal to h if none waits. */
inline first_waiting() {
  do
  :: h = head;
     n = next[place(h)];
     if
     :: n == h -> break
     :: n != h && position(n) != position(h) + 1 -> assert(head != h)
     :: else ->
        if
        :: !is_at(n) || phase[place(n)] == staged -> assert(head != h)
        :: is_at(n) && phase[place(n)] == waiting -> break
        :: else -> swap(head, h, n)
        fi
     fi
  od
}

inline put(node, value) {
  d_step { phase[node] = staged; state_position[node] = 0 }
#ifndef FAULT_LINKED_BEFORE_WRITTEN
  content[node] = value;
#endif
  do
  :: last_linked();
     first_waiting();
     if
#ifndef FAULT_NO_LOOK_AT_THE_HEAD
     :: d_step { position(t) - position(h) >= MAXSIZE -> t = 0; h = 0; n = 0 }
        puts - gets < MAXSIZE
#endif
     :: else ->
        d_step { h = 0; n = (position(t) + 1) * 4 + node; next[node] = n }
        d_step { phase[node] = waiting; state_position[node] = position(n) }
        if
        :: d_step {
             next[place(t)] == t -> next[place(t)] = n;
             puts++;
             content_at[puts] = value;
             assert(position(n) == puts && puts - gets <= MAXSIZE)
           }
           break
        :: else
        fi
     fi
  od;
#ifdef FAULT_LINKED_BEFORE_WRITTEN
  content[node] = value;
#endif
  atomic { swap(tail, t, n); t = 0; n = 0 }
}

active proctype producer() {
  byte t, h, n;
  put(1, 1);
  put(2, 2);
#ifdef FAULT_REUSED_BEFORE_PASSED
  phase[1] == done;
#else
#ifndef FAULT_REUSED_BEFORE_DONE
  phase[1] == done;
#endif
  state_position[1] < position(head) && state_position[1] < position(tail);
#endif
  put(1, 3);
  busy--
}

#define is_returned(node) (phase[node] == returned)
#define take_returned(node) \
  d_step { is_returned(node) -> phase[node] = taken; seat[node] = me; n = state_position[node] * 4 + node }

inline use_and_finish() {
  assert(content[place(n)] == content_at[position(n)]);
  d_step {
    assert(phase[place(n)] == taken && seat[place(n)] == me);
    phase[place(n)] = done;
    seat[place(n)] = 0;
    dones++;
    n = 0
  }
}

#ifdef FAULT_TAKEN_WITHOUT_A_SWAP
#define may_take true
#else
#define may_take (is_at(n) && phase[place(n)] == waiting)
#endif

inline get() {
  first_waiting();
  if
  :: d_step {
       n != h && may_take -> phase[place(n)] = taken; seat[place(n)] = me;
       gets++;
       assert(position(n) == gets && gets <= puts)
     }
     atomic { swap(head, h, n); h = 0 }
     use_and_finish()
  :: else -> d_step { h = 0; n = 0 }
  fi
}

active proctype rival() {
  byte t, h, n, me = 1;
  { if :: put(3, 4) :: get() fi } unless { killed };
  d_step { busy--; t = 0; h = 0; n = 0 }
}

#define abandon(node) \
  d_step { if :: phase[node] == taken && seat[node] == 1 -> phase[node] = returned :: else fi }

active proctype consumer() {
  byte h, n, me = 2;
  do
  :: gets < puts -> get()
  :: take_returned(1); use_and_finish()
  :: take_returned(2); use_and_finish()
  :: take_returned(3); use_and_finish()
#ifndef FAULT_NO_RECOVERY
#ifdef FAULT_STOPPED_TAKEN_FOR_DEAD
  :: !recovered ->
#else
  :: killed && !recovered ->
#endif
     abandon(1); abandon(2); abandon(3);
     recovered = true;
     get()
#endif
  :: is_over -> break
  od
}

active proctype fate() { if :: killed = true :: skip fi }
