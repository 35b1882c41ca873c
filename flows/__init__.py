"""Prefect flows, one module a job."""

import feedmill.tasks  # noqa: F401  it prepares the process
