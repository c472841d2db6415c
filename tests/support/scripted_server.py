"""Runs the real server in this process, with a tiny model that is steered to write given answers."""

import json
import threading
from collections import deque
from contextlib import contextmanager

import uvicorn

from eagle3_gguf.api.service import Defaults, Service
from eagle3_gguf.server.access import Access
from eagle3_gguf.server.admission import AdmissionControl
from eagle3_gguf.server.app import make_app
from eagle3_gguf.server.lifecycle import listen
from eagle3_gguf.server.metrics import Metrics
from eagle3_gguf.server.worker import Worker

KEY = "right-key"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call_text(name, **arguments):
    """Returns a call as the tiny model is taught to write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedService(Service):
    """Each chat request takes the next of `answers`, and is added to `requests`.

    The answer only raises logits, so grammars, limits and parsers all act on it as usual.
    """

    def __init__(self, prompter):
        super().__init__(prompter, "tiny", Defaults())
        self.answers, self.requests, self.port = deque(), [], 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def will_write(self, *answers):
        self.answers, self.requests = deque(answers), []

    def prompt(self, index=-1):
        return self.render(self.requests[index])

    def chat(self, request):
        self.requests.append(request)
        tokens = iter(self._prompter.split(self.answers.popleft() if self.answers else ""))

        def steer(_, logits):
            logits[next(tokens, self._model.eos)] += 1000

        return super().chat(request, steer)


@contextmanager
def scripted_server(engine):
    service, metrics = ScriptedService(engine.prompter), Metrics()
    with listen("127.0.0.1", 0) as listener, Worker(engine, metrics) as worker:
        service.port = listener.getsockname()[1]
        admission, access = AdmissionControl(worker, 4), Access.of([KEY], [], [])
        app = make_app(engine, service, admission, metrics, access, on_loopback=True)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield service
        finally:
            server.should_exit = True
            thread.join()
