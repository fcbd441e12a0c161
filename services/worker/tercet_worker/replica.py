"""A model that is ready to serve: sized, compiled, and with its KV cache allocated."""

import functools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from tercet.v1 import drafter_pb2, worker_pb2
from tercet_common.cell_credentials import CellCredentials
from tercet_common.protocol import PROTOCOL_VERSION
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_runtime import compilation_counter
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.execution.capacity import mebibytes
from tercet_runtime.model import Model
from tercet_worker.capacity import Capacity
from tercet_worker.device import Device, is_ready
from tercet_worker.inbox import Inbox
from tercet_worker.inputs.feeder import FeatureFeeder
from tercet_worker.inputs.image_loader import ImageLoader, check_processor, preprocess
from tercet_worker.kinds import HEADS, INPUTS
from tercet_worker.kv_tiers.fingerprint import fingerprint_blocks
from tercet_worker.kv_tiers.tiers import open_tiers
from tercet_worker.kv_transfer.addresses import configured_host
from tercet_worker.kv_transfer.block_copier import BlockCopier
from tercet_worker.kv_transfer.endpoint import Endpoint, MakeEndpoint, encrypts_blocks, open_transport
from tercet_worker.kv_transfer.parts import CacheLayout
from tercet_worker.kv_transfer.staging import Staging
from tercet_worker.kv_transfer.transfers import Transfers
from tercet_worker.lora.sizes import max_held_adapters
from tercet_worker.lora.slots import LoraSlots
from tercet_worker.sequences import SequenceTable
from tercet_worker.sizing import choose_capacity, save_interval
from tercet_worker.spec_decode.drafters import Drafters
from tercet_worker.spec_decode.link import DrafterLink
from tercet_worker.spec_decode.own_drafter import Method, OwnDrafter, OwnLink
from tercet_worker.spec_decode.remote_link import RemoteLink
from tercet_worker.step_loop import StepLoop
from tercet_worker.step_stream import StepStream
from tercet_worker.watchdog import Watchdog
from tercet_worker.weight_updates.messages import WeightMessages
from tercet_worker.weight_updates.staging import OtherHosts, ReadWeights, StagedWeights

_IMAGE_THREADS = 2  # For each data-parallel rank.
_TIER_PLACES = {worker_pb2.TIER_HOST: "in host memory", worker_pb2.TIER_DISK: "on disk"}


class Replica:
    def __init__(
        self,
        model: Model,
        platform: Platform,
        settings: WorkerSettings,
        *,
        weights_fingerprint: str,
        tokenizer_fingerprint: str,
        build_fingerprint: str = "",
        cache: CacheEntry | None = None,
        draft_method: Method | None = None,
        make_device: Callable[[Capacity], Device] | None = None,
        make_endpoint: MakeEndpoint = Endpoint,
        read_weights: ReadWeights | None = None,
        other_hosts: OtherHosts | None = None,
    ) -> None:
        self._credentials = CellCredentials.read(settings.cell_key, settings.cell_tls_dir)
        self._transfer_host = configured_host(settings)
        self._own_drafter = OwnDrafter(draft_method) if draft_method else None
        drafter_bytes = draft_method.memory_bytes if draft_method else 0
        self._capacity = capacity = choose_capacity(model, platform, settings, drafter_bytes, cache)
        interval = save_interval(capacity.block_size, settings) if capacity.whole_state_groups else 0
        self._model, self._preprocess = model, None
        if model.tower and model.tower.processor:
            self._preprocess = functools.partial(preprocess, model.tower, capacity, platform.dtype)
            check_processor(self._preprocess)
        self._image_threads = ThreadPoolExecutor(_IMAGE_THREADS * capacity.num_dp_ranks, "images")
        self._device = make_device(capacity) if make_device else Device(model, platform, capacity, cache)
        self._staged_weights = (
            StagedWeights(read_weights, self._device, other_hosts) if read_weights else None
        )
        self._inputs = {kind: INPUTS[kind](model) for kind in model.input_kinds}
        self._head = HEADS[model.head_kind](self._device)
        self._wait_for_device()
        self._make_endpoint = make_endpoint
        self._copier = BlockCopier(self._device)
        self._staging = Staging(capacity.staging_blocks)
        block_fingerprint = fingerprint_blocks(build_fingerprint, self._device)
        self._tiers = tiers = open_tiers(self._copier, settings, block_fingerprint)
        self._collector = ThreadPoolExecutor(1, "collector")
        self._watchdog = Watchdog()
        self._draft_timeout_seconds = settings.draft_timeout_ms and settings.draft_timeout_ms / 1000
        self._target = drafter_pb2.Target(
            protocol_version=PROTOCOL_VERSION,
            tokenizer_fingerprint=tokenizer_fingerprint,
            vocab_size=capacity.vocab_size,
            hidden_size=model.hidden_size,
            hidden_layer_ids=model.hidden_layer_ids,
            max_model_len=capacity.max_model_len,
            max_num_seqs=capacity.num_dp_ranks * capacity.max_num_seqs,
        )
        (first, *later), layout = capacity.blocks_by_group, self._device.layout
        self._info = worker_pb2.WorkerInfo(
            protocol_version=PROTOCOL_VERSION,
            weights_fingerprint=weights_fingerprint,
            tokenizer_fingerprint=tokenizer_fingerprint,
            role=worker_pb2.WorkerRole.Value(f"WORKER_ROLE_{settings.role.upper()}"),
            architecture=model.architecture,
            platform=" ".join([platform.description, *platform.meshes.parallelism.flags]),
            input_kinds=model.input_kinds,
            head_kind=model.head_kind,
            head_info=self._head.info,
            logprobs_mode=capacity.logprobs.mode,
            max_logprobs=capacity.logprobs.max_alternatives,
            vocab_size=capacity.vocab_size,
            max_model_len=capacity.max_model_len,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            max_steps_in_flight=capacity.max_steps_in_flight,
            pipeline_stages=capacity.num_stages,
            block_pools=[
                worker_pb2.BlockPool(
                    num_blocks=first, later_num_blocks=later, placement=placement.encode(), tier_rank=rank
                )
                for placement, rank in zip(layout.placements, layout.tier_ranks, strict=True)
            ],
            cache_groups=[
                worker_pb2.CacheGroup(
                    block_size_tokens=capacity.block_size,
                    dtype="float32" if group.state.is_whole_state else platform.kv_cache_dtype.name,
                    layout=_describe_layout(layout, index, platform, capacity),
                    state_kind=group.state.kind,
                    window_tokens=group.state.window_tokens,
                    block_size_bytes=group.block_bytes,
                    save_interval_tokens=interval if group.state.is_whole_state else 0,
                    staging_weight=capacity.staging_weights[index],
                )
                for index, group in enumerate(capacity.groups)
            ],
            dtype=platform.precision,
            instruction_set=platform.instruction_set,
            quantization=platform.quantization or "",
            staging_blocks=capacity.staging_blocks,
            staging_unit_blocks=capacity.piece_sizes[0],
            draft_limits=_draft_limits(capacity, platform, has_own_drafter=draft_method is not None),
            burst_limits=_burst_limits(capacity),
            lora_limits=_lora_limits(capacity, self._device, settings),
            tower=_tower_info(model, capacity),
            encrypts_blocks=encrypts_blocks(settings),
            takes_new_weights=read_weights is not None,
            block_fingerprint=block_fingerprint,
            tiers=tiers.describe(settings.nnodes) if tiers else (),
        )

    @property
    def description(self) -> str:
        capacity = self._capacity
        pools = " and ".join(
            group.describe(capacity.num_dp_ranks * num_blocks, capacity.block_size)
            for group, num_blocks in zip(capacity.groups, capacity.blocks_by_group, strict=True)
        )
        staging = "" if capacity.staging_blocks else " and no room for KV transfers"
        parts = [f"{self._info.architecture} on {self._info.platform}"]
        if capacity.pooling:
            parts.append(f"which gives {capacity.pooling.description}")
        parts.append(f"with a KV cache of {pools}{staging}" if capacity.has_cache else "with no KV cache")
        parts += [f"{mebibytes(each.size_bytes)} more {_TIER_PLACES[each.tier]}" for each in self._info.tiers]
        return ", ".join(parts)

    def info(self) -> worker_pb2.WorkerInfo:
        info = worker_pb2.WorkerInfo(compilations=compilation_counter.count())
        info.MergeFrom(self._info)
        info.cache_epoch = self._tiers.epoch if self._tiers else 0
        return info

    @property
    def is_idle(self) -> bool:
        return all(map(is_ready, (*self._device.caches, self._head.last_tokens)))

    @property
    def is_drafting(self) -> bool:
        return self._own_drafter is not None and self._own_drafter.is_busy

    def new_stream(self, hello: worker_pb2.Hello) -> StepStream:
        """Start a stream with no sequences and no transfers. An earlier one must not be used again."""
        capacity, host = self._capacity, self._transfer_host or hello.worker_host
        self._watchdog.restart(hello.step_timeout_ms)
        links = self._drafter_links(hello)
        drafters = Drafters(links, self._target, self._draft_timeout_seconds)
        limits = self._info.lora_limits
        max_fills = capacity.max_steps_in_flight * limits.num_slots
        inbox = Inbox(capacity.max_steps_in_flight, capacity.max_open_transfers + max_fills)
        lora_slots = LoraSlots(self._device, limits, inbox)
        sequences = SequenceTable(capacity, self._inputs, self._head, len(links), lora_slots.filled)
        load = self._watchdog.watching()(self._preprocess) if self._preprocess else None
        images = ImageLoader(load, self._image_threads, capacity.num_dp_ranks)
        feeder = FeatureFeeder(self._model, self._device, images) if capacity.features else None
        step_loop = StepLoop(sequences, self._head, drafters, self._watchdog, feeder)
        transport = open_transport(
            self._copier, host, self._credentials if self._info.encrypts_blocks else None
        )
        endpoint = self._make_endpoint(self._copier, transport, self._staging, self._tiers)
        transfers = Transfers(self._device, endpoint, inbox, step_loop)
        weights = WeightMessages(self._staged_weights, self._info, inbox)
        return StepStream(
            inbox, step_loop, transfers, lora_slots, images, weights, self._collector, self.info(), hello
        )

    def watch_leftovers(self) -> None:
        """Apply an ended stream's step timeout to the work that it left on the device."""
        if not self.is_idle:
            self._collector.submit(self._watchdog.watching()(self._wait_for_device))

    def close(self) -> None:
        """Block for a few seconds at most, while saved blocks reach the disk."""
        if self._tiers:
            self._tiers.close()

    def _drafter_links(self, hello: worker_pb2.Hello) -> list[DrafterLink]:
        if self._own_drafter:
            return [OwnLink(self._own_drafter, self._target)]
        addresses = hello.drafter_addresses if self._capacity.max_drafts_per_row else ()
        return [RemoteLink(address, self._target, self._credentials) for address in addresses]

    def _wait_for_device(self) -> None:
        jax.block_until_ready((self._device.caches, self._head.last_tokens, self._head.state))


def _describe_layout(layout: CacheLayout, group: int, platform: Platform, capacity: Capacity) -> str:
    """Describe a group's blocks. It names the platform, whose kernels give the axes their meaning."""
    alike = Counter(layer for layer in layout.layers if layer.group == group)
    shapes = ", ".join(f"{count} x {layer.num_heads} x {list(layer.shape)}" for layer, count in alike.items())
    return f"{platform.name}: {shapes}, in pieces of {list(capacity.piece_sizes_of(group))}"


def _lora_limits(
    capacity: Capacity, device: Device, settings: WorkerSettings
) -> worker_pb2.LoraLimits | None:
    if capacity.lora is None:
        return None
    return worker_pb2.LoraLimits(
        num_slots=capacity.lora.num_lora_slots,
        max_held_adapters=max_held_adapters(settings),
        max_rank=capacity.lora.max_lora_rank,
        dtype=capacity.lora.dtype,
        targets=[
            worker_pb2.LoraTarget(name=each.name, num_inputs=each.num_inputs, num_outputs=each.num_outputs)
            for each in device.bank_layout.targets
        ],
    )


def _tower_info(model: Model, capacity: Capacity) -> worker_pb2.TowerInfo | None:
    if not ((tower := model.tower) and tower.processor and capacity.features):
        return None
    return worker_pb2.TowerInfo(
        feature_token_id=tower.feature_token_id,
        view_features=tower.views.view_features,
        max_view_features=capacity.features.view_buckets[-1],
        is_bidirectional=tower.is_bidirectional,
        tokens_per_feature=tower.tokens_per_feature,
        tokens_per_feature_pair=tower.tokens_per_feature_pair,
        num_cache_blocks=capacity.features.num_cache_blocks,
        processor_options=tower.processor.options,
    )


def _burst_limits(capacity: Capacity) -> worker_pb2.BurstLimits | None:
    if not capacity.burst_rows:
        return None
    return worker_pb2.BurstLimits(max_rows=capacity.burst_rows, max_tokens=capacity.max_burst_tokens)


def _draft_limits(
    capacity: Capacity, platform: Platform, *, has_own_drafter: bool
) -> worker_pb2.DraftLimits | None:
    if not capacity.max_drafts_per_row:
        return None
    return worker_pb2.DraftLimits(
        max_drafts_per_row=capacity.max_drafts_per_row,
        max_drafts_per_step=capacity.max_drafts_per_step,
        doubling_tokens=platform.doubling_tokens,
        has_own_drafter=has_own_drafter,
    )
