active: str
available: tuple[str, ...]
lanes: int
byte_dot: str | None
