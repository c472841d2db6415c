"""Loads the model that a request names, and unloads others to make room for it."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.loading.catalogue import requested_name
from eagle3_gguf.process.heap import release_free_memory
from eagle3_gguf.server.admission import AdmissionControl
from eagle3_gguf.server.errors import SHUTTING_DOWN, HttpError, unknown_model
from eagle3_gguf.server.metrics import Metrics
from eagle3_gguf.server.offers import Offer
from eagle3_gguf.server.served import HasLeft, ModelSet, ServedModel
from eagle3_gguf.server.worker import Worker

logger = logging.getLogger(__name__)


@dataclass
class _Resident:
    """A model in memory, with the number of requests that are using it."""

    model: ServedModel
    worker: Worker
    users: int = 0
    released: asyncio.Event = field(default_factory=asyncio.Event)

    async def until_idle(self) -> None:
        while self.users:
            self.released.clear()
            await self.released.wait()


def _load_failure(name: str, cause: str) -> HttpError:
    logger.warning("%s cannot be loaded. %s", name, cause)
    return HttpError(500, f"{name} cannot be loaded. {cause}")


class ModelPool(ModelSet):
    """Keeps up to `most` of the offered models loaded.

    Up to `queue` requests may wait for each model's slots, and as many again for models to load.
    One thread runs every pass, load and unload in turn, so that models never compete for the cores, and a
    load sees the memory as it is. A `with` block unloads everything at its end.
    """

    def __init__(self, offers: dict[str, Offer], metrics: Metrics, *, most: int, queue: int) -> None:
        super().__init__({name: offer.facts for name, offer in offers.items()})
        self._offers, self._metrics, self._most, self._queue = offers, metrics, most, queue
        self._thread = ThreadPoolExecutor(1, "llama.cpp")
        self._residents: dict[str, _Resident] = {}  # The least recently used comes first.
        self._leaving: _Resident | None = None
        self._turn = asyncio.Lock()  # Loads and unloads take it in order of arrival.
        self._waiting = 0
        self._refusing = False

    def __enter__(self) -> "ModelPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Unloads every model, after the pass or the load that is under way."""
        for resident in self._all_residents():
            resident.worker.stop()
        self._thread.shutdown()
        while self._residents:
            self._residents.popitem()[1].model.engine.close()

    def give_up(self) -> None:
        """Makes every running, queued and future request fail with a 503."""
        self._refusing = True
        for resident in self._all_residents():
            resident.worker.give_up()

    def preload(self, name: str) -> None:
        """Loads a model on this thread, before the server starts."""
        self._residents[name] = self._open(name)

    def resolve(self, name: str | None) -> str:
        if found := requested_name(name, self._offers) if name else next(iter(self._offers)):
            identity = self._offers[found].identity
            return next(each.name for each in self._offers.values() if each.identity == identity)
        logger.warning("A request asks for the model %.200a, which is not offered.", name)
        raise unknown_model(list(self._offers))

    def loaded(self) -> dict[str, ServedModel]:
        return {name: resident.model for name, resident in self._residents.items()}

    @asynccontextmanager
    async def using(self, name: str | None, has_left: HasLeft | None = None) -> AsyncIterator[ServedModel]:
        name = self.resolve(name)
        if name not in self._residents:
            await self._load(name, has_left)
        # Nothing has been awaited since the load, so the next load cannot have taken this model away.
        resident = self._residents[name]
        resident.users += 1
        try:
            yield resident.model
        finally:
            resident.users -= 1
            resident.released.set()
            if self._residents.get(name) is resident:
                self._residents[name] = self._residents.pop(name)

    async def unload(self, name: str | None) -> bool:
        name = self.resolve(name)
        # The wait is outside the turn, so that other models can load meanwhile.
        while resident := self._residents.get(name):
            await resident.until_idle()
            async with self._turn:
                if self._residents.get(name) is resident and not resident.users:
                    del resident  # This reference would keep its memory from being collected.
                    await self._evict(name)
                    break
        return True

    def _all_residents(self) -> list[_Resident]:
        return [*self._residents.values(), *filter(None, [self._leaving])]

    async def _load(self, name: str, has_left: HasLeft | None) -> None:
        if self._waiting > self._queue:
            raise HttpError(429, "Too many requests wait for a model. Try again soon, or raise --max-queue.")
        self._waiting += 1
        try:
            async with self._turn:
                while name not in self._residents:
                    if self._refusing:
                        raise HttpError(503, SHUTTING_DOWN)
                    if has_left and await has_left():
                        raise HttpError(400, "The client has gone.")
                    await self._load_or_evict(name)
        except Eagle3Error as error:
            raise _load_failure(name, str(error)) from None
        except FileNotFoundError as error:
            cause = f"{error.filename} is gone. Put the file back, or start the server again."
            raise _load_failure(name, cause) from None
        finally:
            self._waiting -= 1

    async def _has_room_for(self, name: str) -> bool:
        engines = [model.engine for model in self.loaded().values()]
        if not engines:
            return True  # Alone, a model shrinks to fit the memory or is refused, as on any other command.
        # This comes before the count, so that a model that cannot load fails before it displaces another.
        fits = await asyncio.wrap_future(self._thread.submit(self._offers[name].fits_beside, engines))
        return fits and len(engines) < self._most

    async def _load_or_evict(self, name: str) -> None:
        """Loads a model if it has room. Otherwise it unloads the least recently used one, idle if any is."""
        if await self._has_room_for(name):
            self._residents[name] = await asyncio.wrap_future(self._thread.submit(self._open, name))
            if self._refusing:  # The second signal came during the load.
                self.give_up()
        else:
            await self._evict(min(self._residents, key=lambda each: self._residents[each].users > 0))

    async def _evict(self, name: str) -> None:
        """Unloads a model once its requests have ended. New ones wait for it to be loaded again."""
        self._leaving = resident = self._residents.pop(name)
        await resident.until_idle()
        await asyncio.to_thread(resident.worker.stop)
        await asyncio.wrap_future(self._thread.submit(resident.model.engine.close))
        self._leaving = None
        del resident
        gc.collect()  # The vocabulary's tables are large, and are in reference cycles.
        release_free_memory()
        logger.info("Unloaded %s.", name)

    def _open(self, name: str) -> _Resident:
        logger.info("Loading %s.", name)
        with ExitStack() as stack:
            engine = stack.enter_context(self._offers[name].open_engine())
            service = self._offers[name].make_service(engine)
            logger.info("%s", service.describe_tools())
            worker = stack.enter_context(Worker(engine, self._metrics, self._thread))
            stack.pop_all()
        admission = AdmissionControl(worker, engine.parallel + self._queue)
        return _Resident(ServedModel(engine, service, admission), worker)
