"""Importing this makes a program's CUDA calls go to npu, for the whole process."""

import functools
import inspect
import logging
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
import torch.utils._device

from torch_npu import _C, _hidden_cuda, _import_hooks, _warnings, npu, profiler
from torch_npu.contrib import _redirect
from torch_npu.contrib._redirect import PATCH

__all__: list[str] = []

_Function = Callable[..., Any]

_DEVICE_KEYWORDS = frozenset(
    ("device", "device_id", "device_ids", "device_type", "output_device", "pin_memory_device")
)
_LIKE_FACTORIES = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_TENSOR_METHODS = "to new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory"
# Functions that take a device and build on more than the factories.
_TAKING_DEVICES = {
    "torch": "normal get_device_module is_autocast_enabled get_autocast_dtype",
    "torch.amp": "custom_fwd custom_bwd",
    "torch.amp.autocast_mode": "autocast.__init__",
    "torch.amp.grad_scaler": "GradScaler.__init__",
    "torch.autograd.profiler_util": "Kernel.__new__",
    "torch.nn.parallel.distributed": "DistributedDataParallel.__init__",
    "torch.utils._device": "DeviceContext.__init__",
    "torch.utils.data.dataloader": "DataLoader.__init__",
    "torch.distributed.device_mesh": "DeviceMesh.__init__ init_device_mesh",
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel.__init__",
    "torch.distributed.pipelining.stage": "PipelineStage.__init__ build_stage",
}
# Factories that take a device, and that Ascend's transfer_to_npu leaves alone.
_MISSED_ON_ASCEND = (
    "asarray",
    "empty_permuted",
    "nested_tensor",
    "sparse_bsc_tensor",
    "sparse_bsr_tensor",
    "sparse_csc_tensor",
)
# They know npu, and would choose CUDA if they saw both.
_LIBRARIES = ("transformers", "accelerate", "peft", "trl")


def _to_npu(value: Any) -> Any:
    if isinstance(value, str):
        return "npu" + value[4:] if value.partition(":")[0] == "cuda" else value
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    return value


def _fail_as_on_ascend(kind: type[Exception], detail: str) -> None:
    """Returns if the rule is not enforced, and the call then does what it means."""
    try:
        _C._refuse("transfer-to-npu", detail)
    except RuntimeError as error:
        raise kind(str(error)) from None


def _fail_for_lack_of_cuda(call: str) -> None:
    _fail_as_on_ascend(
        AssertionError, f"Torch not compiled with CUDA enabled: transfer_to_npu misses {call}"
    )


def _check_file_name(name: object) -> None:
    if isinstance(name, str) and "cuda" in name:
        renamed = name.replace("cuda", "npu")
        _fail_as_on_ascend(FileNotFoundError, f"transfer_to_npu opens {renamed!r} for {name!r}")


def _npu_device(device: Any = None) -> str:
    """For the argument of `.cuda()`."""
    return "npu" if device is None else f"npu:{npu._get_device_index(_to_npu(device), True)}"


def _keyword_to_npu(name: str, value: Any) -> Any:
    if name not in _DEVICE_KEYWORDS:
        return value
    return type(value)(map(_to_npu, value)) if isinstance(value, list | tuple) else _to_npu(value)


def _with_npu(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    keywords = {name: _keyword_to_npu(name, value) for name, value in kwargs.items()}
    return function(*[_to_npu(value) for value in args], **keywords)


def _wrapper_cuda(function: _Function) -> _Function:
    """Turns CUDA devices among the arguments into npu ones. An index already means npu."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _redirect.passes_on_arguments(sys._getframe(1)):
            return _with_npu(function, *args, **kwargs)
        return function(*args, **kwargs)

    return call


def _wrapper_missed(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _redirect.is_program(sys._getframe(1)):
            if _to_npu(device := kwargs.get("device")) is not device:
                _fail_for_lack_of_cuda(f"{function.__name__}(device={str(device)!r})")
            return _with_npu(function, *args, **kwargs)
        return function(*args, **kwargs)

    return call


def _wrapper_file(function: _Function) -> _Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        _check_file_name(args[0] if args else None)
        return _with_npu(function, *args, **kwargs)

    return _redirect.function(function, call)


def _wrapper_hccl(function: _Function) -> _Function:
    def to_hccl(value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"(?i)(\w+:\w+,)*(\w+:)?nccl(,\w+:\w+)*", value):
            if "nccl" not in value:
                detail = f"transfer_to_npu misses the backend {value!r}"
                _fail_as_on_ascend(RuntimeError, f"PyTorch doesn't have NCCL built in: {detail}")
            return value.lower().replace("nccl", "hccl").replace("cuda:", "npu:")
        return value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: to_hccl(value) for name, value in kwargs.items()}
        return _with_npu(function, *map(to_hccl, args), **keywords)

    return call


def _wrapper_device_id(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if type(index := kwargs.get("device_id")) is int:
            detail = f"transfer_to_npu turns device_id={index} into 'npu:{index}'"
            _fail_as_on_ascend(AttributeError, f"'str' object has no attribute 'type': {detail}")
        return function(*args, **kwargs)

    return call


def _wrapper_profiler(function: _Function) -> _Function:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("experimental_config"), profiler._ExperimentalConfig | None):
            logging.warning("PyTorch's experimental_config does not apply to npu, and is dropped.")
            del kwargs["experimental_config"]
        if activities := kwargs.get("activities"):
            kinds = profiler.ProfilerActivity
            kwargs["activities"] = [kinds.PrivateUse1 if a == kinds.CUDA else a for a in activities]
        return function(*args, **kwargs)

    return call


def _replace_cuda_to_npu_in_dict(mapping: dict[Any, Any]) -> dict[Any, Any]:
    def replaced(text: Any) -> Any:
        return text.replace("cuda", "npu") if isinstance(text, str) else _to_npu(text)

    return {replaced(key): replaced(value) for key, value in mapping.items()}


def _wrap(owner: Any, path: str, wrapper: Callable[[_Function], _Function]) -> None:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, owner)
    PATCH.set(owner, **{name: wrapper(getattr(owner, name))})


def _patch_devices() -> None:
    # These tables know PyTorch's functions by identity, and must be made of the real ones.
    factories = torch.utils._device._device_constructors()
    torch.overrides.get_overridable_functions()
    torch.overrides.get_testing_overrides()
    torch.overrides.get_ignored_functions()
    rules: Any = torch._dynamo.trace_rules
    for table in rules.get_torch_obj_rule_map, rules.get_tensor_method:
        table()
        PATCH.set(table, cache_clear=lambda: None)  # As init_process_group would.
    torch._dynamo.variables.TorchInGraphFunctionVariable._get_handlers()

    for owner in (torch, torch.fft, torch.nested):
        for name, value in list(vars(owner).items()):
            is_like = name.endswith("_like") and name.removesuffix("_like") in _LIKE_FACTORIES
            if is_like or (inspect.isroutine(value) and value in factories):
                _wrap(owner, name, _wrapper_missed if name in _MISSED_ON_ASCEND else _wrapper_cuda)
    _wrap(torch, "from_file", _wrapper_file)
    for name in _TENSOR_METHODS.split():
        _wrap(torch.Tensor, name, _wrapper_cuda)
    for module, paths in _TAKING_DEVICES.items():
        for path in paths.split():
            wrap = functools.partial(_wrap_in, module, path)
            _import_hooks.after_import(module, wrap)
    for name in ("Generator", "Event"):
        _wrap(torch, name, lambda real: _redirect.constructor(real, _wrapper_cuda))

    fork_rng: _Function = torch.random.fork_rng

    def fork_npu_rng(*args: Any, device_type: str | None = "npu", **kwargs: Any) -> Any:
        return fork_rng(*args, device_type=_to_npu(device_type), **kwargs)

    PATCH.set(torch.random, fork_rng=_redirect.function(fork_rng, fork_npu_rng))


def _wrap_in(module: str, path: str) -> None:
    _wrap(sys.modules[module], path, _wrapper_cuda)


def _patch_tensors() -> None:
    tensor: Any = torch.Tensor
    real_cuda, real_is_cuda, real_type = tensor.cuda, tensor.is_cuda, tensor.type

    @functools.wraps(real_cuda)
    def cuda(self: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not _redirect.passes_on_arguments(sys._getframe(1)):
            return real_cuda(self, device, *args, **kwargs)
        return self.to(_npu_device(device), None, *args, **kwargs)

    def is_cuda(self: torch.Tensor) -> bool:
        on_npu = self.device.type == "npu"
        return _redirect.is_program(sys._getframe(1)) if on_npu else real_is_cuda.__get__(self)

    def npu_type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
            _fail_for_lack_of_cuda(f"type({dtype!r})")
            dtype = dtype.replace("cuda", "npu").replace("Double", "Float")
        return real_type(self, dtype, *args, **kwargs)

    PATCH.set(tensor, cuda=cuda, is_cuda=property(is_cuda))
    PATCH.set(tensor, type=_redirect.function(real_type, npu_type))
    # Lazy modules refuse every tensor method that is not on this list.
    allowed = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
    PATCH.add(allowed, [tensor.to, tensor.cuda])


def _patch_traced_tensors() -> None:
    """Dynamo puts methods in its graph, and folds `is_cuda`, without asking the tensor."""
    variables: Any = torch._dynamo.variables
    constant, call_method = variables.ConstantVariable.create, variables.TensorVariable.call_method

    def on_npu(argument: Any) -> Any:
        value = argument.as_python_constant() if argument.is_python_constant() else None
        return argument if _to_npu(value) is value else constant(_to_npu(value))

    def call_on_npu(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "cuda":
            kwargs = dict(kwargs)
            given = args[0] if args else kwargs.pop("device", constant(None))
            device = constant(_npu_device(given.as_python_constant()))
            name, args = "to", [device, constant(None), *args[1:]]
        elif name in _TENSOR_METHODS.split():
            args = [on_npu(argument) for argument in args]
            kwargs = {key: on_npu(argument) for key, argument in kwargs.items()}
        return call_method(self, tx, name, args, kwargs)

    def is_cuda(self: Any, _tx: Any) -> Any:
        return self.device and constant(self.device.type in ("cuda", "npu"))

    PATCH.set(variables.TensorVariable, call_method=call_on_npu, method_attr_is_cuda=is_cuda)


def _patch_checkpoints() -> None:
    load = torch.load

    def restore(storage: Any, location: str) -> Any:
        on_npu = _to_npu(location)
        return (
            None
            if on_npu is location
            else torch.serialization.default_restore_location(storage, on_npu)
        )

    def load_on_npu(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(map_location, dict):  # The file may have been written on either.
            map_location = map_location | _replace_cuda_to_npu_in_dict(map_location)
        return load(f, _to_npu(map_location), *args, **kwargs)

    @functools.wraps(load)
    def load_by_name(*args: Any, **kwargs: Any) -> Any:
        _check_file_name(args[0] if args else None)
        return load_on_npu(*args, **kwargs)

    # CUDA's own has priority 20.
    torch.serialization.register_package(19, lambda _storage: None, restore)
    PATCH.set(torch, load=load_by_name)
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        on_npu = functools.partial(_with_npu, storage.npu)  # type: ignore[union-attr]
        PATCH.set(storage, cuda=_redirect.function(storage.cuda, on_npu))
    new = torch.UntypedStorage.__new__
    new_on_npu = _redirect.function(new, functools.partial(_with_npu, new))
    PATCH.set(torch.UntypedStorage, __new__=staticmethod(new_on_npu))

    def is_cuda(self: torch.TypedStorage) -> bool:
        kind = self._untyped_storage.device.type
        return kind == "cuda" or (kind == "npu" and _redirect.is_program(sys._getframe(1)))

    PATCH.set(torch.TypedStorage, is_cuda=property(is_cuda))


def _patch_module(cuda: ModuleType, ours: ModuleType, **further: Callable[[], object]) -> None:
    """Gives a module of `torch.cuda` the names of its counterpart."""
    functions, objects = {}, {}
    for name, value in list(vars(ours).items()):
        real = getattr(cuda, name, None)
        private = name.startswith("_") and not (ours is npu.memory or name == "_sleep")
        if real is None or real is value or private or name.startswith("__"):
            continue
        if name in ("is_available", "device_count"):
            functions[name] = _counting(inspect.unwrap(real), value, nothing=type(value())())
        elif inspect.isfunction(value) or isinstance(value, functools.partial):
            functions[name] = _redirect.function(real, functools.partial(_with_npu, value))
        elif inspect.isclass(value) or (inspect.ismodule(value) and ours is npu.amp):
            objects[name] = functools.partial(getattr, ours, name)
    PATCH.set(cuda, **functions)
    _redirect.attributes(cuda, objects | further)


def _counting(real: Callable[[], object], ours: Callable[[], object], nothing: object) -> _Function:
    @functools.wraps(real)
    def count() -> object:
        if torch.compiler.is_dynamo_compiling():
            return ours()
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            return nothing
        if _redirect.is_program(caller):
            return ours()
        return real() if _hidden_cuda.needs_the_truth(caller) else nothing

    return count


def _patch_cuda() -> None:
    for ours in (npu.Stream.__new__, npu.device.__init__):
        _wrap(npu, ours.__qualname__, _wrapper_cuda)
    kinds = ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float")
    renamed = {f"{kind}Tensor": f"{kind}Tensor" for kind in kinds} | {
        "DoubleTensor": "FloatTensor",
        "CUDAGraph": "NPUGraph",
        "default_generators": "default_generators",
    }
    further = {name: functools.partial(getattr, npu, ours) for name, ours in renamed.items()}
    _patch_module(torch.cuda, npu, **further)
    for part in ("amp", "memory", "random"):
        _patch_module(getattr(torch.cuda, part), getattr(npu, part))
    _patch_module(sys.modules["torch.cuda.amp.autocast_mode"], npu.amp.autocast_mode)
    _patch_module(sys.modules["torch.cuda.amp.grad_scaler"], npu.amp.grad_scaler)
    PATCH.set(torch._C, _host_emptyCache=_C._npu_hostEmptyCache)


def _del_nccl_device_backend_map() -> None:
    """So that no default leads to NCCL."""
    PATCH.remove(getattr(dist.Backend, "default_device_backend_map", {}), "cuda")


def _patch_distributed() -> None:
    def hccl() -> object:
        from torch_npu.distributed._native import ProcessGroupHCCL

        return ProcessGroupHCCL

    for module in (dist, dist.distributed_c10d):
        for name in ("init_process_group", "new_group", "get_default_backend_for_device"):
            _wrap(module, name, _wrapper_hccl)
        _wrap(module, "is_nccl_available", lambda real: _redirect.function(real, lambda: True))
        _redirect.attributes(module, {"ProcessGroupNCCL": hccl})
    _wrap(dist, "init_process_group", _wrapper_device_id)
    _wrap(dist.ProcessGroup, "_get_backend", _wrapper_cuda)
    _del_nccl_device_backend_map()


def _patch_profiler() -> None:
    PATCH.set(
        torch.profiler,
        profile=_wrapper_profiler(profiler.profile),
        tensorboard_trace_handler=profiler.tensorboard_trace_handler,
        schedule=profiler.schedule,
    )


def _script(obj: Any, *_args: Any, **_kwargs: Any) -> Any:
    """TorchScript cannot compile the patched factories."""
    return obj


_warnings.warn(
    "transfer_to_npu: from now on this program's CUDA devices and torch.cuda calls mean npu, nccl "
    "means hccl, torch.profiler is torch_npu's, and torch.jit.script does nothing."
)
_patch_devices()
_patch_tensors()
_patch_traced_tensors()
_patch_checkpoints()
_patch_cuda()
_patch_profiler()
if dist.is_available():
    _patch_distributed()
PATCH.set(torch.jit, script=_script, script_method=_script)
