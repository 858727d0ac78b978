"""The worker extension, through which `reshard.vllm.Engine` binds a plan that the user brings."""

from typing import Any

from reshard._errors import Error
from reshard._native import _C
from reshard._plan import Plan
from reshard.engines._receiver import Receiver, Reply
from reshard.engines._store import join_store
from reshard.engines.vllm._worker import VllmWorker, receiver_of


class WorkerExtension:
    """vLLM mixes this class into its workers, given its name as `worker_extension_cls`."""

    def reshard_call(self, method: str, arguments: dict[str, Any]) -> Reply:
        """Replies with plain data, even to a failure."""
        receiver = receiver_of(self)
        calls: dict[str, Any] = {
            "status": lambda: None,
            "bind": lambda **given: _bind(receiver, **given),
            "sync": lambda **given: _sync(receiver, **given),
            "exit_rollout": lambda: receiver.exit_rollout(sleeps=False),
            "sleep": receiver.sleep,
            "close": receiver.close,
        }
        return receiver.attempt(lambda: calls[method](**arguments))

    def reshard_handle(self, command: dict[str, Any]) -> None:
        receiver_of(self).handle(command)

    def reshard_knows(self) -> bool:
        """Whether it has seen this worker's sleeps."""
        return "_reshard" in vars(self)


def _bind(
    receiver: Receiver, plan: bytes, host: str, port: int, replica: int, **options: Any
) -> None:
    worker = receiver.worker
    assert isinstance(worker, VllmWorker)
    receiver.forget()
    layouts, parallel = _C.Plan(plan, -1), worker.vllm.vllm_config.parallel_config
    _check_settings(parallel, layouts)
    rank = _rank_in(layouts.rollout, parallel, replica)
    store = join_store(host, port, options["timeout"], is_up=False)
    worker.choose()
    worker.side = {}
    _find_weights(worker)
    sleeps = worker.vllm.model_config.enable_sleep_mode
    receiver.bind(Plan(plan), sleeps, store=store, rank=rank, **options)


def _sync(receiver: Receiver, **arguments: Any) -> dict[str, Any]:
    if isinstance(getattr(receiver.worker, "side", None), dict):
        _find_weights(receiver.worker)
    return receiver.sync(**arguments)


def _find_weights(worker: Any) -> None:
    """In place: the executor reads this mapping again on every run."""
    worker.side.clear()
    for name, parameter in worker.vllm.get_model().named_parameters():
        if _C.classify_name(name) != _C.NameKind.DERIVED:  # Processing refreshes those.
            worker.side[name] = parameter


def _check_settings(parallel: Any, layouts: _C.Plan) -> None:
    """Refuses what would give wrong weights in tensors of the right names and shapes."""
    if layouts.managed:
        raise Error(
            "the plan's rollout memory is managed, which would move vLLM's weights; compile with "
            "rollout_memory='engine' or 'resident'"
        )
    # The executor compares each layer's own experts with the plan.
    placement = parallel.expert_placement_strategy
    if parallel.enable_eplb or (placement != "linear" and placement not in layouts.rollout.label):
        raise Error(
            "vLLM places experts where the plan does not expect them; start it with "
            f"enable_eplb=False, and give the layout expert_placement={placement}",
            kind="binding",
        )


def _rank_in(mesh: _C.Mesh, parallel: Any, replica: int) -> int:
    """This worker's rank in the plan."""
    from vllm.distributed import get_pp_group, get_tp_group

    tp, pp, sizes = get_tp_group(), get_pp_group(), dict(mesh.axes)
    if (sizes.get("tp", 1), sizes.get("pp", 1)) != (tp.world_size, pp.world_size):
        raise Error(
            f"the plan is for {mesh.label}, but vLLM has tp={tp.world_size},pp={pp.world_size}",
            kind="binding",
        )
    place = {"tp": tp.rank_in_group, "pp": pp.rank_in_group}
    place |= {"dp": parallel.data_parallel_index, "replicas": replica}
    try:
        return mesh.rank_at(place)
    except Error as error:
        raise Error(f"this engine is {error}", kind="binding") from None
