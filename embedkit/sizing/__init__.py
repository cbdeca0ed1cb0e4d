"""Trading a model's size against its accuracy."""

from .choice import choose_formats

__all__ = ["choose_formats"]
