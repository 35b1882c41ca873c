"""From an Ascend NPU's task logs to matched tasks, a summary and a timeline."""
