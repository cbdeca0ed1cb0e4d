"""Tables, the formats of their rows, and choosing among those formats."""
