"""Adapts stock Triton, when a program has imported it."""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
import triton

from torch_npu._import_hooks import after_import
from torch_npu._patches import Patch

_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


def install() -> None:
    if not hasattr(triton, "JITFunction"):  # A stand-in, or a folder of that name.
        return
    version = ".".join(triton.__version__.split(".")[:2])
    _take_launches(is_supported=version in _VERSIONS)
    if version in _VERSIONS:
        _add_driver()
        _add_modules()
        after_import("triton.runtime.interpreter", _take_interpreted_launches)
        after_import("torch._dynamo", _teach_the_compilers)


def _teach_the_compilers() -> None:
    from torch_npu._triton import graph_operator

    graph_operator.install()


def _take_launches(is_supported: bool) -> None:
    stock = triton.JITFunction.run

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        tensor = args[0] if args and type(args[0]) is torch.Tensor else _first_tensor(args, kwargs)
        if tensor is not None and tensor.is_cuda:
            return stock(self, *args, grid=grid, warmup=warmup, **kwargs)
        if (launcher := vars(self).get("_npu_launcher")) is None:
            if not is_supported:
                raise RuntimeError(
                    f"anynpu runs kernels with Triton {', '.join(_VERSIONS)}, but found "
                    f"{triton.__version__}"
                )
            from torch_npu._triton.launch import Launcher

            launcher = self._npu_launcher = Launcher(self)
        return launcher(args, kwargs, grid, warmup, -1 if tensor is None else tensor.get_device())

    # After a graph break, Dynamo would try to compile the launch itself.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(skip, skip))
    Patch(
        "A back end of Triton's gets a kernel only after the stock front end has refused it."
    ).set(triton.JITFunction, run=functools.wraps(stock)(run))


def _take_interpreted_launches() -> None:
    from torch_npu._triton.front.functions import as_jit

    kind = sys.modules["triton.runtime.interpreter"].InterpretedFunction
    stock = kind.run

    @functools.wraps(stock)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (tensor := _first_tensor(args, kwargs)) is None or tensor.device.type != "npu":
            return stock(self, *args, **kwargs)
        return as_jit(self).run(*args, **kwargs)

    Patch("The stock interpreter lacks the dialect, and gets bfloat16 wrong.").set(kind, run=run)


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    for arguments in args, kwargs.values():
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                return argument
    return None


def _add_driver() -> None:
    from torch_npu._triton import driver

    patch = Patch("Triton reads its entry points before the chip and the engine can be known.")
    backend = triton.backends.Backend(driver.NPUBackend, driver.NPUDriver)
    patch.add(triton.backends.backends, {"ascend": backend})
    patch.set(sys.modules["triton.runtime.driver"], _create_driver=driver.create)
    patch.set(triton.runtime.driver, _default=None, _active=None)


def _module(name: str, **names: Any) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(names)
    return module


def _add_modules() -> None:
    from torch_npu._triton import limits
    from torch_npu._triton.language import block_pointers, extension, libdevice

    patch = Patch("triton-ascend adds these names to Triton, and kernels import them.")
    name = "triton.language.extra.cann"
    cann = _module(name, extension=extension, libdevice=libdevice)
    libentry = _module("triton.runtime.libentry", libentry=lambda: lambda kernel: kernel)
    modules = {name: cann, f"{name}.extension": extension, f"{name}.libdevice": libdevice}
    patch.add(sys.modules, {**modules, libentry.__name__: libentry})
    patch.set(triton.language.extra, cann=cann)
    patch.set(triton.language.math, tanh=libdevice.tanh)
    patch.set(triton.runtime, libentry=libentry)
    for name in ("make_block_ptr", "advance"):
        if not hasattr(triton.language, name):
            patch.set(triton.language, **{name: getattr(block_pointers, name)})

    # Libraries size their blocks by what CANN's package says of the chip.
    if importlib.util.find_spec("tbe") is None:
        platform = _module(
            "tbe.common.platform",
            get_soc_spec=lambda key: {"UB_SIZE": limits.buffer_bytes()}[key],
            set_current_compile_soc_info=lambda *_, **__: None,
        )
        common = _module("tbe.common", platform=platform)
        packages = (_module("tbe", common=common), common, platform)
        patch.add(sys.modules, {module.__name__: module for module in packages})
