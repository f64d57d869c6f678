"""A class from a notebook gives the same answers on a worker as in the notebook."""

import contextvars
import sys
import textwrap
import traceback

import pytest
from support import echo

from farcall import rpc

request_id = contextvars.ContextVar("request_id")

IMPORTS = (
    "import abc, collections, contextlib, contextvars, dataclasses, datetime, enum, functools, struct, typing, weakref"
)
CELLS = {
    "enum with __init__": """
        class Split(enum.Enum):
            TRAIN = ("train", 0.9)
            FIT = TRAIN
            def __init__(self, folder, share): self.share = share
        def probe(): return Split.TRAIN.share, list(Split.__members__), Split.FIT, Split(("train", 0.9)).name
    """,
    "enum with __new__ in a base": """
        class Labelled(int, enum.Enum):
            def __new__(cls, number, label):
                member = int.__new__(cls, number * 10)
                member._value_, member.label = number, label
                return member
        class Level(Labelled):
            LOW = 1, "low"
        def probe(): return Level.LOW + 0, Level(1).label, Level.LOW
    """,
    "enums of data": """
        @dataclasses.dataclass
        class Size: width: int; height: int
        class Screen(Size, enum.Enum): SMALL = 1, 2
        class Day(datetime.date, enum.Enum): FIRST = 2020, 1, 2
        class Name(enum.StrEnum): A = enum.auto()
        class Pair(tuple, enum.Enum): ONE = (1, 2)
        def probe(): return Screen.SMALL.height, Day.FIRST.day, f"{Name.A}", Pair.ONE[1], Screen.SMALL, Day.FIRST
    """,
    "flag": """
        class Mode(enum.Flag, boundary=enum.KEEP):
            WRITE = 2
            READ = 1
            BOTH = 3
            NONE = 0
        def probe(): return list(Mode.BOTH), repr(Mode(8)), ~Mode.READ, Mode.NONE, list(Mode.__members__)
    """,
    "dataclass": """
        @dataclasses.dataclass
        class Settings:
            name: str
            _: dataclasses.KW_ONLY
            tags: list = dataclasses.field(default_factory=list)
        def probe():
            @dataclasses.dataclass
            class More(Settings): rate: float = 0.1
            required = [each.name for each in dataclasses.fields(More) if each.default is dataclasses.MISSING]
            return required, dataclasses.replace(Settings("a"), name="b"), More("a").tags
    """,
    "slots": """
        @dataclasses.dataclass(slots=True, frozen=True)
        class Point: x: int; y: int = 2
        @dataclasses.dataclass(slots=True)
        class Cell: content: int
        class Hidden:
            __slots__ = ("__secret", "__weakref__")
            def __init__(self): self.__secret = 1
        def probe(): return Point(1), Cell(3), hasattr(Cell(3), "__dict__"), Hidden()._Hidden__secret
    """,
    "hooks": """
        class Counting(type):
            def __new__(meta, name, bases, namespace, **keywords):
                return super().__new__(meta, name, bases, {**namespace, "size": len(namespace["fields"])}, **keywords)
        class Plugin(metaclass=Counting):
            fields, known = (), []
            def __init_subclass__(cls, key): cls.known.append(key)
        class First(Plugin, key="first"): fields = (1, 2)
        def probe(): return First.size, First.known[:1], Counting("B", (Plugin,), {"fields": "abc"}, key="b").size
    """,
    "typing": """
        T, P, Id = typing.TypeVar("T"), typing.ParamSpec("P"), typing.NewType("Id", int)
        class Row(typing.NamedTuple): key: Id; note: str = ""
        class Options(typing.TypedDict, total=False): rate: float
        class Box(typing.Generic[T, P]):
            class Lid: pass
        Pair = collections.namedtuple("Pair", "a b")
        def probe(): return Row(Id(1)), Id, Options.__annotations__, Box.Lid.__qualname__, Pair(1, 2), P
    """,
    "abstract class": """
        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...
        class Sized(typing.Protocol):
            def area(self): ...
        @functools.total_ordering
        class Square(Shape, Sized):
            def area(self): return 1
            def __lt__(self, other): return False
        def probe(): return Shape.__abstractmethods__, Square() >= Square(), Square.__abstractmethods__
    """,
    "singledispatch": """
        @functools.singledispatch
        def show(value): return "other"
        @show.register
        def _(value: list): return [show(each) for each in value]
        class Printer:
            @functools.singledispatchmethod
            def show(self, value): return "other"
            @show.register
            def _(self, value: int): return "int"
        def probe(): return show([1, [2]]), show.__name__, Printer().show(1), Printer().show("a")
    """,
    "descriptors": """
        class scaled(property):
            def __init__(self, getter, factor): super().__init__(getter); self.factor = factor
            def __get__(self, instance, owner): return super().__get__(instance, owner) * self.factor
        class shared(classmethod): pass
        class lazy(functools.cached_property): pass
        class Model:
            size = scaled(lambda self: 2, factor=3)
            @shared
            def name(cls): return cls.__name__
            @lazy
            def table(self): return [1]
            half = functools.partialmethod(lambda self, a, b: a / b, b=2)
        def probe(): return Model().size, Model.name(), Model().table, Model().half(1)
    """,
    "other things from the library": """
        depth = contextvars.ContextVar("depth", default=3)
        class Codec:
            header, seen = struct.Struct("<I"), weakref.WeakKeyDictionary({int: 1})
            @contextlib.contextmanager
            def deeper(self):
                token = depth.set(depth.get() + 1)
                yield depth.get()
                depth.reset(token)
        def probe():
            with Codec().deeper() as inside: return inside, depth, Codec.header.pack(1), Codec.seen[int]
    """,
}


@pytest.mark.parametrize("cell", CELLS)
def test_it_answers_as_in_the_notebook(farcall_job, cell):
    scope = vars(sys.modules["__main__"])
    exec(IMPORTS + textwrap.dedent(CELLS[cell]), scope)
    assert [rpc.rpc_sync(1, scope["probe"]) for _ in range(2)] == [scope["probe"]()] * 2


def is_this_modules(variable):
    return variable is request_id


def test_a_modules_context_variable_is_the_receivers_own(farcall_job):
    assert rpc.rpc_sync(1, is_this_modules, (request_id,))


class ShardError(Exception):
    def __init__(self, shard, reason):
        super().__init__(f"shard {shard}: {reason}")
        self.shard = shard


class Transaction:
    def __exit__(self, kind, error, frames):
        return "".join(traceback.format_exception(kind, error, frames))


def fail():
    raise ShardError(3, "full")


def test_exit_gets_the_exception_and_its_traceback(farcall_job):
    with pytest.raises(ShardError) as caught:
        fail()
    text = rpc.remote(1, Transaction).rpc_sync().__exit__(caught.type, caught.value, caught.tb)
    assert 'in fail\n    raise ShardError(3, "full")\n' in text
    assert text.endswith("ShardError: shard 3: full\n")


def test_a_traceback_keeps_its_places(farcall_job):
    with pytest.raises(ShardError) as caught:
        fail()
    assert traceback.extract_tb(rpc.rpc_sync(1, echo, (caught.tb,))) == traceback.extract_tb(caught.tb)
