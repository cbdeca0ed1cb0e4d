active: str
available: tuple[str, ...]
lanes: int
