"""What plugins provide, the hooks through which they provide it, and the registry that finds them."""
