"""Parse a pickle into a description of what it would build. Nothing is imported or called."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any


@dataclass(frozen=True, repr=False)
class Name:
    """A class, function or constant, such as `torch.float32`."""

    dotted: str

    def __repr__(self) -> str:
        return self.dotted


@dataclass(eq=False, repr=False)
class Made:
    """An object, as the name that would make it and all that it would be given."""

    callee: str
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"{self.callee}{self.args}"


PERSISTENT = "<persistent id>"  # the callee of something that is stored outside the pickle

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_LITERALS = {
    op.name
    for op in pickletools.opcodes
    if op.arg and any(x in op.name for x in ("INT", "FLOAT", "STRING", "UNICODE", "BYTE"))
} | {"LONG", "LONG1", "LONG4"}

# What stands for Python's own values, which have no opcode in old protocols.
_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": dict,
    "collections.Counter": dict,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda raw=b"": raw[:],
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "torch.Size": tuple,
}


def parse_pickle(stream: IO[bytes]) -> Any:
    """Plain values and containers, with `Name` and `Made` for the rest. Reads to the end mark."""
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        MemoryError,
        OverflowError,
    ) as error:
        raise ValueError("its pickled index is cut short or malformed") from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, op: str, argument: Any) -> None:
        stack = self.stack
        match op:
            case _ if op in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "SETITEM" | "SETITEMS":
                flat = self._take(2 if op == "SETITEM" else None)
                target = stack[-1].items if isinstance(stack[-1], Made) else stack[-1]
                target.update(zip(flat[::2], flat[1::2], strict=True))
            case "APPEND" | "APPENDS":
                added = self._take(1 if op == "APPEND" else None)
                (stack[-1].elements if isinstance(stack[-1], Made) else stack[-1]).extend(added)
            case "ADDITEMS":
                added = self._take()
                stack[-1].update(added)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Made):  # A state_dict's own state is only its versions.
                    stack[-1].state = state
            case "POP" | "POP_MARK":
                self._take(1 if op == "POP" else None)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                stack.append(self._make(op, argument))

    def _make(self, op: str, argument: Any) -> Any:
        match op:
            case _ if op in _CONSTANTS:
                return _CONSTANTS[op]
            case _ if op in _EMPTY:
                return _EMPTY[op]()
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(op[5:]) if op[5:] else None))
            case "FROZENSET":
                return frozenset(self._take())
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = argument.split(" ", 1) if op == "GLOBAL" else self._take(2)
                return Name(f"{'builtins' if module == '__builtin__' else module}.{name}")
            case "BINPERSID":
                return Made(PERSISTENT, tuple(self.stack.pop()))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *keywords = self._take(3 if op == "NEWOBJ_EX" else 2)
                name = callee.dotted if isinstance(callee, Name) else "object"
                return _PLAIN[name](*args) if name in _PLAIN else Made(name, (*args, *keywords))
        raise ValueError(f"the opcode {op} is not supported")

    def _take(self, count: int | None = None) -> list[Any]:
        """The top `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("the stack is empty")
        taken = self.stack[start:]
        del self.stack[start:]
        return taken
