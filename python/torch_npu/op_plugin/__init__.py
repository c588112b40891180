"""Where Ascend's package keeps the Python side of its operators."""
