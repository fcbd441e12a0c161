"""Answers the calls that fronts make to the scheduler."""

from dataclasses import dataclass

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.frontend.cell_client import CellClient
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.lora.registry import AdapterRegistry
from tercet_scheduler.sequence_quota import SequenceQuota


@dataclass(frozen=True)
class CallAnswers:
    """The front has checked its client's key and arguments."""

    engine: Engine
    cell: CellClient
    adapters: AdapterRegistry
    text: TextConfig
    quota: SequenceQuota

    async def answer(self, call: front_pb2.SchedulerCall, reply: front_pb2.SchedulerReply) -> None:
        """Answer any call but `add_requests`, which needs its front's session. Raises a RequestError."""
        match call.WhichOneof("body"):
            case "get_status":
                reply.status.CopyFrom(await self.cell.status())
            case "query" if call.query == front_pb2.SCHEDULER_QUERY_METRICS:
                reply.metrics = await self.cell.metrics()
            case "query" if call.query == front_pb2.SCHEDULER_QUERY_TOTALS:
                reply.totals.update(await self.cell.totals())
            case "query" if call.query == front_pb2.SCHEDULER_QUERY_SEED:
                reply.seed = self.text.defaults.draw_seed()
            case "query" if call.query == front_pb2.SCHEDULER_QUERY_USAGE:
                pass  # Every message of the link brings the usage up to date.
            case "check_queue":
                self.quota.check_engine(call.check_queue.tenant, call.check_queue.num_sequences)
            case "use_store":
                reply.from_store.CopyFrom(await self.cell.use_store(call.use_store))
            case "load_adapter":
                reply.loaded_adapter.CopyFrom(await self.adapters.load(call.load_adapter))
            case "unload_adapter":
                await self.adapters.unload(call.unload_adapter)
            case "update_weights":
                update = call.update_weights
                result = await self.engine.update_weights(
                    update.model_path, update.weight_version, aborts_requests=update.abort_all_requests
                )
                reply.updated_weights.CopyFrom(pb.UpdateWeightsFromDiskResponse(**result._asdict()))
            case "pause":
                await self.engine.pause(aborts_requests=call.pause.mode != pb.PAUSE_MODE_WAIT)
            case "resume":
                await self.engine.resume()
            case "reset_prefix_cache":
                await self.engine.reset_prefix_cache()
            case body:
                raise ValueError(f"a front made a call that is not known here: {body}")
