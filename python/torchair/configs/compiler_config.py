"""TorchAir's options. Most tune Ascend's graph engine, and warn once if they are changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from npugraph_ex.configs._options import Options, one_of

__all__ = ["CompilerConfig"]


@dataclass
class _GraphDump(Options):
    type: str | None = one_of(None, "txt", "pbtxt", "py")
    path: str | None = None


@dataclass
class _DataDump(Options):
    type: str | None = one_of(None, "npy")
    path: str | None = None
    filter: Callable[..., object] | None = None


@dataclass
class _FxSummary(Options):
    type: str | None = one_of(None, "csv")
    skip_compile: bool = True


@dataclass
class _GraphDebug(Options):
    clone_input: bool = True
    disable_mempool_reuse_in_same_fx: bool = False
    disable_reinplace_inplaceable_ops_pass: bool = False
    disable_reinplace_input_mutated_ops_pass: bool = False
    enable_output_clone: bool = False
    remove_cat_ops: bool = True
    static_capture_size_limit: int = 64


@dataclass
class _Debug(Options):
    aclgraph: _GraphDebug = field(default_factory=_GraphDebug)
    data_dump: _DataDump = field(default_factory=_DataDump)
    deadlock_check: bool = False
    fx_summary: _FxSummary = field(default_factory=_FxSummary)
    graph_dump: _GraphDump = field(default_factory=_GraphDump)
    run_eagerly: bool = False


@dataclass
class _GraphExperiments(Options):
    _aclnn_static_shape_kernel: bool = False
    _aclnn_static_shape_kernel_build_dir: str | None = None
    _aclnn_static_shape_kernel_sym_index: int = 0
    _aclnn_static_shape_kernel_sym_value_range: list[int] | None = None
    _super_kernel_debug_options: dict[str, Any] | None = None
    _super_kernel_optimize: bool = False
    _super_kernel_optimize_options: dict[str, Any] | None = None


@dataclass
class _Experiments(Options):
    aclgraph: _GraphExperiments = field(default_factory=_GraphExperiments)
    cc_parallel_enable: bool = False
    enable_ref_data: bool = False
    enable_view_optimize: bool = True
    frozen_parameter: bool = False
    jit_compile: str = one_of("auto")
    keep_inference_input_mutations: bool = True
    memory_efficiency: bool = False
    npu_fx_pass: bool = False
    pattern_fusion_pass: bool = True
    remove_noop_ops: bool = True
    static_model_ops_lower_limit: int | None = None
    tiling_schedule_optimize: bool = False
    topology_sorting_strategy: str = one_of("DFS", "BFS", "RDFS", "StableRDFS")


@dataclass
class _Aoe(Options):
    aoe_config_file: str | None = None
    aoe_mode: str | None = one_of(None, "2")
    work_path: str = "./"


@dataclass
class _Dump(Options):
    data_dump_stage: str = one_of("optimized", "original")
    dump_config_path: str | None = None
    dump_data: str = one_of("tensor", "stats")
    dump_layer: str = ""
    dump_mode: str = one_of("all", "input", "output")
    dump_path: str = "./"
    dump_step: str = ""
    enable_dump: bool = False
    quant_dumpable: bool = False


@dataclass
class _Fusion(Options):
    fusion_switch_file: str | None = None


@dataclass
class _GraphEngine(Options):
    aicore_num: str | None = None
    enable_single_stream: bool = False
    export_compile_stat: str = one_of("2", "0", "1")
    oo_constant_folding: bool | None = one_of(None, True, False)
    oo_dead_code_elimination: bool | None = one_of(None, True, False)
    oo_level: str = one_of("O3", "O1")
    optimization_switch: str | None = None


@dataclass
class _Inference(Options):
    dynamic_gears_merge_policy: str = one_of("zip", "product")


@dataclass
class _Graphs(Options):
    use_custom_pool: tuple[int, int] | None = None


# What the npugraph_ex backend calls the same settings.
_RENAMED = {
    "debug.run_eagerly": "force_eager",
    "debug.aclgraph.clone_input": "clone_input",
    "debug.aclgraph.enable_output_clone": "clone_output",
    "debug.aclgraph.static_capture_size_limit": "capture_limit",
    "experimental_config.pattern_fusion_pass": "pattern_fusion_pass",
}
_NEGATED = {
    "debug.aclgraph.disable_reinplace_inplaceable_ops_pass": "inplace_pass",
    "debug.aclgraph.disable_reinplace_input_mutated_ops_pass": "input_inplace_pass",
}


@dataclass
class CompilerConfig(Options):
    """docs/compile.md says which options count."""

    mode: str = one_of("max-autotune", "reduce-overhead", "npugraph_ex")
    post_grad_custom_pre_pass: Callable[..., object] | None = None
    post_grad_custom_post_pass: Callable[..., object] | None = None
    aclgraph_config: _Graphs = field(default_factory=_Graphs)
    aoe_config: _Aoe = field(default_factory=_Aoe)
    debug: _Debug = field(default_factory=_Debug)
    dump_config: _Dump = field(default_factory=_Dump)
    experimental_config: _Experiments = field(default_factory=_Experiments)
    fusion_config: _Fusion = field(default_factory=_Fusion)
    ge_config: _GraphEngine = field(default_factory=_GraphEngine)
    inference_config: _Inference = field(default_factory=_Inference)

    def _backend_options(self) -> dict[str, Any]:
        options = {}
        for name, value in self._changes():
            if name in _NEGATED:
                options[_NEGATED[name]] = not value
            elif name != "mode":
                options[_RENAMED.get(name, name)] = value
        return options
