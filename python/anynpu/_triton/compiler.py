"""The back end's compiler, until `torch_npu` is imported."""

from triton.backends.compiler import BaseBackend


class Placeholder(BaseBackend):  # type: ignore[misc]
    @staticmethod
    def supports_target(_target: object) -> bool:
        return False

    hash = parse_options = add_stages = load_dialects = get_module_map = None
