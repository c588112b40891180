"""The operators of the Ascend Transformer Boost library."""
