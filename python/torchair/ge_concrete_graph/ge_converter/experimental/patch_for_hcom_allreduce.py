"""Importing this makes Ascend trace collectives. Here they are traced as they are."""
