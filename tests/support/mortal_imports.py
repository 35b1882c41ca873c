"""What the fork server of `mortal` imports."""

from support.mortal import import_everything

import_everything()
