"""Argument checks, coercion and the wording of errors. Nothing here is public."""
