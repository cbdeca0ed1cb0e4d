from importlib.util import find_spec

# There are no wheels of the server for some Pythons.
collect_ignore_glob = [] if find_spec("granian") and find_spec("httpx") else ["test_*.py"]
