"""`ringfeed.overlap`: samples take turns, and only their marked calls run side by side.

From the top down:

turns       the order in which a batch's samples run
hazards/    what samples would hold in common across a call, from their code
sample      one sample, which is suspended at each marked call
steps       an `async def __getitem__`, one step in each turn
lending     the generators that a sample has while it runs out of turn
callers     the threads that make the calls; `level` says how many at once
call        one call, and `stand_ins`, the generators that a call draws from
scratch     notices a file that two unfinished samples write
responses   the wait for a connection that an unread response holds
runner      a greenlet, and `modes`, the state of torch's that goes with one
datasets    which parts of a dataset mark anything
marked      the wrapper. It and `event_loop` are all that macOS and Windows use
"""
