"""The slots in which vLLM keeps a LoRA adapter, as an engine that has a loader."""

from collections.abc import Iterable
from typing import Any

import torch

from reshard._errors import Error

_STACKS = ("lora_a_stacked", "lora_b_stacked")


class Adapters:
    """Notes the adapters' names as they are loaded, since a worker keeps only their numbers."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._names = worker, dict[int, str]()
        self._loader: Any = getattr(worker.model_runner, "lora_manager", None)
        if self._loader is not None:
            load = self._loader._load_adapter

            def noting(request: Any) -> Any:
                self._names[request.lora_int_id] = request.lora_name
                return load(request)

            self._loader._load_adapter = noting

    def by_name(self) -> dict[str, int]:
        numbers = self._loader.list_adapters() if self._loader is not None else ()
        return {self._names.get(number, str(number)): number for number in sorted(numbers)}

    def pinned(self, name: str, scales: dict[str, float]) -> "Adapter":
        """vLLM would otherwise evict the adapter, and later load its old values again."""
        if name not in (served := self.by_name()):
            raise Error(
                f"vLLM has no adapter {name!r}, only {list(served)}; start it with --enable-lora "
                f"--lora-modules {name}=FOLDER, for a folder that the model's save_pretrained wrote"
            )
        if len(served) > 1 and self._loader._adapter_manager.lora_slots < 2:
            raise Error("the adapter needs a slot for itself; give vLLM --max-loras 2 or more")
        self._loader.pin_adapter(served[name])
        return Adapter(self._loader._adapter_manager, name, served[name], scales)


class Adapter:
    def __init__(self, manager: Any, name: str, number: int, scales: dict[str, float]) -> None:
        self._manager, self._name, self._number, self._scales = manager, name, number, scales
        self._loaded = manager.get_adapter(number)
        self._slot = manager.lora_index_to_id.index(number)
        self._modules, self.slots = {}, dict[str, torch.Tensor]()
        for module_name, module in manager.modules.items():
            if hasattr(module, "base_layer") and not hasattr(module, "w2_lora_a_stacked"):
                self._modules[module_name] = module
                for kind in _STACKS:
                    stacks = getattr(module, kind)
                    for part, stack in enumerate([stacks] if torch.is_tensor(stacks) else stacks):
                        self.slots[f"{module_name}.{kind}{part}"] = stack[self._slot]

    def check(self) -> None:
        if self._manager.get_adapter(self._number) is not self._loaded:
            raise Error(f"the adapter {self._name!r} has been unloaded or replaced; connect again")

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """What vLLM does to load an adapter and activate it, without registering it."""
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper
        from vllm.lora.utils import parse_fine_tuned_lora_name

        manager, tensors = self._manager, dict(weights)
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        mapper = mapper and mapper.get_rename_mapper()
        rank = max(min(tensor.shape) for tensor in tensors.values())
        if rank > (most := manager.lora_config.max_lora_rank):
            raise Error(f"the adapter's rank is above {most}; give vLLM --max-lora-rank {rank}")
        adapter = LoRAModel.from_lora_tensors(
            self._number,
            tensors,
            PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),
            device=str(manager.device),
            dtype=manager.lora_config.lora_dtype,
            weights_mapper=mapper,
        )
        for name in tensors:
            own, served = (parse_fine_tuned_lora_name(name, each)[0] for each in (None, mapper))
            adapter.loras[served].scaling = self._scales[own]
        manager._create_merged_loras_inplace(adapter)
        for name, module in self._modules.items():
            if factors := manager._get_lora_layer_weights(adapter, name):
                module.set_lora(self._slot, factors.lora_a, factors.lora_b)
            else:
                module.reset_lora(self._slot)
