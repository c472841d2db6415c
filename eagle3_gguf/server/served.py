"""What the routes need from the models of a server, whether it has one or several."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eagle3_gguf.api.reply import BaseReply
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.loading.catalogue import ModelFacts
from eagle3_gguf.server.admission import AdmissionControl, DeferredResponse

_Result = TypeVar("_Result")
HasLeft = Callable[[], Awaitable[bool]]  # This says whether a request's client has disconnected.


@dataclass(frozen=True)
class ServedModel:
    """A loaded model, with the service that prepares its replies and the queue that admits them."""

    engine: Engine
    service: Service
    admission: AdmissionControl


class ModelSet(ABC):
    """The models that a server offers. `facts` has each by its name, and the first is the default."""

    def __init__(self, facts: dict[str, ModelFacts]) -> None:
        self.facts = facts

    @abstractmethod
    def resolve(self, name: str | None) -> str:
        """Returns the name of the model that answers a request for `name`, or raises `HttpError`."""

    @abstractmethod
    def loaded(self) -> dict[str, ServedModel]:
        """Returns the models that are loaded now, by name."""

    @abstractmethod
    def using(
        self, name: str | None, has_left: HasLeft | None = None
    ) -> AbstractAsyncContextManager[ServedModel]:
        """Loads a model if need be, and keeps it loaded until the block ends."""

    @abstractmethod
    async def unload(self, name: str | None) -> bool:
        """Unloads a model once its requests have ended. Returns False if the server never unloads it."""

    async def call(self, name: str | None, function: Callable[[ServedModel], _Result]) -> _Result:
        """Calls a function of a model off the event loop, for a route that does not generate."""
        async with self.using(name) as model:
            return await run_in_threadpool(function, model)

    def response(
        self, name: str | None, prepare: Callable[[ServedModel], BaseReply], *, unloads: bool = False
    ) -> Response:
        """Returns the response for a route that generates. `prepare` is called if the request is admitted."""

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            async with self.using(name, Request(scope, receive).is_disconnected) as model:
                await model.admission.answer(lambda: prepare(model), scope, receive, send)
            if unloads:
                await self.unload(name)

        return DeferredResponse(answer)


class SingleModel(ModelSet):
    """One model that stays loaded, and answers to any name."""

    def __init__(self, model: ServedModel) -> None:
        self._model, engine = model, model.engine
        facts = ModelFacts.of(
            engine.model_path, engine.prompter.model.header, engine.prompter.template.source
        )
        super().__init__({model.service.name: facts})

    def resolve(self, name: str | None) -> str:
        return self._model.service.name

    def loaded(self) -> dict[str, ServedModel]:
        return {self._model.service.name: self._model}

    @asynccontextmanager
    async def using(self, name: str | None, has_left: HasLeft | None = None) -> AsyncIterator[ServedModel]:
        yield self._model

    async def unload(self, name: str | None) -> bool:
        return False
