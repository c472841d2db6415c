"""Defines the `eagle3-gguf serve` command."""

from typing import Annotated

from typer import Option

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import valid_text
from eagle3_gguf.cli import options, serve_options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.cli.sampling_options import ExtraSamplingOptions, SamplingOptions
from eagle3_gguf.config.limits import DEFAULT_TIMEOUT, check_range
from eagle3_gguf.models.defaults import NO_DRAFTER, target_argument


@with_flag_groups
def serve(
    *,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name in the API.")] = None,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 8080,
    max_queue: Annotated[
        int, Option(min=0, help="The most requests that may wait for a slot. Others get status 429.")
    ] = 64,
    timeout: Annotated[
        float,
        Option("-to", "--timeout", help="Drop a client that stops sending or reading for this many seconds."),
    ] = DEFAULT_TIMEOUT,
    pool: serve_options.PoolOptions,
    access_options: serve_options.AccessOptions,
    engine_options: options.EngineOptions,
    server_engine_options: serve_options.ServerEngineOptions,
    template: serve_options.TemplateOptions,
    sampling: SamplingOptions,
    extra_sampling: ExtraSamplingOptions,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page.

    Sampling flags are defaults, which a request can override.
    """
    # The server's libraries would slow the start of every other command.
    from eagle3_gguf.api.service import Defaults, Service
    from eagle3_gguf.loading.catalogue import name_of
    from eagle3_gguf.server.access import Access
    from eagle3_gguf.server.lifecycle import listen, run_pool, run_server
    from eagle3_gguf.server.offers import fetch_offers

    has_model = engine_options.model or server_engine_options.hub_model
    if pool.offers_more and not has_model and server_engine_options.names_a_drafter_type:
        raise Eagle3Error("A drafter's --spec-type is for one model. Give that model with -m.")
    arguments = server_engine_options.engine_arguments(engine_options)
    variables = template.variables()
    check_range("The timeout (--timeout)", timeout, 0.1, 1e9)
    access = Access.of(access_options.api_keys(), access_options.origins(), access_options.hosts())
    # This is the name of the model that -m, -md, --alias and --spec-type are for, if there is one.
    name = None
    if arguments["model"] or not pool.offers_more:
        name = valid_text(alias or name_of(target_argument(arguments["model"], arguments["draft"])))
    elif alias or arguments["chat_template_file"] or arguments["draft"] not in (None, NO_DRAFTER):
        raise Eagle3Error("-md, --alias and --chat-template-file are for one model. Give that model with -m.")

    def make_service(engine: "eagle3_gguf.Engine", served_name: str) -> Service:
        if served_name == name and not arguments["no_draft"]:
            server_engine_options.check_drafting(engine.draft_type, has_lookup=engine.lookup)
        defaults = Defaults(
            *extra_sampling.server_defaults(sampling, engine),
            sampling.max_tokens,
            tuple(sampling.stop or ()),
            variables,
            template.reasoning_format,
            template.reasoning_budget,
            valid_text(template.reasoning_budget_message),
        )
        return Service(engine.prompter, served_name, defaults)

    # The port is taken first, so that a busy one is reported before the models load.
    with listen(host, port) as listener:
        if name and not pool.offers_more:
            with eagle3_gguf.Engine(**arguments) as engine:
                run_server(listener, engine, make_service(engine, name), access, max_queue, timeout)
            return
        offers = fetch_offers(
            name, arguments, make_service, pool.add_model or [], pool.models_dir, with_local=pool.local_models
        )
        most = pool.models_max or len(offers)
        run_pool(listener, offers, access, preloaded=name, most=most, queue=max_queue, timeout=timeout)
