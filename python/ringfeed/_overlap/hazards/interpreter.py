"""Runs a function's instructions over things, until no instruction has anything new."""

import heapq
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import NamedTuple

from .calls import Calls, UnreadableError
from .instructions import Instruction, instructions_of
from .libraries import Nature
from .operations import Arguments, Constant, constant, key_in
from .things import ABSENT, NOTHING, Body, Function, How, Object, Step, Things, union

_MOST_STEPS = 300_000
_NULL = constant(ABSENT)  # What CPython puts beside a function that is not a method.
_NO_RESULT = ("POP_", "JUMP", "END_FOR", "END_ASYNC", "DELETE_", "STORE_", "RAISE", "RERAISE")


class _State(NamedTuple):
    stack: list[Things]
    variables: dict[str, Things]


def _join(old: Things, new: Things) -> Things:
    """`old` itself, if that says all that `new` does."""
    is_covered = new <= old and not isinstance(old, Constant)
    return old if old is new or is_covered else old | new


def _fit(stack: list[Things], height: int) -> list[Things]:
    return stack[: max(height, 0)] + [NOTHING] * (height - len(stack))


class Interpreter:
    """Each method that is named for an instruction takes its operands from the stack, and puts its
    results there. Any other instruction's result may be any of its operands."""

    def __init__(self, do: Calls) -> None:
        self._do, self._world = do, do.world
        self._stack: list[Things] = []
        self._variables: dict[str, Things] = {}
        self._instructions: list[Instruction] = []
        self._constants: dict[tuple[Body, int], Things] = {}
        self._functions: dict[tuple[Body, int], Function] = {}
        self._steps = 0

    def run(self) -> None:
        while self._world.due:
            self._run(self._world.due.popitem()[0])

    def _run(self, body: Body) -> None:
        do, code = self._do, body.function.code
        do.body = self._world.reader = body
        do.is_in_call, body.steps = body.is_in_call, {}
        instructions = self._instructions = instructions_of(code)
        given = {name: self._world.read(body.scope.cells[name]) for name in code.co_varnames}
        states, pending = {0: _State([], given)}, [0]

        def go_to(at: int, stack: list[Things] | None, variables: dict[str, Things]) -> None:
            new = _State(stack or [], variables)
            if (old := states.get(at)) is not None:
                stack = old.stack if stack is None else _fit(stack, len(old.stack))
                if variables is not old.variables:
                    variables = {n: _join(v, variables[n]) for n, v in old.variables.items()}
                new = _State(list(map(_join, old.stack, stack)), variables)
                before, after = ([*s.stack, *s.variables.values()] for s in (old, new))
                if all(a is b for a, b in zip(before, after, strict=True)):
                    return
            states[at] = new
            if at not in pending:
                heapq.heappush(pending, at)

        while pending:
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise UnreadableError("the samples run more code than can be checked")
            do.at = heapq.heappop(pending)
            do.step = body.steps[do.at] = Step()
            each, state = instructions[do.at], states[do.at]
            self._stack, self._variables = list(state.stack), state.variables
            do.variables = state.variables
            self._execute(each)
            for at, effect in each.ways:
                go_to(at, _fit(self._stack, len(state.stack) + effect), self._variables)
            if each.handler is not None:
                height = each.handler_height
                kept = None if height is None else [*_fit(state.stack, height - 1), NOTHING]
                go_to(each.handler, kept, state.variables)

    def _execute(self, each: Instruction) -> None:
        method: Callable[[Instruction], None] | None = getattr(self, f"_{each.name.lower()}", None)
        if method is not None:
            method(each)
        elif each.name.startswith(("POP_JUMP", "JUMP_IF")):
            self._test()
        elif each.effect < 0 and not each.name.startswith(_NO_RESULT):
            self._stack.append(union(self._pop(1 - each.effect)))

    def _pop(self, count: int) -> list[Things]:
        cut = max(len(self._stack) - count, 0)
        popped = self._stack[cut:]
        del self._stack[cut:]
        return popped

    def _push(self, things: Things, has_null: bool = False) -> None:
        self._stack += [_NULL, things] if has_null else [things]

    def _test(self) -> None:
        for each in self._stack[-1]:
            if isinstance(each, Object) and each.nature is Nature.CONTAINER:
                self._do.touch(each, How.READ)

    # The stack and the variables

    def _to_bool(self, _: Instruction) -> None:
        self._test()
        self._stack[-1] = NOTHING

    def _is_op(self, _: Instruction) -> None:
        self._stack[-2:] = [NOTHING]

    def _push_null(self, _: Instruction) -> None:
        self._push(_NULL)

    def _copy(self, each: Instruction) -> None:
        self._stack += self._stack[-_count(each) :][: each.effect]

    def _swap(self, each: Instruction) -> None:
        stack, at = self._stack, -_count(each)
        stack[-1], stack[at] = stack[at], stack[-1]

    def _rot_n(self, each: Instruction) -> None:
        self._stack.insert(len(self._stack) - _count(each), self._stack.pop())

    def _load_const(self, each: Instruction) -> None:
        if (key := (self._do.body, self._do.at)) not in self._constants:
            is_slice = isinstance(each.value, slice | types.EllipsisType)
            made = frozenset({self._world.slice}) if is_slice else constant(each.value)
            self._constants[key] = made
        self._push(self._constants[key])

    def _locals(self, each: Instruction) -> None:
        stores, loads = each.variables
        for name in stores:
            things = self._stack.pop()
            if name in self._variables:
                self._variables = self._variables | {name: things}
        self._stack += [self._variables.get(name, NOTHING) for name in loads]

    def _holder(self, each: Instruction) -> Object:
        body = self._do.body
        if each.name.endswith("GLOBAL"):
            return self._world.namespace(body.function.globals)
        return body.function.closure.get(str(each.value), body.scope)

    def _load_deref(self, each: Instruction) -> None:
        self._push(self._do.variable(self._holder(each), str(each.value)))

    def _load_global(self, each: Instruction) -> None:
        holder, name = self._holder(each), str(each.value)
        found = self._do.variable(holder, name)
        if holder.peek(name) is ABSENT:
            found |= self._world.lift(vars(sys.modules["builtins"]).get(name), name)
        self._push(found, each.effect > 1)

    def _store_global(self, each: Instruction) -> None:
        self._do.assign(self._holder(each), str(each.value), self._stack.pop())

    _store_deref = _store_global

    def _import_name(self, each: Instruction) -> None:
        level, members = self._pop(2)
        dots = key_in(level)
        name = "." * (dots if isinstance(dots, int) else 0) + str(each.value)
        package = self._do.body.function.globals.get("__package__")
        name = importlib.util.resolve_name(name, package if isinstance(package, str) else None)
        if not (isinstance(members, Constant) and members.value):
            name = name.partition(".")[0]
        self._push(self._do.module(name))

    def _import_from(self, each: Instruction) -> None:
        self._push(self._do.load(self._stack[-1], str(each.value)))

    # Attributes and items

    def _load_attr(self, each: Instruction) -> None:
        self._push(self._do.load(self._stack.pop(), str(each.value)), each.effect > 0)

    def _load_super_attr(self, each: Instruction) -> None:
        proxy = self._do.make_super(Arguments(self._pop(3)[1:]))
        self._push(self._do.load(proxy, str(each.value)), each.effect > -2)

    def _store_attr(self, each: Instruction) -> None:
        *values, owners = self._pop(-each.effect)
        self._do.store(owners, str(each.value), values[0] if values else NOTHING)

    def _binary_subscr(self, each: Instruction) -> None:
        owners, key = self._pop(2)
        self._push(self._do.subscript(owners, key, How.ASK if each.is_tested else How.LOOK_UP))

    def _binary_slice(self, _: Instruction) -> None:
        self._push(self._do.subscript(self._pop(3)[0], frozenset({self._world.slice})))

    def _build_slice(self, each: Instruction) -> None:
        self._pop(1 - each.effect)
        self._push(frozenset({self._world.slice}))

    def _store_subscr(self, _: Instruction) -> None:
        things, owners, key = self._pop(3)
        previous = self._instructions[self._do.at - 1]
        is_augmented = previous.name in ("SWAP", "ROT_N")
        self._do.store_item(owners, key, things, How.CHANGE if is_augmented else How.STORE)

    def _store_slice(self, _: Instruction) -> None:
        things, owners, *_bounds = self._pop(4)
        self._do.store_item(owners, frozenset({self._world.slice}), things, How.CHANGE)

    def _delete_subscr(self, _: Instruction) -> None:
        owners, key = self._pop(2)
        self._do.store_item(owners, key, NOTHING, How.CHANGE)

    def _contains_op(self, _: Instruction) -> None:
        key, owners = self._pop(2)
        self._do.ask(owners, key)
        self._push(NOTHING)

    def _binary_op(self, each: Instruction) -> None:
        self._push(self._do.combine(union(self._pop(1 - each.effect))))

    def _inplace(self, _: Instruction) -> None:
        self._push(self._do.change_in_place(*self._pop(2)))

    # Containers

    def _build(self, pairs: list[tuple[object, Things]]) -> None:
        made = self._do.make(Nature.CONTAINER)
        for key, things in pairs:
            self._world.put_item(made, things, key)
        self._push(frozenset({made}))

    def _build_tuple(self, each: Instruction) -> None:
        self._build(list(enumerate(self._pop(1 - each.effect))))

    def _build_map(self, each: Instruction) -> None:
        parts = self._pop(1 - each.effect)
        self._build(list(zip(map(key_in, parts[::2]), parts[1::2], strict=True)))

    def _build_const_key_map(self, each: Instruction) -> None:
        *values, keys = self._pop(1 - each.effect)
        self._build(list(zip(_names_in(keys), values, strict=True)))

    def _add_item(self, each: Instruction) -> None:
        things = self._pop(-each.effect)[-1]
        self._do.store_item(self._stack[-_count(each)], NOTHING, things, How.CHANGE)

    def _add_items(self, each: Instruction) -> None:
        self._push(self._do.iterate(self._stack.pop()))
        self._add_item(each)

    def _unpack_sequence(self, each: Instruction) -> None:
        things = self._stack.pop()
        rows = frozenset(
            one for one in things if isinstance(one, Object) and one.nature is Nature.CONTAINER
        )
        others = self._do.iterate(things - rows)
        for at in reversed(range(each.effect + 1)):
            self._push(others | self._do.subscript(rows, constant(at)))

    def _unpack_ex(self, each: Instruction) -> None:
        items = self._do.iterate(self._stack.pop())
        self._stack += [items | self._do.container_of(items)] * (each.effect + 1)

    def _for_iter(self, each: Instruction) -> None:
        self._push(self._do.iterate(self._stack[-_count(each)]))

    # Calls

    def _call(self, each: Instruction) -> None:
        operands = self._pop(1 - each.effect)
        earlier = self._instructions[max(self._do.at - 2, 0) : self._do.at]
        names = next((one.value for one in earlier if one.name == "KW_NAMES"), ())
        keys = _names_in(operands.pop() if each.name == "CALL_KW" else constant(names))
        callees, *given = [one for one in operands if one is not _NULL]
        cut = len(given) - len(keys)
        keywords = list(zip(map(str, keys), given[cut:], strict=True))
        self._push(self._do.call(callees, Arguments(given[:cut], keywords)))

    _call_kw = _call

    def _call_function_ex(self, each: Instruction) -> None:
        callees, *given = [one for one in self._pop(1 - each.effect) if one is not _NULL]
        self._push(self._do.call(callees, Arguments(loose=self._do.iterate(union(given)))))

    def _make_function(self, each: Instruction) -> None:
        body, operands = self._do.body, self._pop(1 - each.effect)
        if (made := self._functions.get((body, self._do.at))) is None:
            values = (one.value for one in operands if isinstance(one, Constant))
            code = next(one for one in values if isinstance(one, types.CodeType))
            outer = body.function.closure
            closure = {name: outer.get(name, body.scope) for name in code.co_freevars}
            made = self._functions[body, self._do.at] = Function(
                code, body.function.globals, closure
            )
        self._world.add(made.defaults[None], self._do.iterate(union(operands)))
        self._push(frozenset({made}))

    def _set_function_attribute(self, _: Instruction) -> None:
        values, functions = self._pop(2)
        for each in functions:
            if isinstance(each, Function):
                self._world.add(each.defaults[None], self._do.iterate(values))
        self._push(functions)

    def _before_with(self, each: Instruction) -> None:
        managers, prefix = self._stack.pop(), "__a" if "ASYNC" in each.name else "__"
        self._push(self._do.load(managers, f"{prefix}exit__"))
        self._push(self._do.call_method(managers, f"{prefix}enter__", Arguments()))

    _before_async_with = _before_with

    def _get_awaitable(self, _: Instruction) -> None:
        self._push(self._do.wait_for(self._stack.pop()))

    def _get_anext(self, _: Instruction) -> None:
        self._push(self._do.wait_for(self._do.iterate(self._stack[-1])))

    def _get_yield_from_iter(self, _: Instruction) -> None:
        self._push(self._do.iterate(self._stack.pop()))
        self._return_value(_)

    def _return_value(self, _: Instruction) -> None:
        self._world.add(self._do.body.results, self._stack[-1])

    def _yield_value(self, each: Instruction) -> None:
        self._return_value(each)
        self._stack[-1] = NOTHING


def _count(instruction: Instruction) -> int:
    assert isinstance(instruction.value, int)
    return instruction.value


def _names_in(things: Things) -> tuple[object, ...]:
    assert isinstance(things, Constant) and isinstance(things.value, tuple)
    return things.value
