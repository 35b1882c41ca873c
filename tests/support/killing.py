"""A kill within the test's own process, for tests that need hundreds. tests/promises also sends real signals."""

import itertools
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from feedmill.core import storage


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step=None, after=None):
    """From that change to storage on, or once a file with the ending `after` is stored, nothing more happens."""
    steps, is_dead = itertools.count(), False

    def mortal(action):
        def act(*arguments):
            nonlocal is_dead
            if str(arguments[0]).endswith("/lock"):
                return action(*arguments)
            if is_dead := is_dead or next(steps) == step:
                raise Killed
            result = action(*arguments)
            is_dead = is_dead or bool(after and str(arguments[0]).endswith(after))
            return result

        return act

    names = ["commit", "remove", "rename", "link", "remove_local_tree", "remove_folder_if_empty"]
    with ExitStack() as stack:
        for owner, name in [
            *((storage, name) for name in names),
            (storage.Writer, "finish"),
            (storage.Writer, "abort"),
        ]:
            stack.enter_context(patch.object(owner, name, mortal(getattr(owner, name))))
        yield
