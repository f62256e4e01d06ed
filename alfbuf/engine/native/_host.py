"""A stand-in that Python imports only if the extension module `_host` has not been built.

import-linter, which cannot see extension modules, also needs it.
"""

raise ImportError("alfbuf's C core is not built for this Python: install alfbuf with pip")
