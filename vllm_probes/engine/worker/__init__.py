"""The part that runs beside the model, on each device."""


def __getattr__(name: str) -> type:
    """Loads on first use, so that `hooks` can be imported where only torch is installed."""
    if name != "Worker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .worker import Worker

    return Worker
