"""vllm-ascend imports this to mend Ascend's graph converter. Graphs here run as traced."""

from typing import NoReturn


def _is_symlist(*_arguments: object) -> NoReturn:
    raise NotImplementedError("anynpu's npugraph_ex does not convert graphs")
