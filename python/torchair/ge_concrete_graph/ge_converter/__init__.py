"""Names that clients import."""
