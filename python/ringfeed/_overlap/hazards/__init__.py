"""What samples would hold in common across a marked call, read from their code before any runs.

The user's functions are interpreted over *things*: the dataset's real objects, and one stand-in for
all that is made at each place in the code. Each instruction notes which lasting things it reads or
changes. A thing that is touched on both sides of a marked call, and changed on either, is a hazard.
A library's code is not read, so any use of its object counts as a change, unless `libraries` knows
better.

verdict       which touches lie on which side of a call, and what follows from that
interpreter   runs a function's instructions
calls         what a call does to things, be the code the user's or a library's
operations    what an attribute, a subscript and an operator do to things
things        the things, and what each may hold
instructions  bytecode, in the same words for each version of Python
libraries     what is known of libraries
"""

from .verdict import Verdict, judge

__all__ = ["Verdict", "judge"]
