"""The hooks through which a plugin registers what it provides."""

from collections.abc import Callable, Mapping

import pluggy

from .protocols import Backend, Optimizer, Processor, Strategy

hookspec = pluggy.HookspecMarker("embedkit")
hookimpl = pluggy.HookimplMarker("embedkit")


class Hooks:
    """Each hook returns `{name: factory}`. It is called once, when a name is first looked up."""

    @hookspec
    def embedkit_processors(self) -> Mapping[str, Callable[..., Processor]]:  # type: ignore[empty-body]
        """Factories for `make_processor(name, **options)`, which passes them the options."""

    @hookspec
    def embedkit_sharding_strategies(self) -> Mapping[str, Callable[[], Strategy]]:  # type: ignore[empty-body]
        """Factories for `sharding.plan(strategies=[name])`."""

    @hookspec
    def embedkit_backends(self) -> Mapping[str, Callable[[], Backend]]:  # type: ignore[empty-body]
        """Factories for `Engine(backend=name)`."""

    @hookspec
    def embedkit_optimizers(self) -> Mapping[str, Callable[..., Optimizer]]:  # type: ignore[empty-body]
        """Factories for `training.make_optimizer(name, **options)`, which passes them the options."""
