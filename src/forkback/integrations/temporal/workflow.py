"""All that Temporal is asked to do: run one activity, and retry it if its worker falls silent."""

from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.envconfig import ClientConfig

from forkback.errors import ForkbackError

QUEUE = "forkback"
ACTIVITY = "forkback.run"
_RETRIES = RetryPolicy(maximum_attempts=10, maximum_interval=timedelta(seconds=30))


@workflow.defn(name="forkback.attempt", sandboxed=False)
class AttemptWorkflow:
    @workflow.run
    async def run(self, job: str, patience: float) -> None:
        await workflow.execute_activity(
            ACTIVITY,
            job,
            start_to_close_timeout=timedelta(days=365),
            heartbeat_timeout=timedelta(seconds=patience),
            retry_policy=_RETRIES,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


async def connect(address: str | None) -> Client:
    """All but the address comes from Temporal's own variables and configuration file."""
    try:
        options = ClientConfig.load_client_connect_config()
        options["target_host"] = address = address or options.get("target_host") or "localhost:7233"
        return await Client.connect(**options)
    except (RuntimeError, ValueError) as error:
        raise ForkbackError(
            f"Cannot reach Temporal at {address}: {str(error)[:200]}\n"
            "Set TEMPORAL_ADDRESS, or start a server with `temporal server start-dev`."
        ) from None
