"""The one setting of the Prometheus client that cannot be made for a single registry."""

from prometheus_client import disable_created_metrics


def omit_creation_times() -> None:
    """Stops every counter in the process from exporting a `_created` series, which llama-server lacks."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
