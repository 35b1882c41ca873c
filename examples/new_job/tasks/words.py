"""The task of `words`."""

from feedmill.tasks.common import unit_task

count_words = unit_task("count_words", "count", "Count the words of text files.")
