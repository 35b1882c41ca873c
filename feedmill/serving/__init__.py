"""LLM serving profiles to one trace and each request's latencies."""

from feedmill.serving.frames import merge_frames
from feedmill.serving.ids import unify_ids

__all__ = ["merge_frames", "unify_ids"]
