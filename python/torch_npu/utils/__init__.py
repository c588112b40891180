"""Utilities, under the names that Ascend code imports them by."""
