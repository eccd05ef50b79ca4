"""Builds one function of LLVM IR, with its variables and control flow.

Python's `for` and `if` run at compile time, so they unroll and specialize the code. Only the
context managers and iterators of `IRBuilder` become loops and branches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, InstructionBuilder, Pointer, Value


class Variable[T: (Value, Pointer)]:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, builder: IRBuilder, initial_value: T) -> None:
        self._prototype: T = initial_value
        type_name = initial_value.type if isinstance(initial_value, Value) else "ptr"
        self._slot = builder.allocate_slot(type_name)
        self.value = initial_value

    @property
    def value(self) -> T:
        """Reading it emits a load, and assigning to it emits a store."""
        if isinstance(self._prototype, Pointer):
            return self._slot.load_pointer()
        return self._slot.load(self._prototype.dtype, self._prototype.lane_count)

    @value.setter
    def value(self, value: T) -> None:
        self._slot.store(value)


class IRBuilder(InstructionBuilder):
    """Builds a function whose parameters are named `%p0`, `%p1` and so on."""

    target: Target
    qualifiers = ""
    """The function's linkage and calling convention, if they are not the defaults."""

    def __init__(
        self, target: Target, parameter_types: Sequence[str], return_type: str = "void"
    ) -> None:
        super().__init__(target)
        self._parameter_types = parameter_types
        self._return_type = return_type
        self._entry_lines: list[str] = []

    def format_definition(self, name: str) -> str:
        """Return the function's text. One that returns a value must have emitted its `ret`."""
        parameters = ", ".join(
            f"{type_name} %p{index}" for index, type_name in enumerate(self._parameter_types)
        )
        terminator = "ret void" if self._return_type == "void" else "unreachable"
        body = "\n".join([*self._entry_lines, *self._lines, terminator])
        prefix = f"define {self.qualifiers}".rstrip()
        return f"{prefix} {self._return_type} @{name}({parameters}) #0 {{\n{body}\n}}"

    def make_variable[T: (Value, Pointer)](self, initial_value: T) -> Variable[T]:
        return Variable(self, initial_value)

    def allocate_slot(self, type_name: str) -> Pointer:
        """Allocate stack memory for one value of an LLVM type."""
        with self.insert_at_entry():
            return Pointer(self, self.emit_instruction(f"alloca {type_name}"))

    def allocate_stack(self, byte_count: int) -> Pointer:
        """Allocate stack memory that is aligned to a cache line."""
        return self.allocate_slot(f"i8, i32 {byte_count}, align 64")

    @contextmanager
    def insert_at_entry(self) -> Iterator[None]:
        """Emit into the entry block, whose values dominate every use."""
        body_lines = self._lines
        self._lines = self._entry_lines
        yield
        self._lines = body_lines

    @contextmanager
    def emit_if(self, condition: Value | Literal[True]) -> Iterator[None]:
        if condition is True:
            yield
            return
        body_label = self._make_label()
        exit_label = self._make_label()
        self._emit_branch(condition, body_label, exit_label, next_label=body_label)
        yield
        self.emit_statement(f"br label %{exit_label}\n{exit_label}:")

    @contextmanager
    def emit_while(
        self, emit_condition: Callable[[], Value], *, at_least_once: bool = False
    ) -> Iterator[None]:
        """Emit a loop that is tested at its end and, unless `at_least_once`, before it starts."""
        body_label = self._make_label()
        exit_label = self._make_label()
        entry_condition = "i1 true" if at_least_once else emit_condition()
        self._emit_branch(entry_condition, body_label, exit_label, next_label=body_label)
        yield
        self._emit_branch(emit_condition(), body_label, exit_label, next_label=exit_label)

    def emit_for(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """Emit a counted loop. The counter is yielded once, or never if the range is empty."""
        if start is stop:
            return
        is_static = False
        if isinstance(start, int) and isinstance(stop, int):
            if stop - start <= step:
                yield from range(start, stop, step)
                return
            is_static = True
        counter = self.make_variable(self.make_index(start))
        with self.emit_while(lambda: counter.value < stop, at_least_once=is_static):
            index = counter.value
            yield index
            counter.value = index + step

    def emit_blocked_loop(
        self,
        item_count: Index,
        block_sizes: Sequence[int],
        subrange: tuple[Index, Index] | None = None,
        min_item_count: int = 0,
    ) -> Iterator[tuple[Index, int]]:
        """Cover `item_count` items, or a `subrange` of them. Yield each block's start and size.

        A static `item_count` is covered by blocks of `block_sizes[0]` and one shorter remainder.
        A dynamic one uses each size for as long as it fits, and its last block overlaps the
        previous one. Fewer items than `block_sizes[-1]` are visited singly, and no code is emitted
        for that if `min_item_count` rules it out. `subrange` starts at a multiple of
        `block_sizes[0]`.
        """
        start, stop = subrange or (0, item_count)
        if isinstance(item_count, int):
            return self._emit_static_blocks(item_count, block_sizes[0], start, stop)
        if subrange:
            stop = self.emit_min(stop, item_count)
        return self._emit_dynamic_blocks(item_count, block_sizes, start, stop, min_item_count)

    def emit_exact_blocked_loop(
        self, start: Index, stop: Index, block_size: int
    ) -> Iterator[tuple[Index, int]]:
        """Cover a range by blocks of `block_size` and then by single items, with no overlap."""
        blocked_stop = stop - (stop - start) % block_size if block_size > 1 else stop
        for index in self.emit_for(start, blocked_stop, block_size):
            yield index, block_size
        for index in self.emit_for(blocked_stop, stop):
            yield index, 1

    def _emit_static_blocks(
        self, item_count: int, block_size: int, start: Index, stop: Index
    ) -> Iterator[tuple[Index, int]]:
        blocked_count = item_count - item_count % block_size
        blocked_stop = self.emit_min(stop, blocked_count) if blocked_count else start
        for index in self.emit_for(start, blocked_stop, block_size):
            yield index, block_size
        if blocked_count < item_count:
            with self.emit_if(True if isinstance(stop, int) else stop > blocked_count):
                yield blocked_count, item_count - blocked_count

    def _emit_dynamic_blocks(
        self,
        item_count: Value,
        block_sizes: Sequence[int],
        start: Index,
        stop: Index,
        min_item_count: int,
    ) -> Iterator[tuple[Index, int]]:
        *larger_sizes, last_size = block_sizes
        for block_size in larger_sizes:
            blocked_stop = stop - (stop - start) % block_size
            for index in self.emit_for(start, blocked_stop, block_size):
                yield index, block_size
            start = blocked_stop
        if min_item_count >= last_size:
            for index in self.emit_for(start, stop, last_size):
                yield self.emit_min(index, item_count - last_size), last_size
            return
        fills_block = item_count >= last_size
        for index in self.emit_for(start, fills_block.select(stop, start), last_size):
            yield self.emit_min(index, item_count - last_size), last_size
        for index in self.emit_for(start, fills_block.select(start, stop)):
            yield index, 1

    def _emit_branch(
        self, condition: Value | str, true_label: str, false_label: str, next_label: str
    ) -> None:
        """End the basic block with a conditional branch, and start the block `next_label`."""
        branch = f"br {condition}, label %{true_label}, label %{false_label}"
        self.emit_statement(f"{branch}\n{next_label}:")

    def _make_label(self) -> str:
        return f"b{next(self._name_counter)}"
