"""The back end's compiler, until `torch_npu` is imported."""

from triton.backends.compiler import BaseBackend


class Placeholder(BaseBackend):  # type: ignore[misc]
    @staticmethod
    def supports_target(_target: object) -> bool:
        return False


# Triton fails to import unless the class is concrete, whatever methods its release asks for.
Placeholder.__abstractmethods__ = frozenset()
