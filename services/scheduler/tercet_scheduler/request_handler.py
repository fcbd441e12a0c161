"""Handles a request for any API: validates it, tokenizes it and starts it on the engine."""

import asyncio
import dataclasses
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from tercet.v1 import inference_pb2 as pb
from tercet_common.inputs.span_data import IMAGE, PROMPT_EMBEDS
from tercet_common.pooling.config import PoolingConfig
from tercet_common.settings import FrontendSettings
from tercet_scheduler import limits, memory_estimates
from tercet_scheduler.admin import Admin
from tercet_scheduler.admission import Admission, RemoteScheduler
from tercet_scheduler.client_limits import ClientLimits
from tercet_scheduler.engine.interface import EngineClient, ServedModel
from tercet_scheduler.errors import RequestError, bad_field
from tercet_scheduler.input_processing.engine_request import make_engine_request
from tercet_scheduler.input_processing.media.blocks import MediaInventory, take_inventory
from tercet_scheduler.input_processing.pooling.requests import wrong_call
from tercet_scheduler.input_processing.prompts import Prompt, PromptReader
from tercet_scheduler.input_processing.resuming import Resumed, read_resumed
from tercet_scheduler.input_processing.sampling_params import RequestOptions, has_seed, read_options
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.input_processing.tokenizer_info import tokenizer_info
from tercet_scheduler.input_processing.validation import check_size, check_token_ids
from tercet_scheduler.lora.interface import Adapters
from tercet_scheduler.memory_budget import Reservation, Use
from tercet_scheduler.output_processing.choice_builder import ChoiceBuilder
from tercet_scheduler.output_processing.generation import Generation
from tercet_scheduler.output_processing.output_router import OutputRouter
from tercet_scheduler.output_processing.unread_output import UnreadOutput
from tercet_scheduler.pooling_handler import PoolingHandler
from tercet_scheduler.structured_output.validator import SchemaValidator
from tercet_scheduler.telemetry.request_metrics import outcome_of
from tercet_scheduler.telemetry.request_record import RequestRecord, Telemetry
from tercet_scheduler.tenant_shares import ONLY_TENANT
from tercet_scheduler.thread_pool import FairThreadPool

_INLINE_TEXT_BYTES = 4096
_NUM_TEXT_THREADS = 2
_CHOICES_BETWEEN_PAUSES = 256
_NO_HEADERS: Mapping[str, str] = {}


class PreparedRequest(NamedTuple):
    """What a request would run with."""

    prompts: list[Prompt]
    options: RequestOptions
    model: ServedModel


class RequestHandler:
    def __init__(
        self,
        engine: EngineClient,
        text: TextConfig,
        adapters: Adapters,
        settings: FrontendSettings,
        telemetry: Telemetry | None = None,
        client_limits: ClientLimits | None = None,
        scheduler: RemoteScheduler | None = None,
    ) -> None:
        """`scheduler` is given if the engine is in another process."""
        self._draw_seed = scheduler.draw_seed if scheduler and settings.seed is not None else None
        self._is_apart = scheduler is not None
        self.served_model_names = adapters.base_names
        self.adapters = adapters
        self.admin = Admin(engine, settings.admin_key)
        self._engine = engine
        self._router = OutputRouter(engine)
        self.telemetry = telemetry or Telemetry()
        self._text = text
        self.tokenizer_info = tokenizer_info(text) if settings.enable_tokenizer_info_endpoint else None
        self.has_reply_metrics = settings.enable_per_request_metrics
        self._prompts = PromptReader(text)
        self._fetcher = None
        if settings.allowed_media_domains:  # Few cells fetch images, and aiohttp is slow to import.
            from tercet_scheduler.input_processing.media.fetching import ImageFetcher

            self._fetcher = ImageFetcher(settings.allowed_media_domains)
        client_limits = client_limits or ClientLimits(settings)
        self.budget, self.quota = client_limits.budget, client_limits.quota
        self._admission = admission = Admission(engine, adapters, settings, client_limits, scheduler)
        self.drain, self.until_idle = admission.drain, admission.until_idle
        self._text_threads = FairThreadPool("tokenizing", _NUM_TEXT_THREADS, inline_bytes=_INLINE_TEXT_BYTES)
        self._replay_thread = FairThreadPool("replaying", 1)
        self._validator = SchemaValidator()
        self.pooling = PoolingHandler(
            engine, self._router, admission, text, self._text_threads, self.telemetry
        )

    async def generate(
        self, request: pb.GenerateRequest, reservation: Reservation, headers: Mapping[str, str] = _NO_HEADERS
    ) -> Generation:
        """Start a request. If this raises a RequestError or is cancelled, nothing is left running.

        The caller has charged `request` to `reservation` as the body, and must not keep it after this call.
        """
        record = RequestRecord(self.telemetry, request.request_id or uuid.uuid4().hex, headers)
        try:
            model = self._admission.served_model(request.model)
            if model.pooling:
                raise wrong_call(model, "generate text")
            seed = await self._draw_seed() if self._draw_seed and not has_seed(request) else None
            options = self._read_options(request, model, reservation.tenant, seed)
            queue_slots = self._admission.open(reservation.tenant, len(request.prompts), options.n)
        except BaseException as error:
            record.close(outcome_of(error), "", pb.Usage(), error)
            raise
        generation = Generation(
            self._router,
            self._text.tokenizer,
            record=record,
            model=options.lora_name or self.served_model_names[0],
            max_model_len=model.max_sequence_len,
            seed=options.seed,
            n=options.n,
            return_blocks=request.return_blocks,
            unread_output=UnreadOutput(reservation, memory_estimates.of_output_token(options)),
            queue_slots=queue_slots,
            validate=partial(self._validator.validate, tenant=reservation.tenant),
            on_close=partial(self._admission.close, reservation),
        )
        try:
            await self._admission.confirm(reservation.tenant, queue_slots)
            await self._start_choices(generation, record, request, options, model, reservation)
        except BaseException as error:
            generation.close(error)
            raise
        reservation.release(Use.BODY, Use.FETCHED)
        return generation

    async def render(self, request: pb.GenerateRequest, reservation: Reservation) -> PreparedRequest:
        """Check and tokenize a request as `generate` does, and run nothing."""
        model = self._admission.served_model(request.model)
        if model.pooling:
            raise wrong_call(model, "generate text")
        # It draws no seed, since under --seed that would change those of later requests.
        options = read_options(
            request, self._text.defaults, self._text.eos_token_ids, model, seed=request.seed
        )
        sources = {f"prompts[{index}]": prompt for index, prompt in enumerate(request.prompts)}
        read = partial(self._prompts.read_all, request, options.n, model)
        prompts = await self._run_tokenizer(read, sources, request.ByteSize(), model, reservation)
        if any(span.kind == PROMPT_EMBEDS for prompt in prompts for span in prompt.spans):
            raise bad_field("prompt_embeds", "cannot be rendered, since embeddings have no token ids")
        await self._admission.charge(
            reservation, Use.PROMPTS, memory_estimates.of_rendering(prompts, options)
        )
        return PreparedRequest(prompts, options, model)

    async def tokenize(self, request: pb.TokenizeRequest, reservation: Reservation) -> pb.TokenizeResponse:
        model = self._admission.served_model(request.model)

        def tokenize() -> pb.TokenizeResponse:
            reader = self.pooling if model.pooling and request.prompt.HasField("text") else self._prompts
            token_ids = reader.tokenize(request.prompt, model)
            spellings = [
                self._text.tokenizer.spelling(each) for each in token_ids if request.return_token_strs
            ]
            return pb.TokenizeResponse(
                token_ids=token_ids, token_strs=spellings, max_model_len=model.max_sequence_len
            )

        prompts = {"prompt": request.prompt}
        return await self._run_tokenizer(tokenize, prompts, request.ByteSize(), model, reservation)

    async def detokenize(
        self, request: pb.DetokenizeRequest, tenant: int = ONLY_TENANT
    ) -> pb.DetokenizeResponse:
        model = self._admission.served_model(request.model)
        check_size("token_ids", len(request.token_ids), limits.MAX_DETOKENIZE_TOKENS, "tokens")

        def detokenize() -> pb.DetokenizeResponse:
            token_ids = list(request.token_ids)
            check_token_ids("token_ids", token_ids, model.vocab_size)
            return pb.DetokenizeResponse(text=self._text.tokenizer.decode(token_ids))

        return await self._text_threads.run(detokenize, request.ByteSize(), tenant=tenant)

    @property
    def model(self) -> ServedModel | None:
        """The model, which is not known until a worker has joined."""
        try:
            return self._engine.served_model()
        except RequestError:
            return None

    def model_info(self) -> pb.GetModelInfoResponse:
        model = self._engine.served_model()
        defaults, fields = vars(self._text.defaults), pb.GenerateRequest.DESCRIPTOR.fields_by_name
        return pb.GetModelInfoResponse(
            served_model_names=self.served_model_names,
            architecture=model.architecture,
            max_model_len=model.max_sequence_len,
            vocab_size=model.vocab_size,
            eos_token_ids=sorted(self._text.eos_token_ids),
            has_chat_template=self._text.template is not None,
            lora_adapters=map(self.adapters.describe, self.adapters.names),
            input_kinds=model.input_kinds,
            pooling=_pooling_info(model.pooling) if model.pooling else None,
            defaults=pb.GenerateRequest(**{key: defaults[key] for key in defaults if key in fields}),
        )

    def _read_options(
        self, request: pb.GenerateRequest, model: ServedModel, tenant: int, seed: int | None
    ) -> RequestOptions:
        options = read_options(request, self._text.defaults, self._text.eos_token_ids, model, seed=seed)
        standing = self._admission.standing(tenant, options.priority, options.cache_salt)
        # The engine refuses an adapter that has been unloaded since its name was checked.
        lora_name = "" if request.model in self.served_model_names else request.model
        return dataclasses.replace(options, **standing._asdict(), lora_name=lora_name)

    async def _start_choices(
        self,
        generation: Generation,
        record: RequestRecord,
        request: pb.GenerateRequest,
        options: RequestOptions,
        model: ServedModel,
        reservation: Reservation,
    ) -> None:
        """Tokenize the prompts and hand every choice to the engine. If this raises, none has started."""
        size, n = request.ByteSize(), options.n

        def read() -> tuple[list[Prompt], dict[int, Resumed]]:
            prompts = self._prompts.read_all(request, n, model)
            return prompts, read_resumed(request, prompts, options, model.vocab_size)

        sources = {f"prompts[{index}]": prompt for index, prompt in enumerate(request.prompts)}
        prompts, all_resumed = await self._run_tokenizer(read, sources, size, model, reservation)
        num_resumed_tokens = sum(len(each.token_ids) for each in all_resumed.values())
        num_bytes = memory_estimates.of_sequences(prompts, options, num_resumed_tokens)
        if self._is_apart:
            num_bytes += memory_estimates.of_second_copy(prompts)
        await self._admission.charge(reservation, Use.PROMPTS, num_bytes)
        for spec in {prompt.grammar.spec for prompt in prompts if prompt.grammar}:
            reservation.hold_shared(
                (options.cache_salt, spec), Use.PROMPTS, memory_estimates.of_grammar(spec)
            )
        requests = []
        for index in range(len(prompts) * n):
            if index and not index % _CHOICES_BETWEEN_PAUSES:
                await asyncio.sleep(0)  # Lets other requests and the workers' steps go on.
            prompt, resumed = prompts[index // n], all_resumed.get(index)
            choice = ChoiceBuilder(index, prompt, options, self._text.tokenizer)
            if resumed and resumed.finished:
                choice.skip(len(resumed.token_ids))
            elif resumed:
                await self._replay_thread.run_in_slices(choice.replay(resumed), size, reservation.tenant)
            request_id, traceparent = generation.add_choice(choice, resumed), record.traceparent(index)
            requests.append(
                make_engine_request(
                    request_id, index, prompt, options, resumed, traceparent, check_only=choice.finished
                )
            )
        generation.weight_version = await self._engine.add_requests(requests)

    async def _run_tokenizer[T](
        self,
        work: Callable[[], T],
        prompts: Mapping[str, pb.Prompt],
        input_bytes: int,
        model: ServedModel,
        reservation: Reservation,
    ) -> T:
        """Fetch the prompts' images, then run `work` on a thread, and charge for its memory while it runs."""
        media = await self._gather_media(prompts, input_bytes, model, reservation)
        if media.num_bytes:  # A small image may stand for thousands of tokens, so it is never read inline.
            input_bytes = max(input_bytes, media.num_bytes, _INLINE_TEXT_BYTES)

        async def charge() -> None:
            peak = memory_estimates.of_tokenizing(prompts.values(), media)
            await self._admission.charge_tokenizing(reservation, peak)

        try:
            return await self._text_threads.run(work, input_bytes, charge, tenant=reservation.tenant)
        finally:
            reservation.release(Use.TOKENIZING)

    async def _gather_media(
        self, prompts: Mapping[str, pb.Prompt], input_bytes: int, model: ServedModel, reservation: Reservation
    ) -> MediaInventory:
        """Fetch the images that may be fetched. What the cell does not take is refused when it is read."""
        if IMAGE not in model.input_kinds and PROMPT_EMBEDS not in model.input_kinds:
            return MediaInventory()
        media = await self._text_threads.run(
            partial(take_inventory, prompts), input_bytes, tenant=reservation.tenant
        )
        if media.remote_images and self._fetcher and IMAGE in model.input_kinds:
            media.num_bytes += await self._fetcher.fetch_all(media.remote_images, reservation)
        return media


def _pooling_info(config: PoolingConfig) -> pb.PoolingInfo:
    size = config.dimensions or config.size
    return pb.PoolingInfo(task=config.task, size=size, labels=config.labels, prompt_names=config.text.prompts)
