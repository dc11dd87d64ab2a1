"""Agents written as a class, which can be evaluated and fitted like a model."""

from __future__ import annotations

import asyncio
import copy
import json
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from agentpool.errors import InvalidRequest
from agentpool.graphs.class_graph import ClassGraph, State
from agentpool.manifest import Manifest
from agentpool.pool import AgentPool

if TYPE_CHECKING:
    # Evals are an extra, which serving an agent does not need.
    from agentpool.evals import Case, Dataset, Metric, Optimization, Optimizer, Report

    Cases = Dataset | str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]

T = TypeVar("T")

FORMAT = 1


class GraphAgent(ClassGraph[State]):
    """Subclass `GraphAgent[State]`, and connect its methods in `build_graph`.

    An agent that is in no pool gets a temporary in-memory pool for each `transform`, `evaluate` and `fit`.
    """

    params: Mapping[str, Any] = MappingProxyType({})
    """The JSON values that `fit` tunes and `save` writes. A subclass gives the defaults."""
    manifest: str | os.PathLike[str] | Mapping[str, Any] | Manifest | None = None
    """The manifest of the temporary pool, with the models and nodes that the steps use."""

    _dataset: Dataset | None = None
    _metrics: Sequence[Metric] = ()
    _optimizer: Optimizer | None = None

    def compile(
        self, dataset: Cases | None = None, metrics: Sequence[Metric] = (), optimizer: Optimizer | None = None
    ) -> Self:
        """Check the graph, and choose what `fit` and `evaluate` use. Raises `InvalidRequest`."""
        self.check_wiring()
        self._dataset = None if dataset is None else _as_dataset(dataset)
        self._metrics, self._optimizer = tuple(metrics), optimizer
        return self

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """A copy with these values. Raises `InvalidRequest` for a name that the class does not declare."""
        clone = copy.copy(self)
        clone.params = self.__merged_params(params)
        return clone

    async def atransform(self, input: Any) -> Any:
        """The answer to one input. Raises as `run` does."""
        async with self.__in_pool() as agent:
            return (await agent.run(input)).content

    async def aevaluate(self, dataset: Cases | None = None, metrics: Sequence[Metric] = (), **options: Any) -> Report:
        """Score the agent on a dataset, by default the one given to `compile`. See `evals.evaluate`."""
        from agentpool.evals import evaluate

        cases = self.__choose_dataset(dataset)
        async with self.__in_pool() as agent:
            return await evaluate(agent, cases, metrics or self._metrics, **options)

    async def afit(self, dataset: Cases | None = None, **options: Any) -> Optimization:
        """Set `params` to the values that score best on the train split. See `evals.optimize`."""
        from agentpool.evals import NoOptimizer, optimize

        cases, optimizer = self.__choose_dataset(dataset), self._optimizer or NoOptimizer()
        async with self.__in_pool() as agent:
            result = await optimize(agent.with_params, dict(self.params), cases, optimizer, self._metrics, **options)
        self.params = self.__merged_params(result.best)
        self.forget_graph()
        return result

    def transform(self, input: Any) -> Any:
        return _run_blocking(self.atransform, input)

    def evaluate(self, dataset: Cases | None = None, metrics: Sequence[Metric] = (), **options: Any) -> Report:
        return _run_blocking(self.aevaluate, dataset, metrics, **options)

    def fit(self, dataset: Cases | None = None, **options: Any) -> Optimization:
        return _run_blocking(self.afit, dataset, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `params` as JSON. Raises `InvalidRequest` if they are not JSON, and `OSError`."""
        saved = {"format": FORMAT, "class": type(self).__name__, "params": dict(self.params)}
        try:
            data = json.dumps(saved, ensure_ascii=False, indent=2, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"The params of {self.name} cannot be saved as JSON: {error}") from None
        temporary = Path(f"{os.fspath(path)}.{os.getpid()}.tmp")  # so that a failure leaves an earlier file whole
        try:
            temporary.write_bytes(data + b"\n")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Self:
        """Create `cls(*args, **kwargs)` with the params in a file, which holds no code. Raises `InvalidRequest`."""
        try:
            saved: Any = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise InvalidRequest(f"{path}: cannot read this file: {error.strerror}") from None
        except (ValueError, RecursionError):
            saved = None
        match saved:
            case {"format": 1, "class": cls.__name__, "params": dict()}:
                return cls(*args, **kwargs).with_params(cast("dict[str, Any]", saved["params"]))
            case _:
                raise InvalidRequest(f"{path}: this is not the JSON that {cls.__name__}.save() writes")

    def __merged_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := params.keys() - self.params.keys():
            known = ", ".join(self.params) or "none"
            raise InvalidRequest(f"{type(self).__name__} has no param {min(unknown)!r}. Its `params` are: {known}.")
        return copy.deepcopy({**self.params, **params})

    def __choose_dataset(self, dataset: Cases | None) -> Dataset:
        if dataset is not None:
            return _as_dataset(dataset)
        if self._dataset is None:
            raise InvalidRequest(f"{self.name} has no dataset. Pass one, here or to `compile`.")
        return self._dataset

    @asynccontextmanager
    async def __in_pool(self) -> AsyncGenerator[Self]:
        """Yield this agent if it is in a pool, or else a copy in a temporary pool."""
        self.check_wiring()
        if self._host:
            yield self
            return
        clone, pool = copy.copy(self), AgentPool(self.manifest, db="memory")
        clone.bind(pool.get_context())  # not registered, since the manifest may name this class too
        async with pool, clone.lifespan():
            yield clone


def _as_dataset(cases: Cases) -> Dataset:
    from agentpool.evals import Dataset

    if isinstance(cases, str | os.PathLike):
        return Dataset.load(cast("str", cases))
    return cases if isinstance(cases, Dataset) else Dataset(cases)


def _run_blocking(method: Callable[..., Coroutine[Any, Any, T]], *args: Any, **options: Any) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise InvalidRequest(f"This would block the event loop. Use `await agent.{method.__name__}(…)`.")
    return asyncio.run(method(*args, **options))
