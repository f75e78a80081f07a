"""A plan: a check that a call is like the recorded one, and the program to run if it is."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from ...nested import mapped
from ..deferred import Later, deferred
from ..report import Unsupported
from . import graph
from .branches import join_branches
from .contractions import Rewriter
from .graph import PURE, Node, Source, ancestors, call, nodes_in
from .loops import Roller
from .objections import objection_to
from .observing import Observer
from .probing import Expansion
from .recognising import Findings, findings, operations
from .recording import Recorder
from .slices import split_at_once
from .state import State, Store

_NO_BASIS = "no features of each input that a weight sums were found among its operations"
_LARGEST_TRIED = 65  # for a size of a probe


@dataclass(eq=False)
class Plan:
    # Takes the layer, args, kwargs and whether the compiler is tracing. Gives the program's arguments, or None.
    gather: Callable[..., Any]
    program: Any = None  # None for the layer's own code
    whole_program: Any = None  # the same, with no result put off until it is used
    objection: Callable[..., str | None] | None = None  # see `objections`. It takes the program's arguments too
    note: str = ""  # what the layer has become, or why it runs its own code
    error: float | None = None
    has_run: bool = True  # False if the layer's code raised
    has_basis: bool = False  # or something like one
    weights: frozenset[str] = frozenset()  # the names of the parameters that it is summed against
    is_lasting: bool = False
    has_effects: bool = False  # it sets attributes, changes tensors or draws random numbers

    def arguments(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.gather(layer, args, kwargs, False)
        except (AttributeError, LookupError):
            return None

    def refusal(self, is_compiled: bool, inputs: Any) -> str | None:
        """Why a call with these of `arguments` has to run the layer's own code. An empty reason needs no warning."""
        if self.program is None:
            return self.note
        return None if self.objection is None else self.objection(is_compiled, *inputs)


def plan(layer: nn.Module, forward: Callable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    """Nothing is computed on the inputs, and neither the layer nor a random generator is changed."""
    return rewritten(layer, forward, args, kwargs)[0]


def rewritten(layer: nn.Module, forward: Callable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Any]:
    """The plan, and the call's results as nodes, which hold on to the layer's tensors.

    A thread of its own keeps the recording out of the caller's modes: a compiler, a profiler, checkpointing.
    """
    grad_enabled, kinds = torch.is_grad_enabled(), {"cpu", *[p.device.type for p in layer.parameters()]} - {"meta"}
    lowered = {kind: torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in sorted(kinds)}

    def in_thread() -> tuple[Plan, Any]:
        return _Planner(layer, lowered, grad_enabled).plan(forward, args, kwargs)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_thread).result()


class _Planner:
    def __init__(self, layer: nn.Module, lowered: dict[str, Any], grad_enabled: bool) -> None:
        self.layer, self.lowered, self.grad_enabled = layer, lowered, grad_enabled
        self.state, self.result = State(layer), Plan(lambda *call: ())
        self.observer = Observer(self.state)
        self.recorder = Recorder(self.observer, {size for p in layer.parameters() for size in p.shape})

    def plan(self, forward: Callable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Any]:
        inputs: list[str] = []
        outputs = None
        try:
            try:
                outputs, stores = self._record(forward, args, kwargs)
            finally:
                self._settle_sizes()
                found = self._findings()
            exposed = set(nodes_in((outputs, [store.value for store in stores])))
            inputs = self._rewrite(found if found.bases else self._in_loops(exposed, found), outputs, stores, exposed)
        except Unsupported as refusal:
            self.result.note, self.result.is_lasting = str(refusal), refusal.lasting
        except Exception as error:  # a graph can hold any operation, and the layer's own code is always right
            self.result = Plan(
                self.result.gather, note=f"rewriting it raised {error!r}", has_basis=True, is_lasting=True
            )
        if not self.result.is_lasting:
            self.result.gather = self._gather(inputs)
        return self.result, outputs

    def _record(self, forward: Callable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Store]]:
        failure = None
        try:
            self.state.begin(forward, args, kwargs)
            with contextlib.ExitStack() as stack:
                for kind, dtype in self.lowered.items():
                    stack.enter_context(torch.autocast(kind, dtype or None, bool(dtype), cache_enabled=False))
                stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
                stack.enter_context(_without_logged_errors())
                with self.recorder.fake_mode, self.recorder, self.observer.watching():
                    outputs = forward(self.layer, *args, **kwargs)
        except Unsupported as refusal:
            failure = refusal
        except Exception as error:  # foreign code, which may raise anything
            failure = Unsupported(f"its code raised {type(error).__name__}: {error}".splitlines()[0])
            self.result.has_run = self.observer.refusal is not None
        changes = self.state.restore()
        stores = [change for change in changes if isinstance(change, Store)]
        is_random = any(map(graph.is_random, self.recorder.nodes))
        self.result.has_effects = bool(stores or self.recorder.changed or is_random)
        if first_failure := self.observer.refusal or failure:
            raise first_failure
        if outside := [change for change in changes if isinstance(change, str)]:
            raise Unsupported(f"its code keeps state: it changes {outside[0]}", lasting=True)
        if counts := [
            store.name for store in stores if type(store.before) in (int, float) and store.value != store.before
        ]:
            raise Unsupported(f"its code keeps state: it changes the number {counts[0]}", lasting=True)
        with self.recorder.fake_mode:
            outputs = mapped(self.recorder.node_of, _checked_tree(outputs))
            stores = [
                store._replace(value=mapped(self.recorder.node_of, _checked_tree(store.value))) for store in stores
            ]
        for source in self.recorder.changed:  # a batch norm's counter is fine, since nothing reads it
            if source.is_input or any(
                source in node.sources and node.name not in ("source", "change") for node in self.recorder.nodes
            ):
                raise Unsupported("its code changes its input or its own tensors in place")
        return outputs, stores

    def _settle_sizes(self) -> None:
        """Choose small sizes for the probes, if the layer's code allows them."""
        for node in self.recorder.nodes:
            node.args, node.kwargs, node.shape = mapped(self.recorder.settled, (node.args, node.kwargs, node.shape))
        symbols = list(self.recorder.symbols.values())
        self.size_check = self.recorder.shapes.produce_guards_expression(symbols) or "True"
        chosen, check = [symbol.node.hint for symbol in symbols], compile(self.size_check, "<sizes>", "eval")
        for index, hint in enumerate(chosen):
            for trial in (*range(2 + index, min(hint, _LARGEST_TRIED)), hint):
                chosen[index] = trial
                if eval(check, dict(SYMPY_INTERP), {"L": {f"t{k}": size for k, size in enumerate(chosen)}}):
                    break
        self.sizes = dict(zip(self.recorder.names.values(), chosen, strict=True))

    def _findings(self) -> Findings:
        trained = {id(weight): name for name, weight in self.layer.named_parameters() if weight.requires_grad}
        found = findings(self.recorder.nodes, self.sizes, trained)
        summed = {id(source.tensor) for source in found.weights}
        self.result.has_basis |= bool(found.reason or found.bases)
        self.result.weights |= {name for name, weight in self.layer.named_parameters() if id(weight) in summed}
        return found

    def _in_loops(self, exposed: set[Node], found: Findings) -> Findings:
        """With no basis, a rolled loop is a gain by itself if its results were all kept anyway, as a stack's are."""
        nodes, roller, reason = self.recorder.nodes, Roller(exposed), found.reason
        before = len(nodes)
        for names, roll in ((graph.JOINS, roller.roll_join), ({"add"}, roller.roll_total)):
            live = _needed(nodes, exposed)
            loops = [node for node in live if node.name in names and len(node.operands) > 1]
            inner = {operand for node in loops for operand in node.operands}
            outermost = [node for node in loops if node not in inner]
            for node in outermost:
                roll(node)
            nodes[:] = _needed(nodes, exposed)
            if outermost and (found := self._findings()).bases:
                return found
            if names is graph.JOINS and before > 1.5 * len(nodes):
                self.result.note = f"no known basis, but its loop of {before} operations runs as {len(nodes)}"
                return found
        raise Unsupported(reason or found.reason or f"{_NO_BASIS}: {operations(nodes)}")

    def _rewrite(self, findings: Findings, outputs: Any, stores: list[Store], exposed: set[Node]) -> list[str]:
        """Fill in the programs, and return the variables that they take."""
        found, reason, _ = findings
        nodes, rewriter = self.recorder.nodes, Rewriter(found, self.sizes, exposed)
        outputs, stored = mapped(self.recorder.settled, (outputs, [store.value for store in stores]))
        effects = [
            call(setattr, Node("source", store.module), store.name, value)
            for store, value in zip(stores, stored, strict=True)
        ]
        for node in nodes:
            rewriter.fuse(node)
        # The basis is fused, and other results need its features too.
        extras = [node for node in nodes_in(outputs) if rewriter.routes.keys() & set(ancestors([node]))]
        needed = _needed(nodes, exposed)
        for expansion in found:
            if expansion.node in needed:
                rewriter.store(expansion)
        if found and not rewriter.routes:
            raise Unsupported(_why_not_fused(found[0], nodes))

        join_branches(_needed(nodes, exposed - set(extras)), exposed)
        split_at_once(_needed(nodes, exposed))
        for node in nodes:
            node.skip_needless_reshapes()

        def steps(results: Any) -> list[Node]:
            return _needed(nodes, [*nodes_in(results), *effects])

        sources = [node for node in steps(outputs) if node.name == "source"]
        inputs = [*dict.fromkeys(source.function for source in sources), *map(str, self.sizes)]
        served = [expansion for expansion in reversed(found) if expansion.node in rewriter.routes]
        if objection := objection_to(served, rewriter.rearranged):
            self.result.objection = _program(["is_compiled", *inputs], ancestors([objection]), objection)
        self.result.program = self.result.whole_program = _program(inputs, steps(outputs), outputs)
        if extras and not effects and len(extras) < len(nodes_in(outputs)) and all(node.name in PURE for node in nodes):
            arguments = (*sources, *self.sizes)
            later = call(Later, _program(inputs, steps(extras), extras), arguments)
            stand_ins = {
                node: call(deferred, later, k, node.shape, node.dtype, node.device) for k, node in enumerate(extras)
            }
            outputs = mapped(lambda x: stand_ins.get(x, x) if isinstance(x, Node) else x, outputs)
            self.result.program = _program(inputs, steps(outputs), outputs)
        notes = [f"{x.count} {x.basis.name}, {rewriter.routes[x.node]}" for x in served]
        notes += [f"another part stays as it is, since {reason}"] if served and reason else []
        self.result.note = "; ".join(dict.fromkeys(notes)) or self.result.note
        self.result.error = max((expansion.error for expansion in served), default=None)
        return inputs

    def _gather(self, inputs: list[str]) -> Callable[..., Any]:
        state, source = self.state, self.state.source
        for kind, dtype in self.lowered.items():
            is_on = f"torch.is_autocast_enabled({kind!r})"
            state.require(f"{is_on} and torch.get_autocast_dtype({kind!r}) == {dtype}" if dtype else f"not {is_on}")
        state.require(f"torch.get_default_dtype() == {torch.get_default_dtype()}")
        if self.observer.modes_read or self.recorder.reads_requires_grad:
            state.require(f"torch.is_grad_enabled() == {self.grad_enabled}")
        if torch.is_inference_mode_enabled in self.observer.modes_read:
            state.require("not torch.is_inference_mode_enabled()")
        for node in self.recorder.nodes:
            if node.is_input and self.recorder.reads_requires_grad:
                state.require(f"{node.function}.requires_grad == {node.tensor.requires_grad}")
        check = self.size_check
        for index, (path, symbol) in enumerate(self.recorder.names.items()):
            source.lines.append(f"{symbol} = {path}")
            check = check.replace(f"L['t{index}']", str(symbol))
        state.require(check)
        source.lines.append(f"return ({''.join(f'{name}, ' for name in inputs)})")
        return source.function("gather", ["layer", "args", "kwargs", "is_compiled"], SYMPY_INTERP)


def _needed(nodes: list[Node], results: Iterable[Node]) -> list[Node]:
    """For the results, and for the nodes that do more than give a value. They stay in the order of `nodes`."""
    results = list(results)
    live = set(ancestors([*results, *[node for node in nodes if node.name not in PURE]]))
    return ancestors([*[node for node in nodes if node in live], *results])


def _why_not_fused(found: Expansion, nodes: list[Node]) -> str:
    last = found.node
    for node in nodes:
        if last in node.operands and (last is found.node or last.name in graph.LAYOUT):
            last = node
    if last.name in graph.SUMS:
        return "its polynomials are not summed over the inputs with a weight for each output"
    return f"its polynomials go through {last.name}, and are not summed against a weight directly"


@contextlib.contextmanager
def _without_logged_errors() -> Iterator[None]:
    """Fake tensors log a traceback before they raise, and a guessed input often makes them raise."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()
    logger.addFilter(is_from_elsewhere := lambda record: record.thread != thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


def _checked_tree(tree: Any) -> Any:
    """It may hold only what a program can build again."""
    kinds = (torch.Tensor, torch.SymInt, torch.dtype, torch.device, bool, int, float, str, type(None))
    if type(tree) in (list, tuple, dict) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            _checked_tree(branch)
    elif not isinstance(tree, kinds):
        raise Unsupported(f"its code returns or keeps a {type(tree).__name__}", lasting=True)
    return tree


def _program(inputs: list[str], steps: list[Node], results: Any) -> Callable[..., Any]:
    source = Source()
    source.add(steps)
    source.lines.append(f"return {source.text(results)}")
    return source.function("program", inputs)
