active: str
available: tuple[str, ...]
