"""Converters turn operators into nodes of Ascend's graph engine."""
