"""The safetensors files that hold models and deltas. Nothing here knows of engines or processors."""
